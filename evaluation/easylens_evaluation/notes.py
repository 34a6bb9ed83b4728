"""Warnings about what limits an evaluation's metrics."""

from collections.abc import Iterator, Mapping, Sequence

from easylens_evaluation.arms import Arm
from easylens_evaluation.images import EvaluationImage, count_images
from easylens_evaluation.metrics.bank import ScoredImage

MIN_RELIABLE_PATIENT_COUNT = 10


def collect_notes(
    images: Sequence[EvaluationImage], banks: Sequence[Arm], scored_images: Mapping[Arm, Sequence[ScoredImage]]
) -> list[str]:
    """Return the warnings about the data, followed by those about each bank."""
    notes = list(_iterate_data_notes(images))
    for bank in banks:
        notes += _iterate_bank_notes(bank, images, scored_images.get(bank, ()))
    return notes


def _iterate_data_notes(images: Sequence[EvaluationImage]) -> Iterator[str]:
    counts = count_images(images)
    if not counts["lesion_free_images"]:
        yield "No image is lesion-free, so false positives can't be measured, and always answering yes scores well."
    if not counts["lesion_images"]:
        yield "No image has a lesion, so only false positives can be measured."
    for group, description in (("lesion", "images with a lesion"), ("lesion_free", "lesion-free images")):
        patient_count = counts[f"{group}_patients"]
        if 0 < patient_count < MIN_RELIABLE_PATIENT_COUNT:
            patients = "1 patient" if patient_count == 1 else f"{patient_count} patients"
            yield f"The {description} come from only {patients}, so their metrics are uncertain."
    if anonymous_case_count := len({image.case.id for image in images if not image.case.patient}):
        yield (
            f"{anonymous_case_count:,} of the cases have no patient id, and each counts as a patient. If some share a "
            "patient, the intervals are too narrow; if the bank contains that patient, the metrics are optimistic."
        )


def _iterate_bank_notes(
    bank: Arm, images: Sequence[EvaluationImage], scored_images: Sequence[ScoredImage]
) -> Iterator[str]:
    if not bank.is_thresholded:
        yield f"{bank.name} has no threshold: the paper's method edits every image, so every image counts as flagged."
    labeled_names = {name for image in images for name in image.regions if name}
    if unknown_names := sorted(labeled_names.difference(bank.snapshot.description.findings)):
        names = " or ".join(map(repr, unknown_names))
        yield f"{bank.name} has no finding named {names}. A detection of any name counts for those lesions."
    statuses = [scored.detection.status for scored in scored_images]
    if bank.is_thresholded and "uncalibrated" in statuses:
        yield f"{bank.name} has too few cases to calibrate a threshold, so it flags nothing and changes no answer."
    if skipped_count := statuses.count("foreign"):
        yield f"{bank.name} skipped {skipped_count:,} of the {len(statuses):,} images as out of distribution."
