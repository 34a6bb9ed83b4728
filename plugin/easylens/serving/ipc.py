"""IPC between the API process and the worker's registry: JSON lines over a Unix socket in a private directory.

A call is `[method, *arguments]`. Its response is `{"value": ...}`, or `{"error": message, "bad_input": bool}`.
vLLM's own RPC to its workers waits for the engine's step to end, which would add a step to every answer.
"""

import asyncio
import atexit
import json
import os
import shutil
import socket
import tempfile
from collections.abc import Callable
from contextlib import closing, suppress
from enum import StrEnum
from functools import partial
from pathlib import Path
from threading import Thread
from typing import Any, Protocol

from easylens.errors import BankUnavailableError, EasyLensError, InputError

SOCKET_PATH_VARIABLE = "EASYLENS_WORKER_SOCKET"  # an environment variable, so vLLM's other processes inherit it
MAX_LINE_BYTES = 2**28


class IpcMethod(StrEnum):
    """The methods' names on the wire."""

    DESCRIBE_BANK = "describe"
    REGISTER_IMAGES = "admit"
    BUILD_REPORT = "report"


class CallHandler(Protocol):
    """The worker's state for one connection."""

    def handle_call(self, method: IpcMethod, *arguments: Any) -> Any:
        """Return the result of `method` as JSON values."""


def reserve_socket_path() -> None:
    """Set the socket's path in the environment, unless a parent process has done so."""
    if SOCKET_PATH_VARIABLE not in os.environ:
        directory = Path(tempfile.mkdtemp(prefix="easylens-"))
        atexit.register(shutil.rmtree, directory, ignore_errors=True)
        os.environ[SOCKET_PATH_VARIABLE] = str(directory / "registry")


def start_ipc_server(create_handler: Callable[[], CallHandler]) -> None:
    """Serve calls from a daemon thread, with a new handler for each connection."""
    listener = socket.socket(socket.AF_UNIX)
    listener.bind(os.environ[SOCKET_PATH_VARIABLE])
    listener.listen(socket.SOMAXCONN)

    async def run_server() -> None:
        server = await asyncio.start_unix_server(
            partial(_handle_connection, create_handler), sock=listener, limit=MAX_LINE_BYTES, backlog=socket.SOMAXCONN
        )
        await server.serve_forever()

    Thread(target=asyncio.run, args=(run_server(),), name="easylens-worker", daemon=True).start()


async def _handle_connection(
    create_handler: Callable[[], CallHandler], reader: asyncio.StreamReader, writer: asyncio.StreamWriter
) -> None:
    with closing(writer), suppress(ConnectionError):
        handler = create_handler()
        async for line in reader:
            method, *arguments = json.loads(line)
            try:
                _write_json_line(writer, {"value": handler.handle_call(IpcMethod(method), *arguments)})
            except EasyLensError as error:
                _write_json_line(writer, {"error": str(error), "bad_input": isinstance(error, InputError)})


def _write_json_line(writer: asyncio.StreamWriter, value: Any) -> None:
    writer.write(json.dumps(value).encode() + b"\n")


class WorkerConnection:
    """One request's connection to the worker, opened by its first call."""

    def __init__(self) -> None:
        self._streams: tuple[asyncio.StreamReader, asyncio.StreamWriter] | None = None
        self._lock = asyncio.Lock()

    async def call(self, method: IpcMethod, *arguments: Any) -> Any:
        """Return the worker's result. Raise `InputError` for invalid arguments, and else `BankUnavailableError`."""
        async with self._lock:
            try:
                if self._streams is None:
                    socket_path = os.environ[SOCKET_PATH_VARIABLE]
                    self._streams = await asyncio.open_unix_connection(socket_path, limit=MAX_LINE_BYTES)
                reader, writer = self._streams
                _write_json_line(writer, [method, *arguments])
                response = json.loads(await reader.readuntil())
            except OSError, EOFError:
                raise BankUnavailableError("The worker process that has the bank doesn't answer.") from None
        if "error" in response:
            error_class = InputError if response["bad_input"] else BankUnavailableError
            raise error_class(response["error"])
        return response["value"]

    def close(self) -> None:
        if self._streams:
            _, writer = self._streams
            writer.close()
