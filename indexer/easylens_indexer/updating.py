"""Incremental updates of a bank's cases: `add` and `remove`."""

from collections.abc import Collection, Mapping, Sequence
from copy import replace
from functools import cache

from easylens.backbones.encoder import Encoder
from easylens.backbones.fingerprint import check_model_matches_bank
from easylens.bank.bank import Bank
from easylens.bank.commit import commit_state
from easylens.bank.groups import GROUPS, get_group_prefix
from easylens.bank.schema import Arrays, Content, State
from easylens.bank.snapshot import Snapshot
from easylens.detection.volume.requirements import has_volume_model
from easylens.errors import BankError, BankUnavailableError, InputError
from easylens.imaging import Study
from easylens.journal import clear_stale_journals
from easylens.loading import ModelSource
from easylens.numerics.stored_arrays import format_group_name
from easylens.progress import Progress, ignore_progress
from easylens.user_cache import compute_cache_key
from easylens_indexer.cases import Case
from easylens_indexer.cases.case import check_windows, hash_study
from easylens_indexer.cases.case_manifest import build_manifest_entries
from easylens_indexer.cases.patients import compute_patient_hashes, compute_respaced_hashes, hash_patient
from easylens_indexer.cases.validation import adapt_cases
from easylens_indexer.detection.base import FrozenFit
from easylens_indexer.detection.frozen import extend_frozen_fit
from easylens_indexer.features.crops import select_crop_slices
from easylens_indexer.features.disk_cache import open_job_directory
from easylens_indexer.features.encoding import CaseEncoder
from easylens_indexer.features.feature_tables import convert_from_groups, drop_cases, merge_tables
from easylens_indexer.features.slice_budget import find_volume_findings, limit_volume_slices
from easylens_indexer.versions.assemble import assemble_version, assemble_without_cases
from easylens_indexer.versions.changes import Change, compare_cases
from easylens_indexer.versions.collect import FeatureCollector
from easylens_indexer.versions.publish import publish_version
from easylens_indexer.versions.withdrawals import (
    TRACE_PREFIX,
    add_withdrawals,
    find_contributing_cases,
    find_listed_cases,
    find_patient_cases,
    read_intact_case_manifests,
)


def add(
    bank: Bank, cases: Sequence[Case], source: ModelSource, *, stage: bool = False, progress: Progress = ignore_progress
) -> Change:
    """Encode the new and corrected cases, and refit the detectors and their thresholds.

    Args:
        bank: The open bank.
        cases: From `read_cases`. Any that was read with another window than the bank's is refused.
        source: The model that the bank was built with.
        stage: Hide the new version from readers until `promote`.
        progress: Receives each stage's name, completed count and total count.
    """
    salt, change = bank.read_state().salt, Change()
    cases = adapt_cases(cases, bank.open_snapshot().description.recipe.window)
    entries = build_manifest_entries(cases, salt)
    source = source.for_bank(bank.open_snapshot().description.recipe)
    get_encoder = cache(lambda layer_count: Encoder(source.load(layer_count), source.backbone))
    job_key = compute_cache_key(
        "add", source.name, source.dtype, [(*entry.signature, entry.case.read_for) for entry in entries]
    )
    with open_job_directory(salt, job_key, bank.location) as job_directory:

        def build_content(base: Snapshot | None, state: State) -> Content | None:
            nonlocal change
            base = base or bank.open_snapshot_at(state)
            change, changed_entries = compare_cases(base, entries, state)
            if not changed_entries:
                return None
            check_windows(base.description.recipe, cases)
            base_content = _read_source_arrays(base)
            description, frozen = base_content.description, FrozenFit.from_content(base_content)
            encoder = get_encoder(max(frozen.recipe.layers) + 1)
            check_model_matches_bank(encoder.model, encoder.backbone, frozen.recipe)
            case_encoder = CaseEncoder(encoder, job_directory, frozen.options.seed, frozen.recipe.field_mm)
            image_counts = {
                name: len(base_content.arrays.get(format_group_name("means", index), {}).get("case", ()))
                for index, name in enumerate(frozen.findings)
            }
            volume_findings = find_volume_findings(changed_entries) if frozen.recipe.is_thresholded else set()
            volume_findings.update(
                name for index, name in enumerate(frozen.findings) if has_volume_model(base.groups, index)
            )
            changed_entries = select_crop_slices(changed_entries, frozen.recipe.field_mm, image_counts)
            changed_entries = limit_volume_slices(changed_entries, volume_findings, image_counts)
            frozen = extend_frozen_fit(frozen, changed_entries, case_encoder, progress)
            new_tables = FeatureCollector(frozen, case_encoder, job_directory).collect_tables(
                changed_entries, description.image_count, progress, volume_findings
            )
            progress("Publishing", 0, 1)
            base_tables = drop_cases(
                convert_from_groups(base_content.arrays), [entry.case.id for entry in changed_entries]
            )
            tables = merge_tables([base_tables, new_tables], frozen.options.capacity)
            return assemble_version(frozen, tables, description.fitted_case_count, description.presets)

        version = publish_version(bank, "add", build_content, stage=stage)
    progress("Publishing", 1, 1)
    return change.attach_version(version, bank)


