"""How many slices of whole volumes a bank encodes."""

import pytest

from easylens_indexer.cases.case_manifest import build_manifest_entries
from easylens_indexer.features.slice_budget import TARGET_IMAGE_COUNT, find_volume_findings, limit_volume_slices

NAME = "lung nodule"


@pytest.fixture(scope="module")
def entries(study_cases):
    return build_manifest_entries(study_cases, "salt")


def test_find_volume_findings_needs_three_patients(entries):
    assert (find_volume_findings(entries), find_volume_findings(entries[:2])) == ({NAME}, set())


def test_limit_volume_slices_keeps_all_without_volume_detection(entries):
    assert limit_volume_slices(entries, set(), {NAME: 1000}) == entries


@pytest.mark.parametrize(("existing_count", "expected_count"), [(0, TARGET_IMAGE_COUNT // 4), (1000, 2)])
def test_limit_volume_slices_shares_budget_between_lesion_and_other_slices(entries, existing_count, expected_count):
    for original, (case, _) in zip(entries, limit_volume_slices(entries, {NAME}, {NAME: existing_count}), strict=True):
        has_lesion = [bool(image.masks) for image in case.slices()]
        assert len(has_lesion) == expected_count < len(original.case.image_ids)
        assert expected_count // 2 <= sum(has_lesion) == case.lesion_image_count < expected_count
