"""A response from a proxy or another service counts as an outage, not as a missing bank."""

import json
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, HTTPServer
from threading import Thread

import pytest

from bank.synthetic import add_cases
from easylens.bank.bank import Bank
from easylens.bank.mirror import write_mirror
from easylens.errors import BankError, BankUnavailableError
from easylens.injection import version_poller

NON_QDRANT_RESPONSES = [
    (200, b"<html>Sign in with dummy-key</html>"),
    (200, b"\xff\xfe"),
    (200, b""),
    (200, b'{"message": "welcome"}'),
    (200, b"[]"),
    (302, b""),
    (401, b"<html>Sign in with dummy-key</html>"),
    (403, b'{"error": "forbidden"}'),
    (403, b"ExpiredSignature"),
    (404, b"404 page not found"),
    (404, b'{"status": 404, "error": "no route"}'),
    (502, b"Bad gateway"),
]


@pytest.fixture(autouse=True)
def rest_without_retries(monkeypatch):
    monkeypatch.setenv("EASYLENS_GRPC_PORT", "0")
    monkeypatch.setenv("QDRANT_API_KEY", "dummy-key")
    monkeypatch.setattr("easylens.bank.server.connection.RETRY_DELAYS_SECONDS", ())


@contextmanager
def serve_fixed_response(status, body):
    class FixedResponseHandler(BaseHTTPRequestHandler):
        def do_POST(self):
            self.rfile.read(int(self.headers["Content-Length"]))
            self.send_response_only(status)
            self.end_headers()
            self.wfile.write(body)

    with HTTPServer(("127.0.0.1", 0), FixedResponseHandler) as server:
        Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}/lung"
        finally:
            server.shutdown()


@pytest.mark.parametrize(("status", "body"), NON_QDRANT_RESPONSES)
def test_non_qdrant_response_is_outage_and_node_starts_from_mirror(directory_bank, tmp_path, monkeypatch, status, body):
    monkeypatch.setattr(version_poller, "StepCache", lambda snapshot, *_: snapshot)
    add_cases(directory_bank, 1)
    write_mirror(directory_bank.open_snapshot(), tmp_path / "restart")
    with serve_fixed_response(status, body) as url:
        with pytest.raises(BankUnavailableError) as raised:
            Bank.open(url)
        assert "dummy-key" not in str(raised.value)
        poller = version_poller.VersionPoller(url, None, "cached", tmp_path / "restart")
        poller.close()
    assert poller.step_cache.digest == directory_bank.open_snapshot().digest


def test_qdrant_404_means_no_bank():
    body = json.dumps({"status": {"error": "Not found: Collection `lung.log` doesn't exist!"}, "time": 0})
    with serve_fixed_response(404, body.encode()) as url, pytest.raises(BankError, match="There is no bank"):
        Bank.open(url)
