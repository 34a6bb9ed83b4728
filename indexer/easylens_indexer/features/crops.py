"""Cropped volumes around one lesion. Resized to the encoder's input, their lesions would be many times too large."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np
from PIL import Image

from easylens.bank.schema import TYPICAL_FIELD_MM, is_cropped_volume
from easylens.detection.volume.requirements import MIN_STUDY_WIDTH_MM
from easylens_indexer.cases import Case, LabeledImage
from easylens_indexer.cases.case_manifest import ManifestEntry

MIN_FULL_IMAGE_COUNT = 50  # uncropped images of a finding, from which on its crops serve 3-D detection alone


def is_volume(case: Case) -> bool:
    """Return whether the case has a physical depth."""
    return case.extent_mm is not None and case.extent_mm[0] > 0


def estimate_field_mm(entries: Sequence[ManifestEntry]) -> float:
    """Return the median width of the bank's scans, in millimetres. Crops count only if there is nothing else."""
    widths = [_get_width_mm(entry.case) for entry in entries]
    return float(np.median([width for width in widths if width >= MIN_STUDY_WIDTH_MM] or widths))


def select_crop_slices(
    entries: Sequence[ManifestEntry], field_mm: float | None, existing_image_counts: Mapping[str, int]
) -> list[ManifestEntry]:
    """Return `entries`, with only the slices of each crop that 2-D detection needs.

    A crop's lesion-free slices are never needed: each costs as much as a full one, and shows a fiftieth of the tissue.

    Args:
        entries: The cases to index.
        field_mm: The bank's field of view.
        existing_image_counts: By finding name: the lesion images that the bank has already.
    """

    def is_crop(case: Case) -> bool:
        return is_volume(case) and is_cropped_volume(_get_width_mm(case), field_mm)

    full_image_counts = Counter(existing_image_counts)
    for case, _ in entries:
        full_image_counts.update(dict.fromkeys(case.findings, 0 if is_crop(case) else case.lesion_image_count))

    def drop_unneeded_slices(case: Case) -> Case:
        if not is_crop(case):
            return case
        if all(full_image_counts[name] >= MIN_FULL_IMAGE_COUNT for name in case.findings):
            return case.drop_slices()
        return case.drop_lesion_free_slices()

    return [entry._replace(case=drop_unneeded_slices(entry.case)) for entry in entries]


def pad_crop_to_field(labeled: LabeledImage, field_mm: float | None) -> LabeledImage:
    """Pad a crop's slice to the bank's field of view by reflection, and mark the padding as ignored."""
    if labeled.slice is None or not labeled.pixel_mm:
        return labeled
    if not is_cropped_volume(max(labeled.image.size) * labeled.pixel_mm, field_mm):
        return labeled
    shape = labeled.image.size[::-1]
    field_pixels = round((field_mm or TYPICAL_FIELD_MM) / labeled.pixel_mm)
    padding = [((field_pixels - size) // 2,) * 2 for size in shape]
    ignore = np.zeros(shape, bool) if labeled.ignore is None else labeled.ignore
    return replace(
        labeled,
        image=Image.fromarray(np.pad(np.asarray(labeled.image), [*padding, (0, 0)], "symmetric")),
        masks={name: np.pad(mask, padding) for name, mask in labeled.masks.items()},
        ignore=np.pad(ignore, padding, constant_values=True),
    )


def _get_width_mm(case: Case) -> float:
    return max(case.extent_mm[1:]) if case.extent_mm else TYPICAL_FIELD_MM


def is_whole_study(case: Case) -> bool:
    """Return whether the case is a completely read volume that is no crop. Only such a case shows false positives."""
    return is_volume(case) and case.complete and min((case.extent_mm or (0, 0))[1:]) >= MIN_STUDY_WIDTH_MM
