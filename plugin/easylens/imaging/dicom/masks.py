"""Readers for DICOM-SEG, RTSTRUCT, and masks stored as plain DICOM images."""

import math
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from matplotlib.path import Path as Polygon
from pydicom import Dataset

from easylens.errors import InputError
from easylens.imaging.alignment import (
    Mask,
    align_2d_mask,
    locate_mask_points,
    require_geometry,
    resample_mask,
    select_labels,
    to_sparse_mask,
    unite_masks,
)
from easylens.imaging.dicom.pixels import iterate_frames
from easylens.imaging.dicom.series import (
    compute_normal,
    get_decimal,
    get_frame_count,
    get_frame_plane,
    get_functional_group,
    get_identifier,
    read_dataset,
)
from easylens.imaging.files import check_size
from easylens.imaging.geometry import Geometry
from easylens.imaging.raster_masks import extract_foreground
from easylens.imaging.study import Study


def read_dicom_mask(path: Path, study: Study, labels: tuple[str, ...]) -> Mask:
    """Read a DICOM mask, aligned with `study`. The arguments are those of `read_mask`."""
    dataset = read_dataset(path, include_pixels=False)
    match dataset.get("Modality"):
        case "SEG":
            return _read_segmentation(path, dataset, study, labels)
        case "RTSTRUCT":
            return _read_rtstruct(path, dataset, study, labels)
    if "Rows" not in dataset or get_frame_count(dataset) > 1:
        raise InputError(f"{path} is neither a SEG, an RTSTRUCT nor a single image.")
    check_size(path, 1, dataset.Rows, dataset.Columns)
    values = np.atleast_3d(next(iterate_frames(path, dataset)))
    return align_2d_mask(path, study, extract_foreground(path, values, labels, is_lossy=False))


def _collect_uids(items: list[Dataset], keyword: str) -> set[str]:
    """Return the non-empty values of the attribute `keyword` in `items`."""
    return {get_identifier(item, keyword) for item in items} - {""}


def _flatten_sequences(items: list[Dataset], keyword: str) -> list[Dataset]:
    """Concatenate the sequence `keyword` of all `items`."""
    return [child for item in items for child in item.get(keyword) or []]


def _check_references(
    path: Path, study: Study, frame_of_reference_uids: set[str], series_items: list[Dataset], image_items: list[Dataset]
) -> None:
    """Raise `InputError` if the mask references another scan than `study`.

    Image and series references take precedence, since some programs generate a new FrameOfReferenceUID.
    """
    referenced_images = _collect_uids(image_items, "ReferencedSOPInstanceUID")
    if referenced_images & {instance.uid for instance in study.stored_instances}:
        return
    referenced_series = _collect_uids(series_items, "SeriesInstanceUID")
    study_series = {instance.series for instance in study.stored_instances} - {""}
    matching_series = referenced_series & study_series
    if referenced_series and study_series and not matching_series:
        raise InputError(f"{path} was drawn on another scan than {study.path}: its SeriesInstanceUID differs.")
    if matching_series and not referenced_images:
        return
    if frame_of_reference_uids and study.frame_of_reference not in {"", *frame_of_reference_uids}:
        raise InputError(f"{path} was drawn on another scan than {study.path}: its FrameOfReferenceUID differs.")


