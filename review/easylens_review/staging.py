"""Staging of a bank version from a review's decisions."""

from collections.abc import Iterable
from copy import replace
from functools import partial
from typing import NamedTuple

from easylens.bank.snapshot import Snapshot
from easylens.errors import InputError
from easylens.progress import Progress
from easylens_indexer import updating
from easylens_indexer.cases import Case, build_cases
from easylens_indexer.cases.case_manifest import ManifestEntry, build_manifest_entries, read_case_signatures
from easylens_indexer.versions.advice import collect_warnings
from easylens_reports.formatting import format_count
from easylens_review.cases_file import build_case_rows
from easylens_review.decisions import StudyRecord
from easylens_review.scanner import get_staging_base
from easylens_review.worklist import Worklist, find_conflicting_labels

_CONFLICT_REASON = 'the bank has another reading of it. To replace that one, select "Replace that reading".'
_NEW_FINDING_REASON = (
    "{name!r} is new to the bank, which needs normal tissue to compare it with. "
    'Select "I have read the whole study" on a study that has it.'
)


class StagingResult(NamedTuple):
    staged_version: int | None  # None if the decisions change nothing
    current_version: int
    summary: str
    notes: list[str]
    cases: dict[str, Case]  # the reviewed studies in the staged version, by name


class _StagingPlan(NamedTuple):
    cases: dict[str, Case]  # to add or correct, by study name
    retracted_ids: list[int]  # of the cases to remove, because their decisions were cleared or undone
    notes: list[str]


def stage_decisions(worklist: Worklist, progress: Progress) -> StagingResult:
    """Update the bank's newest staged version to match the current decisions on the worklist's studies."""
    bank = worklist.scanner.bank
    plan = _plan_changes(worklist, progress)
    _save_staged_hashes(worklist, plan.cases.values())
    if plan.cases:
        updating.add(bank, list(plan.cases.values()), worklist.scanner.source, stage=True, progress=progress)
    for case_id in plan.retracted_ids:
        updating.remove(bank, case=case_id, stage=True)
    staged = get_staging_base(bank)
    return _summarize_changes(plan, bank.open_snapshot_at(staged.state), staged)


def _plan_changes(worklist: Worklist, progress: Progress) -> _StagingPlan:
    studies = worklist.list_scanned_studies()  # records are immutable, so later edits don't affect this run
    cases = _build_reviewed_cases([record for _, record in studies], worklist.scanner.window, progress)
    base = get_staging_base(worklist.scanner.bank)
    manifest = {entry.case.id: entry for entry in build_manifest_entries(cases, base.state.salt)}
    stored_hashes = {case_id: (patient, labels) for case_id, patient, labels in read_case_signatures(base)}
    reasons = {
        record.case_id: _find_exclusion_reason(
            record, manifest.get(record.case_id), stored_hashes.get(record.case_id), base
        )
        for _, record in studies
    }
    # A finding's detector is fitted against normal tissue, which only a fully read study labels.
    fully_read_cases = [case for case in cases if case.complete and not reasons.get(case.id)]
    supported_names = {*base.description.findings, *(name for case in fully_read_cases for name in case.findings)}
    for case in cases:
        if not reasons.get(case.id) and (new_names := sorted(set(case.findings) - supported_names)):
            reasons[case.id] = _NEW_FINDING_REASON.format(name=new_names[0])

    plan = _StagingPlan({}, [], [])
    for entry, record in studies:
        case_id = record.case_id
        entry.conflicting_labels_hash = find_conflicting_labels(base, record)
        if record.is_case and case_id not in manifest:
            raise InputError(f"{entry.name} has changed since it was scanned. Restart the review.")
        if reason := reasons[case_id]:
            plan.notes.append(f"{entry.name} is excluded: {reason}")
        elif record.is_case:
            plan.cases[entry.name] = manifest[case_id].case
        if not record.is_case and case_id in stored_hashes and entry.conflicting_labels_hash is None:
            plan.retracted_ids.append(case_id)
            plan.notes.append(_describe_retraction(entry.name, record))
    return plan


