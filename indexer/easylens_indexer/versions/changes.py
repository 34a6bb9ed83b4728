"""The summary of what a command changed in a bank."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

from easylens.bank.bank import Bank
from easylens.bank.schema import State, Version
from easylens.bank.snapshot import Snapshot
from easylens_indexer.cases.case_manifest import ManifestEntry, read_case_signatures
from easylens_indexer.versions.advice import collect_warnings


@dataclass(frozen=True)
class Change:
    """The result of `index`, `rebuild`, `add` or `remove`. Each number counts cases."""

    version: Version | None = None  # None if there was nothing to do
    added: int = 0
    replaced: int = 0
    unchanged: int = 0
    withdrawn: int = 0  # skipped, because their patient was withdrawn
    removed: int = 0
    notes: tuple[str, ...] = ()

    def attach_version(self, version: Version | None, bank: Bank) -> Self:
        """Return the change with the published `version` and its warnings."""
        if version is None:
            return self
        warnings = collect_warnings(bank.open_snapshot(version.number))
        return replace(self, version=version, notes=(*self.notes, *warnings))


def compare_cases(
    base: Snapshot | None, entries: Sequence[ManifestEntry], state: State
) -> tuple[Change, list[ManifestEntry]]:
    """Return how `entries` differ from the cases of `base`, and those of them that are new or corrected."""
    existing_signatures = read_case_signatures(base) if base else set()
    existing_ids = {case_id for case_id, *_ in existing_signatures}
    permitted = [entry for entry in entries if not entry.is_withdrawn(state)]
    changed = [entry for entry in permitted if entry.signature not in existing_signatures]
    replaced_count = sum(entry.case.id in existing_ids for entry in changed)
    change = Change(
        added=len(changed) - replaced_count,
        replaced=replaced_count,
        unchanged=len(permitted) - len(changed),
        withdrawn=len(entries) - len(permitted),
    )
    return change, changed
