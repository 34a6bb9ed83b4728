"""The images of an evaluation, and their ground truth."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np
from scipy import ndimage

from easylens.errors import InputError
from easylens.results.image_scan import Box, Grid
from easylens_evaluation.arms import Arm
from easylens_indexer.cases import Case, LabeledImage
from easylens_indexer.cases.case import check_windows
from easylens_indexer.cases.case_manifest import find_overlapping_cases
from easylens_indexer.features.occupancy import compute_occupancy

REGION_GRID = (3, 3)
MAX_LISTED_CASE_COUNT = 10  # in the error about cases that a bank contains

FrameFunction = Callable[[tuple[int, int]], Box]  # an image's (width, height) -> the part of it that the model sees


@dataclass(frozen=True, eq=False)
class EvaluationImage:
    """The ground truth of one image or slice, without its pixels."""

    case: Case
    slice_index: int | None
    regions: dict[str, frozenset[int]]  # by finding name: the cells of REGION_GRID that it overlaps, in row-major order
    ignored_regions: frozenset[int]
    diameters: tuple[float, ...]  # each lesion's equivalent circular diameter, in pixels
    pixel_mm: float | None = field(repr=False)

    @property
    def has_lesion(self) -> bool:
        return bool(self.regions)

    @property
    def patient(self) -> str | int:
        return get_patient_key(self.case)

    @property
    def identity(self) -> list[int | None]:
        """The values that identify the pixels and labels, for journal keys."""
        return [self.case.id, self.case.labels_hash, self.slice_index]


def get_patient_key(case: Case) -> str | int:
    """Return the key that groups cases by patient. A case without a patient id is a group by itself."""
    return case.patient.casefold() if case.patient else case.id


def build_evaluation_images(case: Case, compute_frame: FrameFunction) -> list[EvaluationImage]:
    """Return the ground truth of each image of `case`."""
    return [_build_evaluation_image(case, labeled, compute_frame(labeled.image.size)) for labeled in case.slices()]


def _build_evaluation_image(case: Case, labeled: LabeledImage, frame: Box) -> EvaluationImage:
    def find_regions(mask: np.ndarray) -> frozenset[int]:
        return frozenset(np.flatnonzero(find_overlapping_patches(mask, REGION_GRID, frame)).tolist())

    return EvaluationImage(
        case=case,
        slice_index=labeled.slice,
        regions={name: find_regions(mask) for name, mask in labeled.masks.items()},
        ignored_regions=frozenset() if labeled.ignore is None else find_regions(labeled.ignore),
        diameters=tuple(2 * float(np.sqrt(mask.sum() / np.pi)) for _, mask in iterate_lesion_masks(labeled)),
        pixel_mm=labeled.pixel_mm,
    )


def iterate_lesion_masks(labeled: LabeledImage) -> Iterator[tuple[str, np.ndarray]]:
    """Yield the finding name and the mask of each 8-connected component of the image's masks."""
    for name, mask in sorted(labeled.masks.items()):
        component_labels, component_count = ndimage.label(mask, np.ones((3, 3)))
        for label in range(1, component_count + 1):
            yield name, component_labels == label


def find_overlapping_patches(mask: np.ndarray, grid: Grid, frame: Box) -> np.ndarray:
    """Return [patches] of bool: the grid cells that contain any pixel of `mask`."""
    return np.asarray(compute_occupancy(mask, grid, frame)).ravel() > 0


def count_images(images: Sequence[EvaluationImage]) -> dict[str, int]:
    """Return the case, image and patient counts that the JSON holds under `data`."""
    lesion_images = [image for image in images if image.has_lesion]
    lesion_free_images = [image for image in images if not image.has_lesion]
    return {
        "cases": len({image.case.id for image in images}),
        "images": len(images),
        "patients": len({image.patient for image in images}),
        "lesion_images": len(lesion_images),
        "lesion_patients": len({image.patient for image in lesion_images}),
        "lesion_free_images": len(lesion_free_images),
        "lesion_free_patients": len({image.patient for image in lesion_free_images}),
    }


def sample_cases(cases: Sequence[Case], count: int | None) -> list[Case]:
    """Return `count` cases, stratified by lesion presence and chosen by hash. A larger sample contains a smaller."""
    if count is None:
        return list(cases)
    if count < 1:
        raise InputError(f"sample must be at least 1 case, got {count}.")
    quantiles: dict[int, float] = {}
    for has_lesion in (True, False):
        case_ids = sorted(case.id for case in cases if bool(case.findings) == has_lesion)
        quantiles |= {case_id: rank / len(case_ids) for rank, case_id in enumerate(case_ids)}
    selected_ids = set(sorted(quantiles, key=quantiles.__getitem__)[:count])
    return [case for case in cases if case.id in selected_ids]


def check_held_out(banks: Sequence[Arm], cases: Sequence[Case]) -> None:
    """Raise `InputError` if a bank contains the patient or the image of a case, or uses another window."""
    for bank in banks:
        check_windows(bank.recipe, cases)
        overlapping_cases = find_overlapping_cases(bank.snapshot, cases)
        if not overlapping_cases:
            continue
        lines = [
            f"The bank {bank.name} contains the patient or the image of {len(overlapping_cases)} of these "
            f"{len(cases)} cases, which would inflate its metrics. Use cases of other patients.",
            *(f"  {case.source}" for case in overlapping_cases[:MAX_LISTED_CASE_COUNT]),
        ]
        if len(overlapping_cases) > MAX_LISTED_CASE_COUNT:
            lines.append(f"  and {len(overlapping_cases) - MAX_LISTED_CASE_COUNT} more")
        raise InputError("\n".join(lines))
