"""A bank's append-only log, whose latest entry is the bank's state.

Each entry carries a checksum (the key `seal`) and is stored a second time as a backup entry (under `spares/`).
So a corrupt or deleted entry is detected, and its backup is read instead.
"""

import json
import logging
from functools import cache
from typing import Any, NamedTuple

from easylens.bank.parts import hash_json
from easylens.bank.schema import FORMAT, State
from easylens.bank.store import Store
from easylens.errors import BankError

UNCHECKSUMMED_FORMAT = 1  # has neither checksums nor backup entries
CHECKSUM_KEY = "seal"
type Fields = dict[str, Any]
logger = logging.getLogger("easylens")


class LogEntry(NamedTuple):
    """A log entry as plain JSON, in any format."""

    number: int
    fields: Fields
    problem: str | None = None  # with the entry or with its backup; the other one is intact
    lacks_backup: bool = False  # its writer hasn't finished, or was killed


class Head(NamedTuple):
    """The latest log entry, parsed."""

    entry_number: int
    state: State


def read_head(store: Store) -> Head:
    return parse_head(store, read_latest_entry(store, FORMAT))


def parse_head(store: Store, entry: LogEntry) -> Head:
    if not entry.number:
        raise BankError(f"There is no bank at {store.location}. Build one with `easylens index`.")
    try:
        return Head(entry.number, State.model_validate(entry.fields))
    except ValueError as error:
        raise _build_unreadable_error(store, entry.number, "damaged") from error


def read_latest_entry(store: Store, max_format: int = FORMAT) -> LogEntry:
    """Return the latest entry, in any format up to `max_format`. Without a bank, that is entry 0 of format 0."""
    backup_number, backup_data = store.get_latest_backup_entry() or (0, b"")  # read first, as it is written last
    primary_number, primary_data = store.get_latest_entry() or (0, b"")
    number = max(primary_number, backup_number)
    if not number:
        return LogEntry(0, {"format": 0})
    primary_fields = _decode_entry(number, primary_data) if primary_number == number else None
    backup_fields = _decode_entry(number, backup_data) if backup_number == number else None
    fields = primary_fields or backup_fields
    _check_format(store, fields or _parse_json_object(primary_data), max_format)
    condition = "damaged" if primary_number == number else "missing"
    if fields is None:
        raise _build_unreadable_error(store, number, condition)
    if primary_fields is None:
        problem = f"Log entry {number} of the bank at {store.location} is {condition}, so its backup is in use."
    elif backup_number == number and backup_fields != primary_fields:
        problem = f"The backup of log entry {number} of the bank at {store.location} is damaged."
    else:
        lacks_backup = backup_fields is None and fields["format"] != UNCHECKSUMMED_FORMAT
        return LogEntry(number, fields, lacks_backup=lacks_backup)
    problem += " Run `easylens migrate` to write it again."
    _warn_once(problem)
    return LogEntry(number, fields, problem)


def append_entry(store: Store, number: int, fields: Fields) -> bool:
    """Write entry `number` and then its backup. Return False if a different entry already has that number."""
    if fields["format"] == UNCHECKSUMMED_FORMAT:
        return store.append_entry(number, json.dumps(fields).encode())
    data = _encode_entry(number, fields)
    if appended := store.append_entry(number, data):
        store.put_backup_entry(number, data)
    return appended


def repair_log(store: Store, entry: LogEntry) -> None:
    """Ensure that the latest entry and its backup are both intact, without changing the state."""
    if entry.problem:
        store.create_layout()  # the entire log may have been deleted
        append_entry(store, entry.number + 1, entry.fields)
        logger.warning("The log of the bank at %s has been repaired.", store.location)
    elif entry.lacks_backup:
        store.put_backup_entry(entry.number, _encode_entry(entry.number, entry.fields))


def _encode_entry(number: int, fields: Fields) -> bytes:
    return json.dumps(fields | {CHECKSUM_KEY: hash_json([number, fields])}, separators=(",", ":")).encode()


def _decode_entry(number: int, data: bytes) -> Fields | None:
    """Return the entry's fields, or None if any byte has changed. Format 1 entries can only be checked to parse."""
    fields = _parse_json_object(data)
    if fields.pop(CHECKSUM_KEY, None) is None:
        return fields if fields.get("format") == UNCHECKSUMMED_FORMAT else None
    return fields if _encode_entry(number, fields) == data else None


def _parse_json_object(data: bytes) -> Fields:
    try:
        return dict(json.loads(data))
    except ValueError, TypeError:
        return {}


def _check_format(store: Store, fields: Fields, max_format: int) -> None:
    stored_format = fields.get("format")
    if isinstance(stored_format, int) and stored_format > max_format:
        raise BankError(
            f"The bank at {store.location} has format {stored_format}, from a newer release of EasyLens; "
            f"this one reads up to format {max_format}. Upgrade EasyLens."
        )


def _build_unreadable_error(store: Store, number: int, condition: str) -> BankError:
    return BankError(
        f"Log entry {number} of the bank at {store.location} is {condition}, and has no intact backup. "
        "Restore the bank from a copy, and repeat the withdrawals that were made after that copy."
    )


@cache
def _warn_once(message: str) -> None:
    """Log each distinct message once, since nodes poll the log every second."""
    logger.warning("%s", message)
