"""Scanning of a study with any version of the bank under review."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING

from easylens.bank.bank import Bank
from easylens.bank.snapshot import Snapshot
from easylens.imaging import Study
from easylens.results.study_scan import StudyScan
from easylens.scan_options import ScanOptions
from easylens.scanner import StudyScanner
from easylens_indexer.versions.publish import iterate_promotable_versions

if TYPE_CHECKING:
    from easylens.lens import Lens
    from easylens.loading import ModelSource


@dataclass
class VersionScanner:
    """Scans studies with a chosen bank version, such as a staged one. It is not thread-safe."""

    bank: Bank
    open_lens: Callable[[int | None], Lens]  # pinned to that version, or to the current one
    source: ModelSource
    window: str | None
    candidates: int
    similar: int

    def scan_study(self, study: Study, version: int | None, progress: Callable[[int, int], None]) -> StudyScan:
        """Scan `study` on `version`, or on the current version if that is None."""
        with self.open_lens(version) as lens:
            return self._study_scanner.scan_study(lens, study, progress)

    @cached_property
    def _study_scanner(self) -> StudyScanner:
        return StudyScanner(self.source, ScanOptions(candidates=self.candidates, similar=self.similar))


def get_staging_base(bank: Bank) -> Snapshot:
    """Return the version that a staged version would be built on."""
    state = bank.read_state()
    promotable_numbers = (version.number for version in iterate_promotable_versions(bank, state))
    return bank.open_snapshot_at(state, next(promotable_numbers, None))
