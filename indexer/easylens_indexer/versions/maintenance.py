"""Bank maintenance: selecting the current version, pruning, verifying and copying."""

import logging
from contextlib import ExitStack
from copy import replace
from functools import partial
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from easylens.bank.bank import Bank
from easylens.bank.commit import commit_state, delete_unused_parts
from easylens.bank.draft import Draft
from easylens.bank.integrity import PartChecker
from easylens.bank.log import read_latest_entry
from easylens.bank.parts import CorruptionError, parse_entry_number
from easylens.bank.schema import State, Version
from easylens.errors import BankError, InputError
from easylens.journal import clear_stale_journals
from easylens.temporary_directories import remove_abandoned_directories
from easylens_indexer.features import disk_cache
from easylens_indexer.versions.publish import append_version, iterate_promotable_versions
from easylens_indexer.versions.withdrawals import (
    find_withdrawn_cases,
    find_withdrawn_traces,
    read_case_manifest_for_withdrawals,
    read_intact_case_manifests,
    restores_withdrawn_data,
)
from easylens_migrations import open_or_create_bank


class PruneResult(NamedTuple):
    """What `prune` deleted, and what remains."""

    removed: tuple[int, ...]  # version numbers
    kept: tuple[int, ...]
    parts: int  # the count deleted, including those of crashed writers
    traces_remain: bool  # the current version has traces of withdrawn cases, which only a rebuild removes
    other_work: tuple[str, ...]  # the other banks for which an interrupted command has left work on this machine


def promote(bank: Bank, version: int | None = None) -> Version:
    """Make `version` current. It must build on the current version, and defaults to the newest staged one.

    Repeating the call changes nothing.
    """

    def build_state(state: State, draft: Draft) -> State:
        staged = [candidate for candidate in state.versions if candidate.staged]
        is_promoted = state.promoted and state.promoted == state.current
        if (
            version is None
            and is_promoted
            and all(candidate.number < state.get_version().number for candidate in staged)
        ):
            return state
        if version is None and not staged:
            raise BankError("No version is staged.")
        target = (
            next(iterate_promotable_versions(bank, state), staged[-1])
            if version is None
            else state.get_version(version)
        )
        if target.number == state.current:
            return state
        if not _builds_on_current(state, target):
            advice = "Stage it again" if target.staged else f"To return to it, run `easylens rollback {target.number}`"
            raise BankError(
                f"Version {target.number} doesn't build on the current version, {state.current}, "
                f"so promoting it could lose cases. {advice}."
            )
        if restores_withdrawn_data(bank, state, read_case_manifest_for_withdrawals(bank, state, target.number)):
            raise BankError(f"Version {target.number} would bring back a withdrawn case or patient. Stage it again.")
        _check_integrity(bank, target)

        def update_version(candidate: Version) -> Version:
            if candidate.number == target.number:
                return replace(candidate, staged=False)
            builds_on_target = (
                target.staged
                and candidate.staged
                and candidate.base == target.base
                and candidate.number > target.number
            )
            return replace(candidate, base=target.number) if builds_on_target else candidate

        versions = tuple(map(update_version, state.versions))
        return replace(state, current=target.number, promoted=target.number, versions=versions)

    return commit_state(bank.store, build_state).state.get_version()


def rollback(bank: Bank, version: int | None = None) -> Version:
    """Make a previously served `version` current. It defaults to the base of the current version.

    If it holds withdrawn cases, they are removed and the result is published as a new version.
    """

    def build_state(state: State, draft: Draft) -> State:
        number = state.get_version().base if version is None else version
        if number is None:
            raise BankError(f"Version {state.current} is the first; there is nothing to roll back to.")
        target = state.get_version(number)
        if target.staged:
            raise BankError(f"Version {number} is staged. Run `easylens promote {number}` to give it to readers.")
        _check_integrity(bank, target)
        case_manifest, content = read_case_manifest_for_withdrawals(bank, state, number), None
        if find_withdrawn_cases(case_manifest, state):
            from easylens_indexer.versions.assemble import assemble_without_withdrawn  # only this needs torch

            snapshot = bank.open_snapshot_at(state, number)
            draft.share_parts(snapshot.manifest)
            content = assemble_without_withdrawn(snapshot.read_content(), state)
            case_manifest = content.arrays["ledger"]
        if restores_withdrawn_data(bank, state, case_manifest):
            raise BankError(
                f"Version {number} has traces of a withdrawn case or patient that the current version is rid of, "
                "so it can't be restored. Run `easylens rebuild` with its cases instead."
            )
        if content is None:
            return replace(state, current=number)
        return append_version(state, draft, content, "rollback", base=target.base, staged=False)

    return commit_state(bank.store, build_state).state.get_version()


