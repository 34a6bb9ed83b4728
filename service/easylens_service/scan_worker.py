"""What runs in a scan worker: from a job's input to its result files."""

import json
import shutil
import zipfile
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path

from easylens.archives import attempt
from easylens.comparing import compare_studies
from easylens.errors import DicomwebError, InputError
from easylens.export.exporting import DicomwebDestination
from easylens.export.revisions import Revision
from easylens.imaging.dicom.web import download_series
from easylens.imaging.dicom.web_search import search_image_series
from easylens.imaging.files import MAX_FILES, translate_read_errors
from easylens.lens import Lens
from easylens.loading import ModelSource
from easylens.results.schema import build_study_record, dump_series_result, load_series_result
from easylens.results.series_results import select_primary_series
from easylens.results.study_scan import StudyScan
from easylens.scan_options import ScanOptions
from easylens.scanner import StudyScanner
from easylens.series_selection import scan_suitable_series
from easylens_service.config import ServiceConfig
from easylens_service.jobs import (
    INPUT_DIRECTORY_NAME,
    RESULT_FILE_NAME,
    SERIES_FILE_NAME,
    Job,
    JobOptions,
    load_scan,
    load_series_results,
    write_text_file,
)

MAX_ZIP_EXPANSION = 4  # the extracted size, in multiples of the upload limit


