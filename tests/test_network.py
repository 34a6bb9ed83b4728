"""The refusal of plain HTTP to other hosts. No test here resolves a name or opens a connection."""

from pathlib import Path
from types import SimpleNamespace

import pytest
import yaml

from easylens.bank.bank import Bank
from easylens.bank.server.address import Address
from easylens.errors import InputError
from easylens.imaging import read_study
from easylens.imaging.dicom.web import check_server, store_instances
from easylens.imaging.sources import check_source
from easylens.network import ALLOW_CLEARTEXT_VARIABLE, check_transport
from easylens.serving.client import study_request
from easylens.serving.remote import RemoteModel

SERVER_URL = "http://server.invalid:8000"
SERIES_URL = f"{SERVER_URL}/studies/1/series/2"


@pytest.fixture(autouse=True)
def forbid_connections(monkeypatch):
    for target in ("socket.getaddrinfo", "socket.socket.connect", "grpc.insecure_channel", "grpc.secure_channel"):
        monkeypatch.setattr(target, lambda *_, **__: pytest.fail("No connection may be opened."))
    for variable in (ALLOW_CLEARTEXT_VARIABLE, "QDRANT_API_KEY", "VLLM_API_KEY", "EASYLENS_DICOMWEB_TOKEN"):
        monkeypatch.delenv(variable, raising=False)


@pytest.mark.parametrize(
    "host", ["server.invalid", "qdrant", "192.0.2.1", "[2001:db8::1]", "localhost.invalid", "127.0.0.1.invalid"]
)
@pytest.mark.parametrize("scheme", ["http", "HTTP"])
def test_check_transport_requires_tls_or_opt_in_for_other_hosts(monkeypatch, scheme, host):
    check_transport(f"https://{host}/lung")
    monkeypatch.setenv(ALLOW_CLEARTEXT_VARIABLE, "0")
    with pytest.raises(InputError, match=f"{ALLOW_CLEARTEXT_VARIABLE}=1"):
        check_transport(f"{scheme}://{host}/lung")
    monkeypatch.setenv(ALLOW_CLEARTEXT_VARIABLE, "1")
    check_transport(f"{scheme}://{host}/lung")


@pytest.mark.parametrize("host", ["127.0.0.1", "127.0.0.2", "LocalHost", "[::1]", "0.0.0.0"])
def test_parse_accepts_plain_http_on_loopback(host):
    assert Address.parse(f"http://{host}:6333/lung").is_loopback


@pytest.mark.parametrize(
    "connect",
    [
        pytest.param(lambda: Bank.open(f"{SERVER_URL}/lung"), id="Bank.open"),
        pytest.param(lambda: check_source(SERIES_URL), id="check_source"),
        pytest.param(lambda: read_study(SERIES_URL, "lung"), id="read_study"),
        pytest.param(lambda: check_server(SERVER_URL), id="check_server"),
        pytest.param(lambda: store_instances(SERVER_URL, [], "study"), id="store_instances"),
        pytest.param(lambda: RemoteModel(SERVER_URL), id="RemoteModel"),
        pytest.param(lambda: study_request(SimpleNamespace(base_url=SERVER_URL), "ct.nii", "Any?"), id="study_request"),
    ],
)
def test_client_refuses_plain_http_without_credentials(connect):
    with pytest.raises(InputError, match=r"Refusing plain HTTP to server\.invalid"):
        connect()


def test_compose_services_may_reach_qdrant_on_compose_network(monkeypatch):
    services = yaml.safe_load((Path(__file__).parents[1] / "docker-compose.yml").read_text())["services"]
    environments = [service["environment"] for service in services.values() if "build" in service]
    assert environments
    for environment in environments:
        monkeypatch.setenv(ALLOW_CLEARTEXT_VARIABLE, environment.get(ALLOW_CLEARTEXT_VARIABLE, ""))
        check_transport(environment["EASYLENS_BANK"])
