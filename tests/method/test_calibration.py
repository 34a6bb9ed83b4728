"""The calibrated false-positive rate holds, on synthetic scores and through a bank."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from easylens import Lens
from easylens.numerics.calibration import ImageCalibration
from spots import spot_image


def fit_calibration(scores, patients=None):
    patients = np.arange(len(scores)) if patients is None else patients
    return ImageCalibration.fit(scores, np.ones(len(scores)), patients, patients % 5, required_p_value=0.05)


@pytest.mark.parametrize("study_size", [1, 10, 85, 300])
def test_calibration_holds_rate_per_study_on_average(study_size):
    generator, rates = np.random.default_rng(0), []
    for _ in range(200):
        threshold = fit_calibration(generator.gumbel(size=400)).compute_threshold(0.05 / study_size)
        rates.append(1 - np.exp(-study_size * np.exp(-threshold)))
    assert 0.02 < np.mean(rates) <= 0.055


def test_calibration_is_none_for_many_slices_of_few_patients():
    assert fit_calibration(np.random.default_rng(0).normal(size=600), np.arange(600) % 10) is None


def test_calibration_counts_correlated_slices_of_one_patient_once():
    generator, rates = np.random.default_rng(1), []
    for _ in range(200):
        scores = generator.gumbel(size=30).repeat(20) + generator.normal(0, 0.01, 600)
        rates.append(1 - np.exp(-np.exp(-fit_calibration(scores, np.arange(600) // 20).compute_threshold(0.05))))
    assert np.mean(rates) <= 0.055


@given(st.integers(0, 999), st.integers(20, 300), st.floats(1e-9, 0.5), st.floats(1e-9, 0.5))
def test_compute_threshold_is_monotonic_and_inverts_p_value(seed, count, first, second):
    calibration = fit_calibration(np.random.default_rng(seed).normal(size=count))
    assert calibration.compute_threshold(min(first, second)) >= calibration.compute_threshold(max(first, second))
    assert calibration.estimate_p_value(calibration.compute_threshold(first)) == pytest.approx(first)


def test_bank_detects_spots_and_rarely_flags_normal_images(tiny_bank):
    with Lens.open(tiny_bank(), lookup="cached") as lens:
        centers = np.random.default_rng(0).uniform(0.1, 0.9, (20, 2))
        scans = lens.scan(
            [spot_image([7, index], spots=[center])[0] for index, center in enumerate(centers)], study_size=1
        )
        for center, scan in zip(centers, scans, strict=True):
            assert scan.flagged
            assert np.abs(scan.findings[0].centre - center).max() < 0.08
        scans = list(lens.scan([spot_image([8, seed])[0] for seed in range(200)], study_size=1))
        assert sum(scan.flagged for scan in scans) <= 20
        assert sum(scan.status == "foreign" for scan in scans) <= 2


def test_scan_leaves_out_of_distribution_images_unedited(tiny_bank):
    noise = np.random.default_rng(0).integers(0, 256, (96, 96, 3), np.uint8)
    images = [Image.fromarray(noise), Image.new("RGB", (96, 96)), Image.new("RGB", (96, 96), "white")]
    with Lens.open(tiny_bank()) as lens:
        assert [(scan.status, scan.findings, scan.edited) for scan in lens.scan(images, tag=True)] == [
            ("foreign", (), ())
        ] * 3


def test_both_lookups_give_same_contrast_result(tiny_bank):
    images = [spot_image(seed, spots=[(0.3, 0.6)] * (seed % 2))[0] for seed in range(4)]
    with Lens.open(tiny_bank()) as database, Lens.open(tiny_bank(), lookup="cached") as cached:
        for first, second in zip(database.scan(images, tag=True), cached.scan(images, tag=True), strict=True):
            assert (first.status, first.peak, first.edited) == (second.status, second.peak, second.edited)
            np.testing.assert_allclose(first.heat, second.heat, atol=1e-3)