def _read_segmentation(path: Path, dataset: Dataset, study: Study, labels: tuple[str, ...]) -> Mask:
    series_items = _flatten_sequences([dataset], "ReferencedSeriesSequence")
    image_items = _flatten_sequences(series_items, "ReferencedInstanceSequence")
    _check_references(path, study, _collect_uids([dataset], "FrameOfReferenceUID"), series_items, image_items)
    check_size(path, 1, dataset.Rows, dataset.Columns)

    names = {int(item.SegmentNumber): str(item.get("SegmentLabel", "")) for item in dataset.SegmentSequence}
    names.pop(0, None)  # a label map's background
    selected_numbers = select_labels(path, "segments", names, labels)
    planes = [get_frame_plane(dataset, index) for index in range(get_frame_count(dataset))]
    thickness_mm = _compute_frame_thickness(dataset, planes) or (study.slice_spacing_mm or 1.0) / 100
    threshold = _compute_fractional_threshold(path, dataset) if dataset.SegmentationType == "FRACTIONAL" else 0

    mask: Mask = {}
    for index, (frame, plane) in enumerate(zip(_iterate_segmentation_frames(path, dataset), planes, strict=True)):
        if dataset.SegmentationType == "LABELMAP":
            foreground = np.isin(frame, selected_numbers)
        else:
            segment = get_functional_group(dataset, index, "SegmentIdentificationSequence")
            if segment.ReferencedSegmentNumber not in selected_numbers:
                continue
            foreground = frame > threshold
        if plane is None or study.geometry is None:
            derivation = get_functional_group(dataset, index, "DerivationImageSequence")
            mask = unite_masks(mask, _align_with_source_image(path, study, derivation, foreground))
        elif foreground.any():
            steps = np.vstack([compute_normal(plane) * thickness_mm, plane[1:]])
            frame_geometry = Geometry(plane[:1], steps, (1, *foreground.shape))
            mask = unite_masks(mask, resample_mask(path, study, foreground[None], frame_geometry, exclude_gaps=True))

    if not mask and study.geometry:  # an empty SEG means lesion-free only if its frames are inside this scan
        center_weights = [1, dataset.Rows / 2, dataset.Columns / 2]
        frame_centers = np.reshape([center_weights @ plane for plane in planes if plane is not None], (-1, 3))
        locate_mask_points(path, study, frame_centers, exclude_gaps=False)
    return mask


