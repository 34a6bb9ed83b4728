"""The commands that change a bank's cases: `index`, `add`, `rebuild` and `remove`."""

from dataclasses import fields
from functools import cache, partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import BadParameter, Option

from easylens.bank.bank import Bank
from easylens.bank.schema import Method
from easylens.errors import BankError, MissingWindowError
from easylens.imaging import normalize_window, read_study
from easylens.presentation import get_presentation
from easylens.settings import validate_settings
from easylens_cli import loaders, options, output
from easylens_indexer.options import IndexOptions
from easylens_migrations import migrate
from easylens_reports.formatting import format_count, format_list

if TYPE_CHECKING:
    from easylens_indexer.versions.changes import Change

MethodOption = Annotated[
    Method | None, Option("--method", help="The scoring method. For a new bank, contrast by default.")
]
IndexingOverrides = Annotated[
    list[str] | None, Option("--set", metavar="NAME=VALUE", help="Override one indexing option. May be repeated.")
]


def build_bank(
    cases: options.Cases,
    model: Annotated[str, Option(metavar="ID", help="A Hugging Face model id or a directory.")],
    bank: options.Bank,
    method: MethodOption = None,
    window: options.Window = None,
    finding: options.Finding = None,
    assignments: IndexingOverrides = None,
    device: options.Device = None,
    dtype: options.Dtype = None,
    trust_remote_code: options.TrustRemoteCode = False,
    as_json: options.Json = False,
) -> None:
    """Build a bank from images and their masks."""
    index_options = _parse_index_options(method, assignments)
    window = window and normalize_window(window)
    migrate(bank, dry_run=True)  # fails early if the server is unreachable or the key is wrong
    create_source = cache(partial(loaders.create_model_source, model, device, dtype, trust_remote_code))
    try:
        validated_cases = loaders.load_cases(cases, finding, window)
    except MissingWindowError:
        window = _read_bank_window(bank) or get_presentation(create_source().backbone.model_types[0]).ct_window
        if window is None:
            raise
        validated_cases = loaders.load_cases(cases, finding, window)
    source = create_source()
    from easylens_indexer import building

    with output.show_progress() as report_progress:
        change = building.index(
            bank, validated_cases, source, window=window, options=index_options, progress=report_progress
        )
    _print_change(change, as_json)


def _read_bank_window(location: str) -> str | None:
    """Return the window of the bank at `location`, or None if it has none or has no version yet."""
    try:
        with Bank.open(location) as bank:
            return bank.open_snapshot().description.recipe.window
    except BankError:  # `index` creates a missing bank, and reports any other cause
        return None


def add_cases(
    cases: options.Cases,
    bank: options.Bank,
    finding: options.Finding = None,
    window: options.Window = None,
    stage: options.Stage = False,
    model: options.Model = None,
    device: options.Device = None,
    dtype: options.Dtype = None,
    trust_remote_code: options.TrustRemoteCode = False,
    as_json: options.Json = False,
) -> None:
    """Add new and corrected cases. The images of existing cases are not needed."""
    with Bank.open(bank) as opened_bank:
        recipe = opened_bank.open_snapshot().description.recipe
        validated_cases = loaders.load_cases(cases, finding, recipe.resolve_window(window))
        source = loaders.create_model_source(model or recipe.model, device, dtype, trust_remote_code)
        from easylens_indexer import updating

        with output.show_progress() as report_progress:
            change = updating.add(opened_bank, validated_cases, source, stage=stage, progress=report_progress)
    _print_change(change, as_json)


def rebuild_bank(
    cases: options.Cases,
    bank: options.Bank,
    finding: options.Finding = None,
    window: options.Window = None,
    method: MethodOption = None,
    assignments: IndexingOverrides = None,
    drop_missing: Annotated[bool, Option("--drop-missing", help="Remove cases that are not in CASES.")] = False,
    stage: options.Stage = False,
    model: options.Model = None,
    device: options.Device = None,
    dtype: options.Dtype = None,
    trust_remote_code: options.TrustRemoteCode = False,
    as_json: options.Json = False,
) -> None:
    """Rebuild the bank as a new version. The model, method, window and options default to the current ones."""
    with Bank.open(bank) as opened_bank:
        recipe = opened_bank.open_snapshot().description.recipe
        index_options = _parse_index_options(method, assignments)
        validated_cases = loaders.load_cases(cases, finding, window or recipe.window)
        source = loaders.create_model_source(model or recipe.model, device, dtype, trust_remote_code)
        from easylens_indexer import building

        with output.show_progress() as report_progress:
            change = building.rebuild(
                opened_bank,
                validated_cases,
                source,
                window=window,
                options=index_options,
                drop_missing=drop_missing,
                stage=stage,
                progress=report_progress,
            )
    _print_change(change, as_json)


def remove_cases(
    bank: options.Bank,
    patient: Annotated[str | None, Option(metavar="ID", help="Withdraw this patient permanently.")] = None,
    case: Annotated[Path | None, Option(metavar="IMAGE", help="Remove the case with these pixels.")] = None,
    window: options.Window = None,
    series: options.Series = None,
    stage: options.Stage = False,
    as_json: options.Json = False,
) -> None:
    """Remove a patient or a case from the bank."""
    if (patient is None) == (case is None):
        raise BadParameter("Pass exactly one of --patient and --case.")
    from easylens_indexer import updating

    with Bank.open(bank) as opened_bank:
        study = None
        if case is not None:  # only --case reads the current version, so a damaged one can't block a withdrawal
            study = read_study(
                case, opened_bank.open_snapshot().description.recipe.resolve_window(window), series=series
            )
        _print_change(updating.remove(opened_bank, patient=patient, case=study, stage=stage), as_json)


def _print_change(change: Change, as_json: bool) -> None:
    counts = {
        field.name: getattr(change, field.name) for field in fields(change) if field.name not in ("version", "notes")
    }
    version = change.version
    if as_json:
        version_fields: dict[str, Any] = {"version": None, "staged": False, "cases": None}
        if version:
            version_fields = {"version": version.number, "staged": version.staged, "cases": version.case_count}
        output.print_json(version_fields | counts | {"notes": change.notes})
    else:
        summary = format_list(f"{count:,} {name}" for name, count in counts.items() if count)
        if version is None:
            output.print_text(f"No new version. Cases: {summary}.")
        else:
            verb = "Staged" if version.staged else "Published"
            output.print_text(
                f"{verb} version {version.number}, with {format_count(version.case_count, 'case')} ({summary})."
            )
            if version.staged:
                output.print_text(f"Run `easylens promote {version.number}` to make it current.")
    for note in change.notes:
        output.print_notice(note)


def _parse_index_options(method: Method | None, assignments: list[str] | None) -> IndexOptions:
    values: dict[str, Any] = dict(options.parse_assignments(assignments))
    if layers := values.get("score_layers"):
        values["score_layers"] = None if layers == "auto" else layers.split(",")
    return validate_settings(IndexOptions, values | ({"method": method} if method else {}))
