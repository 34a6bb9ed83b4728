"""The service's threads: one that feeds each scan worker, and one for the queue's timers."""

import logging
import os
import warnings
from collections.abc import Callable
from functools import partial
from pathlib import Path
from threading import Lock, Thread
from typing import Any

from easylens.errors import DicomwebError, EasyLensError, InputError, ScanCancelledError
from easylens.export.revisions import Revision
from easylens.worker_process import WorkerCrashError, WorkerProcess
from easylens_service.config import ServiceConfig
from easylens_service.job_queue import JobEntry, JobQueue
from easylens_service.jobs import ErrorCode, Job, JobError

TIMER_INTERVAL_SECONDS = 0.25
RENDER_TIMEOUT_SECONDS = 900
_ERROR_CODES: tuple[tuple[type[Exception], ErrorCode], ...] = (
    (DicomwebError, "dicomweb"),
    (InputError, "invalid_input"),
    (WorkerCrashError, "worker_crash"),
)
logger = logging.getLogger("easylens")


def _prepare_worker(config: ServiceConfig) -> None:
    """Lower the priority, make new files private, and silence the libraries, whose warnings quote DICOM headers."""
    os.nice(config.worker_niceness)
    os.umask(0o077)
    warnings.simplefilter("ignore")
    for name in ("pydicom", "highdicom", "dicomweb_client", "nibabel", "urllib3"):
        logging.getLogger(name).setLevel(logging.CRITICAL + 1)


def create_scan_worker(config: ServiceConfig) -> object:
    _prepare_worker(config)
    from easylens_service.scan_worker import ScanWorker  # the API process needn't import torch

    return ScanWorker(config)


def create_render_worker(config: ServiceConfig) -> object:
    _prepare_worker(config)
    from easylens_service.render_worker import RenderWorker

    return RenderWorker()


class StudyService:
    """The queue with its workers.

    Args:
        config: The operator's settings.
        scan_worker_factory: Creates the `ScanWorker` in each worker process.
    """

    def __init__(
        self, config: ServiceConfig, scan_worker_factory: Callable[[ServiceConfig], object] = create_scan_worker
    ) -> None:
        self.config, self.queue = config, JobQueue(config)
        self._scan_workers = [WorkerProcess(partial(scan_worker_factory, config)) for _ in range(config.worker_count)]
        # A process of its own, so that files and questions neither wait for a scan nor hold this process's GIL.
        self._render_worker, self._render_lock = WorkerProcess(partial(create_render_worker, config)), Lock()
        self._threads = [Thread(target=self._run_jobs, args=[worker], daemon=True) for worker in self._scan_workers]
        self._threads.append(Thread(target=self._run_timers, daemon=True))

    def start(self, wait_for_workers: bool = False) -> None:
        """Open the data directory and start scanning. With `wait_for_workers`, their startup errors are raised here."""
        self.queue.open()
        if wait_for_workers:
            for worker in self._scan_workers:
                worker.start()
        for thread in self._threads:
            thread.start()

    def close(self) -> None:
        self.queue.stop()
        for thread in filter(Thread.is_alive, self._threads):
            thread.join()
        with self._render_lock:
            for worker in (*self._scan_workers, self._render_worker):
                worker.close()
        self.queue.store.close()

    def call_render_worker(self, method_name: str, job_directory: Path, *arguments: Any) -> Any:
        with self._render_lock:
            return self._render_worker.call(
                method_name,
                job_directory,
                *arguments,
                cancellation=self.queue.stopping,
                timeout_seconds=RENDER_TIMEOUT_SECONDS,
            )

    def _run_timers(self) -> None:
        while not self.queue.stopping.wait(TIMER_INTERVAL_SECONDS):
            try:
                self.queue.advance_timers()
            except OSError as error:
                logger.error("An expired job can't be erased: %s", error.strerror)

    def _run_jobs(self, worker: WorkerProcess) -> None:
        while True:
            try:
                worker.start(self.queue.stopping)  # load the model before a job needs it
            except ScanCancelledError:
                return
            except (EasyLensError, OSError) as error:
                logger.error("A scan worker can't start, and tries again with the next study. %s", error)
            if not (entry := self.queue.take_job()):
                return
            self._run_job(worker, entry)

    def _run_job(self, worker: WorkerProcess, entry: JobEntry) -> None:
        directory = self.queue.store.get_job_directory(entry.job.id)

        def record_progress(done: int, total: int) -> None:
            entry.job.progress = done / total

        try:
            revision = worker.call(
                "run_job",
                directory,
                entry.job,
                self._find_stored_revision(entry.job),
                progress=record_progress,
                cancellation=entry.cancellation,
                timeout_seconds=self.config.scan_timeout_seconds,
            )
        except ScanCancelledError:
            self.queue.return_job(entry)
        except Exception as error:  # the thread must survive, or the queue would stall
            codes = [code for error_class, code in _ERROR_CODES if isinstance(error, error_class)]
            code: ErrorCode = codes[0] if codes else "node"
            # Only these two kinds of message are free of UIDs and file names.
            logger.warning("Job %s failed: %s", entry.job.id, error if code in ("worker_crash", "node") else code)
            self.queue.finish_job(entry, JobError(code=code, message=str(error).replace(f"{directory}/", "")))
        else:
            self.queue.finish_job(entry, None, stored_revision=revision)

    def _find_stored_revision(self, job: Job) -> Revision | None:
        """Return what an earlier job of the same series sent to the server, which this job's SR supersedes."""
        revisions = [other.stored_revision for other in self.queue.list_jobs() if other.series_uid == job.series_uid]
        return next(filter(None, reversed(revisions)), None)
