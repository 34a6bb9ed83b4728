"""Intensity windows, which map measured values to 8-bit pixels, and checks that a scan suits a CT window."""

import math
from pathlib import Path

import numpy as np

from easylens.errors import InputError, MissingWindowError
from easylens.imaging.intensity_scale import (
    CT_NEGATIVE_THRESHOLD,
    resembles_hounsfield,
    resembles_magnitude_image,
    resembles_offset_hounsfield,
)

AUTO_WINDOW = "auto"  # each scan has its own range, from `estimate_display_range`
NATIVE_WINDOW = (
    "native"  # the file's own display: 8-bit pixels, or a DICOM header's window. `Study.window` is then None
)
_PRESET_RANGES = {
    "lung": [(-1000.0, 400.0)],
    "medgemma-1.5": [(-1024.0, 1024.0), (-135.0, 215.0), (0.0, 80.0)],
}
_WINDOW_SYNTAX = f"{', '.join(_PRESET_RANGES)} or LOW:HIGH"
_MAX_SAMPLES_PER_AXIS = 48


def normalize_window(text: str) -> str:
    """Return the canonical form of a window, so that equal windows compare equal. Raise `InputError` if invalid."""
    window = text.strip().lower().replace("\u2212", "-")
    if window in (*_PRESET_RANGES, AUTO_WINDOW, NATIVE_WINDOW):
        return window
    try:
        low, high = map(float, window.split(":"))
    except ValueError:
        choices = f"{AUTO_WINDOW}, {NATIVE_WINDOW}, {_WINDOW_SYNTAX}"
        raise InputError(f"{text!r} isn't a window. Use {choices}, such as -160:240.") from None
    if not (math.isfinite(high - low) and low < high):
        raise InputError(f"The window {text!r} needs two finite numbers, with LOW less than HIGH.")
    for preset, ranges in _PRESET_RANGES.items():
        if ranges == [(low, high)]:
            return preset
    return ":".join(np.format_float_positional(bound + 0.0, trim="-") for bound in (low, high))  # -0.0 + 0.0 is 0.0


def get_window_ranges(window: str) -> list[tuple[float, float]]:
    """Return the (low, high) of each output channel of a preset or a normalized LOW:HIGH."""
    low, _, high = window.partition(":")
    return _PRESET_RANGES.get(window) or [(float(low), float(high))]


def scale_to_uint8(values: np.ndarray, low: float, high: float) -> np.ndarray:
    """Map [low, high] linearly to [0, 255], with clipping. NaN becomes 0."""
    scaled = (values.astype(np.float32) - np.float32(low)) * np.float32(255) / np.float32(high - low)
    return np.rint(np.fmin(np.fmax(scaled, 0), 255)).astype(np.uint8)  # unlike np.clip, np.fmax discards NaN


def apply_window(values: np.ndarray, ranges: list[tuple[float, float]]) -> np.ndarray:
    """Map [rows, columns] to 8-bit grayscale, or to [rows, columns, 3] if there is one range per channel."""
    channels = [scale_to_uint8(values, low, high) for low, high in ranges]
    return channels[0] if len(channels) == 1 else np.stack(channels, axis=-1)


def require_window(path: Path, window: str | None, content_description: str) -> str:
    """Return `window`, or raise `MissingWindowError` if it defines no range for measured values."""
    if window is None or window == NATIVE_WINDOW:
        raise MissingWindowError(
            f"{path} contains {content_description}, so it needs a window: --window {_WINDOW_SYNTAX}."
            + ("" if content_description == "CT" else f" For values with no fixed scale, use --window {AUTO_WINDOW}.")
        )
    return window


