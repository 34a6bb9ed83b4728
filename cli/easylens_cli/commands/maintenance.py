"""The bank maintenance commands."""

from typing import Annotated

from typer import Argument, Exit, Option

import easylens_migrations
from easylens.bank.bank import Bank
from easylens.bank.schema import Version
from easylens.user_cache import get_cache_directory
from easylens_cli import options, output
from easylens_indexer.versions import maintenance
from easylens_reports.formatting import format_count, format_list

GracePeriod = Annotated[
    float | None,
    Option(
        min=0, max=86_400, metavar="S", help="Seconds to wait for clients before deleting. By default, 30 on a server."
    ),
]


def promote_version(
    bank: options.Bank,
    version: Annotated[int | None, Argument(help="By default, the newest staged one.")] = None,
    as_json: options.Json = False,
) -> None:
    """Make a staged version current."""
    with Bank.open(bank) as opened_bank:
        previous_number = opened_bank.read_state().current
        _print_current_version(maintenance.promote(opened_bank, version), previous_number, as_json)


def roll_back_version(
    bank: options.Bank,
    version: Annotated[int | None, Argument(help="By default, the base of the current version.")] = None,
    as_json: options.Json = False,
) -> None:
    """Make an earlier version current. Withdrawn patients stay withdrawn."""
    with Bank.open(bank) as opened_bank:
        previous_number = opened_bank.read_state().current
        _print_current_version(maintenance.rollback(opened_bank, version), previous_number, as_json)


def prune_versions(
    bank: options.Bank,
    keep: Annotated[int, Option(min=0, metavar="N", help="Versions to keep for `rollback`.")] = 1,
    grace: GracePeriod = None,
    as_json: options.Json = False,
) -> None:
    """Delete old versions, and data left by interrupted writes."""
    with Bank.open(bank) as opened_bank, output.show_spinner("Pruning"):
        result = maintenance.prune(opened_bank, keep, grace)
    if as_json:
        output.print_json(result._asdict())
    else:
        output.print_text(
            f"Versions deleted: {format_list(result.removed)}. Kept: {format_list(result.kept)}. "
            f"{format_count(result.parts, 'part')} freed."
        )
    if result.traces_remain:
        output.print_notice(
            "Withdrawn cases remain in the current version's averages. Run `easylens rebuild`, then prune again."
        )
    if result.other_work:
        output.print_notice(
            f"This machine has cached work in progress, which is patient data, for: {format_list(result.other_work)}. "
            f"Prune those banks too or, if one no longer exists, delete {get_cache_directory() / 'work'}."
        )


def verify_bank(bank: options.Bank, as_json: options.Json = False) -> None:
    """Check every version for missing, damaged and unreferenced data. Exits with 1 if there is any."""
    with Bank.open(bank) as opened_bank, output.show_spinner("Verifying every version"):
        problems = maintenance.verify(opened_bank)
        version_numbers = [version.number for version in opened_bank.read_state().versions]
    if as_json:
        output.print_json({"ok": not problems, "versions": version_numbers, "problems": problems})
    else:
        output.print_text("\n".join(problems) or f"No problems in {format_count(len(version_numbers), 'version')}.")
    if problems:
        raise Exit(1)


def migrate_bank(
    bank: options.Bank,
    dry_run: Annotated[bool, Option("--dry-run", help="List the steps, and change nothing.")] = False,
    as_json: options.Json = False,
) -> None:
    """Upgrade the bank's format, and repair damaged log entries from their backups. Creates a missing bank."""
    steps = easylens_migrations.migrate(bank, dry_run)
    if as_json:
        output.print_json({"dry_run": dry_run, "steps": steps})
    else:
        verb = "Would apply" if dry_run else "Applied"
        output.print_text("\n".join(f"{verb} step {step}" for step in steps) or "The bank's format is up to date.")


def copy_bank(
    source: Annotated[str, Argument(metavar="FROM", help="A bank's directory or URL.")],
    target: Annotated[str, Argument(metavar="TO", help="A new bank, or an earlier copy of this one.")],
    grace: GracePeriod = None,
    as_json: options.Json = False,
) -> None:
    """Back up, restore, or move a bank between a directory and a server."""
    with Bank.open(source) as opened_bank, output.show_spinner("Copying"):
        source_versions = [version.number for version in opened_bank.read_state().versions]
        state = maintenance.copy(opened_bank, target, grace)
    copied_versions = [version.number for version in state.versions]
    skipped_versions = [number for number in source_versions if number not in copied_versions]
    if as_json:
        output.print_json({"version": state.current, "versions": copied_versions, "left_out": skipped_versions})
    elif skipped_versions:
        output.print_text(
            f"{target} now has the intact versions of {source}: {format_list(copied_versions)}. "
            f"Skipped: {format_list(skipped_versions)}."
        )
    else:
        output.print_text(f"{target} now equals {source}, with {format_count(len(state.versions), 'version')}.")


def _print_current_version(version: Version, previous_number: int | None, as_json: bool) -> None:
    if as_json:
        output.print_json({"version": version.number, "cases": version.case_count})
    else:
        adverb = "already" if version.number == previous_number else "now"
        output.print_text(
            f"Version {version.number} is {adverb} current, with {format_count(version.case_count, 'case')}."
        )
