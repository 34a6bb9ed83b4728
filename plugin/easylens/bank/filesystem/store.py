"""A bank's store as files: entries in `log/`, backup entries in `spares/`, and `parts/`."""

import copy
import errno
import fcntl
import os
import re
import secrets
import weakref
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path

import numpy as np

from easylens.bank.index import Index
from easylens.bank.parts import (
    CorruptionError,
    TableSpec,
    build_part_name,
    decode_arrays,
    encode_arrays,
    parse_entry_number,
)
from easylens.bank.schema import Arrays, Points
from easylens.errors import BankError
from easylens.private_files import DISK_FULL_ERRNOS, describe_os_error

# A bank is patient data: the umask sets the group's permissions, and other users have none.
DIRECTORY_MODE = 0o770
FILE_MODE = 0o660
LOG_DIRECTORY = "log"
BACKUP_DIRECTORY = "spares"
PARTS_DIRECTORY = "parts"
RESERVE_BYTES = 2**18  # preallocated, so that a full disk has space for the log entry of the prune that frees it


class FilesystemStore:
    """Implements `Store` in a directory."""

    grace_seconds = 0.0  # readers keep their files open
    searches_parts = False  # each reader builds its own shards

    def __init__(self, root: Path) -> None:
        self.location = str(root)
        self.root = root.expanduser().absolute()
        self._log_directory = self.root / LOG_DIRECTORY
        self._backup_directory = self.root / BACKUP_DIRECTORY
        self._parts_directory = self.root / PARTS_DIRECTORY
        self._reserve_path = self.root / ".reserve"
        self._pinned_descriptors: dict[str, int] = {}  # by part name

    def create_layout(self) -> None:
        with self._translate_os_errors("create"):
            self.root.mkdir(DIRECTORY_MODE, parents=True, exist_ok=True)
            if self._has_other_files() and not (self.get_latest_entry() or self.get_latest_backup_entry()):
                raise BankError(f"{self.location} is neither empty nor a bank. Choose a new or empty directory.")
            for directory in (self._log_directory, self._parts_directory):
                directory.mkdir(DIRECTORY_MODE, exist_ok=True)
            _sync_directory(self.root)

    def get_latest_entry(self) -> tuple[int, bytes] | None:
        with self._translate_os_errors("read"):
            return _read_latest_entry_file(self._log_directory)

    def append_entry(self, entry_number: int, data: bytes) -> bool:
        return self._write_with_reserve(self._write_entry, entry_number, data)

    def get_latest_backup_entry(self) -> tuple[int, bytes] | None:
        with self._translate_os_errors("read"):
            return _read_latest_entry_file(self._backup_directory)

    def put_backup_entry(self, entry_number: int, data: bytes) -> None:
        self._write_with_reserve(self._write_backup_entry, entry_number, data)
        self._fill_reserve(max(RESERVE_BYTES, 4 * len(data)))

    def put_blob(self, name: str, data: bytes) -> None:
        with self._translate_os_errors("write"), self._write_temporary_file(name, data) as temporary_path:
            temporary_path.replace(self._parts_directory / name)
            _sync_directory(self._parts_directory)

    def get_blob(self, name: str) -> bytes:
        with self._translate_os_errors("read"):
            if name in self._pinned_descriptors:
                return _read_descriptor(self._pinned_descriptors[name])
            path = self._parts_directory / name
            try:
                return path.read_bytes()
            except FileNotFoundError:
                raise CorruptionError(f"File {path} is missing.") from None

    def put_points(self, name: str, points: Points) -> None:
        self.put_blob(name, encode_arrays({"vectors": points.vectors}))

    def get_vectors(self, name: str, table: TableSpec) -> np.ndarray:
        label = f"File {self._parts_directory / name}"
        vectors = decode_arrays(self.get_blob(name), label).get("vectors")
        if vectors is None or not table.matches_vectors(vectors):
            raise CorruptionError(f"{label} doesn't match its digest.")
        return vectors

    def check_payloads(self, name: str, table: TableSpec, columns: Arrays) -> None:
        """Do nothing: shards are built from `columns`, so their payloads can't differ."""

    def open_index(self, name: str, table: TableSpec, columns: Arrays, load_vectors: Callable[[], np.ndarray]) -> Index:
        from easylens.bank.filesystem.edge import EdgeIndex  # only searches need the engine

        return EdgeIndex(Points(load_vectors(), columns, table.filter_by))

    def pin_parts(self, names: Iterable[str]) -> FilesystemStore:
        view = copy.copy(self)
        view._pinned_descriptors = {}
        for name in names:
            with self._translate_os_errors("read"), suppress(FileNotFoundError):
                descriptor = os.open(self._parts_directory / name, os.O_RDONLY)
                view._pinned_descriptors[name] = descriptor
                weakref.finalize(view, os.close, descriptor)
        return view

    def list_parts(self) -> set[str]:
        with self._translate_os_errors("read"):
            return set(_list_visible_names(self._parts_directory))

    def delete_parts(self, names: Iterable[str]) -> None:
        with self._translate_os_errors("write"):
            for name in names:
                (self._parts_directory / name).unlink(missing_ok=True)
            _sync_directory(self._parts_directory)
        self._fill_reserve(RESERVE_BYTES)

    def close(self) -> None:
        """Do nothing: snapshots own the open files."""

    def _has_other_files(self) -> bool:
        """Return whether the root contains anything but what an interrupted creation of a bank leaves."""
        expected_names = {LOG_DIRECTORY, BACKUP_DIRECTORY, PARTS_DIRECTORY, "lost+found"}
        return bool(
            set(_list_visible_names(self.root)) - expected_names
            or any(parse_entry_number(name) is None for name in _list_visible_names(self._parts_directory))
            or _list_visible_names(self._log_directory)
            or _list_visible_names(self._backup_directory)
        )

    def _write_with_reserve[T](self, write: Callable[[int, bytes], T], entry_number: int, data: bytes) -> T:
        """Call `write`. If the disk is full, free the reserved space and call it again."""
        with self._translate_os_errors("write"):
            try:
                return write(entry_number, data)
            except OSError as error:
                if error.errno not in DISK_FULL_ERRNOS:
                    raise
            self._reserve_path.unlink(missing_ok=True)
            return write(entry_number, data)

    def _fill_reserve(self, byte_count: int) -> None:
        """Grow the reserve file to `byte_count` if space allows. Random bytes defeat filesystem compression."""
        with suppress(OSError), open(self._reserve_path, "ab", opener=partial(os.open, mode=FILE_MODE)) as file:
            file.write(os.urandom(max(byte_count - file.tell(), 0)))

    def _write_entry(self, entry_number: int, data: bytes) -> bool:
        path = self._log_directory / f"{entry_number:08d}.json"
        temporary_name = build_part_name(entry_number, secrets.token_hex(8), "entry")
        with self._write_temporary_file(temporary_name, data) as temporary_path:
            # The temporary file can be missing only if a prune has committed this entry number or a later one.
            with suppress(FileExistsError, FileNotFoundError):
                _link_exclusively(temporary_path, path)
            _sync_directory(self._log_directory)
            return path.read_bytes() == data

    def _write_backup_entry(self, entry_number: int, data: bytes) -> None:
        self._backup_directory.mkdir(DIRECTORY_MODE, exist_ok=True)
        # The temporary file is named for the next entry, so only a prune that supersedes this entry can delete it.
        temporary_name = build_part_name(entry_number + 1, secrets.token_hex(8), "spare")
        with self._write_temporary_file(temporary_name, data) as temporary_path:
            with suppress(FileNotFoundError):
                temporary_path.replace(self._backup_directory / f"{entry_number:08d}.json")
            _sync_directory(self._backup_directory)

    @contextmanager
    def _write_temporary_file(self, name: str, data: bytes) -> Iterator[Path]:
        """Yield a durable temporary file. It is named like a part, so that `prune` deletes it after a crash."""
        path = self._parts_directory / f"{name}.{secrets.token_hex(4)}.tmp"
        try:
            with os.fdopen(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, FILE_MODE), "wb") as file:
                file.write(data)
                file.flush()
                os.fsync(file.fileno())
            yield path
        finally:
            path.unlink(missing_ok=True)

    @contextmanager
    def _translate_os_errors(self, operation: str) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise BankError(f"Can't {operation} the bank at {self.location}: {describe_os_error(error)}.") from error


