"""A journal of results, from which an interrupted run resumes. It is patient data, so its file is private.

Results carry no patient id, and a similar case or an answer can derive from any patient of the bank. So a journal is
stale, and is cleared whole, once one of its banks has withdrawn a patient since its results were stored.
"""

import fcntl
import json
import logging
import os
import sqlite3
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, closing, contextmanager, suppress
from pathlib import Path
from typing import Any, BinaryIO

from easylens.bank.schema import State
from easylens.errors import InputError
from easylens.user_cache import compute_cache_key, get_cache_directory

APPLICATION_ID = int.from_bytes(b"EzLn")  # identifies the SQLite file as a journal
DEFAULT_DIRECTORY_NAME = "evaluations"  # in the cache: the journals that the user didn't name
REGISTRY_DIRECTORY_NAME = "journal-registry"  # in the cache: one file per journal, with its path, locked while in use
logger = logging.getLogger("easylens")


@contextmanager
def open_journal(run_identity: Any, user_path: Path | None, bank_states: Iterable[State]) -> Iterator[Journal]:
    """Open the journal at `user_path`, or else one in the user's cache, which is deleted when the run succeeds.

    Args:
        run_identity: Names the journal in the cache. Its `repr` must be the same in every run.
        user_path: A file that outlives the run.
        bank_states: The latest state of each bank that the run uses.
    """
    path = user_path or get_cache_directory() / DEFAULT_DIRECTORY_NAME / f"{compute_cache_key(run_identity)}.sqlite"
    with closing(Journal(path)) as journal, ExitStack() as stack:
        with suppress(OSError):  # a journal at `user_path` must work without a writable cache
            fcntl.flock(stack.enter_context(_open_registry_entry(path)), fcntl.LOCK_SH)
        for state in bank_states:
            if journal.is_stale(state):
                logger.warning("The results in %s may predate a patient's withdrawal, so they are deleted.", path)
                journal.clear_results()
            journal.record_withdrawals(state)
        yield journal
    if not user_path:
        path.unlink(missing_ok=True)
        _get_registry_path(path).unlink(missing_ok=True)


def clear_stale_journals(state: State) -> None:
    """Clear each of this user's journals on this machine that predates a withdrawal in `state`, or log why not."""
    if not state.withdrawn_patients:
        return
    for path in _list_journals():
        try:
            with closing(Journal(path)) as journal, _open_registry_entry(path) as registry_entry:
                if journal.is_stale(state):
                    fcntl.flock(registry_entry, fcntl.LOCK_EX | fcntl.LOCK_NB)
                    journal.clear_results()
                    journal.record_withdrawals(state)
        except (OSError, InputError) as error:
            cause = "a running command is using it" if isinstance(error, BlockingIOError) else error.__cause__ or error
            logger.warning(
                "The journal %s may hold a withdrawn patient's results, and wasn't cleared: %s. "
                "Run `easylens prune` again later, or delete the journal.",
                path,
                cause,
            )


def _list_journals() -> list[Path]:
    paths = {path.resolve() for path in get_cache_directory().glob(f"{DEFAULT_DIRECTORY_NAME}/*.sqlite")}
    for entry_path in get_cache_directory().glob(f"{REGISTRY_DIRECTORY_NAME}/*"):
        with suppress(OSError):
            paths.add(Path(os.fsdecode(entry_path.read_bytes())))
    return sorted(filter(Path.is_file, paths))


def _get_registry_path(journal_path: Path) -> Path:
    return get_cache_directory() / REGISTRY_DIRECTORY_NAME / compute_cache_key(str(journal_path.resolve()))


@contextmanager
def _open_registry_entry(journal_path: Path) -> Iterator[BinaryIO]:
    """Register the journal and yield its entry, to lock. Locking the journal itself would conflict with SQLite."""
    entry_path = _get_registry_path(journal_path)
    entry_path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    entry_path.touch(0o600)
    with entry_path.open("r+b", buffering=0) as entry:
        entry.write(os.fsencode(journal_path.resolve()))
        yield entry


def _compute_withdrawal_keys(state: State) -> set[str]:
    """Return a key for the bank itself, and one for each of its withdrawn patients."""
    return {
        compute_cache_key(state.salt),
        *(compute_cache_key(state.salt, patient_hash) for patient_hash in state.withdrawn_patients),
    }


class Journal:
    """JSON values by key. Without a path, they are held in memory."""

    def __init__(self, path: Path | None = None) -> None:
        self._path = path
        with self._translate_errors():
            if path:
                path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
                os.close(os.open(path, os.O_CREAT | os.O_RDWR, 0o600))
            self._database = sqlite3.connect(path or ":memory:", timeout=60)
            is_journal = self._query_scalar("PRAGMA application_id") == APPLICATION_ID
            if not is_journal and self._query_scalar("SELECT count(*) FROM sqlite_master"):
                raise sqlite3.DatabaseError("it is another program's database")
            if path:
                path.chmod(0o600)
            self._database.execute(f"PRAGMA application_id = {APPLICATION_ID}")
            self._database.execute("CREATE TABLE IF NOT EXISTS results (key TEXT PRIMARY KEY, value TEXT)")
            self._database.execute("CREATE TABLE IF NOT EXISTS withdrawals (key TEXT PRIMARY KEY)")

    def __contains__(self, key: str) -> bool:
        return bool(self._query_scalar("SELECT count(*) FROM results WHERE key = ?", key))

    def __getitem__(self, key: str) -> Any:
        return json.loads(self._query_scalar("SELECT value FROM results WHERE key = ?", key))

    def update(self, results: Mapping[str, Any]) -> None:
        """Store all of `results` in one transaction."""
        rows = [(key, json.dumps(value)) for key, value in results.items()]
        with self._translate_errors(), self._database:
            self._database.executemany("INSERT OR REPLACE INTO results VALUES (?, ?)", rows)

    def is_stale(self, state: State) -> bool:
        """Return whether there are results that may predate a withdrawal in `state`."""
        with self._translate_errors():
            recorded_keys = {key for (key,) in self._database.execute("SELECT key FROM withdrawals")}
        if not recorded_keys:  # release 0.3.0 recorded no bank, so its results may be from this one
            return bool(self._query_scalar("SELECT count(*) FROM results"))
        return compute_cache_key(state.salt) in recorded_keys and not _compute_withdrawal_keys(state) <= recorded_keys

    def record_withdrawals(self, state: State) -> None:
        """Record that later results come from the bank of `state`, after its withdrawals."""
        rows = [(key,) for key in _compute_withdrawal_keys(state)]
        with self._translate_errors(), self._database:
            self._database.executemany("INSERT OR IGNORE INTO withdrawals VALUES (?)", rows)

    def clear_results(self) -> None:
        """Delete every result, and the file's free pages, which would keep their bytes."""
        with self._translate_errors():
            self._database.executescript("DELETE FROM results; VACUUM;")

    def close(self) -> None:
        self._database.close()

    def _query_scalar(self, query: str, *values: str) -> Any:
        with self._translate_errors():
            return self._database.execute(query, values).fetchone()[0]

    @contextmanager
    def _translate_errors(self) -> Iterator[None]:
        try:
            yield
        except (OSError, sqlite3.Error) as error:
            raise InputError(f"Can't keep results in {self._path}: {error}. Name another with --journal.") from error
