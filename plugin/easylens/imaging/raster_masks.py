"""Foreground extraction from 2-D masks. A mask that isn't binary needs labels that select its foreground."""

from pathlib import Path

import numpy as np
from PIL import Image, ImageColor
from scipy import ndimage

from easylens.errors import InputError
from easylens.imaging.alignment import LABEL_SELECTION_HINT, check_background, format_truncated_list
from easylens.imaging.raster_images import apply_exif_orientation, decode_raster_image
from easylens.imaging.study import Study

_MIN_PEAK_INTENSITY = 32  # a lower peak is indistinguishable from JPEG ringing, or from small label numbers
_MAX_LABEL_MAP_LEVELS = 8  # a lossless mask with at most this many levels is a label map, not a blurred mask
_BLUR_RADIUS_PIXELS = 3  # the extent of a blurred edge on each side
_MAX_LISTED_VALUES = 12


def read_raster_mask(path: Path, study: Study, labels: tuple[str, ...], by_voxel: bool | None) -> np.ndarray:
    """Return the foreground as [rows, columns] of bool, in the EXIF orientation of `study`."""
    raster = decode_raster_image(path)
    values = _extract_channels(raster.image, labels)
    foreground = extract_foreground(path, values, labels, is_lossy=raster.is_lossy)
    if study.exif_orientation == 1 or raster.exif_orientation != 1:
        return foreground
    reoriented = apply_exif_orientation(foreground, study.exif_orientation)
    if by_voxel is not None:
        return reoriented if by_voxel else foreground
    if reoriented.shape == foreground.shape and not np.array_equal(reoriented, foreground):
        raise InputError(
            f"{study.path} has the EXIF orientation {study.exif_orientation}, but its mask {path} has none. Set "
            "mask_align to position if the mask was drawn on the displayed image, or to voxels if on the stored pixels."
        )
    return foreground if foreground.shape == study.stored_plane_shape else reoriented


def _extract_channels(image: Image.Image, labels: tuple[str, ...]) -> np.ndarray:
    """Return the values to match `labels` against, as [rows, columns, channels].

    A palette image gives its indices if a label is numeric, or if no color is requested and it looks like a label map.
    """
    has_numeric_label = any(label.isdecimal() for label in labels)
    stored = np.atleast_3d(np.asarray(image))
    if image.mode == "P":
        if has_numeric_label or (set(labels) <= {"all"} and _is_label_map(stored)):
            return stored
    elif len(image.getbands()) == 1:
        return stored.astype(np.uint8) * np.uint8(255) if image.mode == "1" and not has_numeric_label else stored
    colors, alpha = np.split(np.asarray(image.convert("RGBA")), [3], axis=-1)
    is_alpha_only = not colors.any() and not alpha.all()
    return alpha if is_alpha_only else colors * (alpha > 0)


def _is_label_map(palette_indices: np.ndarray) -> bool:
    """Return whether there are few distinct indices, and at least half of the border has the index 0."""
    border = np.concatenate([palette_indices[0], palette_indices[-1], palette_indices[:, 0], palette_indices[:, -1]])
    return bool(len(np.unique(palette_indices)) <= _MAX_LABEL_MAP_LEVELS and np.mean(border == 0) >= 0.5)


