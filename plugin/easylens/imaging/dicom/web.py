"""DICOMweb operations: retrieving a complete series, and storing results."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from http import HTTPStatus
from os import PathLike
from pathlib import Path
from typing import Any

from dicomweb_client.web import DICOMwebClient
from pydicom import Dataset
from pydicom.tag import Tag
from pydicom.uid import generate_uid
from requests import HTTPError, JSONDecodeError, Response

from easylens.errors import DicomwebError, InputError
from easylens.imaging.dicom.pixels import build_study_from_datasets
from easylens.imaging.dicom.series import get_frame_count, get_identifier
from easylens.imaging.dicom.web_session import open_client
from easylens.imaging.files import MAX_SLICES, check_size
from easylens.imaging.sources import SeriesUrl, parse_series_url
from easylens.imaging.study import Study
from easylens.private_files import write_private_file

_ANY_TRANSFER_SYNTAX = (("application/dicom", "*"),)  # so that the server needn't transcode
_MEDIA_TYPE_REJECTIONS = (HTTPStatus.BAD_REQUEST, HTTPStatus.NOT_ACCEPTABLE, HTTPStatus.UNSUPPORTED_MEDIA_TYPE)
_UNSUPPORTED_QUERY_STATUSES = (400, 404, 405, 501)
_DUPLICATE_REASONS = (0x0111, 45070)  # FailureReason: the standard's "duplicate SOP instance", and Azure's
_PIXEL_DATA_GROUP = 0x7FE0


def read_series(source: str | PathLike[str], window: str | None) -> Study:
    """Read the series at the URL `source` into memory. Nothing is written to disk."""
    url = parse_series_url(source)
    return build_study_from_datasets(_retrieve_series(url), window, str(url))


def download_series(source: str | PathLike[str], directory: Path) -> None:
    """Save a series in an existing `directory`, as private DICOM files. Nothing is written if it is incomplete."""
    for index, dataset in enumerate(_retrieve_series(parse_series_url(source))):
        with write_private_file(directory / f"{index:05}.dcm") as temporary_path:
            dataset.save_as(temporary_path)


def query_series_signature(source: str | PathLike[str]) -> tuple[list[str], int]:
    """Return the sorted instance UIDs and the instance count that the server reports now, without any download."""
    url = parse_series_url(source)
    with open_client(url.server_url, f"{url} can't be read") as client:
        return sorted(_list_instance_uids(client, url)), _query_instance_count(client, url)


def _retrieve_series(url: SeriesUrl) -> list[Dataset]:
    """Return the instances sorted by UID. Raise `InputError` if any that the server lists is missing."""
    datasets: dict[str, Dataset] = {}
    frame_count = 0
    with open_client(url.server_url, f"{url} can't be read") as client:
        listed_uids = _list_instance_uids(client, url)
        expected_count = max(len(listed_uids), _query_instance_count(client, url))
        for dataset in _request_instances(client, url):
            if "Rows" in dataset:
                frame_count += get_frame_count(dataset)
                check_size(Path(str(url)), frame_count, dataset.Rows, dataset.Columns)
                if not dataset.group_dataset(_PIXEL_DATA_GROUP):  # truncated before its pixel data
                    continue
            datasets[get_identifier(dataset, "SOPInstanceUID")] = dataset
    missing_count = max(len(listed_uids - datasets.keys()), expected_count - len(datasets))
    if missing_count:
        raise DicomwebError(
            f"{url} is incomplete: {missing_count:,} of its {expected_count:,} instances didn't arrive."
        )
    return [datasets[uid] for uid in sorted(datasets)]


def _request_instances(client: DICOMwebClient, url: SeriesUrl) -> Iterator[Dataset]:
    """Request the stored transfer syntax, or else the default one, which every server must offer."""
    try:
        return client.iter_series(url.study_uid, url.series_uid, _ANY_TRANSFER_SYNTAX)
    except HTTPError as error:
        if error.response is None or error.response.status_code not in _MEDIA_TYPE_REJECTIONS:
            raise
    return client.iter_series(url.study_uid, url.series_uid)


def _list_instance_uids(client: DICOMwebClient, url: SeriesUrl) -> set[str]:
    """Return the UIDs on all result pages. dicomweb-client's paging never ends if a server ignores the offset."""
    uids: set[str] = set()
    offset = 0
    while len(uids) <= MAX_SLICES:
        page = client.search_for_instances(url.study_uid, url.series_uid, offset=offset or None)
        page_uids = {get_json_value(match, "SOPInstanceUID") for match in page}
        if not (page_uids or uids):
            raise InputError(f"{url} can't be read: the server has no such series.")
        if page_uids <= uids:
            return uids
        uids |= page_uids
        offset += len(page)
    raise InputError(f"{url} is too large: the limit is {MAX_SLICES:,} slices.")


