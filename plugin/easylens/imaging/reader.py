"""The entry point for reading a study in any format."""

import logging
from os import PathLike
from pathlib import Path

import numpy as np

from easylens.errors import InputError
from easylens.imaging.files import check_physical_size, detect_format, translate_read_errors
from easylens.imaging.raster_images import read_raster_image
from easylens.imaging.sources import is_url
from easylens.imaging.study import Study
from easylens.imaging.volumes import read_volume
from easylens.imaging.windows import (
    AUTO_WINDOW,
    build_sample_index,
    check_rescaled_once,
    is_ct_window,
    normalize_window,
)

logger = logging.getLogger("easylens")


def read_study(
    path: str | PathLike[str], window: str | None = None, *, series: str | None = None, quiet: bool = False
) -> Study:
    """Read a raster image, a volume (NIfTI, NRRD or MetaImage), or DICOM: a file, directory, zip, DICOMDIR or URL.

    Args:
        path: The file, directory or DICOMweb URL.
        window: "lung", "medgemma-1.5" or "LOW:HIGH", which CT requires; "auto", which normalizes each scan and is the
            default for volumes with no fixed scale, such as MRI; or "native", for a DICOM header's window. 8-bit
            images are treated as already windowed.
        series: The number of the series to read if there are several, as listed in the error message.
        quiet: Don't log `Study.notes` as warnings.
    """
    if window is not None:
        window = normalize_window(window)
    study = _decode_study(path, window, series)
    if study.is_volume and study.extent_mm and study.spacing_mm:
        check_physical_size(study.path, study.extent_mm, study.spacing_mm)
    if study.window and study.window != AUTO_WINDOW:
        _check_window_fits(study, study.window)
    if not quiet:
        for note in study.notes:
            logger.warning("%s: %s", study.path, note)
    return study


def _decode_study(source: str | PathLike[str], window: str | None, series: str | None) -> Study:
    if is_url(source):
        from easylens.imaging.dicom.web import read_series

        return read_series(source, window)
    path = Path(source)
    with translate_read_errors(path):
        match detect_format(path):
            case "dicom":
                from easylens.imaging.dicom.pixels import read_dicom

                return read_dicom(path, window, series)
            case "volume":
                return read_volume(path, window)
            case _:
                return read_raster_image(path, window)


def _check_window_fits(study: Study, window: str) -> None:
    """Raise `InputError` if `window` saturates every pixel of a study that has more than two distinct values."""
    width, height = study.size
    sample = study.get_values(*build_sample_index((len(study), height, width)))
    if is_ct_window(window):
        check_rescaled_once(study.path, sample)
        if not study.is_volume:  # a slice above the head may contain only air
            return
    histograms = (study.image(index).convert("L").histogram() for index in range(len(study)))
    if any(any(histogram[1:255]) for histogram in histograms):
        return
    levels = np.unique(sample[np.isfinite(sample)])
    if len(levels) > 2:
        raise InputError(
            f"The window {window} saturates every pixel of {study.path}, whose values range from about {levels[0]:g} "
            f"to {levels[-1]:g}. Set --window LOW:HIGH to cover that range."
        )
