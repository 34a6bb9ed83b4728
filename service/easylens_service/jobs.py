"""Jobs, and their storage: one private directory for each, which outlives the process."""

import json
import secrets
import shutil
from dataclasses import replace
from datetime import UTC, datetime
from functools import partial
from pathlib import Path
from typing import Annotated, Literal

from filelock import FileLock, Timeout
from pydantic import BaseModel, ConfigDict, Field, ValidationError

from easylens.errors import InputError
from easylens.export.revisions import Revision
from easylens.imaging import read_study
from easylens.private_files import write_private_file
from easylens.results.schema import load_series_result
from easylens.results.series_results import SeriesResult
from easylens.results.study_scan import StudyScan
from easylens.settings import DEFAULT_CANDIDATE_COUNT

JOB_FILE_NAME = "job.json"
RESULT_FILE_NAME = "result.json"  # the `StudyRecord`
SERIES_FILE_NAME = "series.json"  # each `SeriesResult`, with its masks
INPUT_DIRECTORY_NAME = "input"  # DICOM instances

JobState = Literal["receiving", "queued", "running", "succeeded", "failed"]
ErrorCode = Literal["invalid_input", "dicomweb", "worker_crash", "interrupted", "node"]
get_current_time = partial(datetime.now, UTC)


class JobOptions(BaseModel):
    """What a client may set for one study."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    window: Annotated[str | None, Field(max_length=100, description="For a bank that records none.")] = None
    series: Annotated[int | None, Field(description="The number of the only series to scan.")] = None
    candidates: Annotated[int, Field(ge=0, le=1000, description="Detections below the threshold to list.")] = (
        DEFAULT_CANDIDATE_COUNT
    )
    prior: Annotated[
        str | None, Field(pattern="^[0-9a-f]{32}$", description="The id of a succeeded job to compare the study with.")
    ] = None
    same_patient: Annotated[bool, Field(description="Compare even if the patient ids or the anatomy differ.")] = False


class JobError(BaseModel):
    code: ErrorCode
    message: str


class Job(BaseModel):
    """The content of job.json."""

    id: str = Field(default_factory=partial(secrets.token_hex, 16))
    state: JobState = "queued"
    origin: Literal["upload", "dicomweb", "forwarded"]
    options: JobOptions = JobOptions()
    upload_name: str | None = None
    study_uid: str | None = None  # of a job from DICOMweb, or a forwarded one
    series_uid: str | None = None
    received_bytes: int = 0  # of a forwarded series
    created_at: datetime = Field(default_factory=get_current_time)
    updated_at: datetime = Field(default_factory=get_current_time)  # when it entered `state`, or got an instance
    attempt_count: int = 0
    progress: float = 0.0  # the fraction of the current series
    error: JobError | None = None
    stored_revision: Revision | None = None  # of the SEG and SR that were sent to the DICOMweb server

    @property
    def is_finished(self) -> bool:
        return self.state in ("succeeded", "failed")


class JobStore:
    """A data directory, which one process uses at a time."""

    def __init__(self, directory: Path) -> None:
        self.directory = directory.absolute()
        self._lock = FileLock(self.directory / "easylens.lock", thread_local=False)
        self._jobs_directory = self.directory / "easylens-jobs"
        self._temporary_directory = self.directory / "easylens-tmp"

    def open(self) -> list[Job]:
        """Lock the directory, erase partial uploads, and return the stored jobs, oldest first."""
        self.directory.mkdir(0o700, parents=True, exist_ok=True)
        try:
            self._lock.acquire(blocking=False)
        except Timeout:
            raise InputError(f"Another node is using {self.directory}. Give each its own --data-dir.") from None
        shutil.rmtree(self._temporary_directory, ignore_errors=True)
        for directory in (self._jobs_directory, self._temporary_directory):
            directory.mkdir(0o700, exist_ok=True)
            directory.chmod(0o700)
        return sorted(map(_load_job, self._jobs_directory.iterdir()), key=lambda job: job.created_at)

    def close(self) -> None:
        self._lock.release()

    def get_job_directory(self, job_id: str) -> Path:
        return self._jobs_directory / job_id

    def get_temporary_path(self) -> Path:
        """Return an unused path on the same file system as the jobs."""
        return self._temporary_directory / secrets.token_hex(16)

    def insert_job(self, job: Job, staging_directory: Path) -> None:
        """Make `staging_directory` the job's directory, atomically."""
        _write_job(job, staging_directory)
        staging_directory.rename(self.get_job_directory(job.id))

    def save_job(self, job: Job) -> None:
        _write_job(job, self.get_job_directory(job.id))

    def erase_job(self, job_id: str) -> None:
        """Rename the directory first, so that a crash leaves no partial job, and a late writer fails."""
        if (directory := self.get_job_directory(job_id)).exists():
            shutil.rmtree(directory.rename(self.get_temporary_path()), ignore_errors=True)


def write_text_file(path: Path, text: str) -> None:
    with write_private_file(path) as temporary_path:
        temporary_path.write_text(text, encoding="utf-8")


def load_series_results(job_directory: Path) -> list[SeriesResult]:
    """Return a scanned job's results, without pixels. Each `source` is relative to `job_directory`."""
    return list(map(load_series_result, json.loads((job_directory / SERIES_FILE_NAME).read_bytes())))


def load_scan(job_directory: Path, result: SeriesResult) -> StudyScan:
    """Return the scan of one of `load_series_results`, with its pixels."""
    assert result.scan
    study = read_study(job_directory / result.source, result.window, series=result.selector, quiet=True)
    return replace(result.scan, study=study)


def _write_job(job: Job, directory: Path) -> None:
    write_text_file(directory / JOB_FILE_NAME, job.model_dump_json())


def _load_job(directory: Path) -> Job:
    try:
        return Job.model_validate_json((directory / JOB_FILE_NAME).read_bytes())
    except OSError, ValidationError:
        error = JobError(code="interrupted", message="The job's record can't be read. Send the study again.")
        modified_at = datetime.fromtimestamp(directory.stat().st_mtime, UTC)
        return Job(id=directory.name, origin="upload", state="failed", error=error, updated_at=modified_at)
