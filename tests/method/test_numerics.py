"""The shared numerical routines against direct computations."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from easylens.numerics.calibration import LengthCalibration
from easylens.numerics.knn_margin import compute_knn_margin
from easylens.numerics.nms import apply_nms


@pytest.mark.parametrize("negative_count", [0, 3, 20])
def test_compute_knn_margin_averages_available_neighbors(negative_count):
    generator = torch.Generator().manual_seed(0)
    queries, positives, negatives = (torch.randn(count, 6, generator=generator) for count in (5, 20, negative_count))
    expected = np.sort(queries @ positives.T)[:, -8:].mean(1)
    if negative_count:
        expected -= np.sort(queries @ negatives.T)[:, -8:].mean(1)
    np.testing.assert_allclose(compute_knn_margin(queries, positives, negatives), expected, atol=1e-5)


@given(st.integers(0, 999), st.integers(0, 20))
def test_apply_nms_keeps_exactly_rows_that_no_earlier_kept_row_overlaps(seed, row_count):
    overlap_matrix = np.random.default_rng(seed).random((row_count, row_count)) < 0.2
    kept_rows = apply_nms(overlap_matrix)
    for row in range(row_count):
        assert (row in kept_rows) != any(overlap_matrix[kept, row] for kept in kept_rows if kept < row)


def test_length_calibration_states_upper_bound_of_false_positive_rate():
    random, understated_count = np.random.default_rng(0), 0
    for _ in range(400):
        # In 1,000 mm, 200 false positives are expected, with exponential scores.
        calibration = LengthCalibration.fit(random.exponential(size=random.poisson(200)), length_mm=1000)
        threshold = calibration.compute_threshold(5 / 1000)
        assert calibration.estimate_false_positives_per_mm(threshold) == pytest.approx(5 / 1000)
        understated_count += 200 * np.exp(-threshold) > 5
    assert 0.15 < understated_count / 400 < 0.3
    assert calibration.min_empirical_rate == pytest.approx(np.log(4) / 1000)
