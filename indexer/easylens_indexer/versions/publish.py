"""Publishing a new version of a bank."""

import json
from collections.abc import Callable, Iterable, Iterator
from datetime import UTC, datetime

import numpy as np
from pydantic_core import to_jsonable_python

from easylens.bank.bank import Bank
from easylens.bank.commit import commit_state
from easylens.bank.draft import Draft
from easylens.bank.parts import Manifest, TableSpec, hash_arrays
from easylens.bank.schema import Content, Points, State, Version
from easylens.bank.snapshot import Snapshot
from easylens.errors import BankError
from easylens_indexer.versions.withdrawals import (
    add_withdrawals,
    find_withdrawn_cases,
    read_case_manifest_for_withdrawals,
    restores_withdrawn_data,
)


def publish_version(
    bank: Bank,
    action: str,
    build_content: Callable[[Snapshot | None, State], Content | None],
    *,
    stage: bool = False,
    withdraw_patients: Iterable[int] = (),
    withdraw_cases: Iterable[int] = (),
) -> Version | None:
    """Commit `build_content(base, state)` as the next version, together with the withdrawals.

    `build_content` is called again, with the newer base, if another writer commits first. It returns None when there
    is nothing to do. A staged version builds on the newest one that could be promoted, else on the current one.
    """
    patients, cases = list(withdraw_patients), list(withdraw_cases)
    published_version = None

    def build_state(state: State, draft: Draft) -> State:
        nonlocal published_version
        published_version = None
        state = add_withdrawals(state, patients, cases)
        base_number = (
            next((version.number for version in iterate_promotable_versions(bank, state)), None) if stage else None
        )
        base = bank.open_snapshot_at(state, base_number) if base_number or state.current else None
        content = build_content(base, state)
        if content is None:
            return state
        if base:
            draft.share_parts(base.manifest)
        state = append_version(state, draft, content, action, base=state.current, staged=stage)
        published_version = state.versions[-1]
        return state

    commit_state(bank.store, build_state)
    return published_version


def append_version(
    state: State, draft: Draft, content: Content, action: str, *, base: int | None, staged: bool
) -> State:
    """Store `content`, and return the state in which it is the next version."""
    if find_withdrawn_cases(content.arrays.get("ledger", {}), state):
        raise BankError("The new version holds a withdrawn case or patient, so it wasn't published.")
    manifest = _build_manifest(content)
    version = Version(
        number=len(state.lineage) + 1,
        created=datetime.now(UTC),
        action=action,
        case_count=content.description.case_count,
        base=base,
        staged=staged,
        manifest=draft.write_version(manifest, content.arrays.__getitem__, content.points.__getitem__),
        digest=manifest.digest,
    )
    return state.model_copy(
        update={
            "current": state.current if staged else version.number,
            "versions": (*state.versions, version),
            "lineage": (*state.lineage, version.digest[:8]),
        }
    )


def iterate_promotable_versions(bank: Bank, state: State) -> Iterator[Version]:
    """Yield the staged versions that build on the current one and restore no withdrawn data, newest first."""
    for version in reversed(state.versions):
        is_pending = version.staged and version.base == state.current
        if is_pending and not restores_withdrawn_data(
            bank, state, read_case_manifest_for_withdrawals(bank, state, version.number)
        ):
            yield version


def _build_manifest(content: Content) -> Manifest:
    for group, arrays in content.arrays.items():
        for name, array in arrays.items():
            if "|" in name or array.dtype.kind in "OVT":
                raise ValueError(f"Array {name!r} of {group!r} can't be stored: it is {array.dtype}, or has a '|'.")
    for name, points in content.points.items():
        _check_points(name, points)
    return Manifest(
        description=json.loads(json.dumps(content.description.model_dump(), default=to_jsonable_python)),
        groups={group: hash_arrays(arrays) for group, arrays in content.arrays.items()},
        tables={name: TableSpec.from_points(points) for name, points in content.points.items()},
        part_names={},
    )


def _check_points(table: str, points: Points) -> None:
    """Raise on points that a directory could store but a server couldn't, so that every bank can be copied."""
    vectors = points.vectors
    if vectors.ndim != 2 or vectors.dtype != np.float32 or (len(vectors) and not vectors.shape[1]):
        raise ValueError(f"Table {table!r} needs float32 [rows, width] vectors, not {vectors.dtype} {vectors.shape}.")
    if not np.isfinite(vectors).all():
        raise BankError(f"Table {table!r} has vectors that aren't finite, so the version wasn't published.")
    for name, column in points.columns.items():
        if "|" in name or column.shape != (len(points),) or column.dtype not in (np.int64, np.float32):
            raise ValueError(
                f"Column {name!r} of {table!r} must be int64 or float32 [{len(points)}], "
                f"not {column.dtype} {column.shape}."
            )
    if points.filter_by is not None and points.columns.get(points.filter_by, vectors).dtype != np.int64:
        raise ValueError(f"Table {table!r} has no int64 column {points.filter_by!r} to filter by.")