def resolve_window(path: Path, window: str | None, sample: np.ndarray, is_volume: bool) -> str:
    """Return the window for measured values whose file states no modality. `sample` has rescaled values.

    The default for a volume is `AUTO_WINDOW`, unless its values are those of CT.
    """
    if window is None and is_volume and not (resembles_hounsfield(sample) or resembles_offset_hounsfield(sample)):
        return AUTO_WINDOW
    if window == AUTO_WINDOW and resembles_hounsfield(sample):
        raise build_ct_mismatch_error(path)
    return require_window(path, window, "CT" if resembles_hounsfield(sample) else "measured values")


def build_ct_mismatch_error(path: Path) -> InputError:
    """Return the error for a CT scan that is read with `AUTO_WINDOW`."""
    return InputError(
        f"{path} contains CT, but the window {AUTO_WINDOW} is for values with no fixed scale, such as MRI's. CT needs "
        f"a bank of its own, indexed with --window {_WINDOW_SYNTAX}."
    )


def is_ct_window(window: str) -> bool:
    """Return whether the window's lower bound implies Hounsfield units."""
    return window not in (AUTO_WINDOW, NATIVE_WINDOW) and get_window_ranges(window)[0][0] < CT_NEGATIVE_THRESHOLD


def build_sample_index(shape: tuple[int, ...]) -> tuple[slice, ...]:
    """Return an index that subsamples each axis of `shape` evenly, to at most 48 elements."""
    return tuple(slice(None, None, 1 + size // _MAX_SAMPLES_PER_AXIS) for size in shape)


def sample_values(stored: np.ndarray, slope: float = 1.0, intercept: float = 0.0) -> np.ndarray:
    """Return an even subsample of `stored`, rescaled."""
    return stored[build_sample_index(stored.shape)] * float(slope) + intercept


def check_rescaled_once(path: Path, sample: np.ndarray) -> None:
    """Raise `InputError` if the air and lung in `sample` are near -2000 HU, with little soft tissue near 0."""
    below_air = sample[(sample > -2100) & (sample < -1400)]
    padding_count = np.unique_counts(below_air).counts.max(initial=0)  # padding has a single value
    below_air_count = len(below_air) - padding_count
    soft_tissue_count = np.count_nonzero(abs(sample - 20) < 100)
    if below_air_count > 0.03 * sample.size and below_air_count > 3 * soft_tissue_count:
        raise InputError(
            f"{path} isn't in Hounsfield units: many of its values are far below air, as when a rescale intercept is "
            "applied twice. Export it again, or correct its intercept."
        )


def check_hounsfield(
    path: Path, window: str, stored: np.ndarray, slope: float = 1.0, intercept: float = 0.0, modality: str = ""
) -> None:
    """Raise `InputError` if `window` is a CT window and the rescaled values can't be Hounsfield units.

    That is so for other modalities, and for CT that was normalized or never rescaled: all would lose their contrast.
    `modality` is the DICOM modality, for the error message.
    """
    if not is_ct_window(window):
        return
    stored_extremes = np.fmin.reduce(stored, axis=None), np.fmax.reduce(stored, axis=None)
    low, high = sorted(float(value) * slope + intercept for value in stored_extremes)
    sample = sample_values(stored, slope, intercept)
    # CT without its intercept can have negative padding, so detect it by soft tissue near 1024 and no fat or lung.
    offset_tissue_fraction = np.mean(abs(sample - 1024) < 150)
    fat_or_lung_fraction = np.mean((sample > -990) & (sample < -30))
    lacks_intercept = offset_tissue_fraction > 0.15 and fat_or_lung_fraction < 0.001
    if low < CT_NEGATIVE_THRESHOLD and not lacks_intercept and not resembles_magnitude_image(sample):
        return
    modality_clause = f"its modality is {modality[:8]}, and " if modality else ""
    raise InputError(
        f"{path} isn't in Hounsfield units, which the CT window {window} needs: {modality_clause}its values range from "
        f"{low:g} to {high:g}, without CT's negative values for air and fat. MRI and other modalities need a bank of "
        "their own, indexed without --window. If the scan is CT, export it again with its rescale slope and intercept."
    )
