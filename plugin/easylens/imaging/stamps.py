"""Window metadata on rendered images, stored in `Image.info` and in a PNG text chunk."""

from PIL import Image
from PIL.PngImagePlugin import PngInfo

from easylens.imaging.windows import normalize_window

WINDOW_METADATA_KEY = "easylens_window"


def stamped(image: Image.Image, window: str | None) -> Image.Image:
    """Record `window` in `image.info` and return `image`. Pillow preserves it in `convert`, `resize` and `crop`."""
    if window is not None:
        image.info[WINDOW_METADATA_KEY] = window
    return image


def get_stamped_window(image: Image.Image) -> str | None:
    """Return the normalized window recorded in `image`, or None."""
    if WINDOW_METADATA_KEY not in image.info:
        return None
    return normalize_window(str(image.info[WINDOW_METADATA_KEY]))


def build_png_info(image: Image.Image) -> PngInfo:
    """Return the `pnginfo` argument of `Image.save`, with the window as its only metadata."""
    png_info = PngInfo()
    if window := get_stamped_window(image):
        png_info.add_text(WINDOW_METADATA_KEY, window)
    return png_info
