"""95% confidence intervals with the patient, not the image, as the sampling unit."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass

import numpy as np
from scipy import stats

TAIL_PROBABILITY = 0.025


@dataclass(frozen=True)
class Estimate:
    """A point estimate with its 95% confidence interval."""

    value: float
    low: float
    high: float
    count: int  # the number of images, lesions or answers
    patients: int  # the number of patients

    def __str__(self) -> str:
        digits = 3 if 0 < max(abs(self.low), abs(self.high)) < 0.1 else 2
        return f"{self.value:.{digits}f} ({self.low:.{digits}f} to {self.high:.{digits}f})"


def estimate_mean(values: Sequence[float], patients: Sequence[Hashable]) -> Estimate | None:
    """Return the mean of `values`, which lie in [0, 1], or None if there are none."""
    if not len(values):
        return None
    rows = np.column_stack([values, np.ones(len(values))])
    iid_variance = float(np.var(values)) / len(values)  # images of one patient never count for more than i.i.d. ones
    return estimate_pooled_statistic(rows, patients, lambda sums: float(sums[0] / sums[1]), iid_variance)


def estimate_pooled_statistic(
    rows: np.ndarray, patients: Sequence[Hashable], statistic: Callable[[np.ndarray], float], min_variance: float = 0
) -> Estimate:
    """Return a statistic, in [0, 1], of the column sums of `rows`.

    The variance is the leave-one-patient-out jackknife's. The interval is Clopper-Pearson's at the effective sample
    size, which Student's t reduces where few patients leave the variance itself uncertain.

    Args:
        rows: [samples, columns].
        patients: The patient key of each sample.
        statistic: Maps [columns] sums to the value.
        min_variance: A lower bound on the variance.
    """
    patient_indices = {patient: index for index, patient in enumerate(dict.fromkeys(patients))}
    patient_count = len(patient_indices)
    patient_sums = np.zeros((patient_count, rows.shape[1]))
    np.add.at(patient_sums, [patient_indices[patient] for patient in patients], rows)
    total = patient_sums.sum(0)
    value = min(max(statistic(total), 0.0), 1.0)
    if patient_count == 1:
        return Estimate(value, 0.0, 1.0, len(rows), 1)

    jackknife_values = [statistic(total - sums) for sums in patient_sums]
    variance = max((patient_count - 1) * float(np.var(jackknife_values)), min_variance)
    if variance < 1e-18 or value in (0, 1):
        # All patients agree, but up to this fraction of the population could still differ.
        margin = 1 - TAIL_PROBABILITY ** (1 / patient_count)
        return Estimate(value, value * (1 - margin), value + (1 - value) * margin, len(rows), patient_count)

    t_ratio = stats.t.ppf(TAIL_PROBABILITY, len(rows) - 1) / stats.t.ppf(TAIL_PROBABILITY, patient_count - 1)
    effective_size = value * (1 - value) / variance * t_ratio**2
    successes, failures = effective_size * value, effective_size * (1 - value)
    low = stats.beta.ppf(TAIL_PROBABILITY, successes, failures + 1)
    high = stats.beta.ppf(1 - TAIL_PROBABILITY, successes + 1, failures)
    return Estimate(value, float(low), float(high), len(rows), patient_count)


def estimate_paired_difference(
    values: Sequence[float], baseline: Sequence[float], patients: Sequence[Hashable]
) -> Estimate | None:
    """Return the mean of `values` minus `baseline`, pair by pair."""
    unit_differences = [(value - base + 1) / 2 for value, base in zip(values, baseline, strict=True)]  # in [0, 1]
    mean = estimate_mean(unit_differences, patients)
    if mean is None:
        return None
    return Estimate(2 * mean.value - 1, 2 * mean.low - 1, 2 * mean.high - 1, mean.count, mean.patients)


def average_estimates(estimates: Sequence[Estimate], patient_count: int) -> Estimate:
    """Return the mean of estimates from disjoint images. Their margins add in quadrature."""
    value = sum(estimate.value for estimate in estimates) / len(estimates)
    low_margin = float(np.linalg.norm([estimate.value - estimate.low for estimate in estimates])) / len(estimates)
    high_margin = float(np.linalg.norm([estimate.high - estimate.value for estimate in estimates])) / len(estimates)
    sample_count = sum(estimate.count for estimate in estimates)
    return Estimate(value, value - low_margin, value + high_margin, sample_count, patient_count)
