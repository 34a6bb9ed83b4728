"""The `studies` task: whole studies, scanned as `scan` does and matched against their reference lesions."""

from collections.abc import Callable, Collection, Sequence
from itertools import product
from typing import Any, NamedTuple

import numpy as np

from easylens.backbones.encoder import Encoder
from easylens.imaging import Study
from easylens.imaging.alignment import unite_masks
from easylens.journal import Journal
from easylens.measurement.components import find_lesion_components
from easylens.measurement.drawn_shapes import find_outlined_lesions
from easylens.measurement.lesions import compute_volume
from easylens.measurement.matching import match_lesions
from easylens.progress import Progress
from easylens.results.lesion_mask import LesionMask
from easylens.results.study_findings import StudyFinding
from easylens.results.study_scan import StudyScan
from easylens.studies import scan_study
from easylens.user_cache import compute_cache_key
from easylens_evaluation.arms import Arm
from easylens_evaluation.images import get_patient_key
from easylens_evaluation.metrics.froc import MatchedLesion, MatchedStudy, compute_study_metrics
from easylens_indexer.cases import Case
from easylens_indexer.cases.labels import Labels
from easylens_indexer.features.crops import is_volume, is_whole_study

CANDIDATE_COUNT = 160


class ReferenceLesion(NamedTuple):
    """An annotated lesion."""

    name: str  # empty if a detection of any name may match
    center_mm: np.ndarray  # LPS
    diameter_mm: float
    hit_radius_mm: float
    outline: LesionMask | None  # None for a point, a sphere or a box


def evaluate_studies(
    cases: Sequence[Case],
    banks: Sequence[Arm],
    get_encoder: Callable[[], Encoder],
    model_identity: str,
    journal: Journal,
    progress: Progress,
) -> dict[str, Any]:
    """Return the metrics of each bank, and of its 2-D detection alone if it also has 3-D detection.

    Args:
        cases: Those that aren't volumes are skipped.
        banks: From `arms.pinned`.
        get_encoder: Returns the model's first vision blocks. Called only for a study that the journal lacks.
        model_identity: Distinguishes this model's journal entries from another model's.
        journal: Stores each study's result.
        progress: Called with the number of completed studies.
    """
    volumes = [case for case in cases if is_volume(case)]
    arms = list(banks)
    for bank in banks:
        if bank.settings.second_look and bank.steps.volume_detector.models:
            arms.append(bank.override_settings(f"{bank.name}, first stage alone", {"second_look": False}))

    studies_by_arm: dict[str, list[MatchedStudy]] = {}
    for completed_count, (arm, case) in enumerate(product(arms, volumes), 1):
        key = compute_cache_key(model_identity, case.id, case.labels_hash, case.read_for, arm.identity, "study masks")
        if key not in journal:
            study, labels = case.load()
            result = scan_study(arm.lens, study, get_encoder(), candidates=CANDIDATE_COUNT)
            journal.update({key: match_study(result, case, labels, arm.snapshot.description.findings)})
        lesion_rows, *study_fields = journal[key]
        lesions = [MatchedLesion(*row) for row in lesion_rows]
        studies_by_arm.setdefault(arm.name, []).append(MatchedStudy(lesions, *study_fields))
        progress("Scanning studies", completed_count, len(arms) * len(volumes))

    patients = [get_patient_key(case) for case in volumes]
    return {
        "studies": len(volumes),
        "arms": {name: compute_study_metrics(studies, patients) for name, studies in studies_by_arm.items()},
    }


