"""Enumeration of the DICOM instances in a file, directory or zip archive."""

import math
import re
import zipfile
from collections.abc import Callable, Iterator
from io import BytesIO
from itertools import islice
from pathlib import Path
from typing import IO

from easylens.errors import InputError
from easylens.imaging.dicom.series import Instance, read_dataset, read_instance
from easylens.imaging.files import MAX_FILES, MAX_ZIP_BYTES, is_dicom, is_zip, translate_read_errors

_MAX_HEADER_BYTES = 32_000_000  # of a zip member; an enhanced multi-frame header has up to a few kB per frame


def is_container(path: Path) -> bool:
    """Return whether `path` is a directory, a zip archive or a DICOMDIR, and so may contain several series."""
    return path.is_dir() or is_zip(path) or is_dicomdir(path)


def iterate_instances(path: Path) -> Iterator[Instance | None]:
    """Yield `read_instance` of each DICOM file at `path`. A DICOMDIR stands for its parent directory."""
    if is_zip(path):
        yield from _iterate_zip_instances(path)
        return
    if is_dicomdir(path):
        file_paths = list_dicom_files(path.parent)
    else:
        file_paths = list_dicom_files(path) if path.is_dir() else [path]
    for file_path in file_paths:
        with translate_read_errors(file_path):
            yield read_instance(file_path)


def is_dicomdir(path: Path) -> bool:
    return path.name.upper() == "DICOMDIR"


def list_dicom_files(directory: Path) -> list[Path]:
    entries = list(islice(directory.rglob("*"), MAX_FILES + 1))
    _check_file_count(directory, len(entries))
    return _filter_dicom_files([entry for entry in entries if entry.is_file()], lambda path: path.open("rb"))


def _iterate_zip_instances(path: Path) -> Iterator[Instance | None]:
    """Read the members into memory, so that no patient data is left in a temporary directory."""
    with zipfile.ZipFile(path) as archive:
        members = {path / member.filename: member for member in archive.infolist() if not member.is_dir()}
        _check_file_count(path, len(members))
        if sum(member.file_size for member in members.values()) > MAX_ZIP_BYTES:
            raise InputError(f"{path} contains more than {MAX_ZIP_BYTES:,} bytes. Extract it, and pass the directory.")
        for member_path in _filter_dicom_files(list(members), lambda member_path: archive.open(members[member_path])):
            with translate_read_errors(member_path):
                yield _read_zip_member(archive, members[member_path], member_path)


def _read_zip_member(archive: zipfile.ZipFile, member: zipfile.ZipInfo, path: Path) -> Instance | None:
    """Return `read_instance` of a member. A large one is decompressed only if its header accounts for its size."""
    if member.file_size > _MAX_HEADER_BYTES:
        with archive.open(member) as stream:
            prefix = stream.read(_MAX_HEADER_BYTES)
        pixel_bytes = 0
        if prefix[128:132] == b"DICM" and any(prefix[132:140]):
            header = read_dataset(BytesIO(prefix), include_pixels=False)
            if (instance := read_instance(path, header)) is None:
                return None
            sample_count = len(instance.planes) * math.prod(instance.shape) * header.get("SamplesPerPixel", 1)
            pixel_bytes = sample_count * header.BitsAllocated // 8
        if member.file_size > _MAX_HEADER_BYTES + 2 * pixel_bytes:  # an encoded frame can exceed its raw size
            raise InputError(
                f"{path} has {member.file_size:,} bytes, far more than the {pixel_bytes:,} bytes of pixels that its "
                "DICOM header declares. Remove it from the archive."
            )
    return read_instance(path, read_dataset(BytesIO(archive.read(member)), include_pixels=True))


def _check_file_count(path: Path, file_count: int) -> None:
    if file_count > MAX_FILES:
        raise InputError(f"{path} contains more than {MAX_FILES:,} files. Pass the directory of one study.")


def _filter_dicom_files(paths: list[Path], open_file: Callable[[Path], IO[bytes]]) -> list[Path]:
    """Return the DICOM files among `paths`, sorted.

    A file whose name differs from a DICOM sibling's only in its digits is included, so that an empty or corrupt slice
    raises an error instead of leaving a gap.
    """
    dicom_paths: list[Path] = []
    other_paths: list[Path] = []
    for path in paths:
        if not path.name.startswith("."):
            with open_file(path) as stream:
                (dicom_paths if is_dicom(path, stream) else other_paths).append(path)
    name_patterns = set(map(_mask_digits, dicom_paths)) if other_paths else set()
    return sorted(dicom_paths + [path for path in other_paths if _mask_digits(path) in name_patterns])


def _mask_digits(path: Path) -> Path:
    return path.with_name(re.sub(r"\d+", "0", path.name))
