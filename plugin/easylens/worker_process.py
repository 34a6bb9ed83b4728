"""An object in a child process, so that a study that crashes a decoder or exhausts memory fails alone."""

import multiprocessing
import os
import signal
import time
import traceback
from collections.abc import Callable
from multiprocessing.connection import Connection
from multiprocessing.process import BaseProcess
from threading import Event, RLock, Thread
from typing import Any

from tqdm import tqdm

from easylens.errors import EasyLensError, ScanCancelledError

POLL_INTERVAL_SECONDS = 0.1  # between checks of the timeout and of cancellation


class WorkerCrashError(EasyLensError):
    """The worker died, timed out or raised an unexpected exception. The next call starts another."""


class WorkerProcess:
    """Calls the methods of an object in a child process. For one thread at a time.

    Args:
        factory: Creates the object in the child. It is pickled, as are all arguments and results.
    """

    def __init__(self, factory: Callable[[], object]) -> None:
        self._factory = factory
        self._child: tuple[BaseProcess, Connection] | None = None

    def start(self, cancellation: Event | None = None) -> None:
        """Start the child unless it is running, and wait for the factory. Its `EasyLensError` is raised here."""
        if self._child and self._child[0].is_alive():
            return
        self.close()
        context = multiprocessing.get_context("spawn")  # CUDA, gRPC and OpenMP don't survive a fork
        connection, child_connection = context.Pipe()
        process = context.Process(target=_serve_calls, args=(self._factory, child_connection), daemon=True)
        process.start()
        child_connection.close()
        self._child = process, connection
        try:
            self._exchange_messages(None, None, cancellation, None)
        except BaseException:
            self.close()
            raise

    def call(
        self,
        method_name: str,
        *arguments: Any,
        progress: Callable[..., None] | None = None,
        cancellation: Event | None = None,
        timeout_seconds: float | None = None,
    ) -> Any:
        """Return the method's result, or raise its `EasyLensError`. Any other failure is a `WorkerCrashError`.

        Args:
            method_name: A method of the factory's object.
            *arguments: Its positional arguments.
            progress: If given, the method gets a `progress` argument that forwards to this callback.
            cancellation: Once it is set, the child is killed and `ScanCancelledError` is raised.
            timeout_seconds: The child is killed after this time, which excludes its startup.
        """
        self.start(cancellation)
        request = method_name, arguments, progress is not None
        return self._exchange_messages(request, progress, cancellation, timeout_seconds)

    def close(self) -> None:
        """Kill the child, and wait until it has exited."""
        if self._child:
            (process, connection), self._child = self._child, None
            process.kill()
            process.join()
            connection.close()

    def _exchange_messages(
        self,
        request: object,
        progress: Callable[..., None] | None,
        cancellation: Event | None,
        timeout_seconds: float | None,
    ) -> Any:
        assert self._child
        (process, connection), start_time = self._child, time.monotonic()
        try:
            if request:
                connection.send(request)
            while True:
                if cancellation and cancellation.is_set():
                    raise ScanCancelledError("The scan was cancelled.")
                if timeout_seconds and time.monotonic() - start_time > timeout_seconds:
                    raise WorkerCrashError(f"The worker process exceeded its timeout of {timeout_seconds:g} seconds.")
                if not connection.poll(POLL_INTERVAL_SECONDS):
                    continue
                kind, payload = connection.recv()
                if kind == "crash":
                    raise payload
                if kind != "progress":
                    break
                if progress:
                    progress(*payload)
        except EOFError, ConnectionError:
            self.close()
            raise WorkerCrashError(_describe_exit(process.exitcode or 0)) from None
        except BaseException:
            self.close()
            raise
        if kind == "error":
            raise payload
        return payload


def _describe_exit(exit_code: int) -> str:
    cause = f"signal {-exit_code}" if exit_code < 0 else f"exit code {exit_code}"
    hint = " The system may have run out of memory." if exit_code == -signal.SIGKILL else ""
    return f"The worker process died with {cause}.{hint}"


def _serve_calls(factory: Callable[[], object], connection: Connection) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C reaches the whole process group, and the parent handles it
    Thread(target=_exit_with_parent, daemon=True).start()
    tqdm.set_lock(RLock())  # its default is a named semaphore, which a killed process leaks with a warning

    def report_progress(*values: object) -> None:
        connection.send(("progress", values))

    try:
        target = factory()
    except Exception as error:
        return connection.send(_encode_error(error))
    connection.send(("result", None))
    while True:
        try:
            method_name, arguments, has_progress = connection.recv()
        except EOFError:
            return None
        try:
            keywords = {"progress": report_progress} if has_progress else {}
            connection.send(("result", getattr(target, method_name)(*arguments, **keywords)))
        except Exception as error:
            connection.send(_encode_error(error))


def _encode_error(error: Exception) -> tuple[str, Exception]:
    """Return the message for `error`. An unexpected exception's text is omitted, as it may quote a DICOM header."""
    if isinstance(error, EasyLensError):
        return "error", error
    frame = traceback.extract_tb(error.__traceback__)[-1]
    return "crash", WorkerCrashError(f"The worker process raised {type(error).__name__} in {frame.name}.")


def _exit_with_parent() -> None:
    if parent := multiprocessing.parent_process():
        parent.join()
        os._exit(1)
