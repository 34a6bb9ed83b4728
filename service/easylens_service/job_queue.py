"""The bounded queue of jobs, and every change of a job's state."""

import os
import shutil
from collections import Counter
from collections.abc import Collection, Mapping
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import datetime, timedelta
from http import HTTPStatus
from pathlib import Path
from threading import Condition, Event
from typing import Any, get_args

from easylens.errors import InputError
from easylens_service import metrics
from easylens_service.config import ServiceConfig
from easylens_service.errors import ServiceError
from easylens_service.jobs import INPUT_DIRECTORY_NAME, Job, JobError, JobState, JobStore, get_current_time

MAX_ATTEMPT_COUNT = 2  # a study that has been running during this many crashes of the node may be their cause
RETRY_AFTER_SECONDS = 10


@dataclass
class JobEntry:
    """A job, with what lives only in memory."""

    job: Job
    cancellation: Event = field(default_factory=Event)
    completion: Future[None] = field(default_factory=Future)  # done once the job is finished or deleted

    def __post_init__(self) -> None:
        self.completion.set_running_or_notify_cancel()  # so that a disconnected client can't cancel it
        if self.job.is_finished:
            self.completion.set_result(None)


class JobQueue:
    """Thread-safe. All methods but `get_entry` and `list_jobs` may block on the disk."""

    def __init__(self, config: ServiceConfig) -> None:
        self._config = config
        self.store = JobStore(config.data_directory)
        self._entries: dict[str, JobEntry] = {}  # oldest first
        self._staging_directories: set[Path] = set()
        self._condition = Condition()
        self.stopping = Event()

    def open(self) -> None:
        """Load the stored jobs. One that was running is queued again."""
        with self._condition:
            for job in self.store.open():
                entry = self._entries[job.id] = JobEntry(job)
                if job.state == "running" and job.attempt_count >= MAX_ATTEMPT_COUNT:
                    message = f"The node stopped {job.attempt_count} times while it scanned this study."
                    self.finish_job(entry, JobError(code="interrupted", message=message))
                elif job.state in ("running", "receiving"):  # a sender gets the whole settle time to continue
                    self._update_job(entry, state="queued" if job.state == "running" else "receiving", progress=0.0)
            self._notify_change()

    def stop(self) -> None:
        """Interrupt the running jobs, which the next start resumes."""
        with self._condition:
            self.stopping.set()
            for entry in self._entries.values():
                entry.cancellation.set()
            self._condition.notify_all()

    def get_entry(self, job_id: str) -> JobEntry:
        if entry := self._entries.get(job_id):
            return entry
        raise ServiceError(HTTPStatus.NOT_FOUND, "This node has no such job. It may have expired or been deleted.")

    def list_jobs(self) -> list[Job]:
        return [entry.job for entry in list(self._entries.values())]

    def get_expiry_time(self, job: Job) -> datetime | None:
        return job.updated_at + timedelta(seconds=self._config.retention_seconds) if job.is_finished else None

    def reserve_upload(self, is_forwarded: bool) -> Path:
        """Take a slot of the queue and return an empty staging directory. `release_upload` must follow."""
        with self._condition:
            counts = self._count_jobs()
            # The instances of a series that already has a slot must get through a full queue.
            waiting_count = 0 if is_forwarded and counts["receiving"] else counts["receiving"] + counts["queued"]
            if waiting_count + len(self._staging_directories) >= self._config.queue_size:
                raise self._build_queue_full_error()
            directory = self.store.get_temporary_path()
            directory.mkdir()
            self._staging_directories.add(directory)
            return directory

    def release_upload(self, staging_directory: Path) -> None:
        shutil.rmtree(staging_directory, ignore_errors=True)
        with self._condition:
            self._staging_directories.discard(staging_directory)

    def submit_job(self, job: Job, staging_directory: Path) -> JobEntry:
        with self._condition:
            self.store.insert_job(job, staging_directory)
            self._staging_directories.discard(staging_directory)
            entry = self._entries[job.id] = JobEntry(job)
            self._notify_change()
            return entry

    def add_instances(self, files_by_series: Mapping[tuple[str, str], Collection[Path]]) -> None:
        """Move forwarded files, by study and series UID, into their series' jobs: all of them, or none."""
        with self._condition:
            latest_entries = {
                (entry.job.study_uid, entry.job.series_uid): entry
                for entry in self._entries.values()
                if entry.job.origin == "forwarded"
            }
            open_keys = {key for key, entry in latest_entries.items() if entry.job.state in ("receiving", "queued")}
            counts, new_count = self._count_jobs(), len(files_by_series.keys() - open_keys)
            waiting_count = counts["receiving"] + counts["queued"]
            if new_count and waiting_count and waiting_count + new_count > self._config.queue_size:
                raise self._build_queue_full_error()
            total_bytes = {
                key: self._count_series_bytes(latest_entries.get(key), paths) for key, paths in files_by_series.items()
            }
            if max(total_bytes.values(), default=0) > self._config.max_upload_bytes:
                message = f"A series exceeds this node's limit of {self._config.max_upload_bytes:,} bytes."
                raise ServiceError(HTTPStatus.CONTENT_TOO_LARGE, message)
            for key, paths in files_by_series.items():
                entry = latest_entries[key] if key in open_keys else self._open_series(*key, latest_entries.get(key))
                for path in paths:
                    path.rename(self._get_input_directory(entry) / path.name)
                self._update_job(entry, state="receiving", received_bytes=total_bytes[key])

    def take_job(self) -> JobEntry | None:
        """Wait for the oldest queued job, and mark it as running. Return None once the queue is stopping."""
        with self._condition:
            while not self.stopping.is_set():
                if entry := next((entry for entry in self._entries.values() if entry.job.state == "queued"), None):
                    metrics.QUEUE_SECONDS.observe(_get_state_seconds(entry.job))
                    self._update_job(entry, state="running", attempt_count=entry.job.attempt_count + 1)
                    return entry
                self._condition.wait()
            return None

    def finish_job(self, entry: JobEntry, error: JobError | None, **changes: Any) -> None:
        with self._condition:
            metrics.SCAN_SECONDS.observe(_get_state_seconds(entry.job))
            if error:
                metrics.FAILURE_COUNTER.labels(error.code).inc()
            self._update_job(entry, state="failed" if error else "succeeded", error=error, progress=1.0, **changes)
            entry.completion.set_result(None)

    def return_job(self, entry: JobEntry) -> None:
        """Queue a job whose scan was cancelled. The attempt doesn't count."""
        with self._condition:
            self._update_job(entry, state="queued", attempt_count=entry.job.attempt_count - 1, progress=0.0)

    def delete_job(self, job_id: str) -> None:
        """Cancel the job, wait until no worker runs it, and erase its data."""
        with self._condition:
            entry = self.get_entry(job_id)
            del self._entries[job_id]
            entry.cancellation.set()
            self._condition.wait_for(lambda: entry.job.state != "running")
            self._notify_change()
        self.store.erase_job(job_id)
        if not entry.completion.done():
            entry.completion.set_result(None)

    def advance_timers(self) -> None:
        """Queue the forwarded series that have settled, and erase the jobs that have expired."""
        with self._condition:
            for entry in self._entries.values():
                if entry.job.state == "receiving" and _get_state_seconds(entry.job) >= self._config.settle_seconds:
                    self._update_job(entry, state="queued")
        for job in self.list_jobs():
            if job.is_finished and _get_state_seconds(job) >= self._config.retention_seconds:
                with suppress(ServiceError):  # a client deleted it meanwhile
                    self.delete_job(job.id)

    def _open_series(self, study_uid: str, series_uid: str, earlier_entry: JobEntry | None) -> JobEntry:
        """Create a series' job. After a late instance it has the earlier job's files, so no part is scanned alone."""
        staging_directory = self.store.get_temporary_path()
        (staging_directory / INPUT_DIRECTORY_NAME).mkdir(parents=True)
        if earlier_entry:
            for path in self._get_input_directory(earlier_entry).glob("*.dcm"):
                os.link(path, staging_directory / INPUT_DIRECTORY_NAME / path.name)
        job = Job(origin="forwarded", state="receiving", study_uid=study_uid, series_uid=series_uid)
        return self.submit_job(job, staging_directory)

    def _count_series_bytes(self, entry: JobEntry | None, paths: Collection[Path]) -> int:
        new_paths = [path for path in paths if not (entry and (self._get_input_directory(entry) / path.name).exists())]
        return (entry.job.received_bytes if entry else 0) + sum(path.stat().st_size for path in new_paths)

    def _get_input_directory(self, entry: JobEntry) -> Path:
        return self.store.get_job_directory(entry.job.id) / INPUT_DIRECTORY_NAME

    def _update_job(self, entry: JobEntry, **changes: Any) -> None:
        entry.job = entry.job.model_copy(update=changes | {"updated_at": get_current_time()})
        with suppress(InputError):  # with a full disk the job goes on, and a restart repeats it from its stored state
            self.store.save_job(entry.job)
        self._notify_change()

    def _count_jobs(self) -> Counter[str]:
        return Counter(entry.job.state for entry in self._entries.values())

    def _notify_change(self) -> None:
        counts = self._count_jobs()
        for state in get_args(JobState):
            metrics.JOB_GAUGE.labels(state).set(counts[state])
        self._condition.notify_all()

    def _build_queue_full_error(self) -> ServiceError:
        message = f"The queue is full, with {self._config.queue_size} studies. Try again later."
        return ServiceError(HTTPStatus.TOO_MANY_REQUESTS, message, {"Retry-After": str(RETRY_AFTER_SECONDS)})


def _get_state_seconds(job: Job) -> float:
    return (get_current_time() - job.updated_at).total_seconds()
