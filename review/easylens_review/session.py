"""A running review. Scanning, staging and thumbnail rendering run in background threads, so requests never block."""

import logging
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path
from threading import Event, Lock
from typing import Literal, Self

from easylens.errors import EasyLensError
from easylens.results.study_findings import SimilarCase
from easylens_indexer.cases.lookup import CaseLookup
from easylens_indexer.versions import maintenance
from easylens_reports.cards import CloseUp, find_similar_sources, render_similar_thumbnails
from easylens_reports.formatting import Table, format_count
from easylens_reports.text import build_case_names
from easylens_review.comparison import VersionComparator
from easylens_review.staging import stage_decisions
from easylens_review.worklist import StaleStateError, Worklist

logger = logging.getLogger("easylens")


class SessionClosedError(EasyLensError):
    """Cancels a background task after the session has closed."""


@dataclass
class StagingStatus:
    """The progress and outcome of the latest staging run."""

    state: Literal["idle", "running", "done", "failed", "promoted"] = "idle"
    message: str = ""
    version: int | None = None  # the staged version, once it can be promoted
    notes: list[str] = field(default_factory=list)
    tables: list[Table] = field(default_factory=list)
    edit_count: int = 0  # `ReviewSession.edit_count` when the run started


class ReviewSession:
    """Runs the background tasks of a review.

    Args:
        worklist: The studies to scan.
        cases_paths: The bank's cases files, from which thumbnails of similar cases are rendered.
        held_out_path: A cases file on which a staged version is compared with the current one.
    """

    def __init__(self, worklist: Worklist, cases_paths: Sequence[Path] = (), held_out_path: Path | None = None) -> None:
        self.worklist = worklist
        self.staging = StagingStatus()
        self.has_cases = bool(cases_paths)
        self._comparator = VersionComparator(worklist.scanner, held_out_path)
        self._closed = Event()
        self._lock = Lock()
        self._model_executor = ThreadPoolExecutor(1, "easylens-model")  # serializes scanning and staging
        self._thumbnail_executor = ThreadPoolExecutor(1, "easylens-thumbnails")
        self._thumbnails: dict[int, Future[dict[SimilarCase, CloseUp]]] = {}  # by study index
        self._case_names: dict[str, str] = {}
        self._case_lookup = self._thumbnail_executor.submit(
            lambda: CaseLookup(cases_paths, worklist.scanner.window, worklist.scanner.bank.open_snapshot())
        )
        self._model_executor.submit(self._scan_next_study)

    @property
    def edit_count(self) -> int:
        return sum(entry.revision for entry in self.worklist.entries)

    def request_thumbnails(self, study_index: int) -> Future[dict[SimilarCase, CloseUp]]:
        """Return the thumbnails of a study's similar cases. The first call starts rendering them."""
        detections = self.worklist.get_scan(study_index).detections
        similar_cases = [similar_case for detection in detections for similar_case in detection.similar]
        with self._lock:
            if study_index not in self._thumbnails:
                self._thumbnails[study_index] = self._thumbnail_executor.submit(self._render_thumbnails, similar_cases)
            return self._thumbnails[study_index]

    def get_case_names(self) -> dict[str, str]:
        """Return the file names of the bank's cases by id, for those whose thumbnails have been rendered."""
        return self._case_names

    def start_staging(self) -> None:
        with self._lock:
            if self.staging.state != "running":
                self.staging = StagingStatus("running", "Waiting for the current scan", edit_count=self.edit_count)
                self._model_executor.submit(self._run_staging, self.staging)

    def promote_version(self, version: int) -> None:
        """Promote `version`. Raise StaleStateError unless it is the latest one staged here, with no edits since."""
        with self._lock:
            status = self.staging
            if (status.state, status.version, status.edit_count) != ("done", version, self.edit_count):
                raise StaleStateError(
                    f"Version {version} is not the result of the current decisions. Stage them again."
                )
            current = maintenance.promote(self.worklist.scanner.bank, version)
            status.state = "promoted"
            status.message = (
                f"Version {current.number} is now current, with {format_count(current.case_count, 'case')}."
            )

    def _scan_next_study(self) -> None:
        """Scan one study and resubmit this task, so that a staging task waits for one scan at most."""
        if (study_index := self.worklist.find_next_waiting()) is None:
            return
        entry = self.worklist.entries[study_index]

        def report_progress(completed: int, total: int) -> None:
            self._raise_if_closed()
            entry.message = f"Scanning: {completed:,} of {total:,}" if completed else "Scanning"

        entry.state, entry.message = "scanning", "Reading the study"
        if error_message := _capture_error(lambda: self.worklist.scan_study(study_index, report_progress)):
            entry.state, entry.message = "failed", error_message
        else:
            entry.state, entry.message = "ready", ""
        self._raise_if_closed()
        self._model_executor.submit(self._scan_next_study)

    def _run_staging(self, status: StagingStatus) -> None:
        if error_message := _capture_error(lambda: self._stage_and_compare(status)):
            status.message, status.state = error_message, "failed"

    def _stage_and_compare(self, status: StagingStatus) -> None:
        def report_progress(stage: str, completed: int, total: int) -> None:
            self._raise_if_closed()
            status.message = f"{stage}: {completed:,} of {total:,}"

        result = stage_decisions(self.worklist, report_progress)
        status.notes = result.notes
        if result.staged_version:
            status.notes = [result.summary, *result.notes]  # keeps the summary visible if the comparison fails
            versions = result.current_version, result.staged_version
            status.tables, notes = self._comparator.compare_versions(result.cases, versions, report_progress)
            status.notes = result.notes + notes
        status.message, status.version, status.state = result.summary, result.staged_version, "done"

    def _render_thumbnails(self, similar_cases: Sequence[SimilarCase]) -> dict[SimilarCase, CloseUp]:
        sources = find_similar_sources(similar_cases, self._case_lookup.result())
        self._case_names = self._case_names | build_case_names(sources)
        return render_similar_thumbnails(similar_cases, sources)

    def _raise_if_closed(self) -> None:
        if self._closed.is_set():
            raise SessionClosedError("The review has ended.")

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception_info: object) -> None:
        self._closed.set()
        for executor in (self._model_executor, self._thumbnail_executor):
            executor.shutdown(cancel_futures=True)


def _capture_error(task: Callable[[], None]) -> str | None:
    """Run a background `task`, and return its error message for the page, or None if it succeeds."""
    try:
        task()
    except (EasyLensError, OSError) as error:
        return str(error)
    except Exception as error:
        logger.exception("A background task of the review failed.")
        return f"{type(error).__name__}: {error}"
    return None