def remove(bank: Bank, *, patient: str | None = None, case: Study | int | None = None, stage: bool = False) -> Change:
    """Withdraw a patient permanently, or remove one case, which may be added again.

    Repeating the call changes nothing.

    Args:
        bank: The open bank.
        patient: The id that the patient's cases were added with. Letter case and spacing don't count.
        case: The case's pixels, read with the bank's window, or its `Case.id`.
        stage: Hide the new version from readers. A withdrawal can't be staged.
    """
    if (patient is None) == (case is None):
        raise InputError("Name either a patient or a case to remove.")
    if patient is not None and stage:
        raise InputError("A withdrawal takes effect at once, so it can't be staged.")
    if isinstance(case, Study):
        bank.open_snapshot().description.recipe.resolve_window(case.window)
        case = hash_study(case)[0]
    return _withdraw_patient(bank, patient or "") if case is None else _remove_case(bank, case, stage)


def _remove_case(bank: Bank, case: int, stage: bool) -> Change:
    state = bank.read_state()
    case_manifests = read_intact_case_manifests(bank, state)
    change = _publish_without(bank, [case], (), stage)
    if change.version:
        notes = _describe_remaining_data(bank.open_snapshot(change.version.number), case_manifests, [case], ())
        return replace(change, notes=(*notes, *change.notes))
    visible_manifests = [
        case_manifests.get(version.number) for version in state.versions if stage or not version.staged
    ]
    if case in state.withdrawn_cases or any(
        case_manifest and find_contributing_cases(case_manifest, [case], ()) for case_manifest in visible_manifests
    ):
        return Change(notes=("That case has been taken out already.",))
    raise BankError(f"No case in {bank.location} matches that image.")