def prune(bank: Bank, keep: int = 1, grace: float | None = None) -> PruneResult:
    """Delete all but the current version, those that can be promoted, and `keep` that can be rolled back to.

    A version with traces of withdrawn cases is kept only if it is current, and one whose manifest or case manifest is
    corrupt is never kept. On a server, readers get `grace` seconds between a version leaving the state and its
    points being deleted.
    """
    if keep < 0 or not 0 <= (grace or 0) < float("inf"):
        raise InputError(f"`keep` and `grace` must be finite and not negative, got keep={keep} and grace={grace}.")
    initial_numbers: list[int] = []

    def build_state(state: State, draft: Draft) -> State:
        def has_no_traces(version: Version) -> bool:
            return not find_withdrawn_traces(case_manifests[version.number], state)

        case_manifests = read_intact_case_manifests(bank, state)
        if state.current and state.current not in case_manifests:
            raise BankError(
                f"The current version, {state.current}, is damaged or has a missing part, so nothing was pruned. "
                "Run `easylens verify`, then roll back or restore a copy."
            )
        initial_numbers[:] = [version.number for version in state.versions]
        state = replace(
            state, versions=tuple(version for version in state.versions if version.number in case_manifests)
        )
        past_versions = [
            version for version in state.versions if not version.staged and version.number != state.current
        ]
        past_versions.sort(key=lambda version: (version.number > (state.current or 0), -version.number))
        kept = [
            *filter(has_no_traces, iterate_promotable_versions(bank, state)),
            *islice(filter(has_no_traces, past_versions), keep),
        ]
        # Parts named for the next entry become garbage only once that entry is taken.
        draft.force_commit = any(parse_entry_number(name) == draft.entry_number for name in bank.store.list_parts())
        versions = tuple(version for version in state.versions if version in kept or version.number == state.current)
        return replace(state, versions=versions)

    head = commit_state(bank.store, build_state)
    traces_remain = bool(
        find_withdrawn_traces(read_case_manifest_for_withdrawals(bank, head.state, head.state.current), head.state)
    )
    parts = delete_unused_parts(bank.store, head, grace)
    remove_abandoned_directories()
    clear_stale_journals(head.state)
    other_work = disk_cache.delete_interrupted_jobs(head.state.salt, bank.location)
    kept = tuple(version.number for version in head.state.versions)
    return PruneResult(
        tuple(number for number in initial_numbers if number not in kept), kept, parts, traces_remain, other_work
    )


def verify(bank: Bank) -> list[str]:
    """Reread every part of every version, and return the problems. Unused parts that `prune` deletes don't count."""
    checker = PartChecker(bank.store)
    version_problems = {version.number: checker.check_version(version) for version in bank.read_state().versions}
    problems = [
        f"Version {version.number}, {problem}"
        for version in bank.read_state().versions  # not those that were pruned meanwhile
        for problem in version_problems.get(version.number, [])
    ]
    if problem := read_latest_entry(bank.store).problem:
        problems.insert(0, problem)
    return problems + [
        f"Extra: {name} is no part of a bank."
        for name in sorted(bank.store.list_parts())
        if parse_entry_number(name) is None
    ]


def copy(source: Bank | str | Path, target: Bank | str | Path, grace: float | None = None) -> State:
    """Make `target` equal to `source`. It must be new, empty, or an earlier copy that hasn't been changed since.

    Corrupt parts of the target are replaced. A version that is intact in neither is skipped with a warning, so that
    it can't block a withdrawal from reaching the target. If that is the current version, the target is unchanged.
    """
    with ExitStack() as exit_stack:
        origin = source if isinstance(source, Bank) else exit_stack.enter_context(Bank.open(source))
        replica = target if isinstance(target, Bank) else exit_stack.enter_context(open_or_create_bank(target))
        skipped_versions: dict[int, str] = {}

        def build_state(state: State, draft: Draft) -> State:
            source_state, versions = origin.read_state(), []
            if conflict := _find_copy_conflict(source_state, state):
                raise BankError(f"Can't copy {origin.location} over {replica.location}, which {conflict}.")
            skipped_versions.clear()
            for version in source_state.versions:
                try:
                    versions.append(
                        draft.copy_version(
                            version, partial(origin.open_snapshot_at, source_state, version.number), state
                        )
                    )
                except CorruptionError as error:
                    if version.number not in {candidate.number for candidate in origin.read_state().versions}:
                        return build_state(state, draft)  # it was pruned meanwhile
                    if version.number == source_state.current:
                        raise
                    skipped_versions[version.number] = error.problem
            draft.force_commit = bool(skipped_versions)  # so that their partial copies are deleted
            return replace(source_state, versions=tuple(versions), is_mirror=False, lease_seconds=0)

        head = commit_state(replica.store, build_state, is_copy=True)
        delete_unused_parts(replica.store, head, grace)
        for number, problem in skipped_versions.items():
            logging.getLogger("easylens").warning("Version %d can't be read, so it wasn't copied. %s", number, problem)
        return head.state


def _builds_on_current(state: State, version: Version) -> bool:
    bases = {candidate.number: candidate.base for candidate in state.versions}
    base = version.base
    while not version.staged and base is not None and base != state.current:
        base = bases.get(base)
    return base == state.current


def _find_copy_conflict(source: State, target: State) -> str | None:
    """Return why `target` can't be overwritten by a copy of `source`, or None if it can."""
    if not (target.lineage or target.withdrawn_cases or target.withdrawn_patients):
        return None
    if source.salt != target.salt:
        return "is a different bank"
    if source.lineage[: len(target.lineage)] != target.lineage:
        return "has versions that the source never had"
    cases, patients = set(source.withdrawn_cases), set(source.withdrawn_patients)
    if not (cases.issuperset(target.withdrawn_cases) and patients.issuperset(target.withdrawn_patients)):
        return "has withdrawn a case or patient that the source hasn't"
    return "isn't empty, as it must be to be restored from a restart directory" if source.is_mirror else None


def _check_integrity(bank: Bank, version: Version) -> None:
    if version_problems := PartChecker(bank.store).check_version(version):
        raise BankError(f"Version {version.number} is damaged, so readers can't have it: {version_problems[0]}")
