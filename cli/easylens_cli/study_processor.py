"""The part of `easylens scan` that holds the bank, the encoder and the pixels. It prints no result."""

from dataclasses import replace
from functools import partial
from typing import Any

from easylens.archives import attempt
from easylens.bank.bank import Bank
from easylens.errors import InputError
from easylens.export.nifti import write_heat_map
from easylens.imaging import Study
from easylens.imaging.alignment import Mask
from easylens.progress import Progress
from easylens.results.schema import dump_series_result, load_series_result
from easylens.results.series_results import SeriesResult
from easylens.results.study_scan import StudyScan
from easylens.retrieval.similar import exclude_withdrawn_cases
from easylens.scanner import StudyScanner
from easylens.series_selection import scan_suitable_series
from easylens_cli import loaders
from easylens_cli.scan_job import LensOptions, RunDescription, ScanJob, StudyOutput
from easylens_indexer.cases.lookup import CaseLookup, CaseSource
from easylens_reports import text
from easylens_reports.cards import find_similar_sources
from easylens_reports.scan_page import Section, build_study_section


class StudyProcessor:
    """Scans studies on one bank version, writes their files, and renders their sections of the report."""

    def __init__(self, job: ScanJob, options: LensOptions) -> None:
        self._job = job
        self._lens = loaders.open_lens(job.bank, options.version, options.preset, options.lookup, options.settings)
        recipe = self._lens.description.recipe
        model_source = loaders.create_model_source(
            options.model or recipe.model, options.device, options.dtype, options.trust_remote_code, recipe=recipe
        )
        self._scanner = StudyScanner(model_source, job)
        window = self._scanner.resolve_window(self._lens)
        self._case_lookup = None
        if job.cases:
            with Bank.open(job.bank) as bank:
                self._case_lookup = CaseLookup([job.cases], window, bank.open_snapshot(self._lens.version))

    def describe_run(self) -> RunDescription:
        steps, settings = self._lens.get_state()
        introduction = text.format_introduction(self._lens)
        return RunDescription(self._lens.version, (steps.version.digest, settings), introduction)

    def scan_source(self, source_index: int, source: str, progress: Progress) -> StudyOutput:
        """Scan a study. Running out of memory is an `InputError`."""
        outcome = attempt(source, partial(self._scan_source, source_index, source, progress))
        if outcome.error:
            raise outcome.error
        return outcome.value

    def replay_source(self, source_index: int, series_records: list[Any]) -> StudyOutput:
        """Return the output for results from the journal. That holds no pixels, so a report reads the study again."""
        study_output, version = StudyOutput(), self._lens.get_state()[0].version
        for result in map(load_series_result, series_records):
            if result.scan:
                result = replace(result, scan=exclude_withdrawn_cases(version, result.scan))
            self._record_result(result, study_output)
            if self._job.report and result.scan and not result.skip_reason:
                study = self._scanner.read_study(self._lens, result.source, result.selector)
                scan, mask = replace(result.scan, study=study), self._load_mask(source_index, study)
                study_output.sections.append(self._build_section(result, scan, mask))
        return study_output

    def close(self) -> None:
        self._lens.close()

    def _scan_source(self, source_index: int, source: str, progress: Progress) -> StudyOutput:
        job, study_output = self._job, StudyOutput()
        mask: Mask = {}

        def scan_series(study: Study) -> StudyScan:
            nonlocal mask
            mask = self._load_mask(source_index, study)
            if job.heat_map and study.geometry is None:
                raise InputError(f"{source} has no position in the patient, so no heat map can line up with it.")
            if job.destination:
                job.destination.check_study(study, source)
            report_progress = partial(progress, "Scanning slices") if study.is_volume else None
            return self._scanner.scan_study(self._lens, study, report_progress)

        # A mask or a heat map belongs to one series.
        allow_several = not (job.masks or job.heat_map)
        progress("Reading the study", 0, 1)
        for result in scan_suitable_series(self._scanner, self._lens, source, scan_series, allow_several=allow_several):
            self._record_result(result, study_output)
            if result.scan and not result.skip_reason:
                try:
                    self._write_files(result.source, result.scan, study_output.notices)
                except InputError as error:
                    study_output.write_error = str(error)
                if job.report:
                    study_output.sections.append(self._build_section(result, result.scan, mask))
        progress("Reading the study", 1, 1)
        return study_output

    def _record_result(self, result: SeriesResult, study_output: StudyOutput) -> None:
        study_output.series_records.append(dump_series_result(result))
        if result.scan and not self._job.json_format:
            study_output.case_names |= text.build_case_names(self._find_similar_sources(result.scan))

    def _find_similar_sources(self, scan: StudyScan) -> dict[int, CaseSource]:
        similar_cases = (similar for finding in scan.findings for similar in finding.similar)
        return find_similar_sources(similar_cases, self._case_lookup)

    def _load_mask(self, source_index: int, study: Study) -> Mask:
        mask_path = self._job.masks[source_index] if self._job.masks else None
        return loaders.load_mask(mask_path, study, self._job.mask_labels)

    def _write_files(self, source: str, scan: StudyScan, notices: list[str]) -> None:
        if self._job.heat_map:
            write_heat_map(self._job.heat_map, scan)
            notices.append(f"Wrote {self._job.heat_map}.")
        if self._job.destination:
            notices.append(f"Exported to {self._job.destination.export(scan, source)}.")

    def _build_section(self, result: SeriesResult, scan: StudyScan, mask: Mask) -> Section:
        encoder = self._scanner.load_encoder(self._lens)
        return build_study_section(result.name, scan, mask, self._lens, encoder, self._find_similar_sources(scan))
