"""The HTTP session for a DICOMweb server: credentials, TLS, retries and error translation."""

import os
import re
from base64 import b64encode
from collections.abc import Iterator
from contextlib import contextmanager
from http import HTTPStatus
from urllib.parse import urlsplit

import requests
from dicomweb_client.web import DICOMwebClient
from requests.adapters import HTTPAdapter, Retry

from easylens.errors import DicomwebError, InputError
from easylens.imaging.sources import normalize_server_url
from easylens.network import check_transport, get_timeout_seconds, is_loopback

SERVER_VARIABLE = "EASYLENS_DICOMWEB_SERVER"
TOKEN_VARIABLE = "EASYLENS_DICOMWEB_TOKEN"
USER_VARIABLE = "EASYLENS_DICOMWEB_USER"
PASSWORD_VARIABLE = "EASYLENS_DICOMWEB_PASSWORD"
_OVERLOAD_RETRY_POLICY = Retry(
    total=2,
    connect=0,
    read=False,
    status_forcelist=(429, 503),
    backoff_factor=1,
    raise_on_status=False,
    respect_retry_after_header=False,
)


class _Client(DICOMwebClient):
    """Reads every multipart body that RFC 2046 allows."""

    @classmethod
    def _extract_part_content(cls, part: bytes) -> bytes | None:
        """Return the body of the text between two delimiters, or None for a preamble or an epilogue."""
        header_end = part.find(b"\r\n\r\n")
        if header_end < 0 or not re.match(rb"(--\S[^\r\n]*)?[ \t]*\r\n(\r\n|[\w-]+:)", part):
            return None
        return part[header_end + 4 :] or None


@contextmanager
def open_client(server_url: str, error_prefix: str) -> Iterator[DICOMwebClient]:
    """Yield a client for a normalized URL. Exceptions in the block become an `InputError` with `error_prefix`."""
    check_transport(server_url)
    url = urlsplit(server_url)
    authorization = _build_authorization_header(server_url)
    with requests.Session() as session:
        session.trust_env = False  # a proxy could read credentials that are intended for loopback
        if url.scheme == "https":
            session.proxies = {} if is_loopback(str(url.hostname)) else requests.utils.get_environ_proxies(server_url)
            session.verify = os.environ.get("EASYLENS_CA_FILE") or True
        session.max_redirects = 0  # a redirect could send credentials or a patient's results to another host
        session.mount(f"{url.scheme}://", HTTPAdapter(max_retries=_OVERLOAD_RETRY_POLICY))
        session.headers["Accept"] = "application/dicom+json"
        if authorization:
            session.headers["Authorization"] = authorization
        client = _Client(
            server_url, session, callback=_preprocess_response, permissive_uid=True, timeout=get_timeout_seconds()
        )
        client.host = url.netloc  # dicomweb-client would omit the port from the Host header
        client.set_http_retry_params(retry=False)  # its retries resend a large upload without the body
        try:
            yield client
        except InputError, MemoryError:
            raise
        except Exception as error:
            raise DicomwebError(f"{error_prefix}: {_describe_error(error, bool(authorization))}") from None


def _build_authorization_header(server_url: str) -> str | None:
    """Return the Authorization header, or None without credentials or for another server than the configured one.

    Study lists and cases files can contain any URL, so credentials are restricted to `SERVER_VARIABLE`.
    """
    token = os.environ.get(TOKEN_VARIABLE, "").strip()
    user = os.environ.get(USER_VARIABLE, "")
    password = os.environ.get(PASSWORD_VARIABLE, "")
    if not (token or user or password):
        return None
    if not os.environ.get(SERVER_VARIABLE):
        raise InputError(f"Set {SERVER_VARIABLE} to the URL of the server that the DICOMweb credentials are for.")
    configured_url = normalize_server_url(os.environ[SERVER_VARIABLE].strip())
    if not f"{server_url}/".casefold().startswith(f"{configured_url}/".casefold()):
        return None
    if not (token.isascii() and token.isprintable()):
        raise InputError(f"{TOKEN_VARIABLE} must contain only printable ASCII characters.")
    if token:
        return f"Bearer {token}"
    return f"Basic {b64encode(os.fsencode(f'{user}:{password}')).decode()}"


def _preprocess_response(response: requests.Response, **_: object) -> None:
    """Reject partial content, and adjust the headers of a response before dicomweb-client parses it."""
    if response.status_code == HTTPStatus.PARTIAL_CONTENT:
        raise requests.HTTPError(response=response)
    response.headers.pop("Warning", None)  # dicomweb-client would log it for every result page
    if response.request.method == "POST":  # it would ignore a store response whose Content-Type has a charset
        response.headers["Content-Type"] = response.headers.get("Content-Type", "").partition(";")[0]


def _describe_error(error: Exception, has_credentials: bool) -> str:
    """Return a fixed description of `error`, since a server's message may contain a credential or a patient's name."""
    match error:
        case requests.TooManyRedirects():
            return "the server redirects the request, and no redirect is followed. Use the final URL."
        case requests.HTTPError(response=requests.Response(status_code=401 | 403)) if has_credentials:
            return "the server refused the credentials."
        case requests.HTTPError(response=requests.Response(status_code=401 | 403)):
            return (
                f"the server requires credentials. Set {SERVER_VARIABLE} to its URL, and {TOKEN_VARIABLE}, "
                f"or {USER_VARIABLE} and {PASSWORD_VARIABLE}."
            )
        case requests.HTTPError(response=requests.Response(status_code=404)):
            return "the server has nothing at that URL (HTTP status 404)."
        case requests.HTTPError(response=requests.Response(status_code=206)):
            return "the server sent only a part of it (HTTP status 206)."
        case requests.HTTPError(response=requests.Response(status_code=status)):
            return f"the server responded with the HTTP status {status}."
        case requests.exceptions.SSLError():
            return "no trusted TLS connection could be made. For a private certificate authority, set EASYLENS_CA_FILE."
        case requests.exceptions.ChunkedEncodingError():
            return "the connection broke before the reply was complete."
        case requests.ConnectionError() | requests.Timeout():
            return "the server can't be reached, or stopped answering."
        case OSError() if "certificate" in str(error):
            return "EASYLENS_CA_FILE can't be read."
    return "the response is damaged, or isn't DICOMweb."
