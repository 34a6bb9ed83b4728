"""The read-only commands `info` and `versions`."""

from typing import Any

from easylens.bank.bank import Bank
from easylens.bank.schema import State, Version
from easylens_cli import options, output
from easylens_indexer.versions.advice import collect_warnings, explain_volume_detection
from easylens_reports.formatting import format_known_sizes


def describe_bank(bank: options.Bank, version: options.Version = None, as_json: options.Json = False) -> None:
    """Describe the bank's current version."""
    with Bank.open(bank) as opened_bank:
        snapshot = opened_bank.open_snapshot(version)
        notes, skip_reasons = collect_warnings(snapshot), explain_volume_detection(snapshot)
    description, recipe = snapshot.description, snapshot.description.recipe
    point_counts = {table: snapshot.get_row_count(table) for table in snapshot.tables}
    if as_json:
        output.print_json(
            {"bank": opened_bank.location, "format": snapshot.state.format}
            | _build_version_record(snapshot.version, snapshot.state)
            | description.model_dump(exclude={"recipe", "volume_skip_reasons"})
            | recipe.model_dump(exclude={"fingerprint"})
            | {"points": point_counts, "notes": notes}
            | {"second_look": {name: {"ready": not reason, "lacks": reason} for name, reason in skip_reasons.items()}}
        )
        return
    version_state = _describe_version_state(snapshot.version, snapshot.state)
    score_layers = ", ".join(map(str, recipe.score_layers))
    rows = {
        "Bank": opened_bank.location,
        "Version": f"{snapshot.number} ({version_state}), created {_format_creation_time(snapshot.version)}",
        "Cases": f"{description.case_count:,}",
        "Patients": f"{description.patient_count:,}",
        "Indexed 2-D images": f"{description.image_count:,}",
        "Findings": ", ".join(name or "(no name)" for name in description.findings),
        "Lesion sizes": format_known_sizes(description.lesion_sizes) or "not recorded",
        "3-D detection": "; ".join(
            f"{name or 'lesions'}: {f'unavailable, since {reason}' if reason else 'ready'}"
            for name, reason in skip_reasons.items()
        ),
        "Method": recipe.method,
        "Model": f"{recipe.model} ({recipe.family})",
        "Window": recipe.window or "none",
        "Patch grid": "{}x{}, with {} features per patch".format(*recipe.grid, recipe.width),
        "Encoder layers": f"scoring at {score_layers}; token rewriting at {recipe.rewrite_layer}",
        "Vectors": ", ".join(f"{count:,} {table.replace('_', '-')}" for table, count in point_counts.items()),
        "Tuned presets": ", ".join(description.presets) or "none",
    }
    output.print_table(("", ""), rows.items())
    for note in notes:
        output.print_notice(note)


def list_versions(bank: options.Bank, as_json: options.Json = False) -> None:
    """List the bank's versions."""
    with Bank.open(bank) as opened_bank:
        state = opened_bank.read_state()
    if as_json:
        output.print_json(
            {
                "current": state.current,
                "versions": [_build_version_record(version, state) for version in state.versions],
            }
        )
        return
    output.print_table(
        ("Version", "State", "Created", "Command", "Cases", "Base version"),
        [_format_version_row(version, state) for version in state.versions],
    )


def _build_version_record(version: Version, state: State) -> dict[str, Any]:
    fields = version.model_dump(mode="json", exclude={"number", "manifest"})
    return {"version": version.number, "current": version.number == state.current, **fields}


def _format_version_row(version: Version, state: State) -> tuple[object, ...]:
    created = _format_creation_time(version)
    return (
        version.number,
        _describe_version_state(version, state),
        created,
        version.action,
        version.case_count,
        version.base or "",
    )


def _describe_version_state(version: Version, state: State) -> str:
    if version.number == state.current:
        return "current"
    return "staged" if version.staged else "retained"


def _format_creation_time(version: Version) -> str:
    return f"{version.created:%Y-%m-%d %H:%M} UTC"
