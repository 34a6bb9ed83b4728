"""The loop of `easylens scan`: each study's output from a new scan or from the journal, and its printing."""

from contextlib import AbstractContextManager, ExitStack, closing, nullcontext
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from typer import Exit

from easylens.archives import ArchiveRun, ResultStore, attempt, compute_source_signature
from easylens.bank.bank import Bank
from easylens.errors import InputError
from easylens.export.contents import RELEASE
from easylens.journal import Journal, open_journal
from easylens.progress import Progress
from easylens.results.schema import StudyRecord, build_slice_record, build_study_record, load_series_result
from easylens.worker_process import WorkerCrashError, WorkerProcess
from easylens_cli import output
from easylens_cli.scan_job import LensOptions, RunDescription, ScanJob, StudyOutput
from easylens_reports import text
from easylens_reports.formatting import format_count

if TYPE_CHECKING:
    from collections.abc import Callable

    from easylens_cli.study_processor import StudyProcessor
    from easylens_reports.scan_page import Section


class InProcessWorker:
    """The interface of `WorkerProcess` without the process, for a single study."""

    def __init__(self, factory: Callable[[], StudyProcessor]) -> None:
        self._processor = factory()

    def call(self, method_name: str, *arguments: Any, **keywords: Any) -> Any:
        return getattr(self._processor, method_name)(*arguments, **keywords)

    def close(self) -> None:
        self._processor.close()


def _create_processor(job: ScanJob, options: LensOptions) -> StudyProcessor:
    from easylens_cli.study_processor import StudyProcessor  # a worker's parent never imports torch

    return StudyProcessor(job, options)


def _create_worker(job: ScanJob, options: LensOptions) -> InProcessWorker | WorkerProcess:
    if len(job.sources) == 1 and not job.query:
        return InProcessWorker(partial(_create_processor, job, options))
    with Bank.open(job.bank) as bank:  # a worker that replaces a dead one must load the same version
        options = replace(options, version=bank.open_snapshot(options.version).number)
    return WorkerProcess(partial(_create_processor, replace(job, sources=[]), options))


class _ScanRun:
    """Prints each study's output, and collects the report's sections."""

    def __init__(self, job: ScanJob, worker: InProcessWorker | WorkerProcess, progress: Progress) -> None:
        self._job, self._worker, self._progress = job, worker, progress
        self._last_printed_index = -1
        self.description: RunDescription = worker.call("describe_run")
        self.sections: list[Section] = []

    def scan_source(self, source_index: int, source: str) -> Any:
        """Scan one study and print its result. Return the result for the journal."""
        return self._run_worker(source_index, "scan_source", source, progress=self._progress)

    def replay_source(self, source_index: int, series_records: Any) -> None:
        self._run_worker(source_index, "replay_source", series_records)

    def print_failure(self, source_index: int, error: InputError) -> None:
        output.print_notice(f"Error: {error}", "red")
        if self._job.json_format == "study" and source_index != self._last_printed_index:
            record = StudyRecord(status="failed", bank_version=self.description.bank_version, error=str(error))
            output.print_json({"image": self._job.sources[source_index], **record.model_dump()})

    def _run_worker(self, source_index: int, method_name: str, argument: Any, **keywords: Any) -> Any:
        source = self._job.sources[source_index]
        try:
            study_output: StudyOutput = self._worker.call(method_name, source_index, argument, **keywords)
        except WorkerCrashError as error:
            raise InputError(f"{source} can't be scanned. {error}") from None
        self._print_output(source, study_output)
        self._last_printed_index = source_index
        self.sections += study_output.sections
        if study_output.write_error:
            raise InputError(study_output.write_error)
        return study_output.series_records

    def _print_output(self, source: str, study_output: StudyOutput) -> None:
        results = list(map(load_series_result, study_output.series_records))
        if self._job.json_format == "study":
            record = build_study_record(results).model_dump()
            output.print_json({"image": source, **record, "error": study_output.write_error})
            results = []
        for result in results:
            if result.skip_reason:
                output.print_notice(f"{source}: {result.label} was skipped. {result.skip_reason}")
            elif result.scan and self._job.json_format:
                series_key = {"series": result.number} if len(results) > 1 else {}
                for slice_index in range(len(result.scan.study)):
                    output.print_json({"image": source, **series_key, **build_slice_record(result.scan, slice_index)})
            elif result.scan:
                output.print_text(f"{result.name}: {text.format_summary(result.scan)}", "bold")
                for table in text.build_tables(result.scan, study_output.case_names):
                    output.print_table(*table)
        for notice in study_output.notices:
            output.print_notice(notice, None)