class ScanWorker:
    """Holds the encoder, and a lens that follows the bank."""

    def __init__(self, config: ServiceConfig) -> None:
        self._config, options = config, config.lens
        self._lens = Lens.open(
            options.bank,
            version=options.version,
            preset=options.preset,
            lookup=options.lookup,
            restart_from=options.restart_from,
            **options.settings,
        )
        model_name = config.model or self._lens.description.recipe.model
        model_source = ModelSource(model_name, config.device, trust_remote_code=config.trust_remote_code)
        self._scanner = StudyScanner(model_source, ScanOptions(window=config.window))
        self._scanner.resolve_window(self._lens)
        self._scanner.load_encoder(self._lens)

    def run_job(
        self, directory: Path, job: Job, stored_revision: Revision | None, progress: Callable[[int, int], None]
    ) -> Revision | None:
        """Scan the job's study, write its result, and return the revision that was sent to the server, if any."""
        source = self._prepare_input(directory, job)
        scan = self._scan_source(directory, source, job, progress)
        if not (scan and job.origin == "forwarded" and self._config.store_results and self._config.dicomweb_url):
            return None
        revision = stored_revision.derive_successor(scan) if stored_revision else Revision.from_result(scan)
        DicomwebDestination(self._config.dicomweb_url).export(scan, "the series", revision.predecessor)
        return revision

    def _scan_source(
        self, directory: Path, source: Path, job: Job, progress: Callable[[int, int], None]
    ) -> StudyScan | None:
        """Write the result files, and return the scan of the last series, unless that is out of distribution."""
        lens, scanner = self._lens.held(), self._scanner
        scanner.options = ScanOptions(
            window=job.options.window or self._config.window,
            series=None if job.options.series is None else str(job.options.series),
            candidates=job.options.candidates,
        )
        scan_series = partial(scanner.scan_study, lens, progress=progress)
        series_records, last_scan = [], None

        def collect_results() -> None:
            nonlocal last_scan
            for result in scan_suitable_series(scanner, lens, str(source), scan_series):
                skip_reason = result.skip_reason and result.skip_reason.replace(f"{directory}/", "")
                series_records.append(dump_series_result(replace(result, source=source.name, skip_reason=skip_reason)))
                last_scan = result.scan

        def compare_with_prior() -> None:
            results = list(map(load_series_result, series_records))
            primary = select_primary_series(results)
            scan = self._compare_scan(lens, load_scan(directory, primary), directory, job.options)
            index = next(index for index, result in enumerate(results) if result is primary)
            series_records[index] = dump_series_result(replace(primary, scan=scan))

        if error := attempt("The study", collect_results).error:
            raise error
        if job.options.prior and (error := attempt("The comparison", compare_with_prior).error):
            raise error
        write_text_file(directory / SERIES_FILE_NAME, json.dumps(series_records))
        record = build_study_record(list(map(load_series_result, series_records)))
        write_text_file(directory / RESULT_FILE_NAME, record.model_dump_json())
        return None if record.status == "foreign" else last_scan

    def _compare_scan(self, lens: Lens, scan: StudyScan, directory: Path, options: JobOptions) -> StudyScan:
        """Return `scan` with its changes since the prior job's primary series."""
        prior_directory = directory.with_name(str(options.prior))
        if not (prior_directory / SERIES_FILE_NAME).exists():
            raise InputError("The prior job has expired or been deleted. Send its study again.")
        prior = load_scan(prior_directory, select_primary_series(load_series_results(prior_directory)))
        prior.study.path, scan.study.path = Path("the prior study"), Path("this study")  # as errors name them
        encoder = self._scanner.load_encoder(lens)
        return compare_studies(lens, prior, scan, encoder, same_patient=options.same_patient).current

    def _prepare_input(self, directory: Path, job: Job) -> Path:
        """Return the file or directory to scan. This can be repeated after an interruption."""
        input_directory = directory / INPUT_DIRECTORY_NAME
        if job.origin == "forwarded":
            return self._complete_forwarded_series(directory, job)
        if job.upload_name and not job.upload_name.endswith(".zip"):
            return directory / job.upload_name
        if not input_directory.exists():
            partial_directory = _create_empty_directory(directory / "partial")
            if job.upload_name:
                _extract_zip(directory / job.upload_name, partial_directory, self._config.max_upload_bytes)
            else:
                self._download_study(job, partial_directory)
            partial_directory.rename(input_directory)
        if job.upload_name:
            (directory / job.upload_name).unlink(missing_ok=True)
        return input_directory

    def _download_study(self, job: Job, output_directory: Path) -> None:
        study_url = f"{self._config.dicomweb_url}/studies/{job.study_uid}"
        if job.series_uid:
            return download_series(f"{study_url}/series/{job.series_uid}", output_directory)
        for index, series in enumerate(search_image_series(study_url)):
            download_series(series.url, _create_empty_directory(output_directory / str(index)))
        return None

    def _complete_forwarded_series(self, directory: Path, job: Job) -> Path:
        """Return the forwarded files, or a download of the series if the configured server has more instances."""
        input_directory, server_count = directory / INPUT_DIRECTORY_NAME, 0
        if self._config.dicomweb_url:
            with suppress(DicomwebError):  # the sender may be another system, or this one may be down
                matches = search_image_series(f"{self._config.dicomweb_url}/studies/{job.study_uid}")
                server_count = sum(match.instance_count for match in matches if match.uid == job.series_uid)
        if server_count <= len(list(input_directory.iterdir())):
            return input_directory
        download_directory = _create_empty_directory(directory / "download")
        self._download_study(job, download_directory)
        return download_directory


def _create_empty_directory(directory: Path) -> Path:
    shutil.rmtree(directory, ignore_errors=True)
    directory.mkdir()
    return directory


def _extract_zip(path: Path, output_directory: Path, max_upload_bytes: int) -> None:
    """Extract the archive. zipfile creates no links, stays inside `output_directory`, and stops at declared sizes."""
    with translate_read_errors(path), zipfile.ZipFile(path) as archive:
        members, max_bytes = archive.infolist(), MAX_ZIP_EXPANSION * max_upload_bytes
        if len(members) > MAX_FILES or sum(member.file_size for member in members) > max_bytes:
            raise InputError(f"{path} exceeds the limit of {MAX_FILES:,} files or {max_bytes:,} extracted bytes.")
        archive.extractall(output_directory)
