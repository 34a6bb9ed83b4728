"""Streaming a request's body to disk within the limits, and identifying its format by content."""

import asyncio
import mmap
import re
import shutil
from collections.abc import AsyncIterator
from http import HTTPStatus
from pathlib import Path

from starlette.requests import Request

from easylens_service.errors import ServiceError

IDLE_TIMEOUT_SECONDS = 60  # a stalled upload would hold a slot of the queue
MIN_FREE_BYTES = 1_000_000_000
MAX_HEADER_BYTES = 1_000_000
_WRITE_BUFFER_BYTES = 1 << 20
_SIGNATURES = (  # the offset, the bytes there, and the suffix that `read_study` needs
    (128, b"DICM", ".dcm"),
    (0, b"PK\3\4", ".zip"),
    (0, b"\x1f\x8b", ".nii.gz"),
    (344, b"n+1\0", ".nii"),
    (4, b"n+2\0", ".nii"),
    (0, b"NRRD000", ".nrrd"),
    (0, b"ObjectType", ".mha"),
    (0, b"NDims", ".mha"),
    (0, b"\x89PNG", ".png"),
    (0, b"\xff\xd8\xff", ".jpg"),
    (0, b"II*\0", ".tif"),
    (0, b"MM\0*", ".tif"),
)


def check_declared_size(request: Request, max_bytes: int, data_directory: Path | None = None) -> None:
    """Refuse a body by its Content-Length, before any of it is read."""
    byte_count = int(request.headers.get("content-length", 0))
    _check_size(byte_count, max_bytes)
    if data_directory and shutil.disk_usage(data_directory).free < byte_count + MIN_FREE_BYTES:
        raise ServiceError(HTTPStatus.INSUFFICIENT_STORAGE, "The node's disk is nearly full. Delete finished jobs.")


async def iterate_body(request: Request, max_bytes: int) -> AsyncIterator[bytes]:
    """Yield the body in blocks of about 1 MB."""
    chunks, buffer, byte_count = request.stream(), bytearray(), 0
    while True:
        try:
            async with asyncio.timeout(IDLE_TIMEOUT_SECONDS):
                chunk = await anext(chunks, None)
        except TimeoutError:
            raise ServiceError(HTTPStatus.REQUEST_TIMEOUT, f"No data came for {IDLE_TIMEOUT_SECONDS} s.") from None
        if chunk is None:
            break
        byte_count += len(chunk)
        _check_size(byte_count, max_bytes)
        buffer += chunk
        if len(buffer) >= _WRITE_BUFFER_BYTES:
            yield bytes(buffer)
            buffer.clear()
    yield bytes(buffer)


async def read_body(request: Request, max_bytes: int) -> bytes:
    check_declared_size(request, max_bytes)
    return b"".join([block async for block in iterate_body(request, max_bytes)])


async def store_upload(request: Request, directory: Path, max_bytes: int) -> str:
    """Write the body to a file in `directory`, and return its name, which has the suffix of its format."""
    path = directory / "upload"
    path.touch(0o600)
    with path.open("wb") as file:
        async for block in iterate_body(request, max_bytes):
            await asyncio.to_thread(file.write, block)
    return path.rename(path.with_suffix(await asyncio.to_thread(detect_suffix, path))).name


def detect_suffix(path: Path) -> str:
    """Return the suffix for the file's content. A header that names another file is refused, as ITK would read that."""
    with path.open("rb") as file:
        header = file.read(MAX_HEADER_BYTES)
    suffix = next((suffix for offset, signature, suffix in _SIGNATURES if header.startswith(signature, offset)), None)
    if suffix is None:
        raise ServiceError(
            HTTPStatus.UNSUPPORTED_MEDIA_TYPE,
            "The body must be a zip of DICOM, or one DICOM, NIfTI, NRRD, MetaImage, PNG, JPEG or TIFF file, with no "
            "form encoding (curl -X POST -T FILE); or UIDs with the Content-Type application/json.",
        )
    if (suffix == ".nrrd" and not _is_attached_nrrd(header)) or (suffix == ".mha" and not _is_attached_mha(path)):
        message = "The header refers to a separate data file. Send one .nrrd or .mha file that includes the voxels."
        raise ServiceError(HTTPStatus.UNSUPPORTED_MEDIA_TYPE, message)
    return suffix


def _is_attached_nrrd(content: bytes) -> bool:
    header_end = re.search(rb"\n\r?\n", content)
    return header_end is not None and not re.search(rb"(?i)data ?file\s*:", content[: header_end.start()])


def _is_attached_mha(path: Path) -> bool:
    """Search the whole file for a second key, since MetaIO's parser can skip a line."""
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
        offset = content.find(b"ElementDataFile")
        is_local = offset > 0 and re.match(rb"ElementDataFile ?= ?LOCAL\r?\n", content[offset : offset + 32])
        return bool(is_local) and content.find(b"ElementDataFile", offset + 1) < 0


def _check_size(byte_count: int, max_bytes: int) -> None:
    if byte_count > max_bytes:
        raise ServiceError(HTTPStatus.CONTENT_TOO_LARGE, f"The body exceeds the limit of {max_bytes:,} bytes.")