def _iterate_segmentation_frames(path: Path, header: Dataset) -> Iterator[np.ndarray]:
    """Yield each frame as [rows, columns]."""
    if header.BitsAllocated != 1 or header.file_meta.TransferSyntaxUID.is_compressed:
        yield from iterate_frames(path, header)
        return
    packed = np.frombuffer(read_dataset(path, include_pixels=True).PixelData, np.uint8)
    frame_count, pixel_count = get_frame_count(header), header.Rows * header.Columns
    stride_bits = _infer_frame_stride(path, len(packed), frame_count, pixel_count)
    for index in range(frame_count):
        byte_offset, bit_offset = divmod(index * stride_bits, 8)
        bits = np.unpackbits(packed[byte_offset : byte_offset + pixel_count // 8 + 2], bitorder="little")
        yield bits[bit_offset : bit_offset + pixel_count].reshape(header.Rows, header.Columns)


def _infer_frame_stride(path: Path, byte_count: int, frame_count: int, pixel_count: int) -> int:
    """Return the bits per 1-bit frame. The standard packs frames without padding, but some programs align them."""
    for alignment_bits in (1, 8, 16):
        stride_bits = math.ceil(pixel_count / alignment_bits) * alignment_bits
        if 0 <= byte_count - math.ceil(frame_count * stride_bits / 8) <= 1:  # DICOM pads values to an even length
            return stride_bits
    if pixel_count % 8 or byte_count < frame_count * pixel_count // 8:
        raise InputError(
            f"{path} is damaged: its pixel data length of {byte_count} bytes doesn't match its {frame_count} frames."
        )
    return pixel_count


def _compute_fractional_threshold(path: Path, dataset: Dataset) -> float:
    """Return half of MaximumFractionalValue, or 0 if the SEG contains only zeros and ones."""
    peak = max(int(frame.max()) for frame in iterate_frames(path, dataset))
    half_maximum = float(dataset.get("MaximumFractionalValue") or 1) / 2
    if 1 < peak <= half_maximum:
        raise InputError(f"{path} has fractions, but none above half of its maximum. Threshold it, or omit it.")
    return half_maximum if peak > 1 else 0


def _compute_frame_thickness(dataset: Dataset, planes: list[np.ndarray | None]) -> float:
    """Return SpacingBetweenSlices (0 if absent), or the smallest distance between frames if that is less."""
    depths = np.unique([round(plane[0] @ compute_normal(plane), 2) for plane in planes if plane is not None])
    pixel_measures = get_functional_group(dataset, 0, "PixelMeasuresSequence")
    declared_spacing = abs(get_decimal(pixel_measures, "SpacingBetweenSlices"))
    return float(np.diff(depths).min(initial=declared_spacing))


def _align_with_source_image(path: Path, study: Study, derivation: Dataset, foreground: np.ndarray) -> Mask:
    """Align a frame that has no position, as for a radiograph, pixel for pixel with the image that it references."""
    source_uids = _collect_uids(derivation.get("SourceImageSequence", []), "ReferencedSOPInstanceUID")
    references_study = any(instance.uid in source_uids for instance in study.stored_instances)
    if study.geometry or study.is_volume or not references_study or foreground.shape[::-1] != study.size:
        raise InputError(f"{path} can't be aligned with {study.path}: they share neither positions nor a source image.")
    return to_sparse_mask(foreground[None])


def _read_rtstruct(path: Path, dataset: Dataset, study: Study, labels: tuple[str, ...]) -> Mask:
    frame_items = _flatten_sequences([dataset], "ReferencedFrameOfReferenceSequence")
    study_items = _flatten_sequences(frame_items, "RTReferencedStudySequence")
    series_items = _flatten_sequences(study_items, "RTReferencedSeriesSequence")
    default_frame_uids = _collect_uids(frame_items, "FrameOfReferenceUID")
    rois = {int(item.ROINumber): item for item in dataset.StructureSetROISequence}
    names = {number: str(roi.get("ROIName", "")) for number, roi in rois.items()}
    contours = {int(item.ReferencedROINumber): item.get("ContourSequence", []) for item in dataset.ROIContourSequence}

    masks = []
    for number in select_labels(path, "structures", names, labels):
        closed_contours = [item for item in contours.get(number, []) if item.ContourGeometricType.startswith("CLOSED")]
        frame_uids = _collect_uids([rois[number]], "ReferencedFrameOfReferenceUID") or default_frame_uids
        image_items = _flatten_sequences(closed_contours + series_items, "ContourImageSequence")
        _check_references(path, study, frame_uids, series_items, image_items)
        polygons = [np.array(item.ContourData, float).reshape(-1, 3) for item in closed_contours]
        masks.append(_rasterize_contours(path, study, polygons))
    if not any(masks):
        raise InputError(f"{path} has no closed contour for the selected structures.")
    return unite_masks(*masks)


def _rasterize_contours(path: Path, study: Study, contours: list[np.ndarray]) -> Mask:
    """Fill contours, each [n, 3] in LPS millimetres, by the even-odd rule, so that an inner contour is a hole.

    A contour whose vertices are pixel centers was traced from a mask's boundary pixels, so those are included.
    """
    geometry = require_geometry(path, study)
    plane_shape = geometry.shape[1:]
    max_pixel = np.array(plane_shape) - 1
    interiors: dict[tuple[int, float], np.ndarray] = {}  # by slice index and contour depth
    boundaries: Mask = {}
    for points in contours:
        slice_indices, vertices = locate_mask_points(path, study, points, exclude_gaps=True)
        if np.ptp(slice_indices):
            raise InputError(f"{path} has contours that cross the slices of {study.path}.")
        slice_index = int(slice_indices[0])
        low, high = np.clip(np.rint([vertices.min(0), vertices.max(0)]), 0, max_pixel).astype(int)
        box_pixels = np.mgrid[low[0] : high[0] + 1, low[1] : high[1] + 1].reshape(2, -1).T
        interior = box_pixels[Polygon(vertices).contains_points(box_pixels)]
        if abs(vertices - np.rint(vertices)).max() < 0.02:
            boundary = np.clip(_find_boundary_pixels(np.rint(vertices).astype(int)), 0, max_pixel)
            boundaries.setdefault(slice_index, np.zeros(plane_shape, bool))[tuple(boundary.T)] = True
        elif not len(interior):  # the contour is smaller than a pixel
            interior = (low + high)[None] // 2
        depth = round(float(points.mean(0) @ geometry.normal), 1)
        interiors.setdefault((slice_index, depth), np.zeros(plane_shape, bool))[tuple(interior.T)] ^= True
    return unite_masks(boundaries, *({index: plane} for (index, _), plane in interiors.items() if plane.any()))


def _find_boundary_pixels(vertices: np.ndarray) -> np.ndarray:
    """Return [n, 2]: the integer points that lie exactly on the closed polygon with the integer `vertices`."""
    pixels = [vertices]
    edges = np.roll(vertices, -1, axis=0) - vertices
    for vertex, edge in zip(vertices, edges, strict=True):
        if (step_count := math.gcd(*edge)) > 1:
            pixels.append(vertex + np.arange(1, step_count)[:, None] * (edge // step_count))
    return np.concatenate(pixels)
