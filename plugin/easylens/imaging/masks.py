"""The entry point for reading a mask in any format."""

import re
from collections.abc import Iterable
from pathlib import Path

from easylens.errors import InputError
from easylens.imaging.alignment import Mask, align_2d_mask
from easylens.imaging.files import detect_format, translate_read_errors
from easylens.imaging.label_volumes import read_label_volume
from easylens.imaging.raster_masks import read_raster_mask
from easylens.imaging.study import Study


def read_mask(
    path: Path, study: Study, labels: Iterable[str] = (), channel: int | None = None, by_voxel: bool | None = None
) -> Mask:
    """Read an image, a label volume, a DICOM-SEG or an RTSTRUCT, aligned with `study`.

    Args:
        path: The mask file.
        study: The scan that the mask belongs to.
        labels: The values, colors, segments or structures to select, case-insensitive; or ["all"].
        channel: The channel index in a 4-D volume.
        by_voxel: True aligns the mask with the scan's stored array, and False by the headers' positions. With None,
            a mask whose alignment is ambiguous raises `InputError`.
    """
    labels = normalize_labels(labels)
    with translate_read_errors(path):
        if path.is_dir():
            raise InputError(f"{path} is a directory, but a mask must be one file. Use one row per file.")
        file_format = detect_format(path)
        if file_format == "volume":
            return read_label_volume(path, study, labels, channel, by_voxel)
        if channel is not None:
            raise InputError(
                f"mask_channel is {channel}, but {path} has no channels. "
                "Select colors, segments and structures with mask_label."
            )
        if file_format == "dicom":
            from easylens.imaging.dicom.masks import read_dicom_mask

            return read_dicom_mask(path, study, labels)
        return align_2d_mask(path, study, read_raster_mask(path, study, labels, by_voxel))


def normalize_labels(labels: Iterable[str]) -> tuple[str, ...]:
    """Split `labels` at |, case-fold them, and strip the zero fraction that data frames append, as in 2.0."""
    names = (name.strip().casefold() for label in labels for name in label.split("|"))
    return tuple(re.sub(r"^(\d+)[.,]0+$", r"\1", name) for name in names if name)
