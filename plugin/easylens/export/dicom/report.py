"""Findings as a TID 1500 measurement report, with one measurement group for each."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from highdicom import sr
from highdicom.seg import Segmentation
from pydicom import Dataset
from pydicom.sr.codedict import codes
from pydicom.sr.coding import Code
from pydicom.uid import Comprehensive3DSRStorage, generate_uid

from easylens.export.contents import build_result_statement, format_label, get_score
from easylens.export.dicom.identity import PRODUCT_NAME, DicomIdentity, deduplicate_instances
from easylens.export.dicom.segmentation import build_segment_references
from easylens.imaging.study import Study
from easylens.measurement.intensity import get_intensity_unit
from easylens.results.lesion_changes import LesionChange
from easylens.results.study_findings import StudyFinding
from easylens.results.study_scan import StudyScan

# DICOM reserves the coding schemes that start with 99 for private codes.
_SCORE = Code("score", "99EASYLENS", "Detection score")
_FALSE_POSITIVE_RATE = Code("false-findings", "99EASYLENS", "Expected false findings per study at this score")
_FINDING_COUNT = Code("finding-count", "99EASYLENS", "Number of listed findings")
_CHANGE = Code("change", "99EASYLENS", "Change since the prior study")
_PIXEL_VALUE = Code("pixel-value", "99EASYLENS", "Pixel value")
_HOUNSFIELD_UNIT = Code("[hnsf'U]", "UCUM", "Hounsfield unit")
_ARBITRARY_UNIT = Code("[arb'U]", "UCUM", "arbitrary unit")
_QUALITATIVE_EVALUATIONS = Code("C0034375", "UMLS", "Qualitative Evaluations")
_BODY_STRUCTURE = Code("123037004", "SCT", "Body structure")
_LATERALITIES = {"left": codes.SCT.Left, "right": codes.SCT.Right}


def build_report(result: StudyScan, identity: DicomIdentity, segmentation: Segmentation | None) -> Dataset:
    """Return the SR of `result`. `segmentation` has a segment for each finding, and is None without findings."""
    device = sr.DeviceObserverIdentifyingAttributes(generate_uid(entropy_srcs=[PRODUCT_NAME]), name=PRODUCT_NAME)
    items = [
        *sr.LanguageOfContentItemAndDescendants(sr.CodedConcept("en", "RFC5646", "English")),
        *sr.ObserverContext(codes.DCM.Device, device),
        sr.CodeContentItem(codes.DCM.ProcedureReported, codes.SCT.ImagingProcedure, "HAS CONCEPT MOD"),
    ]
    segments = [] if segmentation is None else build_segment_references(segmentation)
    groups = [
        _build_measurement_group(result, rank, finding, segment, identity)
        for rank, (finding, segment) in enumerate(zip(result.findings, segments, strict=True), 1)
    ] or [_build_no_findings_group(identity)]
    summary = sr.TextContentItem(codes.DCM.Summary, build_result_statement(result), "CONTAINS")
    for group in groups:  # dcmqi reads nothing outside the measurement groups
        group.ContentSequence.append(summary)
    items.append(_build_container(codes.DCM.ImagingMeasurements, groups))
    items.append(_build_container(_QUALITATIVE_EVALUATIONS, [summary]))
    root = sr.ContainerContentItem(codes.DCM.ImagingMeasurementReport, template_id="1500")
    root.ContentSequence = sr.ContentSequence(items)

    source_images = [
        identity.build_placeholder_image(instance.sop_class, instance.uid)
        for instance in deduplicate_instances(result.study.stored_instances)
    ]
    evidence = source_images if segmentation is None else [*source_images, segmentation]
    report = sr.Comprehensive3DSR(
        evidence,
        root,
        is_complete=True,
        previous_versions=_build_predecessors(identity),
        **identity.build_instance_arguments("SR"),
    )
    identity.copy_study_attributes(report)
    return report


def _build_predecessors(identity: DicomIdentity) -> list[Dataset] | None:
    """Return a placeholder of the SR that this one supersedes, for PredecessorDocumentsSequence."""
    if (reference := identity.revision.predecessor) is None:
        return None
    predecessor = identity.build_placeholder_image(Comprehensive3DSRStorage, reference.instance_uid)
    predecessor.SeriesInstanceUID = reference.series_uid
    return [predecessor]


def _build_no_findings_group(identity: DicomIdentity) -> Dataset:
    """Return a TID 1501 group with a count of 0, since viewers fail on a report that has no measurement."""
    (group,) = sr.MeasurementsAndQualitativeEvaluations(
        sr.TrackingIdentifier(identity.revision.derive_uid("study"), "No finding is listed"),
        algorithm_id=sr.AlgorithmIdentification(PRODUCT_NAME, identity.algorithm_version),
        measurements=[sr.Measurement(_FINDING_COUNT, 0, codes.UCUM.NoUnits)],
    )
    return group


def _build_container(name: Code, items: Sequence[Any]) -> sr.ContentItem:
    container = sr.ContainerContentItem(name, relationship_type="CONTAINS")
    container.ContentSequence = sr.ContentSequence(items)
    return container


def _build_measurement_group(
    result: StudyScan, rank: int, finding: StudyFinding, segment: sr.ReferencedSegment, identity: DicomIdentity
) -> Dataset:
    """Return a TID 1411 group. The organ is unknown, so the laterality modifies a generic body structure."""
    (group,) = sr.VolumetricROIMeasurementsAndQualitativeEvaluations(
        sr.TrackingIdentifier(identity.derive_tracking_uid(rank, finding), format_label(rank, finding)),
        referenced_segment=segment,
        finding_category=codes.SCT.MorphologicallyAbnormalStructure,
        finding_type=codes.SCT.Lesion,
        finding_sites=[sr.FindingSite(_BODY_STRUCTURE, _LATERALITIES[finding.side])] if finding.side else None,
        algorithm_id=sr.AlgorithmIdentification(PRODUCT_NAME, identity.algorithm_version),
        measurements=list(_iterate_measurements(result.study, finding)),
        qualitative_evaluations=_build_change_evaluations(result.get_change(finding)),
    )
    if finding.position_mm is not None:
        center = np.array([finding.position_mm])
        point = sr.Scoord3DContentItem(codes.DCM.Center, "POINT", center, identity.frame_of_reference, None, "CONTAINS")
        group.ContentSequence.append(point)
    return group


def _build_change_evaluations(lesion: LesionChange | None) -> list[sr.QualitativeEvaluation] | None:
    if lesion is None:
        return None
    return [sr.QualitativeEvaluation(_CHANGE, Code(lesion.change, "99EASYLENS", lesion.change.replace("_", " ")))]


def _iterate_measurements(study: Study, finding: StudyFinding) -> Iterator[sr.Measurement]:
    """Yield last those that a reader's lesion lacks, since 3D Slicer assigns values to table columns by order."""
    is_hounsfield = get_intensity_unit(study) == "HU"
    intensity_name = codes.DCM.AttenuationCoefficient if is_hounsfield else _PIXEL_VALUE
    intensity_unit = _HOUNSFIELD_UNIT if is_hounsfield else _ARBITRARY_UNIT
    for name, value, unit in (
        (codes.SCT.Diameter, finding.diameter_mm, codes.UCUM.Millimeter),
        (codes.SCT.LongAxis, finding.diameter_mm, codes.UCUM.Millimeter),
        (codes.SCT.ShortAxis, finding.short_axis_mm, codes.UCUM.Millimeter),
        (codes.SCT.Volume, finding.volume_mm3, codes.UCUM.CubicMillimeter),
        (intensity_name, finding.mean_intensity, intensity_unit),
        (_SCORE, get_score(finding), codes.UCUM.NoUnits),
        (_FALSE_POSITIVE_RATE, finding.false_findings, codes.UCUM.NoUnits),
    ):
        if value is not None:
            derivation = codes.SCT.Mean if name is intensity_name else None
            yield sr.Measurement(name, float(f"{value:.8g}"), unit, derivation=derivation)
