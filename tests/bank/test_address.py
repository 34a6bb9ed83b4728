"""Parsing of bank URLs and connection settings. These tests open no connection."""

import pytest

from easylens.bank.server.address import Address
from easylens.errors import InputError


@pytest.fixture(autouse=True)
def environment(monkeypatch):
    monkeypatch.setenv("QDRANT_API_KEY", "secret")
    for name in ("EASYLENS_GRPC_PORT", "EASYLENS_ALLOW_CLEARTEXT_KEY", "EASYLENS_TIMEOUT"):
        monkeypatch.delenv(name, raising=False)


@pytest.mark.parametrize(
    ("location", "url", "grpc"),
    [
        ("https://qdrant.example:6333/lung/", "https://qdrant.example:6333", "qdrant.example:6334"),
        ("https://qdrant.example/behind/proxy/lung", "https://qdrant.example/behind/proxy", None),
        ("http://localhost:7000/lung", "http://localhost:7000", "localhost:7001"),
        ("http://[::1]:6333/lung", "http://[::1]:6333", "[::1]:6334"),
    ],
)
def test_parse_splits_url_into_server_and_bank_name(location, url, grpc):
    address = Address.parse(location)
    assert address.url == url
    assert address.bank_name == "lung"
    assert address.grpc_target == grpc
    assert address.api_key == "secret"
    assert "secret" not in repr(address)


@pytest.mark.parametrize(
    "location",
    [
        "https://qdrant.example:6333",
        "https://qdrant.example:6333/lung.log",
        "https://qdrant.example:secret/lung",
        "https://user:secret@qdrant.example/lung",
        "https://qdrant.example/lung?api-key=secret",
        "s3://bucket/lung",
    ],
)
def test_parse_rejects_invalid_url_without_echoing_it(location):
    with pytest.raises(InputError) as raised:
        Address.parse(location)
    assert "secret" not in str(raised.value)


@pytest.mark.parametrize("host", ["qdrant.example", "192.0.2.1", "localhost.example"])
def test_parse_requires_opt_in_to_send_key_in_clear_text(monkeypatch, host):
    with pytest.raises(InputError, match="clear text"):
        Address.parse(f"http://{host}:6333/lung")
    monkeypatch.setenv("EASYLENS_ALLOW_CLEARTEXT_KEY", "1")
    assert Address.parse(f"http://{host}:6333/lung").headers == {"api-key": "secret"}


@pytest.mark.parametrize(("port", "grpc"), [("443", "qdrant.example:443"), ("0", None)])
def test_parse_reads_grpc_port_from_environment(monkeypatch, port, grpc):
    monkeypatch.setenv("EASYLENS_GRPC_PORT", port)
    assert Address.parse("https://qdrant.example:6333/lung").grpc_target == grpc


@pytest.mark.parametrize(("name", "value"), [("EASYLENS_TIMEOUT", "0"), ("QDRANT_API_KEY", "sec\nret")])
def test_parse_names_invalid_environment_variable(monkeypatch, name, value):
    monkeypatch.setenv(name, value)
    with pytest.raises(InputError, match=name):
        Address.parse("https://qdrant.example:6333/lung")
