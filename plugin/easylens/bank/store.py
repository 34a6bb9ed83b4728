"""The storage interface that a directory and a Qdrant server both implement. Versioning is built on top of it."""

from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Protocol

import numpy as np

from easylens.bank.filesystem.store import FilesystemStore
from easylens.bank.index import Index
from easylens.bank.parts import TableSpec
from easylens.bank.schema import Arrays, Points
from easylens.errors import BankError


class Store(Protocol):
    """An append-only log and a set of immutable parts. Writes are durable on return. Thread-safe."""

    location: str  # contains no credentials, so it is safe to print
    grace_seconds: float  # how long readers need to release a version before its parts are deleted
    searches_parts: bool  # searches run on the stored parts, so a table's vectors can't be chunked

    def create_layout(self) -> None:
        """Create the directories or collections for the log and the parts. Idempotent."""

    def get_latest_entry(self) -> tuple[int, bytes] | None:
        """Return the number and data of the latest log entry, or None if there is no bank."""

    def append_entry(self, entry_number: int, data: bytes) -> bool:
        """Write a log entry, and return False if another has its number. After an error it may or may not exist."""

    def get_latest_backup_entry(self) -> tuple[int, bytes] | None:
        """Return the number and data of the latest backup entry. Backups are stored separately from the log."""

    def put_backup_entry(self, entry_number: int, data: bytes) -> None: ...

    def put_blob(self, name: str, data: bytes) -> None: ...

    def get_blob(self, name: str) -> bytes: ...

    def put_points(self, name: str, points: Points) -> None: ...

    def get_vectors(self, name: str, table: TableSpec) -> np.ndarray:
        """Return a part's vectors, verified against the table's digest."""

    def check_payloads(self, name: str, table: TableSpec, columns: Arrays) -> None:
        """Raise `CorruptionError` if the payloads that searches filter on differ from `columns`."""

    def open_index(self, name: str, table: TableSpec, columns: Arrays, load_vectors: Callable[[], np.ndarray]) -> Index:
        """Return a search index of a table. `load_vectors` must return its verified vectors."""

    def pin_parts(self, names: Iterable[str]) -> Store:
        """Return a view of the store that can read these parts even after their deletion, where that is possible."""

    def list_parts(self) -> set[str]:
        """Return the names of all parts, complete or not, and of anything else stored with them."""

    def delete_parts(self, names: Iterable[str]) -> None: ...

    def close(self) -> None: ...


def open_store(location: str | Path) -> Store:
    if "://" in str(location):
        from easylens.bank.server.store import ServerStore  # qdrant_client is slow to import

        return ServerStore(str(location))
    if not str(location):
        raise BankError("The bank's location is empty. Give a directory or a URL like https://host:6333/name.")
    return FilesystemStore(Path(location))