def _build_reviewed_cases(records: Iterable[StudyRecord], window: str | None, progress: Progress) -> list[Case]:
    if not (rows := build_case_rows(records)):
        return []
    report_progress = partial(progress, "Validating the decisions")
    return build_cases(rows, source_name="The review", window=window, progress=report_progress)


def _find_exclusion_reason(
    record: StudyRecord, manifest_entry: ManifestEntry | None, stored_hashes: tuple[int, int] | None, base: Snapshot
) -> str | None:
    """Return why a study's decisions can't be staged, or None if they can.

    Args:
        record: The study's record.
        manifest_entry: The case built from `record`, or None if `record` is not a case.
        stored_hashes: The (patient, labels) hashes that `base` has for the study, if any.
        base: The version that the staged one is built on.
    """
    if manifest_entry is None:
        return _CONFLICT_REASON if record.reading.has_labels else None
    if manifest_entry.is_withdrawn(base.state):
        return "its patient has been withdrawn."
    if stored_hashes is None:
        return None
    patient_hash, labels_hash = stored_hashes
    if labels_hash != manifest_entry.case.labels_hash and not record.can_replace_labels(labels_hash):
        return _CONFLICT_REASON
    is_same_patient = patient_hash in (*manifest_entry.compute_patient_hashes(base.state.salt), record.case_id)
    if not is_same_patient and (record.has_prior_reading or labels_hash not in record.staged_labels_hashes):
        return "the bank stores it under another patient id, which a withdrawal must still find. Enter that id."
    return None


def _describe_retraction(study_name: str, record: StudyRecord) -> str:
    note = f"{study_name} is removed, because its decisions were retracted."
    if record.has_prior_reading:
        note += " The reading that they replaced is not restored: add it again from its own cases file."
    return note


def _save_staged_hashes(worklist: Worklist, cases: Iterable[Case]) -> None:
    """Record each case's labels hash before the bank changes, so that the review recognizes it after a crash."""
    with worklist.save_lock:
        for case in cases:
            record = worklist.directory.records[case.id]
            if case.labels_hash not in record.staged_labels_hashes:
                labels_hashes = (*record.staged_labels_hashes, case.labels_hash)
                worklist.directory.save_record(replace(record, staged_labels_hashes=labels_hashes))


def _summarize_changes(plan: _StagingPlan, current: Snapshot, staged: Snapshot) -> StagingResult:
    current_signatures, staged_signatures = read_case_signatures(current), read_case_signatures(staged)
    changed_ids = {case_id for case_id, *_ in current_signatures ^ staged_signatures}
    reviewed_ids = {*plan.retracted_ids, *(case.id for case in plan.cases.values())}
    if not changed_ids & reviewed_ids:
        reason = f"version {current.number} already matches the decisions" if reviewed_ids else "no decisions to stage"
        return StagingResult(None, current.number, f"No new version: {reason}.", plan.notes, plan.cases)

    notes = list(plan.notes)
    if other_count := len(changed_ids - reviewed_ids):
        notes.append(f"It also includes an earlier staged version's changes to {format_count(other_count, 'case')}.")
    current_ids = {case_id for case_id, *_ in current_signatures}
    staged_ids = {case_id for case_id, *_ in staged_signatures}
    ids_by_change = {
        "added": staged_ids - current_ids,
        "corrected": changed_ids & current_ids & staged_ids,
        "removed": current_ids - staged_ids,
    }
    changes = ", ".join(f"{len(ids):,} {change}" for change, ids in ids_by_change.items() if ids)
    case_count = format_count(staged.description.case_count, "case")
    summary = f"Version {staged.number} is staged, with {case_count}: {changes}."
    return StagingResult(staged.number, current.number, summary, notes + collect_warnings(staged), plan.cases)
