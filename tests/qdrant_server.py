"""Real Qdrant servers for tests. qdrant-client's local mode doesn't reproduce a server's behaviour.

Import the `server_bank` fixture for a unique bank URL on a shared server, or start a `Server` to configure or kill it.
"""

import atexit
import functools
import json
import os
import random
import re
import secrets
import shutil
import socket
import ssl
import subprocess
import tempfile
import time
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import httpx
import pytest

DOCKER_IMAGE = "qdrant/qdrant:v1.21.0"


def find_free_ports(count: int) -> int:
    """Return the first of `count` consecutive free ports, below the ephemeral port range."""
    while True:
        first_port = random.SystemRandom().randrange(20000, 30000)
        with suppress(OSError), ExitStack() as sockets:
            for port in range(first_port, first_port + count):
                sockets.enter_context(socket.socket()).bind(("127.0.0.1", port))
            return first_port


def wait_until(condition: Callable[[], object], description: str, timeout_seconds: float = 180) -> None:
    deadline = time.monotonic() + timeout_seconds
    while not condition():
        if time.monotonic() > deadline:
            raise TimeoutError(f"Timed out after {timeout_seconds} s waiting for {description}.")
        time.sleep(0.05)


def is_ready(url: str, ca_file: str | None = None) -> bool:
    verify = ssl.create_default_context(cafile=ca_file) if ca_file else False
    try:
        return httpx.get(f"{url}/readyz", verify=verify, trust_env=False).is_success
    except httpx.TransportError:
        return False


class Server:
    """A `qdrant` process on loopback, with telemetry off. `settings` are sections of its configuration."""

    def __init__(self, directory: Path, *, prefix: Sequence[str] = (), arguments: Sequence[str] = (), **settings: dict):
        self.port = find_free_ports(3)
        self.directory = directory
        self.log_path = directory / "output.log"
        self.url = f"{'https' if 'tls' in settings else 'http'}://127.0.0.1:{self.port}"
        self.peer_url = f"http://127.0.0.1:{self.port + 2}"
        self.ca_file = settings.get("tls", {}).get("ca_cert")
        service = {"host": "127.0.0.1", "http_port": self.port, "grpc_port": self.port + 1}
        self.config = settings | {"telemetry_disabled": True, "service": service | settings.get("service", {})}
        self.command = [
            *prefix,
            find_qdrant_binary(),
            "--disable-telemetry",
            "--config-path",
            "settings.yaml",
            *arguments,
        ]
        if "cluster" in settings:
            self.config["cluster"] = settings["cluster"] | {"p2p": {"port": self.port + 2}}  # on the service's host
            self.command += ["--uri", self.peer_url]

    def start(self) -> Server:
        self.directory.mkdir(exist_ok=True)
        # JSON is valid YAML, and Qdrant ignores a .json file. The variable enforces loopback even without the file.
        (self.directory / "settings.yaml").write_text(json.dumps(self.config))
        environment = {name: value for name, value in os.environ.items() if not name.startswith("QDRANT")}
        environment["QDRANT__SERVICE__HOST"] = "127.0.0.1"
        with self.log_path.open("w") as log:
            self.process = subprocess.Popen(self.command, cwd=self.directory, env=environment, stdout=log, stderr=log)
        try:
            wait_until(self._has_started, "Qdrant")
        except BaseException:
            self.kill()
            raise
        return self

    def _has_started(self) -> bool:
        """Return whether Qdrant is ready. Raise if it fell back to its default settings, which only its log reveals."""
        has_exited = self.process.poll() is not None
        log_text = self.log_path.read_text(errors="replace")
        ports = re.findall(r"HTTP listening on (\d+)\n", log_text)
        has_wrong_port = bool(set(ports) - {str(self.port)})
        if has_wrong_port or re.search("--config-path is not found|Telemetry reporting enabled", log_text):
            raise RuntimeError(f"Qdrant didn't load its settings:\n{log_text[-3000:]}")
        if has_exited:
            raise RuntimeError(f"Qdrant didn't start:\n{log_text[-3000:]}")
        return bool(ports) and is_ready(self.url, self.ca_file)

    def kill(self) -> None:
        self.process.kill()
        self.process.wait()

    __enter__ = start

    def __exit__(self, *exception: object) -> None:
        self.kill()


@contextmanager
def start_cluster(directory: Path, size: int = 3) -> Iterator[list[Server]]:
    with ExitStack() as stack:
        nodes: list[Server] = []
        for number in range(size):
            bootstrap_arguments = ["--bootstrap", nodes[0].peer_url] if nodes else []
            nodes.append(
                stack.enter_context(
                    Server(directory / f"{number}", arguments=bootstrap_arguments, cluster={"enabled": True})
                )
            )
        wait_until(
            lambda: all(len(send_request(node.url, "GET", "cluster")["peers"]) == size for node in nodes), "the peers"
        )
        yield nodes


def find_qdrant_binary() -> str:
    return shutil.which("qdrant") or _skip_without_server(
        "this test starts and stops servers, and there is no `qdrant` on PATH"
    )


def get_shared_server_url() -> str:
    """Return QDRANT_URL, or else start `qdrant` from PATH or in Docker. Skip the test if none is available."""
    return _find_or_start_server() or _skip_without_server("set QDRANT_URL, put `qdrant` on PATH, or start Docker")


@contextmanager
def reserve_bank_url() -> Iterator[str]:
    """Yield an unused bank URL on the shared server, then delete every collection with that name as its prefix."""
    url = get_shared_server_url()
    name = f"test-{secrets.token_hex(6)}"
    try:
        yield f"{url}/{name}"
    finally:
        for collection in send_request(url, "GET", "collections")["collections"]:
            if collection["name"].startswith(name):
                send_request(url, "DELETE", f"collections/{collection['name']}")


@pytest.fixture
def server_bank() -> Iterator[str]:
    with reserve_bank_url() as url:
        yield url


def send_request(url: str, method: str, path: str, body: dict | None = None) -> dict:
    """Send a REST request directly, bypassing the code under test, and return its result."""
    headers = {"api-key": key} if (key := os.environ.get("QDRANT_API_KEY")) else {}
    tls = url.startswith("https")
    response = httpx.request(method, f"{url}/{path}", json=body, headers=headers, timeout=60, verify=tls, trust_env=tls)
    assert response.is_success, response.text
    return response.json()["result"]


def _skip_without_server(reason: str) -> str:
    warnings.warn(f"NOT TESTED AGAINST A QDRANT SERVER: {reason}.", stacklevel=1)
    pytest.skip(f"No Qdrant server: {reason}.")


@functools.cache
def _find_or_start_server() -> str | None:
    if url := os.environ.get("QDRANT_URL"):
        return url.rstrip("/")
    stack = ExitStack()
    atexit.register(stack.close)
    if shutil.which("qdrant"):
        directory = stack.enter_context(tempfile.TemporaryDirectory(prefix="qdrant-"))
        return stack.enter_context(Server(Path(directory))).url
    if not shutil.which("docker") or subprocess.run(["docker", "info"], capture_output=True).returncode:
        return None
    from testcontainers.core.container import DockerContainer

    port = find_free_ports(2)
    container = DockerContainer(DOCKER_IMAGE).with_env("QDRANT__TELEMETRY_DISABLED", "true")
    container.ports = {"6333/tcp": ("127.0.0.1", port), "6334/tcp": ("127.0.0.1", port + 1)}
    stack.enter_context(container)
    wait_until(lambda: is_ready(f"http://127.0.0.1:{port}"), "the Qdrant container")
    return f"http://127.0.0.1:{port}"
