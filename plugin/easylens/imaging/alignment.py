"""The sparse mask type, label selection, and alignment of masks with a study's voxel grid."""

from itertools import product
from pathlib import Path

import numpy as np
from scipy import ndimage

from easylens.errors import InputError
from easylens.imaging.geometry import Geometry
from easylens.imaging.study import Study

Mask = dict[int, np.ndarray]
"""Slice index to [rows, columns] of bool. Empty slices are omitted, since a lesion is a small part of a scan."""

LABEL_SELECTION_HINT = "Select the lesions with mask_label or --mask-label, separated by |, or set it to all."
_MAX_LISTED_LABELS = 60


def to_sparse_mask(foreground: np.ndarray) -> Mask:
    """Return copies of the non-empty slices of `foreground`, which is [slices, rows, columns] of bool."""
    return {index: plane.copy() for index, plane in enumerate(foreground) if plane.any()}


def unite_masks(*masks: Mask) -> Mask:
    """Return the union of `masks`. It may share arrays with them."""
    union: Mask = {}
    for mask in masks:
        for index, plane in mask.items():
            union[index] = union[index] | plane if index in union else plane
    return union


def subtract_mask(mask: Mask, excluded: Mask) -> Mask:
    """Return the pixels of `mask` that aren't in `excluded`."""
    difference = {index: plane & ~excluded[index] if index in excluded else plane for index, plane in mask.items()}
    return {index: plane for index, plane in difference.items() if plane.any()}


def select_labels(
    path: Path, label_type: str, available: dict[int, str], labels: tuple[str, ...], *, allow_missing: bool = False
) -> list[int]:
    """Return the numbers of the requested labels of a mask file.

    Args:
        path: The mask file, for error messages.
        label_type: The format's term for its labels, such as "segments".
        available: The file's label names by number.
        labels: Normalized names or numbers, or ("all",). It may be empty if the file has at most one label.
        allow_missing: Accept a number that isn't in `available`.
    """
    if labels == ("all",) or (not labels and len(available) <= 1):
        return list(available)

    def find_matches(label: str) -> list[int]:
        if numbers := [number for number, name in available.items() if label == name.strip().casefold()]:
            return numbers
        return [int(label)] if label.isdecimal() and (allow_missing or int(label) in available) else []

    matches = [find_matches(label) for label in labels]
    if not matches or not all(matches):
        descriptions = [f"{number} {name}".strip() for number, name in available.items()]
        listing = format_truncated_list(descriptions, _MAX_LISTED_LABELS) or "none"
        raise InputError(f"{path} has the {label_type}: {listing}. {LABEL_SELECTION_HINT}")
    return [number for numbers in matches for number in numbers]


def format_truncated_list(items: list[str], max_count: int) -> str:
    """Return the first `max_count` items separated by commas, with an ellipsis if there are more."""
    return ", ".join([*items[:max_count], "..."] if len(items) > max_count else items)


def check_background(path: Path, foreground: np.ndarray) -> None:
    """Raise `InputError` if `foreground` includes every corner, which indicates an inverted mask."""
    corners = np.ix_(*[[0, -1]] * foreground.ndim)
    if foreground[corners].all():
        raise InputError(
            f"{path} is non-zero in every corner, so its background isn't zero. Set mask_label or --mask-label to the "
            "lesion's value, such as 0 for black on white, or to all."
        )


def align_2d_mask(path: Path, study: Study, foreground: np.ndarray) -> Mask:
    """Return [rows, columns] of bool as the mask of a single image of the same size."""
    if study.is_volume:
        raise InputError(f"{path} is a 2-D mask, but {study.path} has {len(study)} slices.")
    height, width = study.stored_plane_shape
    if foreground.shape != (height, width):
        raise InputError(
            f"The mask {path} is {foreground.shape[1]}x{foreground.shape[0]}, "
            f"but its image {study.path} is {width}x{height}."
        )
    return to_sparse_mask(reorient_stored_plane(study, foreground)[None])


def require_geometry(path: Path, study: Study) -> Geometry:
    """Return the geometry of `study`, or raise `InputError` naming the mask `path` that needs it."""
    if study.geometry is None:
        raise InputError(f"{path} is aligned by position, but {study.path} has no position. Use an image as the mask.")
    return study.geometry


def reorient_stored_plane(study: Study, plane: np.ndarray) -> np.ndarray:
    """Transform [rows, columns] from the stored orientation of `study` to its display orientation."""
    transform = study.axis_transform
    return plane if transform.changes_slice_axis else transform.apply(plane[None])[0]