def match_study(result: StudyScan, case: Case, labels: Labels, bank_findings: Collection[str]) -> MatchedStudy:
    """Match a study's detections to its reference lesions.

    A detection hits an outlined lesion of its name if their masks overlap. It hits a point, a sphere or a box if its
    center lies within that lesion's radius, as in LUNA16. One that hits no lesion is a false positive, unless it lies
    on an ignored pixel or the case wasn't annotated for its name.

    Args:
        result: The scan of `case`.
        case: The annotated study.
        labels: The masks of `case`.
        bank_findings: The bank's finding names. A lesion with any other name matches a detection of any name.
    """
    study, detections = result.study, [*result.findings, *result.candidates]
    flagged_count = len(result.findings) if result.status == "flagged" else 0
    references = _build_reference_lesions(study, labels, bank_findings)
    matching = match_lesions(detections, references, _compute_match_cost, ranked=True)

    lesions = [MatchedLesion(reference.diameter_mm, None, False, None) for reference in references]
    for rank, reference_index in matching.pairs.items():
        detection, reference = detections[rank], references[reference_index]
        lesion = MatchedLesion(reference.diameter_mm, detection.score, rank < flagged_count, detection.diameter_mm)
        if reference.outline is not None:
            mask = LesionMask.from_planes(detection.region)
            volume_error = abs((compute_volume(mask, study) or 0) / (compute_volume(reference.outline, study) or 1) - 1)
            lesion = lesion._replace(dice=mask.compute_dice(reference.outline), volume_error=volume_error)
        lesions[reference_index] = lesion

    false_positive_ranks = [rank for rank in matching.spurious_indices if _is_annotated(detections[rank], case, labels)]
    false_positive_scores = [detections[rank].score for rank in false_positive_ranks] if is_whole_study(case) else None
    flagged_false_ranks = [rank for rank in false_positive_ranks if rank < flagged_count]

    study_dice = None
    if references and all(reference.outline is not None for reference in references):
        unscored_ranks = set(matching.spurious_indices) - set(flagged_false_ranks)
        regions = [detections[rank].region for rank in range(flagged_count) if rank not in unscored_ranks]
        reference_mask = LesionMask.from_planes(unite_masks(*labels.lesions.values()))
        study_dice = LesionMask.from_planes(unite_masks(*map(dict, regions))).compute_dice(reference_mask)
    return MatchedStudy(lesions, false_positive_scores, len(flagged_false_ranks), study_dice)


def _build_reference_lesions(study: Study, labels: Labels, bank_findings: Collection[str]) -> list[ReferenceLesion]:
    assert study.geometry is not None
    # Rasterization shifts a mark's center by up to this distance.
    min_radius_mm = float(np.linalg.norm(study.geometry.steps)) / 2
    references = []
    for name, mask in labels.lesions.items():
        components = find_lesion_components(mask, study)
        outline_flags = find_outlined_lesions([component.mask for component in components], study)
        for component, is_outlined in zip(components, outline_flags, strict=True):
            references.append(
                ReferenceLesion(
                    name=name if name in bank_findings else "",
                    center_mm=study.geometry.voxel_to_position(*component.center),
                    diameter_mm=component.diameter,
                    hit_radius_mm=max(component.diameter / 2, min_radius_mm),
                    outline=component.mask if is_outlined else None,
                )
            )
    return references


def _compute_match_cost(detection: StudyFinding, reference: ReferenceLesion) -> float | None:
    """Return a cost in [0, 1] if `detection` hits `reference`, and otherwise None."""
    if reference.outline is not None:
        dice = reference.outline.compute_dice(LesionMask.from_planes(detection.region))
        return 1 - dice if dice else None
    relative_distance = float(np.linalg.norm(reference.center_mm - detection.position_mm)) / reference.hit_radius_mm
    return relative_distance if relative_distance <= 1 else None


def _is_annotated(detection: StudyFinding, case: Case, labels: Labels) -> bool:
    """Return whether the annotations cover the detection's name, and don't ignore its center pixel."""
    if case.read_for and detection.name not in case.read_for:
        return False
    x0, y0, x1, y1 = detection.box
    ignore_mask = labels.ignore.get(detection.slice)
    return ignore_mask is None or not ignore_mask[(y0 + y1) // 2, (x0 + x1) // 2]
