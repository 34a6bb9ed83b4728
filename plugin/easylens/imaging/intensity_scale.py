"""What a scan's values reveal about their units, and the display range of those that have no fixed scale.

Each function takes a subsample of rescaled values, of any shape.
"""

import numpy as np

CT_NEGATIVE_THRESHOLD = -20  # lower values indicate Hounsfield units: fat, lung or air
_WHITE_TO_MEDIAN_RATIO = 3.0
_NOISE_TO_MEDIAN_RATIO = 0.1  # values nearer to 0 are background noise or interpolation overshoot


def estimate_display_range(sample: np.ndarray) -> tuple[float, float]:
    """Return the (black, white) that put the foreground's median at a third of the range, whatever the gain.

    Black is 0, unless much of the scan is negative, as after z-scoring. Case ids and banks depend on this rule.
    """
    values = sample[np.isfinite(sample) & (sample != 0)].astype(np.float64)  # 0 is padding, or outside a brain mask
    black = 0.0
    if np.count_nonzero(values < -_NOISE_TO_MEDIAN_RATIO * _compute_foreground_median(values)) > 0.1 * values.size:
        black = float(np.quantile(values, 0.005))
    return black, black + _WHITE_TO_MEDIAN_RATIO * (_compute_foreground_median(values - black) or 1.0)


def resembles_hounsfield(sample: np.ndarray) -> bool:
    """Return whether 1% of the values are in the range of fat, lung or air, and too low to be background noise."""
    threshold = min(CT_NEGATIVE_THRESHOLD, -_NOISE_TO_MEDIAN_RATIO * _compute_foreground_median(sample))
    return bool(np.mean(sample < threshold) > 0.01)


def resembles_offset_hounsfield(sample: np.ndarray) -> bool:
    """Return whether most of the foreground forms CT's two peaks, of fat and of muscle, at an offset of 1024."""
    fat, between, muscle = (np.count_nonzero(abs(sample - 1024 - center) <= 20) for center in (-100, -30, 45))
    tissue_count = np.count_nonzero(abs(sample - 1024) < 150)
    return bool(tissue_count > 0.6 * np.count_nonzero(sample > 400) and min(fat, muscle) > between)


def resembles_magnitude_image(sample: np.ndarray) -> bool:
    """Return whether the values have MRI's background of 0, beside a foreground brighter than CT's soft tissue."""
    median = _compute_foreground_median(sample)
    has_zero_background = np.mean(abs(sample) < _NOISE_TO_MEDIAN_RATIO * median) > 0.3
    return bool(median > 90 and has_zero_background and not resembles_hounsfield(sample))


def _compute_foreground_median(sample: np.ndarray) -> float:
    """Return the median of the values above half of the positive values' mean, or 0 if none is positive."""
    positive = sample[np.isfinite(sample) & (sample > 0)]
    return float(np.median(positive[positive > positive.mean(dtype=np.float64) / 2])) if positive.size else 0.0