def _withdraw_patient(bank: Bank, patient: str) -> Change:
    state = bank.read_state()
    case_manifests = read_intact_case_manifests(bank, state)
    corrupt_versions = [version.number for version in state.versions if version.number not in case_manifests]
    existing_ids = {*state.withdrawn_patients}
    for case_manifest in case_manifests.values():
        existing_ids.update(case_manifest["patient"].tolist(), case_manifest["trace_patient"].tolist())
    spelling_hashes = compute_patient_hashes(state.salt, patient) | compute_respaced_hashes(state.salt, patient)
    patients = {hash_patient(state.salt, patient)} | (spelling_hashes & existing_ids)
    if not (patients & existing_ids or corrupt_versions):
        raise BankError(f"No case in {bank.location} matches that patient id.")
    cases, reassigned = find_patient_cases(patients, case_manifests, state.current or 0)
    try:
        change = _publish_without(bank, cases, patients, stage=False)
    except BankUnavailableError:
        raise
    except BankError as error:
        commit_state(bank.store, lambda latest, draft: add_withdrawals(latest, patients, cases))
        raise BankError(
            "The withdrawal is recorded, but readers may still have the patient's cases, since no new version could "
            f"be made. {error} Fix that, or roll back, and run this again."
        ) from error
    clear_stale_journals(bank.read_state())

    notes = []
    if patients & {*state.withdrawn_patients} and not change.version:
        notes.append("That patient has been withdrawn already.")
    if reassigned:
        notes.append(
            f"Cases that once had this id and STAY in the bank: {len(reassigned):,}. They were corrected to another "
            f"patient's id, which they have in {_format_versions(reassigned.values())}. If that is the same person, "
            "withdraw that id too."
        )
    if corrupt_versions:
        spelling_advice = "" if patients & existing_ids else " No other version has this id, so check its spelling."
        notes.append(
            f"Corruption hides which patients are in {_format_versions(corrupt_versions)}, which `easylens prune` "
            f"deletes.{spelling_advice}"
        )
    notes += _describe_remaining_data(bank.open_snapshot(), case_manifests, cases, patients)
    return replace(change, notes=(*notes, *change.notes))


def _publish_without(bank: Bank, cases: Collection[int], patients: Collection[int], stage: bool) -> Change:
    """Publish a version without the cases. With `patients`, also withdraw both, even if no version changes."""
    removed_ids: list[int] = []

    def build_content(base: Snapshot | None, state: State) -> Content | None:
        base = base or bank.open_snapshot_at(state)
        removed_ids[:] = find_listed_cases(base.read_group("ledger"), cases, patients)
        return assemble_without_cases(_read_source_arrays(base), removed_ids) if removed_ids else None

    withdrawn_ids = cases if patients else ()
    version = publish_version(
        bank, "remove", build_content, stage=stage, withdraw_patients=patients, withdraw_cases=withdrawn_ids
    )
    return Change(removed=len(removed_ids)).attach_version(version, bank)


def _read_source_arrays(snapshot: Snapshot) -> Content:
    """Return a version's content without what every update refits, except the proposers that `add` mines with."""
    prefixes = {prefix for prefix, group in GROUPS.items() if group.role in ("frozen", "memory")} | {"proposer"}
    group_names = [group for group in snapshot.groups if get_group_prefix(group) in prefixes]
    return Content(snapshot.description, {group: snapshot.read_group(group) for group in group_names}, {})


def _describe_remaining_data(
    latest: Snapshot, case_manifests: Mapping[int, Arrays], cases: Collection[int], patients: Collection[int]
) -> list[str]:
    """Return notes on where the removed data remains. `case_manifests` are from before the removal."""
    if find_listed_cases(latest.read_group("ledger"), cases, patients, TRACE_PREFIX):
        trace_note = "but a share of its averages came from them. `easylens rebuild` removes that"
    else:
        trace_note = "and no share of them in its averages"
    notes = [f"Version {latest.number} has none of their points, {trace_note}."]
    older_versions = [
        number
        for number, case_manifest in case_manifests.items()
        if number != latest.number and find_contributing_cases(case_manifest, cases, patients)
    ]
    if older_versions:
        notes.append(
            f"They are still in {_format_versions(older_versions)}, and in the work that an interrupted command "
            "left on its machine. `easylens prune`, run there, deletes "
            + ("both." if patients else "that work, and with --keep 0 those versions.")
        )
    notes.append("Copies of the bank, restart directories and pinned nodes hold them until they are refreshed.")
    if patients:
        notes.append("The bank keeps the hashes of their id and images, so that they can't be added again.")
    return notes


def _format_versions(numbers: Collection[int]) -> str:
    distinct_numbers = sorted(set(numbers))
    return f"version{'s' * (len(distinct_numbers) > 1)} {', '.join(map(str, distinct_numbers))}"
