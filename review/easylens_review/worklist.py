"""The studies under review: their scan results, a small cache of their pixels, and the saving of edits."""

import hashlib
from collections.abc import Callable, Sequence
from copy import replace
from dataclasses import dataclass, field
from functools import lru_cache
from pathlib import Path
from threading import Lock
from typing import Any, Literal

from easylens.bank.snapshot import Snapshot
from easylens.errors import EasyLensError, InputError
from easylens.imaging import Study, read_study
from easylens.imaging.sources import check_source, is_url, parse_series_url
from easylens.measurement.laterality import estimate_midline
from easylens.results.pixel_free_study import remove_pixels
from easylens.results.study_findings import StudyFinding
from easylens.results.study_scan import StudyScan
from easylens.temporary_directories import create_temporary_directory
from easylens_indexer.cases.case import hash_study
from easylens_indexer.cases.case_manifest import read_case_signatures
from easylens_review.decisions import Location, StudyRecord
from easylens_review.directory import ReviewDirectory
from easylens_review.edits import Edit, apply_edit
from easylens_review.scanner import VersionScanner, get_staging_base

MAX_STUDY_COUNT = 1_000
STUDY_CACHE_SIZE = 2  # studies whose pixels stay in memory


class StaleStateError(EasyLensError):
    """A request was based on a state that has since changed."""


@dataclass(frozen=True)
class CachedScan:
    """A study's scan result, without the pixels."""

    case_id: int
    result: StudyScan  # its `study` is a `PixelFreeStudy`
    proposals: list[Location]  # one for each of `detections`
    midline_mm: float | None  # from `estimate_midline`
    measured_locations: dict[Location, StudyFinding] = field(default_factory=dict)  # the cache of `measure_item`

    @property
    def detections(self) -> list[StudyFinding]:
        return [*self.result.findings, *self.result.candidates]


@dataclass
class WorklistEntry:
    """The in-memory state of one study."""

    name: str  # the path or URL, as given
    state: Literal["waiting", "scanning", "ready", "failed"] = "waiting"
    message: str = ""  # the scan's progress or error
    scan: CachedScan | None = None
    conflicting_labels_hash: int | None = None  # from `find_conflicting_labels`
    revision: int = 0  # incremented by each edit, so that an edit from an outdated tab is rejected


