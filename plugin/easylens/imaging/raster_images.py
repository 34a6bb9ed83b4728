"""Readers for PNG, JPEG, TIFF and other raster images."""

from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import ExifTags, Image, ImageOps, UnidentifiedImageError

from easylens.errors import InputError
from easylens.imaging.files import check_size
from easylens.imaging.study import Study
from easylens.imaging.windows import check_hounsfield, require_window, resolve_window, sample_values


class RasterImage(NamedTuple):
    """A decoded image, with the metadata needed to interpret its pixels."""

    image: Image.Image  # with `exif_orientation` applied
    exif_orientation: int  # 1 is the identity
    is_lossy: bool
    is_zero_white: bool  # Pillow inverts such a TIFF itself only up to 8 bits


def decode_raster_image(path: Path) -> RasterImage:
    """Decode a single-page image, and apply its EXIF orientation."""
    with path.open("rb") as stream:
        try:
            image = Image.open(stream, formats=["PNG", "JPEG", "TIFF", "BMP", "WEBP", "GIF"])
        except UnidentifiedImageError:
            raise InputError(f"{path} is damaged, or isn't PNG, JPEG, TIFF, DICOM, NIfTI, NRRD or MetaImage.") from None
        check_size(path, 1, image.height, image.width)
        is_jpeg = image.format in ("JPEG", "MPO")
        if not is_jpeg and (page_count := getattr(image, "n_frames", 1)) > 1:
            raise InputError(f"{path} has {page_count} pages. Save one page per file, or use NIfTI, NRRD or DICOM.")
        if len(image.getbands()) > 1 and any(";16" in str(tile[3]) for tile in image.tile):
            raise InputError(f"{path} has several 16-bit channels. Save it as 16-bit grayscale or as 8-bit color.")
        tags = image.getexif()
        orientation = tags.get(ExifTags.Base.Orientation, 1)
        is_zero_white = image.format == "TIFF" and tags.get(ExifTags.Base.PhotometricInterpretation) == 0
        ImageOps.exif_transpose(image, in_place=True)
        image.load()
    return RasterImage(image, orientation if orientation in range(1, 9) else 1, is_jpeg, is_zero_white)


def apply_exif_orientation(foreground: np.ndarray, orientation: int) -> np.ndarray:
    """Return [rows, columns] of bool, rotated or flipped by the EXIF `orientation`."""
    image = Image.fromarray(foreground)
    image.getexif()[ExifTags.Base.Orientation] = orientation
    return np.asarray(ImageOps.exif_transpose(image), np.uint8) > 0


def read_raster_image(path: Path, window: str | None) -> Study:
    """Read an image as a one-slice study. `window` applies only to images of more than 8 bits per pixel."""
    image, orientation, _, is_zero_white = decode_raster_image(path)
    if not image.mode.startswith(("I", "F")):
        pixels = np.asarray(image if image.mode == "L" else image.convert("RGB"))
        return Study(path, pixels[None], exif_orientation=orientation)
    values = np.asarray(image)[None]
    window = require_window(path, window, f"more than 8 bits per pixel (values {values.min():g} to {values.max():g})")
    window = resolve_window(path, window, sample_values(values), is_volume=False)
    check_hounsfield(path, window, values)
    return Study(path, values, window, inverted=is_zero_white, exif_orientation=orientation)
