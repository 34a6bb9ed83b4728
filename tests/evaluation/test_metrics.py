"""Metrics, against analytically computed values."""

import math

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from easylens_evaluation.answering import compute_probe_probability
from easylens_evaluation.metrics.assertions import asserts_finding
from easylens_evaluation.metrics.intervals import Estimate, average_estimates, estimate_mean, estimate_paired_difference
from easylens_evaluation.metrics.text import compute_text_scores


def test_estimate_mean_matches_binomial_interval_for_independent_images():
    estimate = estimate_mean([1] * 50 + [0] * 50, range(100))
    assert (estimate.value, estimate.count, estimate.patients) == (0.5, 100, 100)
    assert (estimate.low, estimate.high) == pytest.approx((0.398, 0.602), abs=0.002)


def test_estimate_mean_interval_does_not_shrink_with_repeated_slices():
    one_slice_each = estimate_mean([1, 0, 1, 0, 0, 0], range(6))
    fifty_slices_each = estimate_mean(np.repeat([1, 0, 1, 0, 0, 0], 50), np.repeat(range(6), 50))
    assert fifty_slices_each.value == pytest.approx(one_slice_each.value)
    assert fifty_slices_each.low <= one_slice_each.low and fifty_slices_each.high >= one_slice_each.high


def test_estimate_mean_bounds_unanimous_values_by_patient_count():
    assert estimate_mean([0] * 300, np.repeat(range(6), 50)) == Estimate(
        0, 0, pytest.approx(1 - 0.025 ** (1 / 6)), 300, 6
    )
    assert estimate_mean([1, 0, 1], "aaa") == Estimate(pytest.approx(2 / 3), 0, 1, 3, 1)
    assert estimate_mean([], []) is None


@settings(max_examples=50)
@given(st.lists(st.tuples(st.sampled_from([0, 1, 1e-12, 0.3]), st.integers(0, 4)), min_size=1, max_size=30))
def test_estimate_mean_interval_contains_value_and_has_width(rows):
    estimate = estimate_mean(*zip(*rows, strict=True))
    assert 0 <= estimate.low <= estimate.value <= estimate.high <= 1
    assert estimate.low < estimate.high


def test_estimate_mean_covers_true_rate_for_heterogeneous_patients():
    rng = np.random.default_rng(0)
    rates = rng.beta(1, 9, (200, 8, 1))  # the true mean is 0.1
    estimates = [estimate_mean(flags.ravel(), np.repeat(range(8), 20)) for flags in rng.random((200, 8, 20)) < rates]
    assert np.mean([estimate.low <= 0.1 <= estimate.high for estimate in estimates]) >= 0.92


def test_estimate_paired_difference_uses_pairing():
    before = [1, 0] * 50
    after = [1] * 40 + before[40:]
    gain = estimate_paired_difference(after, before, range(100))
    assert gain.value == pytest.approx(0.2)
    assert 0.1 < gain.low < 0.2 < gain.high < 0.3
    assert estimate_paired_difference(before, before, range(100)).low < 0


def test_average_estimates_adds_margins_in_quadrature():
    both = average_estimates([Estimate(0.8, 0.5, 0.9, 10, 10), Estimate(0.6, 0.2, 0.6, 5, 5)], 15)
    assert (both.value, both.low, both.high) == pytest.approx((0.7, 0.45, 0.75))


def test_compute_text_scores_matches_hand_computed_values():
    scores = compute_text_scores(["A small nodule is seen"], ["a small nodule is present here"], ["p"])
    brevity = math.exp(1 - 6 / 5)
    precision, recall = 4 / 5, 4 / 6
    assert {name: score.value for name, score in scores.items()} == pytest.approx(
        {
            "bleu_1": brevity * 4 / 5,
            "bleu_4": brevity * (4 / 5 * 3 / 4 * 2 / 3 * 1 / 2) ** 0.25,
            "meteor": precision * recall / (0.9 * precision + 0.1 * recall) * (1 - 0.5 * (1 / 4) ** 3),
            "rouge_l": 2 * precision * recall / (precision + recall),
        }
    )


def test_compute_text_scores_matches_stems_not_synonyms_and_scores_empty_report_zero():
    assert compute_text_scores(["nodules"], ["nodule"], ["p"])["meteor"].value == 0.5
    assert compute_text_scores(["large"], ["big"], ["p"])["meteor"].value == 0
    assert {score.value for score in compute_text_scores(["", ""], ["a nodule", "a polyp"], "pq").values()} == {0}


def test_compute_probe_probability_counts_only_top_k_tokens():
    probabilities = torch.full((3, 40), 0.01)
    probabilities[:, 7], probabilities[:, 8] = torch.tensor([0.6, 0.3, 0.001]), 0.001
    probabilities[:, 9] = 1.01 - probabilities.sum(1)
    assert compute_probe_probability(probabilities.log(), {7, 8}) == pytest.approx((0.6 + 0.3) / 3)


@pytest.mark.parametrize(
    "report",
    [
        "There is a 4.5 mm nodule.",
        "Nodules in both lungs",
        "No effusion. A nodule is seen.",
        "No effusion, but a small nodule.",
        "There is no effusion, and there is a nodule.",
        "No significant change in the nodule.",
        "A non-calcified nodule, not seen before.",
        "A nodule without calcification.",
        "A nodule is present and effusion is absent.",
        "Possible lung nodule.",
    ],
)
def test_asserts_finding_accepts_affirmations(report):
    assert asserts_finding(report, "lung nodule")


@pytest.mark.parametrize(
    "report",
    [
        "No nodule.",
        "There is no effusion, mass, or lung nodule.",
        "I don't see a nodule.",
        "The lungs are free of nodules.",
        "A nodule is not seen.",
        "**Nodules:** none",
        "The nodule has resolved.",
        "Nodule-free lungs.",
        "CT to evaluate for a nodule.",
        "The lung is normal.",
        "",
    ],
)
def test_asserts_finding_rejects_negations_and_omissions(report):
    assert not asserts_finding(report, "lung nodule")


def test_asserts_finding_handles_any_finding_name():
    assert asserts_finding("Two sessile polyps.", "polyp")
    assert asserts_finding("Multiple metastases.", "liver metastasis")
    assert asserts_finding("A healed fracture.", "fracture of the rib")
    both = ("pleural effusion", "pericardial effusion")
    assert [asserts_finding("A small pleural effusion.", name, both) for name in both] == [True, False]
