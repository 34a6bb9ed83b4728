"""Comparison of a staged bank version with the current one, on the reviewed studies and on a held-out set."""

from collections.abc import Sequence
from functools import partial
from pathlib import Path

from easylens.progress import Progress
from easylens_indexer.cases import Case, read_cases
from easylens_indexer.cases.case_manifest import build_manifest_entries, find_overlapping_cases
from easylens_reports.formatting import Table, format_count
from easylens_review.detection_counts import DetectionCounts, count_detections
from easylens_review.scanner import VersionScanner

HEADINGS = ["Study", "Lesions", "Detected", "False positives", "Unlabeled findings"]


class VersionComparator:
    """Scans cases with two bank versions. Counts are cached, because scanning is slow."""

    def __init__(self, scanner: VersionScanner, held_out_path: Path | None) -> None:
        self._scanner = scanner
        self._held_out_path = held_out_path
        self._cache: dict[tuple[int, int, int], DetectionCounts] = {}  # by (version, case id, labels hash)

    def compare_versions(
        self, reviewed_cases: dict[str, Case], versions: tuple[int, int], progress: Progress
    ) -> tuple[list[Table], list[str]]:
        """Return tables of the counts under the (current, staged) `versions`, and notes on them."""
        tables, notes = [], []
        version_label = f"version {versions[0]} → {versions[1]}"
        if reviewed_cases:
            counts = self._count_cases(list(reviewed_cases.values()), versions, "reviewed", progress)
            rows = [_format_row(name, [pair]) for name, pair in zip(reviewed_cases, counts, strict=True)]
            if len(rows) > 1:
                rows.append(_format_row("All", counts))
            tables.append(Table(HEADINGS, rows, f"Reviewed, {version_label}"))
            notes.append("The staged version was fitted on the reviewed studies, so their counts are optimistic.")
        if self._held_out_path:
            report_progress = partial(progress, "Reading the held-out set")
            listed_cases = read_cases(self._held_out_path, window=self._scanner.window, progress=report_progress)
            unseen_cases = self._select_unseen_cases(listed_cases, versions)
            if excluded_count := len(listed_cases) - len(unseen_cases):
                notes.append(
                    f"Excluded from the held-out set: {format_count(excluded_count, 'case')} whose patient or "
                    "images are in the bank, or were withdrawn."
                )
            if unseen_cases:
                counts = self._count_cases(unseen_cases, versions, "held-out", progress)
                row = _format_row(format_count(len(unseen_cases), "case"), counts)
                tables.append(Table(HEADINGS, [row], f"Held out, {version_label}"))
        return tables, notes

    def _select_unseen_cases(self, cases: Sequence[Case], versions: tuple[int, int]) -> list[Case]:
        """Return the cases that are not withdrawn, and share no patient or image with either version."""
        bank = self._scanner.bank
        state = bank.read_state()
        snapshots = [bank.open_snapshot_at(state, version) for version in versions]
        seen_ids = {case.id for snapshot in snapshots for case in find_overlapping_cases(snapshot, cases)}
        entries = build_manifest_entries(cases, state.salt)
        return [entry.case for entry in entries if not (entry.case.id in seen_ids or entry.is_withdrawn(state))]

    def _count_cases(
        self, cases: Sequence[Case], versions: tuple[int, int], set_name: str, progress: Progress
    ) -> list[list[DetectionCounts]]:
        """Return the counts of each case under each version."""
        counts = []
        for case_number, case in enumerate(cases, 1):
            cache_keys = {version: (version, case.id, case.labels_hash) for version in versions}
            if uncached_versions := [version for version in versions if cache_keys[version] not in self._cache]:
                study, labels = case.load()
                for version in uncached_versions:
                    stage = f"Scanning {set_name} study {case_number} of {len(cases)} with version {version}"
                    result = self._scanner.scan_study(study, version, partial(progress, stage))
                    self._cache[cache_keys[version]] = count_detections(result.findings, labels)
            counts.append([self._cache[cache_keys[version]] for version in versions])
        return counts


def _format_row(name: str, counts: Sequence[Sequence[DetectionCounts]]) -> list[str]:
    """Return a table row with the totals of `counts`, which has a (current, staged) pair for each case."""
    current, staged = (_sum_counts(version_counts) for version_counts in zip(*counts, strict=True))
    return [
        name,
        str(staged.lesions),
        f"{current.detected} → {staged.detected}",
        f"{current.false_positives} → {staged.false_positives}",
        f"{current.unlabeled} → {staged.unlabeled}",
    ]


def _sum_counts(counts: Sequence[DetectionCounts]) -> DetectionCounts:
    return DetectionCounts(*map(sum, zip(*counts, strict=True)))
