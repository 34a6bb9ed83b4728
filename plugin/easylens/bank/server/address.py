"""A server's address and connection settings, from the bank's URL and the environment."""

import os
import re
from dataclasses import dataclass, field
from pathlib import Path
from urllib.parse import urlsplit

from easylens.errors import InputError
from easylens.network import MAX_PORT, check_transport, get_timeout_seconds, is_loopback, read_integer_variable


@dataclass(frozen=True)
class Address:
    url: str  # of the server, without the bank's name
    bank_name: str
    tls: bool
    is_loopback: bool
    grpc_target: str | None  # host:port
    ca_file: Path | None  # certificates to trust instead of the system's
    timeout_seconds: int  # of one request
    api_key: str | None = field(repr=False)

    @classmethod
    def parse(cls, location: str) -> Address:
        # No error message echoes the URL, since a malformed one may contain a key.
        try:
            url = urlsplit(location)
            host, port = url.hostname, url.port
        except ValueError:
            raise InputError("The bank's URL has an invalid host or port.") from None
        if "@" in url.netloc or url.query or url.fragment:
            raise InputError("A bank's URL must not have a user, password or query. Put the key in QDRANT_API_KEY.")
        path_prefix, _, bank_name = url.path.rstrip("/").rpartition("/")
        if url.scheme not in ("http", "https") or not host or not re.fullmatch(r"[A-Za-z0-9_-]{1,200}", bank_name):
            raise InputError(
                "A bank's URL must look like https://host:6333/name, with letters, digits, '-' and '_' in the name."
            )
        check_transport(location)  # gRPC goes to the same host, with TLS if the URL has it
        tls = url.scheme == "https"
        ca_file = os.environ.get("EASYLENS_CA_FILE")
        default_grpc_port = port + 1 if port and port < MAX_PORT and not path_prefix else 0
        grpc_port = read_integer_variable("EASYLENS_GRPC_PORT", default_grpc_port, minimum=0)
        grpc_host = f"[{host}]" if ":" in host else host
        return cls(
            url=f"{url.scheme}://{url.netloc}{path_prefix}",
            bank_name=bank_name,
            tls=tls,
            is_loopback=is_loopback(host),
            grpc_target=f"{grpc_host}:{grpc_port}" if grpc_port else None,
            ca_file=Path(ca_file) if ca_file and tls else None,
            timeout_seconds=get_timeout_seconds(),
            api_key=_read_api_key(),
        )

    @property
    def headers(self) -> dict[str, str]:
        return {"api-key": self.api_key} if self.api_key else {}


def _read_api_key() -> str | None:
    """Return QDRANT_API_KEY, and raise if it is malformed."""
    api_key = os.environ.get("QDRANT_API_KEY", "").strip() or None
    if api_key and not (api_key.isascii() and api_key.isprintable()):
        raise InputError("QDRANT_API_KEY must contain only printable ASCII characters.")
    return api_key
