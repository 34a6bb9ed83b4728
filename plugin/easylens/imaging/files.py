"""Format detection, size limits and error translation, shared by all readers."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Literal

from easylens.errors import InputError

MAX_SLICE_PIXELS = 80_000_000
MAX_SLICES = 10_000
MAX_VOXELS = 4_000_000_000
MAX_FILES = 50_000
MAX_ZIP_BYTES = 4_000_000_000  # uncompressed
MIN_PIXEL_MM = 0.002
MAX_LENGTH_MM = 2500.0  # of a volume's longest axis
MAX_WIDTH_MM = 1200.0  # of its other two
VOLUME_SUFFIXES = (".nii", ".nii.gz", ".hdr", ".hdr.gz", ".img", ".img.gz", ".nrrd", ".nhdr", ".mha", ".mhd")


def detect_format(path: Path) -> Literal["dicom", "volume", "raster"]:
    """Return the format family of `path`. Directories and zip archives are taken to contain DICOM."""
    if not path.exists():
        raise InputError(f"{path} doesn't exist.")
    if path.is_dir() or is_zip(path):
        return "dicom"
    with path.open("rb") as stream:
        if is_dicom(path, stream):
            return "dicom"
    return "volume" if path.name.lower().endswith(VOLUME_SUFFIXES) else "raster"


def is_zip(path: Path) -> bool:
    return path.suffix.lower() == ".zip" and path.is_file()


def is_dicom(path: Path, stream: IO[bytes]) -> bool:
    """Return whether `stream` has the DICOM prefix after its preamble, or `path` has the suffix .dcm."""
    return stream.read(132)[128:] == b"DICM" or path.suffix.lower() == ".dcm"


def check_size(path: Path, slice_count: int, row_count: int, column_count: int) -> None:
    """Raise `InputError` if the dimensions are zero or exceed the limits. Call it before decoding any pixels."""
    voxel_count = math.prod((slice_count, row_count, column_count))
    if not voxel_count:
        raise InputError(f"{path} has no pixels.")
    if slice_count > MAX_SLICES or row_count * column_count > MAX_SLICE_PIXELS or voxel_count > MAX_VOXELS:
        raise InputError(
            f"{path} is too large: {column_count}x{row_count}x{slice_count}. The limits are {MAX_SLICE_PIXELS:,} "
            f"pixels per slice, {MAX_SLICES:,} slices and {MAX_VOXELS:,} voxels."
        )


def check_physical_size(path: Path, extent_mm: tuple[float, ...], spacing_mm: tuple[float, ...]) -> None:
    """Raise `InputError` if a volume's extent or pixel spacing is impossible for a scan, as when its unit is wrong."""
    *_, width_mm, length_mm = sorted(extent_mm)
    if length_mm > MAX_LENGTH_MM or width_mm > MAX_WIDTH_MM or min(spacing_mm) < MIN_PIXEL_MM:
        extent = " x ".join(f"{side_mm:.4g}" for side_mm in extent_mm[::-1])
        raise InputError(
            f"{path} measures {extent} mm, with pixels of {min(spacing_mm):.3g} mm. The limits are "
            f"{MAX_LENGTH_MM:g} mm along one axis, {MAX_WIDTH_MM:g} mm along the others, and pixels of at least "
            f"{MIN_PIXEL_MM:g} mm. Correct the pixel spacing or its unit in the header."
        )


@contextmanager
def translate_read_errors(path: Path) -> Iterator[None]:
    """Re-raise exceptions as an `InputError` that names `path`, since decoders raise any type on corrupt files."""
    try:
        yield
    except InputError, ImportError, MemoryError:
        raise
    except Exception as error:
        cause = " ".join(str(error).split())[:300] or type(error).__name__
        raise InputError(f"{path} can't be read: {cause}") from error
