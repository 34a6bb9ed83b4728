"""Series selection, and sorting of a series' frames into a volume."""

from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path

import numpy as np
from pydicom.pixels import apply_modality_lut, pixel_array

from easylens.errors import InputError
from easylens.imaging.dicom.series import Instance, compute_normal, read_dataset
from easylens.imaging.files import check_size, translate_read_errors
from easylens.imaging.geometry import Geometry

_MAX_REFERENCE_FRAMES = 3


def select_series(path: Path, instances: Iterable[Instance | None], series_number: str | None) -> list[Instance]:
    """Return the instances of the series `series_number` or, if that is None, of the only image series.

    Duplicates, localizers and screenshots are removed.
    """
    series_by_number = group_series(instances)
    if not series_by_number:
        raise InputError(f"{path} contains no DICOM scan.")
    if series_number is None:
        all_series = list(series_by_number.values())
        matches = [series for series in all_series if not series[0].is_auxiliary] or all_series
    else:
        matches = [series for number, series in series_by_number.items() if str(number) == str(series_number).strip()]
    if len(matches) != 1:
        listing = "; ".join(f"{number} ({_describe_series(series)})" for number, series in series_by_number.items())
        raise InputError(
            f"{path} contains the series {listing}. Select one by its number, with --series or the series column."
        )
    (selected,) = matches
    patient_ids = {instance.patient_id for instance in selected} - {""}
    if len(patient_ids) > 1:
        raise InputError(
            f"{path} has slices with {len(patient_ids)} different patient ids in one series. Separate them."
        )
    return _remove_reference_images(_remove_duplicates(selected))


def group_series(instances: Iterable[Instance | None]) -> dict[int, list[Instance]]:
    """Return each image series by the number that selects it."""
    return _number_series(_group_by_series(instances))


def _group_by_series(instances: Iterable[Instance | None]) -> list[list[Instance]]:
    """Group by series UID, and drop the auxiliary images of each series that has other images."""
    groups: dict[str, list[Instance]] = defaultdict(list)
    for instance in filter(None, instances):
        groups[instance.series_uid].append(instance)
    return [[instance for instance in group if not instance.is_auxiliary] or group for group in groups.values()]


def _number_series(all_series: list[list[Instance]]) -> dict[int, list[Instance]]:
    """Key each series by its SeriesNumber if all are present and distinct, otherwise by its ordinal from 1."""
    numbers = [series[0].series_number for series in all_series]
    if all(map(str.isdecimal, numbers)) and len(set(map(int, numbers))) == len(all_series):
        return dict(sorted(zip(map(int, numbers), all_series, strict=True)))
    return dict(enumerate(all_series, 1))


def _describe_series(series: list[Instance]) -> str:
    row_count, column_count = series[0].shape
    frame_count = sum(len(instance.planes) for instance in series)
    return f"{series[0].modality[:8]}, {column_count}x{row_count}x{frame_count}"


def _remove_duplicates(instances: list[Instance]) -> list[Instance]:
    """Remove instances that repeat another's position and values, whatever their UID."""
    by_position: dict[object, list[Instance]] = defaultdict(list)
    for instance in instances:
        plane = instance.planes[0]
        if plane is None:
            by_position[instance.uid or instance.path].append(instance)
        else:
            by_position[(plane.round(3) + 0.0).tobytes()].append(instance)  # -0.0 + 0.0 is 0.0
    distinct = []
    for first, *others in by_position.values():
        distinct.append(first)
        distinct += [other for other in others if not np.array_equal(_read_values(first), _read_values(other))]
    return distinct


def _read_values(instance: Instance) -> np.ndarray:
    with translate_read_errors(instance.path):
        dataset = instance.dataset or read_dataset(instance.path, include_pixels=True)
        return np.asarray(apply_modality_lut(pixel_array(dataset), dataset))


def _remove_reference_images(instances: list[Instance]) -> list[Instance]:
    """Remove a few images that aren't parallel to the rest: they are localizers that aren't marked as such."""
    planes = np.array([instance.planes[0] for instance in instances if instance.planes[0] is not None])
    if len(planes) < len(instances):
        return instances
    normals = compute_normal(planes)
    is_oblique = abs(normals @ np.median(normals, axis=0)) < 0.9
    oblique_frame_count = sum(len(instances[index].planes) for index in np.flatnonzero(is_oblique))
    if oblique_frame_count > min(_MAX_REFERENCE_FRAMES, len(instances) / 4):
        return instances
    return [instances[index] for index in np.flatnonzero(~is_oblique)]


def sort_frames(path: Path, instances: list[Instance], thickness_mm: float) -> tuple[np.ndarray, Geometry | None]:
    """Sort the frames of one series by position.

    Args:
        path: The source, for error messages.
        instances: The series.
        thickness_mm: The slice spacing to use if there is only one frame.

    Returns:
        The slice index of each frame, and the geometry of the sorted slices, which is None without positions.
    """
    frame_planes = [plane for instance in instances for plane in instance.planes]
    shape = (len(frame_planes), *instances[0].shape)
    check_size(path, *shape)
    if any(plane is None for plane in frame_planes):
        if len(instances) > 1:
            raise InputError(
                f"{path} contains {len(instances)} images with no positions to sort them by. Pass each file separately."
            )
        return np.arange(len(frame_planes)), None

    planes = np.array(frame_planes)
    has_one_shape = len({instance.shape for instance in instances}) == 1
    if not (has_one_shape and np.allclose(planes[:, 1:], planes[0, 1:], atol=2e-3)):
        raise InputError(f"The slices in {path} differ in size or orientation. Put each stack in its own directory.")
    normal = compute_normal(planes[0])
    order = np.argsort(planes[:, 0] @ normal)
    origins = planes[order, 0]
    displacements = np.diff(origins, axis=0)
    distances = displacements @ normal
    if (distances < 1e-3).any():
        raise InputError(
            f"{path} has several slices at one position, as with phases or echoes. Put each in its own directory."
        )

    is_evenly_spaced = not len(distances) or np.ptp(distances) < 0.05 * distances.mean()  # headers are rounded
    acquisitions = np.array([instance.acquisition for instance in instances for _ in instance.planes])[order]
    # MR acquires the odd and the even slices of one stack separately, and may number them as two acquisitions.
    if _are_interleaved(acquisitions, distances) and not (is_evenly_spaced and instances[0].modality == "MR"):
        raise InputError(
            f"{path} has several acquisitions of one region, as with phases. Put each in its own directory."
        )

    if not len(distances):
        slice_step = normal * thickness_mm
    elif is_evenly_spaced:
        slice_step = displacements.mean(axis=0)
    else:
        median_index = np.argsort(distances)[(len(distances) - 1) // 2]
        slice_step = displacements[median_index]
    return np.argsort(order), Geometry(origins, np.vstack([slice_step, planes[0, 1:]]), shape)


def _are_interleaved(acquisitions: np.ndarray, distances: np.ndarray) -> bool:
    """Return whether sorted slices alternate between acquisitions, by their numbers or by alternating distances."""
    transition_count = (acquisitions[1:] != acquisitions[:-1]).sum()
    if transition_count >= 2 * len(set(acquisitions)):
        return True
    if len(distances) < 5:
        return False
    shorter, longer = sorted((distances[::2], distances[1::2]), key=np.mean)
    return bool(longer.min() > 1.3 * shorter.max())