def _query_instance_count(client: DICOMwebClient, url: SeriesUrl) -> int:
    """Return NumberOfSeriesRelatedInstances, or 0. It reveals an instance list that the server silently truncated."""
    try:
        matches = client.search_for_series(url.study_uid, search_filters={"SeriesInstanceUID": url.series_uid})
    except HTTPError as error:
        if error.response is None or error.response.status_code not in _UNSUPPORTED_QUERY_STATUSES:
            raise
        return 0
    for series in matches:
        if get_json_value(series, "SeriesInstanceUID") == url.series_uid:
            return int(get_json_value(series, "NumberOfSeriesRelatedInstances") or 0)
    return 0


def get_json_value(attributes: Mapping[str, Any], keyword: str) -> Any:
    """Return the first value of an attribute in DICOM JSON, or None."""
    values = attributes.get(Tag(keyword).json_key, {}).get("Value") or []
    return next(iter(values), None)


def store_instances(server_url: str, datasets: Sequence[Dataset], study_name: str) -> None:
    """Upload the result `datasets` of one study. Raise `InputError` unless the server confirms or holds each of them.

    A result's UID is a hash of its content, so an instance that the server already holds is the same result.
    """
    error_prefix = f"The results of {study_name} can't be stored on {server_url}"
    with open_client(server_url, error_prefix) as client:
        try:
            receipt = client.store_instances(datasets)
        except HTTPError as error:  # 409 means that no instance was stored, which includes that all are duplicates
            if error.response is None or error.response.status_code != HTTPStatus.CONFLICT:
                raise
            if not all(_is_stored(client, dataset, _parse_receipt(error.response)) for dataset in datasets):
                raise
            return
        rejected_modalities = [dataset.Modality for dataset in datasets if not _is_stored(client, dataset, receipt)]
    if rejected_modalities:
        raise InputError(f"{error_prefix}: the server didn't accept the {' and the '.join(rejected_modalities)}.")


def _parse_receipt(response: Response) -> Dataset:
    """Return the JSON receipt in an error response, or an empty one."""
    with suppress(ValueError, TypeError, AttributeError, KeyError):
        return Dataset.from_json(response.json())
    return Dataset()


def _is_stored(client: DICOMwebClient, dataset: Dataset, receipt: Dataset) -> bool:
    """Return whether `receipt` confirms `dataset` or calls it a duplicate, or else whether a search finds it."""
    failures = receipt.get("FailedSOPSequence") or []
    duplicates = [item for item in failures if item.get("FailureReason") in _DUPLICATE_REASONS]
    confirmations = [*(receipt.get("ReferencedSOPSequence") or []), *duplicates]
    uid = dataset.SOPInstanceUID
    if any(item.get("ReferencedSOPInstanceUID") == uid for item in confirmations):
        return True
    with suppress(HTTPError, JSONDecodeError):  # the server needn't permit searches
        matches = client.search_for_instances(
            dataset.StudyInstanceUID, dataset.SeriesInstanceUID, search_filters={"SOPInstanceUID": uid}
        )
        return any(get_json_value(match, "SOPInstanceUID") == uid for match in matches)
    return False


def check_server(server_url: str) -> None:
    """Raise `InputError` if the server is unreachable or rejects the credentials. It needn't permit searches."""
    with open_client(server_url, f"Nothing can be stored on {server_url}") as client:
        try:
            client.search_for_studies(limit=1, search_filters={"StudyInstanceUID": generate_uid()})
        except HTTPError as error:
            if error.response is None or error.response.status_code == HTTPStatus.UNAUTHORIZED:
                raise
