"""QIDO-RS searches for studies, and for the series of a study."""

import re
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, NamedTuple

from pydicom.datadict import tag_for_keyword

from easylens.errors import DicomwebError, InputError
from easylens.imaging.dicom.series import NON_IMAGE_MODALITIES
from easylens.imaging.dicom.web import get_json_value
from easylens.imaging.dicom.web_session import open_client
from easylens.imaging.sources import is_url, normalize_server_url

MAX_MATCH_COUNT = 1_000_000
UID_PATTERN = r"[0-9][0-9.]{0,63}"
_STUDY_URL_PATTERN = re.compile(rf"(.+)/studies/({UID_PATTERN})")
_DATE_RANGE_PATTERN = re.compile(r"\d{8}(-(\d{8})?)?|-\d{8}")


class SeriesMatch(NamedTuple):
    url: str
    uid: str
    number: int | None
    modality: str
    instance_count: int  # 0 if the server doesn't report it


def is_study_url(source: str) -> bool:
    return is_url(source) and bool(_STUDY_URL_PATTERN.fullmatch(source))


def search_studies(server_url: str, filters: Mapping[str, str]) -> list[str]:
    """Return the URLs of the studies that match `filters`, which are by DICOM keyword, sorted by UID."""
    filters = {"ModalitiesInStudy" if keyword == "Modality" else keyword: value for keyword, value in filters.items()}
    for keyword, value in filters.items():  # servers ignore what they don't understand, and return every study
        if tag_for_keyword(keyword) is None or not value:
            raise InputError(f"A query needs a DICOM keyword and a value, such as Modality=CT, got {keyword}={value}.")
        if keyword.endswith("Date") and not _DATE_RANGE_PATTERN.fullmatch(value):
            raise InputError(f"{keyword} must be YYYYMMDD or a range YYYYMMDD-YYYYMMDD, got {value}.")
    server_url = normalize_server_url(server_url)
    with open_client(server_url, f"{server_url} can't be searched") as client:
        matches = _collect_pages(partial(client.search_for_studies, search_filters=filters), "StudyInstanceUID")
    return [f"{server_url}/studies/{uid}" for uid in sorted(matches)]


def search_image_series(study_url: str) -> list[SeriesMatch]:
    """Return the study's series, without reports, segmentations and other objects that aren't images."""
    server_url, _, study_uid = study_url.rpartition("/studies/")
    with open_client(server_url, f"{study_url} can't be read") as client:
        matches = _collect_pages(partial(client.search_for_series, study_uid), "SeriesInstanceUID")
        all_series = [
            SeriesMatch(
                url=f"{study_url}/series/{uid}",
                uid=uid,
                number=None if (number := get_json_value(attributes, "SeriesNumber")) in (None, "") else int(number),
                modality=get_json_value(attributes, "Modality") or "",
                instance_count=int(get_json_value(attributes, "NumberOfSeriesRelatedInstances") or 0),
            )
            for uid, attributes in matches.items()
        ]
    image_series = [series for series in all_series if series.modality not in NON_IMAGE_MODALITIES]
    if not image_series:
        raise DicomwebError(f"{study_url} can't be read: the server has no images of that study.")
    return sorted(image_series, key=lambda series: (series.number or 0, series.uid))


def _collect_pages(search: Callable[..., list[dict[str, Any]]], uid_keyword: str) -> dict[str, dict[str, Any]]:
    """Return the matches by UID. The first page without a new one is the last, since a server may ignore `offset`."""
    matches: dict[str, dict[str, Any]] = {}
    offset = 0
    while len(matches) <= MAX_MATCH_COUNT:
        page = search(offset=offset or None)
        page_matches = {get_json_value(attributes, uid_keyword): attributes for attributes in page}
        if page_matches.keys() <= matches.keys():
            return matches
        if not all(re.fullmatch(UID_PATTERN, str(uid)) for uid in page_matches):
            raise DicomwebError(f"The server listed a match with an invalid {uid_keyword}.")
        matches |= page_matches
        offset += len(page)
    raise InputError(f"The query has more than {MAX_MATCH_COUNT:,} matches. Narrow it.")