def scan_all(job: ScanJob, lens_options: LensOptions, journal: Path | None, listed: bool) -> None:
    """Scan every source, and exit with 1 if any fails.

    Without a `journal`, `listed` studies get one in the user's cache until all have succeeded.
    """
    is_resumable = listed or journal is not None
    journal_context = _open_scan_journal(job, journal) if is_resumable else nullcontext()
    source_count = len(job.sources)
    with journal_context as store, output.show_progress() as progress, ExitStack() as stack:
        progress("Loading the bank and the model", 0, 1)
        scan_run = _ScanRun(job, stack.enter_context(closing(_create_worker(job, lens_options))), progress)
        progress("Loading the bank and the model", 1, 1)
        archive_run = _create_archive_run(job, scan_run.description, store)
        failure_count = resumed_count = 0
        for source_index, outcome in enumerate(archive_run.process_sources(scan_run.scan_source)):
            error = outcome.error
            if outcome.resumed:
                resumed_count += 1
                error = attempt(outcome.source, partial(scan_run.replay_source, source_index, outcome.value)).error
            if error:
                failure_count += 1
                scan_run.print_failure(source_index, error)
            if source_count > 1 and not output.console.is_terminal:  # on a terminal, the results show the progress
                progress("Scanning", source_index + 1, source_count)
        if resumed_count:
            output.print_notice(f"Kept from an earlier run: {resumed_count:,} of {source_count:,} results.", None)
        if job.report and scan_run.sections:
            _write_report(job.report, scan_run.description.introduction, scan_run.sections, failure_count)
        if failure_count:
            if source_count > 1:
                _print_failure_summary(failure_count, source_count, is_resumable)
            raise Exit(1)


def _open_scan_journal(job: ScanJob, path: Path | None) -> AbstractContextManager[Journal]:
    identity = replace(job, sources=[]) if job.query else job  # a query resumes even if it now has more matches
    with Bank.open(job.bank) as bank:
        return open_journal(("scan", str(Path.cwd()), identity), path, [bank.read_state()])


def _create_archive_run(job: ScanJob, description: RunDescription, store: ResultStore | None) -> ArchiveRun:
    other_inputs = [compute_source_signature(path) for path in (*job.masks, job.cases) if path]
    conditions = (RELEASE, description.conditions, replace(job, sources=[], query=()), other_inputs)
    archive_run = ArchiveRun(job.sources, store, description.bank_version, conditions)
    if (old_version := archive_run.superseded_version) is not None:
        output.print_notice(
            f"The results so far are from bank version {old_version}, so all are scanned on version "
            f"{description.bank_version}. To keep them instead, stop this run and add --version {old_version}."
        )
    return archive_run


def _write_report(path: Path, introduction: str, sections: list[Section], failure_count: int) -> None:
    from easylens_reports.scan_page import write_report

    if failure_count:
        introduction += f" Left out, after an error: {format_count(failure_count, 'input')}."
    write_report(path, "EasyLens scan", introduction, sections)
    output.print_notice(f"Wrote {path}.", None)


def _print_failure_summary(failure_count: int, source_count: int, is_resumable: bool) -> None:
    output.print_notice(f"{failure_count:,} of {source_count:,} inputs failed.", "red")
    if is_resumable:
        output.print_notice("The other results are kept. Run the same command again to try only those that failed.")
