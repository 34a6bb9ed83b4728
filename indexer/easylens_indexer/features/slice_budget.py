"""How many slices of whole volumes are encoded. Where a study is searched in 3-D, they serve only single images."""

import math
from collections.abc import Collection, Mapping, Sequence

from easylens.detection.volume.requirements import MIN_LESION_COUNT, MIN_PATIENT_COUNT
from easylens_indexer.cases import Case
from easylens_indexer.cases.case_manifest import ManifestEntry
from easylens_indexer.cases.slices import SLICES_PER_LESION
from easylens_indexer.features.crops import is_volume, is_whole_study

TARGET_IMAGE_COUNT = 48  # for each finding: volumes supply what the bank's other images leave of it
MIN_SLICE_COUNT = 2  # of each volume


def find_volume_findings(entries: Sequence[ManifestEntry]) -> set[str]:
    """Return the findings for which these cases alone have the lesions and the studies that 3-D detection needs."""

    def is_sufficient(name: str) -> bool:
        patients = {
            entry.holdout_group for entry in entries if is_whole_study(entry.case) and entry.case.is_read_for(name)
        }
        # A lesion has at most `SLICES_PER_LESION` selected slices, so this is a lower bound.
        lesion_count = sum(
            math.ceil(case.lesion_image_count / SLICES_PER_LESION) if len(case.findings) == 1 else 1
            for case, _ in entries
            if is_volume(case) and name in case.findings
        )
        return len(patients) >= MIN_PATIENT_COUNT and lesion_count >= MIN_LESION_COUNT

    return set(filter(is_sufficient, {name for case, _ in entries for name in case.findings}))


def limit_volume_slices(
    entries: Sequence[ManifestEntry], volume_findings: Collection[str], existing_image_counts: Mapping[str, int]
) -> list[ManifestEntry]:
    """Return `entries`, with fewer slices of each volume whose findings all have 3-D detection.

    Args:
        entries: The cases to index.
        volume_findings: The findings that the next version detects in 3-D.
        existing_image_counts: By finding name: the images that the bank has already.
    """
    slice_counts = {}
    for name in volume_findings:
        cases = [case for case, _ in entries if case.image_ids and case.is_read_for(name)]
        volume_count = sum(map(is_volume, cases))
        missing_count = TARGET_IMAGE_COUNT - existing_image_counts.get(name, 0) - (len(cases) - volume_count)
        slice_counts[name] = max(math.ceil(missing_count / max(volume_count, 1)), MIN_SLICE_COUNT)

    def limit_slices(case: Case) -> Case:
        names = case.read_for or tuple(slice_counts)
        if not (is_volume(case) and names and slice_counts.keys() >= set(names)):
            return case
        return case.limit_slices(max(slice_counts[name] for name in names))

    return [entry._replace(case=limit_slices(entry.case)) for entry in entries]
