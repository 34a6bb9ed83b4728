"""Validation of study sources: file paths and DICOMweb series URLs."""

import re
from os import PathLike, fspath
from pathlib import Path
from typing import NamedTuple
from urllib.parse import urlsplit

from easylens.errors import InputError
from easylens.network import check_transport

_SCHEME_PATTERN = re.compile(r"(https?):/+", re.IGNORECASE)  # `Path` collapses the two slashes into one
_UID_PATTERN = r"[0-9A-Za-z][0-9A-Za-z._-]{0,127}"  # anonymizers write hashes and UUIDs, which servers store as UIDs
_SERIES_URL_PATTERN = re.compile(rf"(.+)/studies/({_UID_PATTERN})/series/({_UID_PATTERN})")


class SeriesUrl(NamedTuple):
    """The components of a series' DICOMweb URL."""

    server_url: str
    study_uid: str
    series_uid: str

    def __str__(self) -> str:
        return f"{self.server_url}/studies/{self.study_uid}/series/{self.series_uid}"


def is_url(source: str | PathLike[str]) -> bool:
    """Return whether `source` is an HTTP(S) URL. It may be a `Path` that hasn't been resolved or joined."""
    return bool(_SCHEME_PATTERN.match(fspath(source)))


def check_source(source: str | PathLike[str]) -> None:
    """Raise `InputError` for a missing file or a malformed or unencrypted URL, without network access.

    A source that passes contains no credentials, so it is safe to print.
    """
    if is_url(source):
        check_transport(parse_series_url(source).server_url)
    elif not Path(source).exists():
        redacted_source = re.sub(r"(?<=:/).*@", "/...@", fspath(source))
        raise InputError(f"{redacted_source} doesn't exist.")


def normalize_server_url(source: str | PathLike[str]) -> str:
    """Return the URL with a lower-case scheme and no trailing slash. Errors omit it, as it may contain a password."""
    url = _SCHEME_PATTERN.sub(lambda scheme: f"{scheme[1].lower()}://", fspath(source), count=1).rstrip("/")
    if re.search("[@?#]", url):
        raise InputError(
            "A DICOMweb URL must not contain a user, password or query. Put the credentials in "
            "EASYLENS_DICOMWEB_TOKEN, or in EASYLENS_DICOMWEB_USER and EASYLENS_DICOMWEB_PASSWORD."
        )
    try:
        components = urlsplit(url)
        is_valid = components.hostname and components.port != 0 and not re.search(r"[\s\\]", url)
    except ValueError:
        is_valid = False
    if not is_valid:
        raise InputError("The DICOMweb URL has an invalid host or port, or contains a space.")
    return url


def parse_series_url(source: str | PathLike[str]) -> SeriesUrl:
    """Split a series URL into the server's URL and the two UIDs."""
    match = _SERIES_URL_PATTERN.fullmatch(normalize_server_url(source))
    if match is None:
        raise InputError("A series URL must have the form https://host/dicom-web/studies/STUDY_UID/series/SERIES_UID.")
    return SeriesUrl(*match.groups())
