"""Full builds of a bank: `index` and `rebuild`."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from easylens.backbones.encoder import Encoder
from easylens.bank.bank import Bank
from easylens.bank.schema import Content, State
from easylens.bank.snapshot import Snapshot
from easylens.errors import BankError, InputError
from easylens.imaging import normalize_window
from easylens.imaging.windows import NATIVE_WINDOW
from easylens.loading import ModelSource
from easylens.progress import Progress, ignore_progress
from easylens.user_cache import compute_cache_key
from easylens_indexer.cases import Case
from easylens_indexer.cases.case_manifest import ManifestEntry, build_manifest_entries, read_case_signatures
from easylens_indexer.cases.validation import adapt_cases
from easylens_indexer.detection.frozen import build_frozen_fit, list_new_findings, resolve_layer_choices
from easylens_indexer.features.crops import estimate_field_mm, select_crop_slices
from easylens_indexer.features.disk_cache import open_job_directory
from easylens_indexer.features.encoding import CaseEncoder
from easylens_indexer.features.feature_tables import drop_cases
from easylens_indexer.features.slice_budget import find_volume_findings, limit_volume_slices
from easylens_indexer.options import IndexOptions
from easylens_indexer.versions.assemble import assemble_version
from easylens_indexer.versions.changes import Change, compare_cases
from easylens_indexer.versions.collect import FeatureCollector
from easylens_indexer.versions.publish import publish_version
from easylens_migrations import open_or_create_bank


def index(
    location: str | Path,
    cases: Sequence[Case],
    source: ModelSource,
    *,
    window: str | None = None,
    options: IndexOptions | None = None,
    progress: Progress = ignore_progress,
) -> Change:
    """Create a bank. Repeating the call changes nothing, and resumes it if it was interrupted.

    Args:
        location: A directory, or a URL like https://host:6333/name.
        cases: From `read_cases`. At least one must have a lesion.
        source: The model.
        window: The bank applies it to every scan. By default, the one that the cases were read with.
        options: How to build the bank. docs/method.md lists them.
        progress: Receives each stage's name, completed count and total count.
    """
    options, window = options or IndexOptions(), _resolve_window(cases, window)
    cases = adapt_cases(cases, window)
    _check_has_lesions(cases)
    with open_or_create_bank(location) as bank:
        state = bank.read_state()
        if not state.versions:
            return _build_version(bank, "index", cases, source, window, options, progress)
        base = bank.open_snapshot(state.current or state.versions[-1].number)
        recipe = base.description.recipe
        has_same_recipe = (recipe.model, recipe.window, IndexOptions(**recipe.indexing_options)) == (
            source.name,
            window,
            options,
        )
        if has_same_recipe and read_case_signatures(base) == {
            entry.signature for entry in build_manifest_entries(cases, state.salt)
        }:
            return Change(unchanged=len(cases))
        raise BankError(
            f"There is a bank at {bank.location} already. Use `easylens add` for more cases, `easylens rebuild` to "
            "build it again, or another --bank."
        )


def rebuild(
    bank: Bank,
    cases: Sequence[Case],
    source: ModelSource,
    *,
    window: str | None = None,
    options: IndexOptions | None = None,
    drop_missing: bool = False,
    stage: bool = False,
    progress: Progress = ignore_progress,
) -> Change:
    """Build the next version from these cases alone.

    Args:
        bank: The open bank.
        cases: From `read_cases`.
        source: The model, which may differ from the bank's.
        window: The window that the cases were read with. By default, the bank's.
        options: The fields that are set override the bank's options.
        drop_missing: Allow the loss of the bank's cases that `cases` lacks.
        stage: Hide the new version from readers until `promote`.
        progress: Receives each stage's name, completed count and total count.
    """
    recipe = bank.open_snapshot().description.recipe
    source = source.for_bank(recipe) if source.name == recipe.model else source
    options = IndexOptions(**recipe.indexing_options | (options.model_dump(exclude_unset=True) if options else {}))
    window = _resolve_window(cases, window or recipe.window)
    cases = adapt_cases(cases, window)
    return _build_version(
        bank, "rebuild", cases, source, window, options, progress, drop_missing=drop_missing, stage=stage
    )


def _resolve_window(cases: Sequence[Case], requested_window: str | None) -> str | None:
    """Return `requested_window` or the cases' window. Raise InputError if there are several."""
    windows = {case.window for case in cases if case.window} | (
        {normalize_window(requested_window)} if requested_window else set()
    )
    windows.discard(NATIVE_WINDOW)
    if len(windows) > 1:
        raise InputError(f"A bank has one window, but these cases would mix {' and '.join(sorted(windows))}.")
    return next(iter(windows), None)