def has_points_outside(geometry: Geometry, points: np.ndarray, *, exclude_gaps: bool) -> bool:
    """Return whether any of the [n, 3] LPS `points` is outside the scan or, with `exclude_gaps`, in a slice gap."""
    slice_indices, coordinates = geometry.locate_points(points)
    offsets_mm, pixels = coordinates[:, 0], coordinates[:, 1:]
    before_first = (slice_indices == 0) & (offsets_mm < 0)
    after_last = (slice_indices == geometry.shape[0] - 1) & (offsets_mm > 0)
    out_of_plane = (abs(offsets_mm) > 0.51 * geometry.spacing) & (before_first | after_last | exclude_gaps)
    return bool(out_of_plane.any() or (pixels < -1).any() or (pixels > geometry.shape[1:]).any())


def locate_mask_points(
    path: Path, study: Study, points: np.ndarray, *, exclude_gaps: bool
) -> tuple[np.ndarray, np.ndarray]:
    """Return the slice indices [n] and the (row, column) coordinates [n, 2] of the [n, 3] LPS `points`.

    Raises:
        InputError: If a point of the mask `path` is outside `study`.
    """
    geometry = require_geometry(path, study)
    if has_points_outside(geometry, points, exclude_gaps=exclude_gaps):
        raise InputError(
            f"{path} marks positions outside {study.path}. It belongs to another scan, its header has the wrong "
            "position, or the scan lacks slices."
        )
    slice_indices, coordinates = geometry.locate_points(points)
    return slice_indices, coordinates[:, 1:]


def resample_mask(
    path: Path, study: Study, foreground: np.ndarray, mask_geometry: Geometry, *, exclude_gaps: bool = False
) -> Mask:
    """Resample [slices, rows, columns] of bool from `mask_geometry` to the grid of `study`.

    Every foreground voxel sets at least one pixel, even if the mask's grid is much finer than the study's.
    """
    geometry = require_geometry(path, study)
    plane_shape = geometry.shape[1:]

    # Forward mapping: set each pixel that contains the center of a foreground voxel.
    forward_mask: Mask = {}
    for index, plane in to_sparse_mask(foreground).items():
        points = mask_geometry.origins[index] + np.argwhere(plane) @ mask_geometry.steps[1:]
        slice_indices, pixels = locate_mask_points(path, study, points, exclude_gaps=exclude_gaps)
        rows, columns = np.clip(np.rint(pixels).astype(int), 0, np.array(plane_shape) - 1).T
        for target_index in np.unique(slice_indices).tolist():
            on_target = slice_indices == target_index
            target_plane = forward_mask.setdefault(target_index, np.zeros(plane_shape, bool))
            target_plane[rows[on_target], columns[on_target]] = True

    position_to_mask = np.linalg.inv(mask_geometry.steps)
    study_to_mask = geometry.steps @ position_to_mask  # one voxel step of the study, in mask voxels
    rounded = np.rint(study_to_mask)
    has_same_steps = np.allclose(study_to_mask, rounded, atol=1e-3) and abs(rounded).sum() == 3
    if not forward_mask or (has_same_steps and (geometry.is_regular or not mask_geometry.is_regular)):
        return forward_mask

    # Inverse mapping: a coarser or rotated grid also covers the pixels between those centers.
    corner_voxels = np.array(list(product(*[(-0.5, size - 0.5) for size in mask_geometry.shape])))
    corner_depths = (mask_geometry.origins[0] + corner_voxels @ mask_geometry.steps) @ geometry.normal
    half_voxel_depth = 0.5 * abs(mask_geometry.steps @ geometry.normal).sum()
    min_depth = max(corner_depths.min(), geometry.depths[min(forward_mask)] - half_voxel_depth - geometry.spacing)
    max_depth = min(corner_depths.max(), geometry.depths[max(forward_mask)] + half_voxel_depth + geometry.spacing)
    inverse_mask: Mask = {}
    for index in np.flatnonzero((geometry.depths >= min_depth) & (geometry.depths <= max_depth)).tolist():
        offset = (geometry.origins[index] - mask_geometry.origins[0]) @ position_to_mask
        (plane,) = ndimage.affine_transform(
            foreground, study_to_mask.T, offset, (1, *plane_shape), order=0, mode="grid-constant"
        )
        if plane.any():
            inverse_mask[index] = plane
    return unite_masks(forward_mask, inverse_mask)
