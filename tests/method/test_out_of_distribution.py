"""The out-of-distribution test accepts noise and large lesions, and rejects other windows and surroundings."""

from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from easylens import Lens, scan_study
from easylens.imaging import Study
from easylens.loading import ModelSource
from easylens_indexer.building import index
from easylens_indexer.cases import read_cases
from spots import spot_image, write_cases


@pytest.fixture(scope="module")
def lens(tiny_bank):
    with Lens.open(tiny_bank()) as opened:
        yield opened


def make_pixels(seed, spots=()):
    return np.array(spot_image(seed, spots=spots)[0])[..., 0]


def scan_pixels(lens, values):
    return next(lens.scan([Image.fromarray(values.clip(0, 255).astype(np.uint8))]))


def test_ood_test_accepts_noise_and_rejects_other_window(lens):
    spotted = make_pixels(1, [(0.3, 0.6)]).astype(float)
    assert scan_pixels(lens, spotted + np.random.default_rng(0).normal(0, 16, spotted.shape)).status == "flagged"
    assert scan_pixels(lens, spotted + 45).status == "foreign"


def test_ood_test_accepts_lesion_far_larger_than_banks(lens):
    values = make_pixels(2)
    values[np.hypot(*np.ogrid[-40:56, -50:46]) < 22] = 255
    result = scan_pixels(lens, values)
    assert result.status == "flagged"
    assert result.known_sizes["bright spot"].of_width[1] < 0.1


def test_scan_study_tests_whole_study_and_each_detections_surroundings(lens):
    slices = np.stack([make_pixels(seed) for seed in range(10, 18)])
    slices[3] = make_pixels(3, [(0.7, 0.7)])
    slices[3, :50] = 0
    slices[5] = np.maximum(make_pixels(4, [(0.5, 0.5)]), 150)
    assert scan_pixels(lens, slices[3]).status == "foreign"
    result = scan_study(lens, Study(Path("stack"), slices))
    assert 3 in {finding.slice for finding in result.findings}
    assert (result.scans[5].status, bool(result.scans[5].set_aside)) == ("not_flagged", True)
    assert "set aside" in result.unexamined[0]
    assert scan_study(lens, Study(Path("stack"), np.maximum(slices, 130))).status == "foreign"


def test_lesion_sizes_ignore_stray_mask_pixel(tiny_model, tmp_path):
    cases = write_cases(tmp_path, 3)
    mask = np.array(Image.open(tmp_path / "0-0-mask.png"))
    mask[0, 48] = True
    Image.fromarray(mask).save(tmp_path / "0-0-mask.png")
    index(tmp_path / "bank", read_cases(cases), ModelSource(str(tiny_model()), "cpu", "float32"))
    with Lens.open(tmp_path / "bank") as lens:
        assert lens.description.lesion_sizes["bright spot"].of_width == pytest.approx((0.08, 0.08), abs=0.01)
