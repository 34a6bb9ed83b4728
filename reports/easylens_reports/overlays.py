"""Images for reports, with a scan's heat map or outlines drawn on them."""

import base64
import io
from collections.abc import Sequence

import numpy as np
from matplotlib import colormaps
from PIL import Image, ImageDraw
from scipy import ndimage

from easylens.results.boxes import convert_to_source_box, resample_patch_grid
from easylens.results.image_scan import Box, Scan

REPORT_IMAGE_SIZE = 512  # pixels along the longer edge
FINDING_COLOR = "#ff4d4d"
AXIS_COLOR = "#ff4dd2"
REWRITTEN_COLOR = "#2ee6ff"
MASK_COLOR = "#5cff5c"
PEAK_COLOR = "#ffffff"
COLORMAP_NAME = "inferno"
MAX_NORMALIZED_SCORE = 1.5  # the top of the colormap; 1 is the threshold


def resize_for_report(image: Image.Image) -> Image.Image:
    """Return `image` as RGB, with a longer edge of REPORT_IMAGE_SIZE."""
    scale = REPORT_IMAGE_SIZE / max(image.size)
    size = (max(1, round(image.width * scale)), max(1, round(image.height * scale)))
    return image.convert("RGB").resize(size, Image.Resampling.LANCZOS)


def render_heat_map(image: Image.Image, scan: Scan, frame: Box) -> Image.Image:
    """Blend the scores over `image`, on the bank's scale: transparent for normal tissue, orange at the threshold."""
    pixels = np.asarray(resize_for_report(image), np.float32)
    normal_score, threshold = scan.heat_range
    patch_scores = (scan.heat - normal_score) / max(threshold - normal_score, 1e-9)
    if scan.status == "foreign":
        patch_scores = np.zeros_like(patch_scores)
    pixel_scores = resample_patch_grid(patch_scores.clip(0, MAX_NORMALIZED_SCORE), frame, pixels.shape[:2], 0)
    opacity = 0.75 * pixel_scores[..., None].clip(max=1) ** 2
    colors = colormaps[COLORMAP_NAME](pixel_scores / MAX_NORMALIZED_SCORE, bytes=True)[..., :3]
    return Image.fromarray((pixels * (1 - opacity) + colors * opacity).astype(np.uint8))


def render_outlines(
    image: Image.Image,
    scan: Scan,
    frame: Box,
    mask: np.ndarray | None = None,
    finding_masks: Sequence[np.ndarray] = (),
    long_axes: Sequence[Sequence[tuple[float, float]]] = (),
) -> Image.Image:
    """Outline the rewritten patches and the masks, draw the axes, and box each finding or else the peak.

    Args:
        image: The slice.
        scan: Its result.
        frame: The part of it that the model's input shows.
        mask: The reference mask, [rows, columns] of bool.
        finding_masks: The findings' masks on this slice, likewise.
        long_axes: The end points of the axes that were measured on this slice, in source pixels.
    """
    canvas = resize_for_report(image)
    is_rewritten = np.zeros(scan.heat.shape, np.uint8)
    is_rewritten.flat[list(scan.edited)] = 1
    rewritten_region = resample_patch_grid(is_rewritten, frame, (canvas.height, canvas.width), 0) > 0
    _draw_outline(canvas, rewritten_region, REWRITTEN_COLOR)
    if mask is not None:
        _draw_outline(canvas, _resize_mask(mask, canvas.size), MASK_COLOR)
    for finding_mask in finding_masks:
        _draw_outline(canvas, _resize_mask(finding_mask, canvas.size), FINDING_COLOR)
    for end_points in long_axes:
        canvas_points = np.array(end_points) * canvas.size / image.size - 0.5
        ImageDraw.Draw(canvas).line(canvas_points.round().ravel().tolist(), AXIS_COLOR)
    color, line_width = (FINDING_COLOR, 2) if scan.findings else (PEAK_COLOR, 1)
    for box in [finding.box for finding in scan.findings] or [scan.peak]:
        x0, y0, x1, y1 = convert_to_source_box(box, frame, canvas.size)
        ImageDraw.Draw(canvas).rectangle((x0 - 4, y0 - 4, x1 + 3, y1 + 3), outline=color, width=line_width)
    return canvas


def encode_data_uri(image: Image.Image) -> str:
    """Return a JPEG data URI of the image's pixels, without its metadata."""
    buffer = io.BytesIO()
    Image.fromarray(np.asarray(image)).save(buffer, "JPEG", quality=88, subsampling=0)
    return f"data:image/jpeg;base64,{base64.b64encode(buffer.getvalue()).decode()}"


def _resize_mask(mask: np.ndarray, size: tuple[int, int]) -> np.ndarray:
    return np.asarray(Image.fromarray(mask.astype(np.float32)).resize(size, Image.Resampling.BOX)) > 0


def _draw_outline(canvas: Image.Image, region: np.ndarray, color: str) -> None:
    """Draw a one-pixel line just outside `region`."""
    outline = ndimage.binary_dilation(region, np.ones((3, 3), bool)) & ~region
    canvas.paste(color, mask=Image.fromarray(outline))
