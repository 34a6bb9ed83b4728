"""Replies that DICOMweb servers other than Orthanc send, from a mock server."""

import httpx
import numpy as np
import pytest
from pydicom import dcmread

from easylens.errors import InputError
from easylens.imaging import read_study
from easylens.imaging.dicom.web import store_instances
from imaging.scan_files import make_ct_values, make_dataset, write_ct_series, write_dicom
from orthanc_server import Relay

VALUES = make_ct_values()
PART_HEADER = b"--part\r\nContent-Type: application/dicom\r\n\r\n"


def list_matches(uids):
    return httpx.Response(200, json=[make_dataset(SOPInstanceUID=uid).to_json_dict() for uid in uids])


@pytest.mark.parametrize(
    "options",
    [
        {"preamble": b"This is a multipart message.\r\n"},
        {"preamble": b"Two\r\n\r\nparagraphs\r\n", "epilogue": b" \r\n\r\nThe end"},
        {"part_header": b"--part \r\n\r\n"},
        {"wildcard_status": 406},
        {"series_status": 501},
        {"series_uid": "1.2.77be0d"},
    ],
    ids=["preamble", "epilogue", "no part headers", "no wildcard", "no series search", "letters in UID"],
)
def test_read_study_accepts_ordinary_replies(tmp_path, options):
    paths = sorted(write_ct_series(tmp_path, VALUES).iterdir())

    def reply(request):
        if request.url.path.endswith("/instances"):
            return list_matches(dcmread(path).SOPInstanceUID for path in paths)
        if request.url.path.endswith("/series"):
            return httpx.Response(options.get("series_status", 204))
        if "wildcard_status" in options and "transfer-syntax=*" in request.headers["Accept"]:
            return httpx.Response(options["wildcard_status"])
        parts = b"".join(options.get("part_header", PART_HEADER) + path.read_bytes() + b"\r\n" for path in paths)
        body = options.get("preamble", b"") + parts + b"--part--" + options.get("epilogue", b"")
        return httpx.Response(200, headers={"content-type": "multipart/related; boundary=part"}, content=body)

    with Relay(reply) as server:
        study = read_study(f"{server.url}/studies/1.2.1/series/{options.get('series_uid', '1.2.2')}", "lung")
    assert np.array_equal(study.get_values(), VALUES)


@pytest.mark.parametrize(
    ("status", "reason", "is_listed", "expected_error"),
    [
        (409, 45070, False, None),
        (202, 0x0111, False, None),
        (409, 0x0110, True, None),
        (200, None, True, None),
        (409, 0x0110, False, "status 409"),
        (202, 0xA700, False, "didn't accept the SR"),
    ],
)
def test_store_instances_succeeds_only_if_server_holds_instance(tmp_path, status, reason, is_listed, expected_error):
    dataset = dcmread(write_dicom(tmp_path / "sr.dcm", Modality="SR"))

    def reply(request):
        if request.method == "GET":
            return list_matches([dataset.SOPInstanceUID if is_listed else "1.2.9"])
        failure = make_dataset(ReferencedSOPInstanceUID=dataset.SOPInstanceUID, FailureReason=reason)
        return httpx.Response(status, json=make_dataset(FailedSOPSequence=[failure]).to_json_dict() if reason else None)

    with Relay(reply) as server:
        if expected_error:
            with pytest.raises(InputError, match=expected_error):
                store_instances(server.url, [dataset], "ct")
        else:
            store_instances(server.url, [dataset], "ct")
    assert server.requests[0].method == "POST"
