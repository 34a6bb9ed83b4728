"""Queries for what a version still contains of withdrawn cases and patients.

A case manifest, stored as the group `ledger`, lists the version's cases. Its `trace_` columns list the cases that
contributed to the frozen fit or to running sums, from which only a rebuild removes them.
"""

from collections.abc import Collection, Iterable, Mapping
from contextlib import suppress
from copy import replace
from typing import NamedTuple

import numpy as np

from easylens.bank.bank import Bank
from easylens.bank.parts import CorruptionError
from easylens.bank.schema import Arrays, State

TRACE_PREFIX = "trace_"


class PatientCases(NamedTuple):
    """The cases that any version has listed under one patient."""

    case_ids: set[int]  # those that still belong to the patient
    reassigned: dict[int, int]  # by id of a case that was corrected to another patient: the version that says so


def add_withdrawals(state: State, patients: Iterable[int], cases: Iterable[int]) -> State:
    """Return `state` with these patient hashes and case ids withdrawn too."""
    return replace(
        state,
        withdrawn_patients=tuple(sorted({*map(int, patients), *state.withdrawn_patients})),
        withdrawn_cases=tuple(sorted({*map(int, cases), *state.withdrawn_cases})),
    )


def read_intact_case_manifests(bank: Bank, state: State) -> dict[int, Arrays]:
    """Return the case manifests by version, oldest first. A corrupt one is skipped, so it can't block a withdrawal."""
    case_manifests = {}
    for version in state.versions:
        with suppress(CorruptionError):
            case_manifests[version.number] = _read_case_manifest(bank, state, version.number)
    return case_manifests


def read_case_manifest_for_withdrawals(bank: Bank, state: State, version_number: int | None) -> Arrays:
    """Return a version's case manifest; or an empty one, without any read, if `state` has no withdrawals."""
    if version_number is None or not (state.withdrawn_cases or state.withdrawn_patients):
        return {}
    return _read_case_manifest(bank, state, version_number)


def find_patient_cases(
    patient_hashes: Collection[int], case_manifests: Mapping[int, Arrays], current_version: int
) -> PatientCases:
    """Return every case that any version has listed under these hashes of one patient.

    The current version and the later ones determine a case's patient, or else the newest version that lists the case.
    A case whose patient id was merely removed still belongs to the patient.
    """
    candidate_ids = {
        case_id
        for case_manifest in case_manifests.values()
        for case_id in find_contributing_cases(case_manifest, (), patient_hashes)
    }
    confirmed_ids: set[int] = set()
    reassigned: dict[int, int] = {}
    for number, case_manifest in sorted(case_manifests.items(), reverse=True):
        for case_id, patient in zip(case_manifest["case"].tolist(), case_manifest["patient"].tolist(), strict=True):
            is_superseded = number < current_version and (case_id in confirmed_ids or case_id in reassigned)
            if case_id not in candidate_ids or is_superseded:
                continue
            if patient in patient_hashes or patient == case_id:
                confirmed_ids.add(case_id)
            else:
                reassigned[case_id] = number
    reassigned = {case_id: number for case_id, number in reassigned.items() if case_id not in confirmed_ids}
    return PatientCases(candidate_ids - reassigned.keys(), reassigned)


def find_withdrawn_cases(case_manifest: Arrays, state: State) -> set[tuple[str, int]]:
    """Return ("case", id) and ("patient", hash) for each withdrawal that the version still lists among its cases."""
    return _find_withdrawn_ids(case_manifest, state, "")


def find_withdrawn_traces(case_manifest: Arrays, state: State) -> set[tuple[str, int]]:
    """Return the result of `find_withdrawn_cases`, and the withdrawals that remain only in the version's averages."""
    return find_withdrawn_cases(case_manifest, state) | _find_withdrawn_ids(case_manifest, state, TRACE_PREFIX)


def restores_withdrawn_data(bank: Bank, state: State, case_manifest: Arrays) -> bool:
    """Return whether the version lists a withdrawn case, or has a trace of one that the current version lacks."""
    try:
        current_manifest = read_case_manifest_for_withdrawals(bank, state, state.current)
    except CorruptionError:  # it must remain possible to leave a corrupt version
        current_manifest = case_manifest
    restored_traces = find_withdrawn_traces(case_manifest, state) - find_withdrawn_traces(current_manifest, state)
    return bool(find_withdrawn_cases(case_manifest, state) or restored_traces)


def find_listed_cases(
    case_manifest: Arrays, cases: Collection[int], patients: Collection[int], column_prefix: str = ""
) -> list[int]:
    """Return the ids of the manifest's cases that are in `cases` or belong to `patients`."""
    case_ids, patient_hashes = case_manifest[f"{column_prefix}case"], case_manifest[f"{column_prefix}patient"]
    is_match = np.isin(case_ids, list(cases)) | np.isin(patient_hashes, list(patients))
    return case_ids[is_match].tolist()  # type: ignore[no-any-return]


def find_contributing_cases(case_manifest: Arrays, cases: Collection[int], patients: Collection[int]) -> list[int]:
    """Return the result of `find_listed_cases`, and the matching cases in the version's averages."""
    traced_ids = find_listed_cases(case_manifest, cases, patients, TRACE_PREFIX)
    return find_listed_cases(case_manifest, cases, patients) + traced_ids


def _read_case_manifest(bank: Bank, state: State, version_number: int) -> Arrays:
    snapshot = bank.open_snapshot_at(state, version_number)
    return snapshot.read_group("ledger") if "ledger" in snapshot.groups else {}


def _find_withdrawn_ids(case_manifest: Arrays, state: State, column_prefix: str) -> set[tuple[str, int]]:
    return {
        (kind, withdrawn_id)
        for kind, withdrawn_ids in (("case", state.withdrawn_cases), ("patient", state.withdrawn_patients))
        if column_prefix + kind in case_manifest
        for withdrawn_id in set(withdrawn_ids).intersection(case_manifest[column_prefix + kind].tolist())
    }