def _list_visible_names(directory: Path) -> list[str]:
    """List a directory, ignoring the hidden files that desktops and network filesystems create."""
    try:
        return [path.name for path in directory.iterdir() if not path.name.startswith(".")]
    except FileNotFoundError, NotADirectoryError:
        return []


def _read_latest_entry_file(directory: Path) -> tuple[int, bytes] | None:
    name = max((name for name in _list_visible_names(directory) if re.fullmatch(r"\d{8}\.json", name)), default=None)
    return (int(name[:8]), (directory / name).read_bytes()) if name else None


def _read_descriptor(descriptor: int) -> bytes:
    """Read a whole file without moving its offset, which threads share."""
    data = b""
    while chunk := os.pread(descriptor, os.fstat(descriptor).st_size - len(data), len(data)):
        data += chunk
    return data


def _link_exclusively(source_path: Path, target_path: Path) -> None:
    """Make `source_path` available as `target_path` atomically, unless that exists."""
    try:
        target_path.hardlink_to(source_path)
    except OSError as error:
        if error.errno not in (errno.EPERM, errno.ENOTSUP, errno.ENOSYS):  # filesystems without hard links
            raise
        with (target_path.parent / ".lock").open("a") as lock_file:
            fcntl.flock(lock_file, fcntl.LOCK_EX)
            if not target_path.exists():
                source_path.rename(target_path)


def _sync_directory(directory: Path) -> None:
    descriptor = os.open(directory, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
