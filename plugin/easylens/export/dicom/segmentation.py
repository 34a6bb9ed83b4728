"""Findings as a binary DICOM SEG on the pixel grid of the source frames."""

from collections import defaultdict
from collections.abc import Sequence

import numpy as np
from highdicom import AlgorithmIdentificationSequence
from highdicom.color import CIELabColor
from highdicom.seg import Segmentation, SegmentDescription
from highdicom.sr import ReferencedSegment, SourceImageForSegmentation
from pydicom import Dataset
from pydicom.sr.codedict import codes
from pydicom.uid import CTImageStorage, SecondaryCaptureImageStorage
from pydicom.valuerep import format_number_as_ds

from easylens.export.contents import RESEARCH_NOTICE, build_label_map, format_label, get_score, split_into_layers
from easylens.export.dicom.identity import PRODUCT_NAME, DicomIdentity, deduplicate_instances
from easylens.imaging.dicom.series import get_decimal, get_frame_count, get_functional_group
from easylens.imaging.geometry import Geometry
from easylens.imaging.study import InstanceRef, Study
from easylens.results.lesion_mask import LesionMask
from easylens.results.study_findings import StudyFinding

# sRGB. The segments cycle through them.
_SEGMENT_COLORS = ((255, 77, 77), (46, 200, 255), (255, 200, 40), (92, 220, 92), (200, 130, 255), (255, 140, 200))


def build_segmentation(study: Study, findings: Sequence[StudyFinding], identity: DicomIdentity) -> Segmentation:
    """Return one SEG, whose segment numbers are the ranks of `findings`. Segments may overlap.

    3D Slicer pairs an SR's measurement groups with the segments of a single SEG, by order.
    """
    slice_indices, pixels = _build_segment_pixels(study, findings)
    # highdicom accepts at most one multi-frame instance, so each frame is passed as a single-frame placeholder.
    placeholders = [_build_placeholder_frame(study, identity, index, pixels.shape[1:3]) for index in slice_indices]
    segmentation = Segmentation(
        placeholders,
        pixels,
        "BINARY",
        _describe_segments(findings, identity),
        content_label="RESEARCH",
        content_description=RESEARCH_NOTICE,
        **identity.build_instance_arguments("SEG"),
    )
    frames_by_placeholder_uid = {
        placeholder.SOPInstanceUID: study.stored_instances[index]
        for placeholder, index in zip(placeholders, slice_indices, strict=True)
    }
    is_multi_frame = get_frame_count(identity.header) > 1
    _replace_placeholders(segmentation, frames_by_placeholder_uid, study, is_multi_frame)
    if study.stored_geometry is None:
        segmentation.PatientOrientation = identity.header.get("PatientOrientation")
    else:
        _set_slice_spacing(segmentation, study.stored_geometry, slice_indices)
    identity.copy_study_attributes(segmentation)
    return segmentation


def build_segment_references(segmentation: Segmentation) -> list[ReferencedSegment]:
    """Return an SR reference to each segment, in order, with the source frames that the segment lies on."""
    # Segment number -> (SOP class UID, SOP instance UID) -> frame numbers, which are empty for a single-frame source.
    sources_by_segment: dict[int, dict[tuple[str, str], list[int]]] = defaultdict(dict)
    for frame_index in range(segmentation.NumberOfFrames):
        segment = get_functional_group(segmentation, frame_index, "SegmentIdentificationSequence")
        source = get_functional_group(segmentation, frame_index, "DerivationImageSequence").SourceImageSequence[0]
        source_uids = source.ReferencedSOPClassUID, source.ReferencedSOPInstanceUID
        frame_numbers = sources_by_segment[segment.ReferencedSegmentNumber].setdefault(source_uids, [])
        if "ReferencedFrameNumber" in source:
            frame_numbers.append(source.ReferencedFrameNumber)
    return [
        ReferencedSegment(
            segmentation.SOPClassUID,
            segmentation.SOPInstanceUID,
            segment_number,
            source_images=[SourceImageForSegmentation(*uids, numbers or None) for uids, numbers in sources.items()],
        )
        for segment_number, sources in sorted(sources_by_segment.items())
    ]


def _build_segment_pixels(study: Study, findings: Sequence[StudyFinding]) -> tuple[list[int], np.ndarray]:
    """Return the stored indices of the slices that have a finding, and highdicom's pixel array for those slices.

    The array is a label map of [frames, rows, columns], or [frames, rows, columns, segments] if any findings overlap.
    """
    layers = split_into_layers(findings)
    if len(layers) == 1:
        label_map = build_label_map(study, layers[0])
        slice_indices = np.flatnonzero(label_map.any((1, 2)))
        return slice_indices.tolist(), label_map[slice_indices]

    segment_voxels = [_list_stored_voxels(study, finding) for finding in findings]
    slice_indices = np.unique(np.concatenate([slices for slices, _, _ in segment_voxels]))
    plane_shape = np.array((len(study), *study.size[::-1]))[np.argsort(study.axis_transform.order)][1:]
    # Zero pages that are never written use no memory, so each segment is contiguous.
    pixels = np.zeros((len(findings), len(slice_indices), *plane_shape), np.uint8)
    for segment, (slices, rows, columns) in zip(pixels, segment_voxels, strict=True):
        segment[np.searchsorted(slice_indices, slices), rows, columns] = 1
    return slice_indices.tolist(), np.moveaxis(pixels, 0, -1)


