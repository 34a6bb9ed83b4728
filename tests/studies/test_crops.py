"""Which slices of a crop around one lesion are indexed for 2-D detection."""

import numpy as np
import pytest

from easylens_cli.phantoms import write_volume
from easylens_indexer.cases import read_cases
from easylens_indexer.cases.case_manifest import ManifestEntry
from easylens_indexer.features.crops import MIN_FULL_IMAGE_COUNT, select_crop_slices


@pytest.fixture
def cube(tmp_path):
    mask = np.zeros((40, 40, 40), bool)
    mask[18:23, 18:23, 18:23] = True
    write_volume(tmp_path / "cube.nii", np.random.default_rng(0).integers(50, size=mask.shape) + 150 * mask)
    write_volume(tmp_path / "mask.nii", mask)
    (tmp_path / "cases.csv").write_text("image,mask,finding\ncube.nii,mask.nii,nodule\n")
    (case,) = read_cases(tmp_path / "cases.csv")
    return ManifestEntry(case, 1)


@pytest.mark.parametrize(
    ("field_mm", "image_count", "lesion_count", "normal_count"),
    [(350, 0, 3, 0), (350, MIN_FULL_IMAGE_COUNT, 0, 0), (40, MIN_FULL_IMAGE_COUNT, 3, 16)],
    ids=["few whole images", "enough whole images", "as wide as the bank's scans"],
)
def test_select_crop_slices_adds_only_missing_lesion_images(cube, field_mm, image_count, lesion_count, normal_count):
    (entry,) = select_crop_slices([cube], field_mm, {"nodule": image_count})
    has_lesion = [bool(image.masks) for image in entry.case.slices()]
    assert (has_lesion.count(True), has_lesion.count(False)) == (lesion_count, normal_count)
