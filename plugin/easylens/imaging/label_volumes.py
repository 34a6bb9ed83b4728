"""Masks stored as NIfTI, NRRD or MetaImage label maps."""

from pathlib import Path

import numpy as np

from easylens.errors import InputError
from easylens.imaging.alignment import Mask, check_background, resample_mask, select_labels, to_sparse_mask
from easylens.imaging.study import Study
from easylens.imaging.volumes import VolumeFile, open_volume


def read_label_volume(
    path: Path, study: Study, labels: tuple[str, ...], channel: int | None, by_voxel: bool | None
) -> Mask:
    """Read a label map, aligned with `study`. The arguments are those of `read_mask`."""
    volume = open_volume(path)
    study_geometry = study.stored_geometry
    # In file order, like `volume.shape`: columns, rows, slices.
    study_shape = (study_geometry.shape if study_geometry else (len(study), *study.stored_plane_shape))[::-1]
    channel_first = volume.shape[:3] != study_shape and volume.shape[1:] == study_shape
    mask_geometry = None if by_voxel or channel_first else volume.build_geometry()
    if not by_voxel and not (mask_geometry and study_geometry):
        if study_geometry is None:
            cause = f"{study.path} has no position"
        else:
            cause = f"{path} has its channel axis first" if channel_first else f"{path} has no orientation"
        raise InputError(
            f"{cause}, so the mask can't be aligned by its header. If {path} matches {study.path} voxel for voxel, "
            "set mask_align to voxels."
        )
    if by_voxel and study_shape not in (volume.shape[:3], volume.shape[1:]):
        raise InputError(
            f"{path} has the shape {volume.shape}, but {study.path} has {study_shape}: their voxels don't match."
        )

    if volume.segments and channel is None and (labels or volume.shape[3] > 1):
        foreground = _read_segments(volume, labels)
    else:
        foreground = _read_labels(volume, labels, channel, channel_first)
    has_study_shape = sorted(foreground.shape) == sorted(study_shape)
    if has_study_shape and not labels:
        check_background(path, foreground)

    if mask_geometry is None or study_geometry is None:
        return to_sparse_mask(study.axis_transform.apply(foreground))
    if by_voxel is None and has_study_shape and foreground.any() and not study_geometry.matches_grid(mask_geometry):
        raise InputError(
            f"{path} has the shape of {study.path}, but its header defines a different grid. Set mask_align to voxels "
            "if it was drawn on that scan, or to position if its header is correct."
        )
    return resample_mask(path, study, foreground, mask_geometry)


def _read_segments(volume: VolumeFile, labels: tuple[str, ...]) -> np.ndarray:
    """Return the selected 3D Slicer segments as [slices, rows, columns] of bool.

    Segments are numbered by label value or, in a layered file where values repeat, in file order from 1.
    """
    is_layered = volume.shape[3] > 1
    segments = {ordinal if is_layered else segment.value: segment for ordinal, segment in enumerate(volume.segments, 1)}
    names = {number: segment.name for number, segment in segments.items()}
    selected = [segments[number] for number in select_labels(volume.path, "segments", names, labels)]
    foreground = np.zeros(volume.shape[2::-1], bool)
    for layer in {segment.layer for segment in selected}:
        layer_values = np.array([segment.value for segment in selected if segment.layer == layer])
        foreground |= _match_values(volume.read_voxels(layer), layer_values)
    return foreground


def _read_labels(volume: VolumeFile, labels: tuple[str, ...], channel: int | None, channel_first: bool) -> np.ndarray:
    """Return the voxels of one channel that have the selected labels, as [slices, rows, columns] of bool."""
    channel_count = volume.shape[0 if channel_first else 3]
    if (channel is None and channel_count > 1) or (channel or 0) >= channel_count:
        raise InputError(f"{volume.path} has the channels 0 to {channel_count - 1}. Select one with mask_channel.")
    voxels = volume.read_voxels(channel or 0, channel_first)
    stored_values = _find_distinct_values(voxels)
    label_numbers = _decode_label_numbers(volume, stored_values)
    available = {int(number): "" for number in label_numbers if number}
    selected = select_labels(volume.path, "labels", available, labels, allow_missing=True)
    return _match_values(voxels, stored_values[np.isin(label_numbers, selected)])


def _find_distinct_values(voxels: np.ndarray) -> np.ndarray:
    """Return the sorted distinct values, without NaN, which some programs write as the background."""
    # A slice's first value is usually background, so excluding it avoids sorting most voxels.
    per_slice_values = [np.unique(plane[plane != plane.flat[0]]) for plane in voxels]
    values = np.unique(np.concatenate([*per_slice_values, voxels[:, 0, 0]]))
    return np.asarray(values[~np.isnan(values)])


def _decode_label_numbers(volume: VolumeFile, stored_values: np.ndarray) -> np.ndarray:
    """Return the label number of each stored value, allowing for the header's slope and intercept."""
    slope, intercept = volume.rescale
    is_integer_type = stored_values.dtype.kind != "f"
    rescaled = stored_values * slope + intercept
    rounded = np.rint(rescaled)
    quantization_error = 0.51 * abs(slope) if is_integer_type and abs(slope) < 0.5 else 0
    is_near_integers = np.allclose(rescaled, rounded, rtol=0, atol=max(quantization_error, 0.01))
    is_label_map = is_near_integers and len(set(rounded)) >= min(len(stored_values), 2)
    if is_integer_type and abs(slope) >= 1 and 0 in stored_values and not (is_label_map and 0 in rounded):
        return stored_values  # the scaling was copied from the scan's header
    if is_label_map or np.allclose(rescaled, 0, atol=1e-6):
        return np.asarray(rounded)
    if np.count_nonzero(rescaled) == 1:
        return np.asarray(rescaled != 0, int)
    raise InputError(f"{volume.path} contains fractions, so it isn't a label map. Threshold it first.")


def _match_values(voxels: np.ndarray, values: np.ndarray) -> np.ndarray:
    """Return `np.isin(voxels, values)`, computed per slice: one call would allocate several times the volume's size."""
    matches = np.empty(voxels.shape, bool)
    for index, plane in enumerate(voxels):
        matches[index] = np.isin(plane, values, kind="sort")
    return matches
