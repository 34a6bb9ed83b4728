"""Optimistic commits: append the next log entry, and retry if another writer appended it first."""

import random
import time
from collections.abc import Callable
from contextlib import suppress
from copy import replace

from easylens.bank.draft import Draft
from easylens.bank.log import Head, append_entry, parse_head, read_head, read_latest_entry, repair_log
from easylens.bank.parts import CorruptionError, parse_entry_number
from easylens.bank.schema import FORMAT, State
from easylens.bank.snapshot import read_manifest
from easylens.bank.store import Store
from easylens.errors import BankError, BankUnavailableError

MAX_ATTEMPTS = 50
CONFLICTS_BEFORE_LEASE = 2
MAX_LEASE_SECONDS = 600.0


def commit_state(
    store: Store, build_state: Callable[[State, Draft], State], *, is_copy: bool = False, allow_mirror: bool = False
) -> Head:
    """Append the state that `build_state` derives from the latest one, and return the new head.

    Backoff alone would starve a slow writer next to a busy one. So after repeated conflicts a writer appends an
    entry that takes a lease, and other writers wait until it expires. Correctness never depends on the lease.

    Args:
        store: The bank's store.
        build_state: Called once per attempt, with the latest state and a draft to write parts to.
        is_copy: The new state comes from another bank and keeps that bank's format. An interrupted copy resumes.
        allow_mirror: Allow the store to be a restart directory.
    """
    latest_entry = read_latest_entry(store)
    if parse_head(store, latest_entry).state.format < FORMAT and not is_copy:
        raise BankError(
            f"The bank at {store.location} has format {latest_entry.fields['format']}, which this release reads but "
            "doesn't change. Run `easylens migrate`, once every node that follows the bank has this release."
        )
    repair_log(store, latest_entry)
    longest_attempt_seconds = 0.0
    for conflict_count in range(MAX_ATTEMPTS):
        time.sleep(random.uniform(0, min(0.02 * conflict_count, 0.5)))
        entry_number, state = _wait_for_lease_expiry(store)
        if state.is_mirror and not allow_mirror:
            raise BankError(
                f"{store.location} is a restart directory, which is a read-only mirror. Change the original bank."
            )
        has_lease = conflict_count >= CONFLICTS_BEFORE_LEASE
        if has_lease:
            entry_number += 1
            lease_seconds = min(3 * longest_attempt_seconds + 1, MAX_LEASE_SECONDS)
            if not _append_state(store, entry_number, replace(state, lease_seconds=lease_seconds)):
                continue
        draft = Draft(store, entry_number + 1, resumable=is_copy)
        start_time = time.monotonic()
        try:
            new_state = build_state(state, draft)
        except BankUnavailableError:
            raise
        except BaseException as error:
            draft.discard()
            # A concurrent prune may have deleted parts that this attempt was reading or writing.
            is_conflict = isinstance(error, BankError) and draft.is_superseded()
            if not is_conflict:
                if has_lease:
                    with suppress(BankError):
                        _append_state(store, draft.entry_number, state)  # releases the lease
                raise
        else:
            if new_state == state and not (draft.force_commit or has_lease):
                return Head(entry_number, state)
            if _append_state(store, draft.entry_number, new_state):
                return Head(draft.entry_number, new_state)
            draft.discard()
        longest_attempt_seconds = max(longest_attempt_seconds, time.monotonic() - start_time)
    raise BankError(f"Other writers changed the bank at {store.location} {MAX_ATTEMPTS} times in a row. Try again.")


def find_unused_parts(store: Store, head: Head) -> set[str]:
    """Return the names of the parts that neither `head` nor any later log entry can reference.

    An entry references only parts of the previous entry, and parts whose names carry its own number.
    """
    unused_names = {name for name in store.list_parts() if 0 < (parse_entry_number(name) or 0) <= head.entry_number}
    for version in head.state.versions:
        try:
            unused_names -= {version.manifest, *read_manifest(store, version).part_names.values()}
        except CorruptionError:
            if version.manifest in {latest.manifest for latest in read_head(store).state.versions}:
                raise
            return find_unused_parts(store, read_head(store))  # a later prune has removed this version
    return unused_names


def delete_unused_parts(store: Store, head: Head, grace_seconds: float | None = None) -> int:
    """Wait `grace_seconds` for readers to release the unused parts, delete them, and return their count."""
    unused_names = find_unused_parts(store, head)
    if unused_names:
        time.sleep(store.grace_seconds if grace_seconds is None else grace_seconds)
        store.delete_parts(sorted(unused_names))
    return len(unused_names)


def _wait_for_lease_expiry(store: Store) -> Head:
    """Return the head, with its lease cleared, once no other writer holds a lease."""
    head = read_head(store)
    start_time = time.monotonic()
    while (elapsed_seconds := time.monotonic() - start_time) < min(head.state.lease_seconds, MAX_LEASE_SECONDS):
        time.sleep(random.uniform(0.5, 1) * min(0.02 + elapsed_seconds / 10, 1))
        latest_head = read_head(store)
        if latest_head.entry_number != head.entry_number:
            head, start_time = latest_head, time.monotonic()
    return Head(head.entry_number, replace(head.state, lease_seconds=0.0))


def _append_state(store: Store, entry_number: int, state: State) -> bool:
    return append_entry(store, entry_number, state.model_dump(mode="json"))
