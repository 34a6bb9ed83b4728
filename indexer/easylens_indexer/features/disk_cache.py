"""Checkpoints on disk, so that an interrupted command resumes. They are patient data: private, and short-lived."""

import hashlib
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import numpy as np
from filelock import FileLock, Timeout
from safetensors import SafetensorError
from safetensors.numpy import load_file, save_file

from easylens.bank.filesystem.store import FilesystemStore
from easylens.bank.log import read_latest_entry
from easylens.errors import BankError
from easylens.user_cache import compute_cache_key, get_cache_directory
from easylens_indexer.features.feature_tables import FeatureTables

LOCATION_FILE_NAME = "bank.txt"  # in each job's directory: the location of its bank
DIGEST_SUFFIX = ".sha256"  # of the digest file beside each checkpoint file


@contextmanager
def open_job_directory(salt: str, job_key: str, location: str) -> Iterator[Path]:
    """Lock and yield the directory of one job on the bank at `location`. It is deleted only if the job succeeds.

    Files from an earlier run are deleted unless they match the digest that `write_atomically` recorded.
    """
    directory = get_cache_directory() / "work" / compute_cache_key(salt) / job_key
    with _translate_write_errors(directory):
        directory.parent.mkdir(parents=True, exist_ok=True, mode=0o700)
    _delete_orphaned_jobs(salt, location)
    with FileLock(directory.with_suffix(".lock")):
        with _translate_write_errors(directory):
            directory.mkdir(exist_ok=True)
            _delete_corrupt_files(directory)
            (directory / LOCATION_FILE_NAME).write_bytes(os.fsencode(_resolve_location(location)))
        yield directory
        shutil.rmtree(directory)


def delete_interrupted_jobs(salt: str, location: str) -> tuple[str, ...]:
    """Delete this machine's interrupted jobs for this bank, and for banks that no longer exist.

    Returns:
        The locations of the other banks that have jobs here.
    """
    for directory in get_cache_directory().glob(f"work/{compute_cache_key(salt)}/*/"):
        _delete_if_unlocked(directory)
    return _delete_orphaned_jobs(salt, location)


@contextmanager
def write_atomically(path: Path) -> Iterator[Path]:
    """Yield a temporary path to write to. It is then renamed to `path`, with its digest beside it."""
    temporary_path = path.with_suffix(".part")
    with _translate_write_errors(path):
        yield temporary_path
        _get_digest_path(path).write_bytes(_hash_file(temporary_path))
        temporary_path.replace(path)


def save_tables(path: Path, tables: FeatureTables) -> None:
    """Write `tables` to a safetensors file, atomically."""
    columns = {
        f"{table_name}/{column_name}": np.ascontiguousarray(column)
        for table_name, table in tables.items()
        for column_name, column in table.items()
    }
    with write_atomically(path) as temporary_path:
        save_file(columns, temporary_path)


def load_tables(path: Path) -> FeatureTables:
    """Read a file that `save_tables` wrote."""
    tables: FeatureTables = {}
    for key, column in load_file(path).items():
        table_name, column_name = key.split("/")
        tables.setdefault(table_name, {})[column_name] = column
    return tables


def _delete_orphaned_jobs(salt: str, location: str) -> tuple[str, ...]:
    """Delete the jobs of banks that were deleted or replaced, and return the locations of the remaining banks."""
    other_locations = set()
    for directory in get_cache_directory().glob("work/*/*/"):
        salt_key = directory.parent.name
        if salt_key == compute_cache_key(salt):
            continue
        try:
            job_location = os.fsdecode((directory / LOCATION_FILE_NAME).read_bytes())
        except OSError:
            job_location = ""
        if job_location in ("", _resolve_location(location)) or _is_bank_gone(job_location, salt_key):
            _delete_if_unlocked(directory)
        else:
            other_locations.add(job_location)
    return tuple(sorted(other_locations))


def _is_bank_gone(location: str, salt_key: str) -> bool:
    # No server is contacted, since the API key in the environment may be meant for another.
    if "://" in location:
        return False
    try:
        return compute_cache_key(read_latest_entry(FilesystemStore(Path(location))).fields.get("salt")) != salt_key
    except BankError:
        return False


def _resolve_location(location: str) -> str:
    return str(Path(location).expanduser().resolve()) if location and "://" not in location else location


def _delete_if_unlocked(directory: Path) -> None:
    with suppress(Timeout, FileNotFoundError), FileLock(directory.with_suffix(".lock"), blocking=False):
        shutil.rmtree(directory)


def _delete_corrupt_files(directory: Path) -> None:
    for path in [path for path in directory.rglob("*") if path.is_file() and path.suffix != DIGEST_SUFFIX]:
        digest_path = _get_digest_path(path)
        if not (digest_path.exists() and digest_path.read_bytes() == _hash_file(path)):
            path.unlink()


def _get_digest_path(path: Path) -> Path:
    return path.with_name(path.name + DIGEST_SUFFIX)


def _hash_file(path: Path) -> bytes:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").digest()


@contextmanager
def _translate_write_errors(path: Path) -> Iterator[None]:
    try:
        yield
    except (OSError, SafetensorError) as error:
        raise BankError(
            f"Can't write work in progress to {path.parent}: {error}. Set XDG_CACHE_HOME to a directory with 7 GB free."
        ) from error