def extract_foreground(path: Path, values: np.ndarray, labels: tuple[str, ...], *, is_lossy: bool) -> np.ndarray:
    """Return [rows, columns] of bool: the pixels that match `labels` or, without labels, the only non-zero value.

    Args:
        path: The mask file, for error messages.
        values: [rows, columns, channels].
        labels: Normalized pixel values or colors, or ("all",).
        is_lossy: Whether `values` may have compression artifacts.
    """
    values = np.nan_to_num(values)
    has_specific_labels = labels not in ((), ("all",))
    if not values.any() and not has_specific_labels:
        return np.zeros(values.shape[:2], bool)
    binarized = _binarize_blurred_mask(values, is_lossy) if is_lossy or not has_specific_labels else None
    if is_lossy and binarized is None:
        raise InputError(
            f"{path} is a JPEG whose values are too low or too varied for a mask. Save the original mask as PNG."
        )
    if binarized is not None:
        values = binarized
    if has_specific_labels:
        return np.asarray(np.any([_match_label(path, values, label, is_lossy) for label in labels], axis=0))

    foreground = np.asarray(values.any(axis=-1))
    if not labels:
        interior = foreground if binarized is None else foreground & ~_find_edges(values, 1)  # colors blend at edges
        pixels = values[interior]
        if (pixels != pixels[:1]).any():
            raise InputError(f"{path} isn't a binary mask: it has {_describe_values(pixels)}. {LABEL_SELECTION_HINT}")
        check_background(path, foreground)
    return foreground


def _binarize_blurred_mask(values: np.ndarray, is_lossy: bool) -> np.ndarray | None:
    """Return 0 or 255 per channel if `values` is a binary mask blurred by compression or resizing, otherwise None."""
    intensity = values.max(axis=-1)
    peak = float(intensity.max())
    if not peak:
        return values
    if peak < _MIN_PEAK_INTENSITY and values.dtype.kind != "f":
        return None
    if not is_lossy:
        levels = np.unique(intensity)
        if len(levels) <= _MAX_LABEL_MAP_LEVELS or (levels > peak / 2).sum() < 2:
            return None
    threshold = 128 if 192 <= peak <= 255 else peak / 2
    binarized = (values >= threshold) * np.uint8(255)
    interior = ~_find_edges(binarized, _BLUR_RADIUS_PIXELS)
    plateau = max(intensity[interior].max(initial=0), 0.75 * peak)  # ringing overshoots at the edges
    intermediate = (abs(intensity) > 0.15 * peak) & (intensity < 0.8 * plateau)
    is_blur_at_edges = (intermediate & interior).sum() <= 0.05 * binarized.any(axis=-1).sum()
    # The second condition rejects noisy images, in which every pixel is near an edge.
    return binarized if is_blur_at_edges and intermediate.mean() < 0.2 else None


def _find_edges(binarized: np.ndarray, radius: int) -> np.ndarray:
    """Return [rows, columns] of bool: the pixels within `radius` of a change in any channel."""
    size = (2 * radius + 1, 2 * radius + 1, 1)
    varies = ndimage.maximum_filter(binarized, size) != ndimage.minimum_filter(binarized, size)
    return np.asarray(varies.any(axis=-1))


def _describe_values(pixels: np.ndarray) -> str:
    """Return a phrase that lists the distinct gray values or colors of [n, channels]."""
    limit = _MAX_LISTED_VALUES + 1  # one extra, to detect truncation
    if (pixels == pixels[:, :1]).all():
        noun, names = "values", [f"{value:g}" for value in np.unique(pixels[:, 0])[:limit]]
    else:
        noun, names = "colors", [f"#{code:06x}" for code in np.unique(pixels.astype(int) @ [65536, 256, 1])[:limit]]
    return f"the {noun} {format_truncated_list(names, _MAX_LISTED_VALUES)}"


def _match_label(path: Path, values: np.ndarray, label: str, is_lossy: bool) -> np.ndarray:
    """Return [rows, columns] of bool: the pixels that have the value or color `label`.

    A hexadecimal color in a lossless mask must match exactly. Other colors are compared with each channel thresholded.
    """
    if label.isdecimal():
        return np.asarray((values == int(label)).all(axis=-1))
    try:
        color = np.array(ImageColor.getrgb(label)[:3])
    except ValueError:
        raise InputError(f"{path}: the label {label!r} is neither a pixel value nor a color.") from None
    is_exact = label.startswith("#") and not is_lossy
    channel_matches = values == color if is_exact else (values >= 128) == (color >= 128)
    return np.asarray(channel_matches.all(axis=-1))
