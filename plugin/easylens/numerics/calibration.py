"""Mappings between a detector's score and its false-positive rate, fitted to the scores of held-out patients."""

from dataclasses import dataclass
from typing import Annotated, Self

import numpy as np
from scipy.special import gammaincinv

from easylens.numerics.stored_arrays import StoredArrays, StoredKey

TAIL_FRACTION = 0.1  # of the scores: the highest, which the exponential tail is fitted to
MIN_TAIL_COUNT = 10
RATE_CONFIDENCE = 0.75  # with which a 3-D false-positive rate is below the stated one
TAIL_LOG_RANGE = 100  # the tail is tabulated down to e ** -TAIL_LOG_RANGE times the rate at the highest score


@dataclass(frozen=True, eq=False)
class Calibration(StoredArrays):
    """The false-positive rate at each score, per unit of lesion-free data. Each subclass names its unit."""

    scores: Annotated[np.ndarray, StoredKey("gate_scores")]  # ascending
    log_rates: Annotated[np.ndarray, StoredKey("gate_log_chances")]  # descending
    min_empirical_rate: Annotated[float, StoredKey("gate_finest", 0)]  # lower rates come from the fitted tail

    def compute_threshold(self, rate_per_unit: float) -> float:
        """Return the score that false positives reach at `rate_per_unit`."""
        return float(np.interp(-np.log(rate_per_unit), -self.log_rates, self.scores))

    def _interpolate_rate(self, score: float) -> float:
        return float(np.exp(np.interp(score, self.scores, self.log_rates)))

    @classmethod
    def _append_tail(cls, scores: np.ndarray, log_rates: np.ndarray, tail_scale: float, unit_count: float) -> Self:
        """Return the calibration of descending `scores`, extended past the highest by an exponential tail."""
        return cls(
            scores=np.append(scores[::-1], scores[0] + TAIL_LOG_RANGE * tail_scale),
            log_rates=np.append(log_rates[::-1], log_rates[0] - TAIL_LOG_RANGE),
            min_empirical_rate=float(1 / unit_count),
        )


class ImageCalibration(Calibration):
    """A 2-D calibration. Its rate is a p-value per image."""

    def estimate_p_value(self, score: float) -> float:
        """Return the probability that the best patch of a lesion-free image scores at least `score`."""
        return self._interpolate_rate(score)

    @classmethod
    def fit(
        cls, scores: np.ndarray, areas: np.ndarray, patients: np.ndarray, folds: np.ndarray, required_p_value: float
    ) -> Self | None:
        """Fit the calibration, or return None if there are too few patients to resolve `required_p_value`.

        One patient's images aren't independent, so their weights sum to 1. To be conservative, each count of higher
        scores is raised by one patient and one standard error.

        Args:
            scores: [images], the best held-out score in each image's lesion-free area; -inf if it has none.
            areas: [images], the lesion-free fraction of each image.
            patients: [images], patient hashes.
            folds: [images], cross-validation folds.
            required_p_value: The calibration must reach this without extrapolation.
        """
        _, patient_indices, image_counts = np.unique(patients, return_inverse=True, return_counts=True)
        weights = 1 / image_counts[patient_indices]
        total_weight = 1 + weights @ areas
        order = np.argsort(-scores, kind="stable")[: np.isfinite(scores).sum()]
        if 1 / total_weight > required_p_value or len(order) < 2:
            return None
        sorted_scores = scores[order].astype(np.float64)
        preceding_weights = np.pad(weights[order][:-1], (1, 0))
        standard_errors = np.sqrt((preceding_weights**2).cumsum())
        log_p_values = np.log((1 + preceding_weights.cumsum() + standard_errors) / total_weight).clip(max=0)
        tail_scale = _estimate_tail_scale(sorted_scores, folds[order])
        return cls._append_tail(sorted_scores, log_p_values, tail_scale, total_weight)


class LengthCalibration(Calibration):
    """A 3-D calibration. Its rate is false positives per millimetre of scan length."""

    def estimate_false_positives_per_mm(self, score: float) -> float:
        """Return the expected count of false positives, per millimetre scanned, that score at least `score`."""
        return self._interpolate_rate(score)

    @classmethod
    def fit(cls, scores: np.ndarray, length_mm: float) -> Self:
        """Fit the calibration to the held-out `scores` of all the false positives in `length_mm` of studies.

        The rate at the k-th highest score is the upper confidence bound of a Poisson rate, and the tail's scale is
        such a bound too. So few studies give a higher threshold.
        """
        sorted_scores = np.sort(scores)[::-1].astype(np.float64)
        rates = gammaincinv(np.arange(1, len(scores) + 1), RATE_CONFIDENCE) / length_mm
        tail_count = min(MIN_TAIL_COUNT, len(scores) - 1)
        total_excess = float(np.sum(sorted_scores[:tail_count] - sorted_scores[tail_count]))
        tail_scale = max(total_excess / gammaincinv(tail_count, 1 - RATE_CONFIDENCE), 1e-6)
        return cls._append_tail(sorted_scores, np.log(rates), tail_scale, 1 / rates[0])


def _fit_exponential_tail(sorted_scores: np.ndarray) -> tuple[float, float]:
    """Return the location and scale of an exponential fitted to the highest of the descending scores."""
    tail_count = min(max(MIN_TAIL_COUNT, round(TAIL_FRACTION * len(sorted_scores))), len(sorted_scores) - 1)
    location = sorted_scores[tail_count]
    return location, max(float(np.mean(sorted_scores[: max(tail_count, 1)] - location)), 1e-6)


def _estimate_tail_scale(sorted_scores: np.ndarray, folds: np.ndarray) -> float:
    """Return the tail's scale, widened by its standard error, or by more if held-out folds show a heavier tail."""
    fold_excesses = [np.zeros(0)]
    for fold in np.unique(folds):
        if (folds != fold).sum() > 1:
            location, scale = _fit_exponential_tail(sorted_scores[folds != fold])
            fold_excesses.append((sorted_scores[folds == fold] - location) / scale)
    excesses = np.concatenate(fold_excesses)
    # Past any cutoff, an exponential's mean excess is its scale, which is 1 in these units.
    mean_excesses = [
        np.mean(excesses[excesses > cutoff] - cutoff) for cutoff in (0, 1) if (excesses > cutoff).sum() >= 3
    ]
    relative_error = max(MIN_TAIL_COUNT, TAIL_FRACTION * len(sorted_scores)) ** -0.5
    _, scale = _fit_exponential_tail(sorted_scores)
    return scale * float(max([1 + relative_error, *mean_excesses]))