def _list_stored_voxels(study: Study, finding: StudyFinding) -> np.ndarray:
    """Return [3, n]: the stored slice, row and column of each voxel of the finding's mask."""
    mask, transform = LesionMask.from_planes(finding.region), study.axis_transform
    voxels = (np.argwhere(mask.voxels) + mask.origin).T
    shape = (len(study), *study.size[::-1])
    for axis in transform.flips:
        voxels[axis] = shape[axis] - 1 - voxels[axis]
    return np.asarray(voxels[np.argsort(transform.order)])


def _describe_segments(findings: Sequence[StudyFinding], identity: DicomIdentity) -> list[SegmentDescription]:
    algorithm = AlgorithmIdentificationSequence(
        PRODUCT_NAME, codes.DCM.ArtificialIntelligence, identity.algorithm_version
    )
    return [
        SegmentDescription(
            rank,
            format_label(rank, finding),
            segmented_property_category=codes.SCT.MorphologicallyAbnormalStructure,
            segmented_property_type=codes.SCT.Lesion,
            algorithm_type="SEMIAUTOMATIC" if get_score(finding) is None else "AUTOMATIC",
            algorithm_identification=algorithm,
            tracking_id=format_label(rank, finding),
            tracking_uid=identity.derive_tracking_uid(rank, finding),
            display_color=CIELabColor.from_rgb(*_SEGMENT_COLORS[(rank - 1) % len(_SEGMENT_COLORS)]),
        )
        for rank, finding in enumerate(findings, 1)
    ]


def _build_placeholder_frame(
    study: Study, identity: DicomIdentity, slice_index: int, shape: tuple[int, ...]
) -> Dataset:
    """Return the slice at `slice_index`, in stored order, as a single-frame image without pixels."""
    geometry = study.stored_geometry
    sop_class_uid = CTImageStorage if geometry else SecondaryCaptureImageStorage
    image = identity.build_placeholder_image(sop_class_uid, f"1.{slice_index}")
    image.Rows, image.Columns = shape
    image.LossyImageCompression = identity.header.get("LossyImageCompression") or "00"
    if geometry is not None:
        pixel_spacing = np.linalg.norm(geometry.steps[1:], axis=1)  # between rows, and between columns
        direction_cosines = (geometry.steps[1:] / pixel_spacing[:, None])[::-1]
        pixel_measures = get_functional_group(identity.header, 0, "PixelMeasuresSequence")
        thickness = abs(get_decimal(pixel_measures, "SliceThickness")) or geometry.spacing
        image.FrameOfReferenceUID = identity.frame_of_reference
        image.ImagePositionPatient = list(map(_format_decimal, geometry.origins[slice_index]))
        image.ImageOrientationPatient = list(map(_format_decimal, direction_cosines.ravel()))
        image.PixelSpacing = list(map(_format_decimal, pixel_spacing))
        image.SliceThickness = _format_decimal(thickness)
    return image


def _format_decimal(value: float) -> str:
    return format_number_as_ds(round(float(value), 8))


def _replace_placeholders(
    segmentation: Dataset, frames_by_placeholder_uid: dict[str, InstanceRef], study: Study, is_multi_frame: bool
) -> None:
    """Replace each reference to a placeholder image with one to the source instance."""
    for frame_groups in segmentation.PerFrameFunctionalGroupsSequence:
        sources = frame_groups.DerivationImageSequence[0].SourceImageSequence
        frame = frames_by_placeholder_uid[sources[0].ReferencedSOPInstanceUID]
        sources[0] = _build_reference(frame, template=sources[0])
        if is_multi_frame:
            sources[0].ReferencedFrameNumber = frame.frame + 1
    instances = deduplicate_instances(study.stored_instances)
    segmentation.SourceImageSequence = list(map(_build_reference, instances))
    segmentation.ReferencedSeriesSequence[0].ReferencedInstanceSequence = list(map(_build_reference, instances))


def _build_reference(instance: InstanceRef, template: Dataset | None = None) -> Dataset:
    reference = Dataset()
    reference.update(template or {})
    reference.add_new("ReferencedSOPClassUID", "UI", instance.sop_class)
    reference.add_new("ReferencedSOPInstanceUID", "UI", instance.uid)
    return reference


def _set_slice_spacing(segmentation: Dataset, geometry: Geometry, slice_indices: Sequence[int]) -> None:
    """Set SpacingBetweenSlices, the grid on which viewers place the frames. Without it, they use the slice thickness.

    For uneven slices it is the finest spacing around the segments, averaged so that rounding doesn't accumulate.
    """
    spacing = geometry.spacing
    if not geometry.is_regular:
        distances = np.diff(geometry.depths[max(slice_indices[0] - 1, 0) : slice_indices[-1] + 2])
        spacing = distances.sum() / np.rint(distances / min(distances.min(), spacing)).sum()
    pixel_measures = segmentation.SharedFunctionalGroupsSequence[0].PixelMeasuresSequence[0]
    pixel_measures.SpacingBetweenSlices = _format_decimal(spacing)
