"""A real Orthanc for tests, with its DICOM port off.

Debian's Orthanc can't be told which address to listen on, so it runs in a network namespace that has only loopback.
A relay on the tests' own loopback passes requests to it, and lets a test change the replies.
"""

import json
import shutil
import ssl
import subprocess
import tempfile
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import httpx
import pytest

from namespaces import build_isolated_command
from qdrant_server import wait_until

USER, PASSWORD = "reader", "open-sesame"
DICOMWEB_PLUGIN_PATH = Path("/usr/share/orthanc/plugins/libOrthancDicomWeb.so")
_START_COMMAND = (
    "socat UNIX-LISTEN:http,fork TCP:127.0.0.1:8042 & "
    "socat TCP-LISTEN:8000,fork,bind=127.0.0.1 UNIX-CONNECT:outbound & exec /usr/sbin/Orthanc o.json"
)


class Relay(ThreadingHTTPServer):
    """A proxy that responds with `reply(request)`, an httpx.Response, or closes the connection if that is None."""

    def __init__(self, reply, tls: ssl.SSLContext | None = None):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.reply, self.requests = reply, []
        if tls:
            self.socket = tls.wrap_socket(self.socket, server_side=True)
        self.url = f"{'https' if tls else 'http'}://127.0.0.1:{self.server_port}/dicom-web"

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=[0.01], daemon=True).start()
        return self

    def __exit__(self, *error):
        self.shutdown()
        self.server_close()


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        headers = {name: value for name, value in self.headers.items() if name != "Transfer-Encoding"}
        request = httpx.Request(self.command, f"http://orthanc{self.path}", headers=headers, content=self._read_body())
        self.server.requests.append(request)
        with suppress(httpx.TransportError, ConnectionError):
            if (reply := self.server.reply(request)) is not None:
                self.send_response(reply.status_code)
                for name in {"content-type", "content-length", "location", "warning"} & set(reply.headers):
                    self.send_header(name, reply.headers[name])
                self.end_headers()
                self.wfile.write(reply.content)

    do_POST = do_GET

    def _read_body(self):
        if "Transfer-Encoding" not in self.headers:
            return self.rfile.read(int(self.headers.get("Content-Length", 0)))
        chunks = []
        while size := int(self.rfile.readline(), 16):
            chunks.append(self.rfile.read(size + 2)[:-2])
        self.rfile.readline()
        return b"".join(chunks)

    def log_message(self, *_):
        pass


class Orthanc:
    """An Orthanc process in `directory`. `settings` are added to its configuration."""

    def __init__(self, directory: Path, **settings):
        config = {"Plugins": [str(DICOMWEB_PLUGIN_PATH)], "DicomServerEnabled": False, "HttpCompressionEnabled": False}
        config |= {"AuthenticationEnabled": True, "RegisteredUsers": {USER: PASSWORD}, "HttpThreadsCount": 4}
        (directory / "o.json").write_text(json.dumps(config | settings))
        self.log = directory / "output.log"
        with self.log.open("w") as log:
            self.process = subprocess.Popen(
                build_isolated_command(_START_COMMAND), cwd=directory, stdout=log, stderr=log
            )
        transport = httpx.HTTPTransport(uds=str(directory / "http"), limits=httpx.Limits(max_keepalive_connections=0))
        self._client = httpx.Client(transport=transport, base_url="http://orthanc", timeout=60)

    def forward(self, request: httpx.Request) -> httpx.Response:
        return self._client.send(request)

    @contextmanager
    def forward_port(self, port: int) -> Iterator[None]:
        """Connect port 8000 of Orthanc's loopback to `port` of the tests' loopback."""
        command = ["socat", "UNIX-LISTEN:outbound,fork,unlink-early", f"TCP:127.0.0.1:{port}"]
        with subprocess.Popen(command, cwd=self.log.parent) as process:
            try:
                wait_until((self.log.parent / "outbound").exists, "socat")
                yield
            finally:
                process.terminate()

    def send_request(self, method: str, path: str, **options) -> httpx.Response:
        """Send a request to Orthanc's REST API, bypassing the code under test."""
        return self._client.request(method, path, auth=(USER, PASSWORD), **options).raise_for_status()

    def upload_series(self, directory: Path) -> str:
        """Store one series, and return its path under the DICOMweb root."""
        for file in sorted(directory.iterdir()):
            upload_response = self.send_request("POST", "/instances", content=file.read_bytes()).json()
        tags = self.send_request("GET", f"/instances/{upload_response['ID']}/simplified-tags").json()
        return f"/studies/{tags['StudyInstanceUID']}/series/{tags['SeriesInstanceUID']}"

    def download_instances(self, modality: str) -> list[bytes]:
        instance_ids = self.send_request(
            "POST", "/tools/find", json={"Level": "Instance", "Query": {"Modality": modality}}
        ).json()
        return [self.send_request("GET", f"/instances/{instance}/file").content for instance in instance_ids]

    def clear(self) -> None:
        for patient in self.send_request("GET", "/patients").json():
            self.send_request("DELETE", f"/patients/{patient}")

    def is_ready(self) -> bool:
        if self.process.poll() is not None:
            raise RuntimeError(f"Orthanc didn't start:\n{self.log.read_text()[-3000:]}")
        with suppress(httpx.TransportError):
            return bool(self.send_request("GET", "/system"))
        return False

    def kill(self) -> None:
        self.process.kill()
        self.process.wait()


@contextmanager
def run_orthanc(**settings) -> Iterator[Orthanc]:
    if not (DICOMWEB_PLUGIN_PATH.exists() and shutil.which("socat")):
        pytest.skip("No Orthanc: install orthanc, orthanc-dicomweb and socat.")
    with ExitStack() as stack:
        orthanc = Orthanc(Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="orthanc-"))), **settings)
        stack.callback(orthanc.kill)
        wait_until(orthanc.is_ready, "Orthanc")
        yield orthanc


@contextmanager
def open_authenticated_relay(orthanc: Orthanc) -> Iterator[Relay]:
    """Empty `orthanc`, put its credentials in the environment, and yield a relay to it."""
    orthanc.clear()
    with Relay(orthanc.forward) as relay, pytest.MonkeyPatch.context() as patch:
        patch.delenv("EASYLENS_DICOMWEB_TOKEN", raising=False)
        for name, value in {"SERVER": relay.url, "USER": USER, "PASSWORD": PASSWORD}.items():
            patch.setenv(f"EASYLENS_DICOMWEB_{name}", value)
        yield relay
