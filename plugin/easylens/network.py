"""The transport rule and the connection settings that the Qdrant, DICOMweb and model clients share."""

import ipaddress
import os
from urllib.parse import urlsplit

from easylens.errors import InputError

DEFAULT_TIMEOUT_SECONDS = 30
MAX_PORT = 65535
ALLOW_CLEARTEXT_VARIABLE = "EASYLENS_ALLOW_CLEARTEXT_KEY"


def is_loopback(host: str) -> bool:
    """Return whether a connection to `host` stays on this machine. No name is resolved."""
    try:
        address = ipaddress.ip_address(host)
    except ValueError:
        return host == "localhost"
    return address.is_loopback or address.is_unspecified  # servers print 0.0.0.0, which connects to loopback


def check_transport(url: str) -> None:
    """Raise `InputError` unless `url` uses TLS, is on loopback, or the user has declared the network trusted.

    Every client calls this before its first request, with or without credentials, since all of them carry patient data.
    """
    components = urlsplit(url)
    host = components.hostname or ""
    if components.scheme == "https" or is_loopback(host) or os.environ.get(ALLOW_CLEARTEXT_VARIABLE) == "1":
        return
    raise InputError(
        f"Refusing plain HTTP to {host}: patient data and credentials would cross the network in clear text. "
        f"Use https, or set {ALLOW_CLEARTEXT_VARIABLE}=1 if you trust the network."
    )


def get_timeout_seconds() -> int:
    """Return the timeout of one request."""
    return read_integer_variable("EASYLENS_TIMEOUT", DEFAULT_TIMEOUT_SECONDS, minimum=1)


def read_integer_variable(variable: str, default: int, minimum: int, maximum: int = MAX_PORT) -> int:
    """Return the value of an integer environment variable, or `default` if it is unset or empty."""
    text = os.environ.get(variable) or str(default)
    if not text.isdecimal() or not minimum <= int(text) <= maximum:
        raise InputError(f"{variable} must be an integer in [{minimum}, {maximum}], got {text!r}.")
    return int(text)