class Worklist:
    """The studies of one review, addressed by index."""

    def __init__(
        self, names: Sequence[str], series: str | None, directory: ReviewDirectory, scanner: VersionScanner
    ) -> None:
        validate_study_names(names)
        self.entries = [WorklistEntry(name) for name in dict.fromkeys(names)]
        self.directory = directory
        self.scanner = scanner
        self.active_index = 0  # of the study that is open on the page
        self.save_lock = Lock()
        self._series = series
        self._load_lock = Lock()
        self._download_locks = [Lock() for _ in self.entries]  # the page and the scan can request a series at once
        self._read_cached_study = lru_cache(STUDY_CACHE_SIZE)(self._read_study)

    def find_next_waiting(self) -> int | None:
        """Return the index of the next study to scan, starting at the active one, or None if none is waiting."""
        indices = [*range(self.active_index, len(self.entries)), *range(self.active_index)]
        return next((index for index in indices if self.entries[index].state == "waiting"), None)

    def list_scanned_studies(self) -> list[tuple[WorklistEntry, StudyRecord]]:
        return [(entry, self.get_record(entry.scan)) for entry in self.entries if entry.scan]

    def get_scan(self, study_index: int) -> CachedScan:
        """Return a study's scan. Raise StaleStateError if it has none."""
        if study_index >= len(self.entries) or not (scan := self.entries[study_index].scan):
            raise StaleStateError(f"The study at index {study_index} has not been scanned.")
        return scan

    def get_record(self, scan: CachedScan) -> StudyRecord:
        return self.directory.records[scan.case_id]

    def load_study(self, study_index: int) -> Study:
        """Return a study's pixels, which are available before its scan ends."""
        if study_index >= len(self.entries):
            raise InputError(f"The study index must be in [0, {len(self.entries) - 1}], got {study_index}.")
        with self._load_lock:
            return self._read_cached_study(study_index)

    def scan_study(self, study_index: int, progress: Callable[[int, int], None]) -> None:
        """Scan a study with the bank's current version, and create or update its record."""
        entry = self.entries[study_index]
        # A background scan bypasses the cache, so that it doesn't evict the active study.
        study = self.load_study(study_index) if study_index == self.active_index else self._read_study(study_index)
        case_id = hash_study(study)[0]
        for other_entry, other_record in self.list_scanned_studies():
            if other_record.case_id == case_id:
                raise InputError(f"{entry.name} has the same pixels as {other_entry.name}. Review that study instead.")
        snapshot = self.scanner.bank.open_snapshot()
        result = self.scanner.scan_study(study, snapshot.number, progress)
        proposals = [Location.from_finding(study, detection) for detection in (*result.findings, *result.candidates)]
        midline_mm = estimate_midline(study)
        scan_fields: dict[str, Any] = {
            "image_path": str(self._resolve_path(study_index)),
            "series": None if is_url(entry.name) else self._series,
            "pixel_mm": study.pixel_mm,
            "finding_names": snapshot.description.findings,
            "findings": tuple(proposals[: len(result.findings)]),
        }
        with self.save_lock:
            if existing_record := self.directory.records.get(case_id):
                record = replace(existing_record.update_positions(study), **scan_fields)
            else:
                record = StudyRecord(case_id=case_id, has_prior_reading=False, **scan_fields)
            entry.conflicting_labels_hash = find_conflicting_labels(get_staging_base(self.scanner.bank), record)
            if not (record.is_case or record.staged_labels_hashes):
                record = replace(record, has_prior_reading=entry.conflicting_labels_hash is not None)
            self._detach_superseded_records(record)
            self.directory.save_record(record)
            entry.scan = CachedScan(case_id, replace(result, study=remove_pixels(study)), proposals, midline_mm)

    def save_edit(self, study_index: int, revision: int, edit: Edit) -> None:
        """Apply and save `edit`. Raise StaleStateError unless `revision` is the study's current one."""
        scan = self.get_scan(study_index)
        entry = self.entries[study_index]
        study = self.load_study(study_index)
        with self.save_lock:
            if revision != entry.revision:
                raise StaleStateError("This study was changed in another tab, so the edit was not saved.")
            record = apply_edit(edit, self.get_record(scan), study, scan.proposals, entry.conflicting_labels_hash)
            entry.revision += 1
            self.directory.save_record(record)

    def _detach_superseded_records(self, record: StudyRecord) -> None:
        """Clear the path of other records that point at the image of `record`, so their labels don't apply to it."""
        for other in self.directory.records.values():
            has_same_source = (other.image_path, other.series) == (record.image_path, record.series)
            if has_same_source and other.case_id != record.case_id:
                self.directory.save_record(replace(other, image_path=""))

    def _resolve_path(self, study_index: int) -> Path:
        """Return the path for the cases file. For a DICOMweb series, it is that of a copy in the review directory."""
        name = self.entries[study_index].name
        if is_url(name):
            url_hash = hashlib.sha256(str(parse_series_url(name)).encode()).hexdigest()[:16]
            return self.directory.path / "series" / url_hash
        return Path(name).absolute()

    def _read_study(self, study_index: int) -> Study:
        name = self.entries[study_index].name
        path = self._resolve_path(study_index)
        if not is_url(name):
            return read_study(path, self.scanner.window, series=self._series)
        with self._download_locks[study_index]:
            if not path.exists():
                _download_atomically(name, path)
        return read_study(path, self.scanner.window)


def validate_study_names(names: Sequence[str]) -> None:
    """Raise InputError if there are too many studies, or one is missing or has a path that a cases file can't store."""
    if len(names) > MAX_STUDY_COUNT:
        raise InputError(f"A review accepts at most {MAX_STUDY_COUNT:,} studies, got {len(names):,}.")
    for name in names:
        check_source(name)
        if not is_url(name) and not _is_storable_path(str(Path(name).absolute())):
            raise InputError(
                f"A cases file can't store the path {name!a}: it has a backslash, a trailing space or an unprintable "
                "character. Rename it, or pass a symbolic link to it."
            )


def find_conflicting_labels(snapshot: Snapshot, record: StudyRecord) -> int | None:
    """Return the `Case.labels_hash` that `snapshot` has for the study, unless this review staged those labels."""
    for case_id, _, labels_hash in read_case_signatures(snapshot):
        if case_id == record.case_id and labels_hash not in record.staged_labels_hashes:
            return labels_hash
    return None


def _is_storable_path(path: str) -> bool:
    return path.isprintable() and "\\" not in path and path == path.strip()


def _download_atomically(url: str, output_directory: Path) -> None:
    from easylens.imaging.dicom.web import download_series

    output_directory.parent.mkdir(0o750, exist_ok=True)
    with create_temporary_directory(output_directory.parent) as temporary_directory:
        download_directory = temporary_directory / "series"
        download_directory.mkdir(0o750)
        download_series(url, download_directory)
        download_directory.rename(output_directory)
