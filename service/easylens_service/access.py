"""Who may use the study routes, and what the access log may say about them."""

import logging
import secrets
from collections.abc import Sequence
from urllib.parse import urlsplit

from starlette.datastructures import Headers

from easylens.errors import InputError
from easylens.network import is_loopback
from easylens.serving.remote import API_KEY_VARIABLE

ROUTE_PREFIXES = ("/v1/studies", "/v1/dicom-web")


def check_bind_address(host: str, api_keys: Sequence[str]) -> None:
    """Raise `InputError` if a node without a key would be reachable from other machines."""
    is_wildcard = not host.strip("0.:")  # `is_loopback` accepts these, as destinations
    if not api_keys and (is_wildcard or not is_loopback(host)):
        raise InputError(
            f"Refusing to listen on {host} without a key, since the node holds patient data. "
            f"Set {API_KEY_VARIABLE} or pass --api-key."
        )


def is_authorized(headers: Headers, api_keys: Sequence[str]) -> bool:
    """Return whether the request has a key. A node without one serves local programs, but no browser's page."""
    if not api_keys:
        try:
            hostname = urlsplit(f"//{headers.get('host', '')}").hostname
        except ValueError:
            return False
        return is_loopback(hostname or "") and "origin" not in headers
    scheme, _, token = headers.get("authorization", "").partition(" ")
    return scheme.lower() == "bearer" and any(secrets.compare_digest(token.encode(), key.encode()) for key in api_keys)


def exclude_routes_from_access_log() -> None:
    """Drop uvicorn's lines for the study routes, whose URLs can contain a UID."""
    logging.getLogger("uvicorn.access").addFilter(_is_other_route)


def _is_other_route(record: logging.LogRecord) -> bool:
    return not any(prefix in record.getMessage() for prefix in ROUTE_PREFIXES)
