"""Applying migration steps in order. Each commits one log entry, so an interrupted run resumes at the same step."""

import importlib
import pkgutil
from collections.abc import Callable
from contextlib import closing
from pathlib import Path
from typing import NamedTuple

from easylens.bank.bank import Bank
from easylens.bank.log import Fields, append_entry, read_latest_entry, repair_log
from easylens.bank.store import Store, open_store
from easylens_migrations import steps as steps_package


class Step(NamedTuple):
    """A migration from format `number - 1` to format `number`."""

    number: int
    summary: str
    upgrade_state: Callable[[Store, int, Fields], Fields]

    def __str__(self) -> str:
        return f"{self.number}: {self.summary}"


def load_steps() -> list[Step]:
    """Import the modules of `easylens_migrations.steps`, in order."""
    steps = []
    for name in sorted(module.name for module in pkgutil.iter_modules(steps_package.__path__)):
        module = importlib.import_module(f"{steps_package.__name__}.{name}")
        steps.append(Step(int(name[1:5]), module.__doc__ or name, module.upgrade_state))
    return steps


def migrate(location: str | Path, dry_run: bool = False) -> list[str]:
    """Upgrade the bank at `location` to this release's format, or create it. Also repair its latest log entry.

    Returns:
        The steps that were applied or, with `dry_run`, that are pending.
    """
    with closing(open_store(location)) as store:
        return apply_steps(store, load_steps(), dry_run)


def open_or_create_bank(location: str | Path) -> Bank:
    """Open the bank at `location`, creating an empty one if necessary. A bank with versions is never upgraded."""
    with closing(open_store(location)) as store:
        steps = load_steps()
        if not read_latest_entry(store, max_format=len(steps)).fields.get("versions"):
            apply_steps(store, steps)
    return Bank.open(location)


def apply_steps(store: Store, steps: list[Step], dry_run: bool = False) -> list[str]:
    """Apply the pending `steps`. A step that conflicts with another writer runs again on the new state."""
    applied_steps: list[str] = []
    while True:
        entry = read_latest_entry(store, max_format=len(steps))
        pending_steps = steps[entry.fields["format"] :]
        if dry_run:
            return [str(step) for step in pending_steps]
        if not pending_steps:
            repair_log(store, entry)
            return applied_steps
        step = pending_steps[0]
        fields = step.upgrade_state(store, entry.number + 1, entry.fields) | {"format": step.number}
        if append_entry(store, entry.number + 1, fields):
            applied_steps.append(str(step))
