"""The DICOM display pipeline: modality rescale, then the header's VOI table or window, to 8-bit pixels."""

from pathlib import Path

import numpy as np
from pydicom import Dataset
from pydicom.pixels import apply_color_lut, apply_modality_lut, apply_voi
from scipy.special import expit

from easylens.errors import InputError
from easylens.imaging.dicom.series import get_decimal, get_decimals, get_functional_group
from easylens.imaging.windows import AUTO_WINDOW, NATIVE_WINDOW, is_ct_window, scale_to_uint8

_RADIOGRAPH_MODALITIES = {"CR", "DX", "MG", "RG", "XA", "RF", "IO", "PX"}
_ARBITRARY_UNIT_MODALITIES = {"MR", "PT", "NM"}


class DisplaySettingsError(InputError):
    """The headers of a series don't define a usable display."""


def get_value_transform(dataset: Dataset, frame_index: int) -> Dataset:
    """Return the item that contains a frame's rescale attributes or modality LUT."""
    return get_functional_group(dataset, frame_index, "PixelValueTransformationSequence")


def get_rescale(transform: Dataset) -> tuple[float, float]:
    """Return the slope and intercept of a `get_value_transform` item."""
    return get_decimal(transform, "RescaleSlope") or 1.0, get_decimal(transform, "RescaleIntercept")


def rescale_frame(frame: np.ndarray, transform: Dataset) -> np.ndarray:
    """Apply the modality LUT, or the slope and intercept, of a `get_value_transform` item."""
    if transform.get("ModalityLUTSequence"):
        return np.asarray(apply_modality_lut(frame, transform))
    slope, intercept = get_rescale(transform)
    return frame if (slope, intercept) == (1, 0) else frame.astype(float) * slope + intercept


def has_arbitrary_units(header: Dataset) -> bool:
    """Return whether the series has over 8 bits of a modality whose scale varies between scans, such as MR."""
    is_monochrome = str(header.get("PhotometricInterpretation")).startswith("MONOCHROME")
    return is_monochrome and header.get("Modality") in _ARBITRARY_UNIT_MODALITIES and _get_bit_depth(header) > 8


def uses_requested_window(header: Dataset, window: str | None) -> bool:
    """Return whether the series is displayed with the caller's `window`, instead of by `render_frame`.

    True for a `window` of None means that the series needs one.
    """
    if window == AUTO_WINDOW and has_arbitrary_units(header):
        return True
    if window in (AUTO_WINDOW, NATIVE_WINDOW):
        window = None
    if not str(header.get("PhotometricInterpretation")).startswith("MONOCHROME"):
        return False
    modality = header.get("Modality")
    bit_depth = _get_bit_depth(header)
    has_rescale = get_rescale(get_value_transform(header, 0)) != (1, 0)
    if modality == "CT":
        return header.BitsAllocated > 8 or has_rescale
    if modality in _RADIOGRAPH_MODALITIES:  # they have no Hounsfield units, and may share a bank with CT
        return bit_depth > 8 and window is not None and not is_ct_window(window)
    if window is not None:
        return bit_depth > 8 or (has_rescale and not is_ct_window(window))
    voi = get_functional_group(header, 0, "FrameVOILUTSequence")
    return bit_depth > 8 and not (voi.get("VOILUTSequence") or _has_voi_window(voi))


def render_frame(path: Path, frame: np.ndarray, dataset: Dataset, frame_index: int) -> np.ndarray:
    """Return a frame as 8-bit pixels, using the header's LUT, window or bit depth. MONOCHROME1 isn't inverted."""
    if dataset.PhotometricInterpretation == "PALETTE COLOR":
        colors = apply_color_lut(frame, dataset)[..., :3]
        return scale_to_uint8(colors, 0, 255 if colors.max() < 256 else 65535)
    bit_depth = _get_bit_depth(dataset)
    if frame.ndim == 3:
        return scale_to_uint8(frame, 0, 2**bit_depth - 1)
    values = rescale_frame(frame, get_value_transform(dataset, frame_index)).astype(float)
    voi = get_functional_group(dataset, frame_index, "FrameVOILUTSequence")
    if voi.get("VOILUTSequence"):
        mapped = apply_voi(np.rint(values).astype(np.int64), voi)
        return scale_to_uint8(mapped, 0, 2 ** _infer_lut_bit_depth(voi) - 1)
    if _has_voi_window(voi):
        return _apply_voi_window(values, voi)
    if bit_depth > 8 and dataset.get("Modality") not in _RADIOGRAPH_MODALITIES:
        raise DisplaySettingsError(f"Some slices of {path} have no display settings, so it needs --window LOW:HIGH.")
    min_value = -(2 ** (bit_depth - 1)) if frame.dtype.kind == "i" else 0
    return scale_to_uint8(frame, min_value, min_value + 2**bit_depth - 1)


def _get_bit_depth(dataset: Dataset) -> int:
    return int(dataset.get("BitsStored") or dataset.BitsAllocated)


def _has_voi_window(voi: Dataset) -> bool:
    return bool(get_decimals(voi, "WindowCenter") and get_decimal(voi, "WindowWidth"))


def _apply_voi_window(values: np.ndarray, voi: Dataset) -> np.ndarray:
    center, width = get_decimal(voi, "WindowCenter"), get_decimal(voi, "WindowWidth")
    function = voi.get("VOILUTFunction")
    if function == "SIGMOID":
        return scale_to_uint8(expit(4 * (values - center) / width), 0, 1)
    if function != "LINEAR_EXACT":
        center, width = center - 0.5, max(width - 1, 0.01)
    return scale_to_uint8(values, center - width / 2, center + width / 2)


def _infer_lut_bit_depth(voi: Dataset) -> int:
    """Return the bit depth of a VOI LUT's entries. Some declare 16 bits, but use only 10, 12 or 14."""
    entry_count, first_input, declared_bits = voi.VOILUTSequence[0].LUTDescriptor
    inputs = np.arange(first_input, first_input + (entry_count or 65536))
    used_bits = int(apply_voi(inputs, voi).max()).bit_length()
    return int(declared_bits if used_bits >= declared_bits - 1 else max(used_bits, 1))