def _check_has_lesions(cases: Sequence[Case]) -> None:
    if not any(case.findings for case in cases):
        raise InputError("A bank needs at least one case with a lesion, and none of these has a mask that marks one.")


def _build_version(
    bank: Bank,
    action: str,
    cases: Sequence[Case],
    source: ModelSource,
    window: str | None,
    options: IndexOptions,
    progress: Progress,
    *,
    drop_missing: bool = False,
    stage: bool = False,
) -> Change:
    state = bank.read_state()
    all_entries = build_manifest_entries(cases, state.salt)
    entries = [entry for entry in all_entries if not entry.is_withdrawn(state)]
    _check_has_lesions([entry.case for entry in entries])
    list_new_findings(entries)  # raises before the model is loaded
    change = _compare_with_base(bank.open_snapshot() if state.current else None, all_entries, state, drop_missing)
    field_mm = estimate_field_mm(entries)
    volume_findings = find_volume_findings(entries) if options.method == "contrast" else set()
    entries = limit_volume_slices(select_crop_slices(entries, field_mm, {}), volume_findings, {})
    layer_choices = resolve_layer_choices(entries, options, source.backbone.depth())
    layer_count = max(options.rewrite_layer, *map(max, layer_choices)) + 1
    encoder = Encoder(source.load(layer_count), source.backbone)
    job_key = compute_cache_key(
        source.name, source.dtype, window, options, [(*entry.signature, entry.case.read_for) for entry in entries]
    )
    with open_job_directory(state.salt, job_key, bank.location) as job_directory:
        case_encoder = CaseEncoder(encoder, job_directory, options.seed, field_mm)
        frozen = build_frozen_fit(entries, case_encoder, source.name, window, options, progress)
        tables = FeatureCollector(frozen, case_encoder, job_directory).collect_tables(
            entries, 0, progress, volume_findings
        )

        def build_content(base: Snapshot | None, state: State) -> Content:
            nonlocal change
            progress("Publishing", 0, 1)
            change = _compare_with_base(base, all_entries, state, drop_missing)
            base_description = base.description if base else None
            keeps_presets = base_description and (base_description.recipe.model, base_description.recipe.method) == (
                source.name,
                options.method,
            )
            retained_tables = drop_cases(tables, [entry.case.id for entry in entries if entry.is_withdrawn(state)])
            return assemble_version(
                frozen,
                retained_tables,
                len(entries),
                base_description.presets if base_description and keeps_presets else {},
            )

        version = publish_version(bank, action, build_content, stage=stage)
    progress("Publishing", 1, 1)
    return change.attach_version(version, bank)


def _compare_with_base(
    base: Snapshot | None, all_entries: Sequence[ManifestEntry], state: State, drop_missing: bool
) -> Change:
    """Return the build's change. Unless `drop_missing`, raise if it would lose cases, as of a concurrent `add`."""
    change, _ = compare_cases(base, all_entries, state)
    existing_ids = {
        case_id
        for case_id, patient, _ in (read_case_signatures(base) if base else ())
        if patient not in state.withdrawn_patients
    }
    missing_ids = existing_ids - {entry.case.id for entry in all_entries}
    if missing_ids and not drop_missing:
        raise InputError(
            f"The bank has {len(missing_ids):,} of its {len(existing_ids):,} cases from elsewhere, and building it "
            "from these would lose them. List them too, or run `easylens rebuild` with --drop-missing."
        )
    return replace(change, removed=len(missing_ids))
