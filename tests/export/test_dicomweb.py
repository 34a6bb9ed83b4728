import io
import os
import ssl
import subprocess
from pathlib import Path

import highdicom
import httpx
import numpy as np
import pytest

from easylens.archives import ArchiveRun
from easylens.errors import InputError
from easylens.export.exporting import open_destination
from easylens.imaging import read_study
from easylens.imaging.dicom.web import download_series
from easylens.imaging.sources import check_source
from export.results import LESIONS, VALUES, extract_lesion_masks, make_result, write_scan
from imaging.scan_files import stack_display_pixels, write_nifti
from orthanc_server import PASSWORD, Relay, open_authenticated_relay, run_orthanc


@pytest.fixture(scope="module")
def orthanc():
    with run_orthanc() as server:
        yield server


@pytest.fixture
def relay(orthanc):
    with open_authenticated_relay(orthanc) as relay:
        yield relay


@pytest.fixture
def url(orthanc, relay, tmp_path):
    return relay.url + orthanc.upload_series(write_scan(tmp_path / "ct", "oblique"))


def intercept_download(relay, orthanc, transform):
    def reply(request):
        response = orthanc.forward(request)
        return response if request.url.path.endswith(("/instances", "/series")) else transform(response)

    relay.reply = reply


def replace_content(response, content, status=200):
    return httpx.Response(status, headers={"content-type": response.headers["content-type"]}, content=content)


def drop_last_part(response):
    boundary = response.content.split(b"\r\n")[0]
    parts = response.content.split(boundary)
    return replace_content(response, boundary.join([*parts[:-2], parts[-1]]))


def get_read_error(source):
    with pytest.raises(InputError) as error:
        read_study(source, "lung")
    assert PASSWORD not in str(error.value)
    return str(error.value)


def test_orthanc_listens_only_on_loopback_without_dicom_port(orthanc):
    nsenter_command = ["nsenter", "--target", str(orthanc.process.pid), "--user", "--net", "--preserve-credentials"]
    sockets, links = (
        subprocess.check_output([*nsenter_command, *command.split()], text=True)
        for command in ("ss -ltnH", "ip -o addr")
    )
    ports = sorted(line.split()[3].rpartition(":")[2] for line in sockets.splitlines())
    assert ports == ["8000", "8042"]  # the fixture's forwarder, and Orthanc's HTTP
    assert {line.split()[1] for line in links.splitlines()} == {"lo"}
    assert os.readlink(f"/proc/{orthanc.process.pid}/ns/net") != os.readlink("/proc/self/ns/net")  # noqa: PTH115


def test_read_study_follows_paginated_instance_list(url, relay, orthanc, tmp_path):
    def paginate_instances(request):
        if request.url.path.endswith("/instances"):
            request.url = request.url.copy_set_param("limit", 4)
        return orthanc.forward(request)

    relay.reply = paginate_instances
    fetched, local = read_study(url, "lung"), read_study(tmp_path / "ct", "lung")
    assert [request.url.params.get("offset") for request in relay.requests[:3]] == [None, "4", "6"]
    assert np.array_equal(stack_display_pixels(fetched), stack_display_pixels(local))
    assert fetched.instances == local.instances == read_study(Path(url), "lung").instances
    (tmp_path / "copy").mkdir()
    download_series(url, tmp_path / "copy")
    assert np.array_equal(stack_display_pixels(read_study(tmp_path / "copy", "lung")), stack_display_pixels(local))


def test_read_study_handles_repeated_first_page(url, relay, orthanc):
    def repeat_first_page(request):
        if request.url.path.endswith("/instances"):
            request.url = request.url.copy_with(params={"limit": 4})
        return orthanc.forward(request)

    relay.reply = repeat_first_page
    assert len(read_study(url, "lung")) == 6


def test_read_study_retries_after_503(url, relay, orthanc):
    relay.reply = lambda request: httpx.Response(503) if len(relay.requests) == 1 else orthanc.forward(request)
    assert len(read_study(url, "lung")) == 6


def test_export_to_dicomweb_is_idempotent(url, relay, orthanc):
    study = read_study(url, "lung")
    server = open_destination(relay.url + "/")
    for _ in range(2):
        assert url.startswith(server.export(make_result(study, extract_lesion_masks(study)), url))
    (seg,), (report,) = orthanc.download_instances("SEG"), orthanc.download_instances("SR")
    assert highdicom.seg.segread(io.BytesIO(seg)).pixel_array.sum() == np.count_nonzero(LESIONS)
    assert len(highdicom.sr.srread(io.BytesIO(report)).content.get_volumetric_roi_measurement_groups()) == 2
    assert len(orthanc.send_request("GET", "/studies").json()) == 1


def test_export_to_dicomweb_stores_large_seg(relay, orthanc, tmp_path):
    values = np.full((3, 1800, 1800), -1000, np.int16)
    values[:, 5:9, 5:9] = 400
    study = read_study(write_scan(tmp_path / "large", values=values, PixelSpacing=[0.2, 0.2]), "lung")
    open_destination(relay.url).export(make_result(study, extract_lesion_masks(study)[:1]), "large")
    assert highdicom.seg.segread(io.BytesIO(orthanc.download_instances("SEG")[0])).pixel_array.sum() == 48


@pytest.mark.parametrize(
    ("reply", "cause"),
    [
        (httpx.Response(200, html="Sign in"), "didn't accept the SEG and the SR"),
        (httpx.Response(202, json={"00081198": {"vr": "SQ", "Value": [{}]}}), "didn't accept"),
        (httpx.Response(409), "status 409"),
        (None, "stopped answering"),
    ],
)
def test_export_to_dicomweb_reports_failed_store(url, relay, reply, cause):
    study, server = read_study(url, "lung"), open_destination(relay.url)
    relay.reply = lambda request: reply
    with pytest.raises(InputError, match=cause):
        server.export(make_result(study, extract_lesion_masks(study)), url)


def test_dicomweb_destination_requires_dicom_study_and_root_url(url, relay, tmp_path):
    with pytest.raises(InputError, match=r"ct\.nii isn't DICOM"):
        open_destination(relay.url).check_study(read_study(write_nifti(tmp_path / "ct.nii", VALUES), "lung"), "ct.nii")
    with pytest.raises(InputError, match="DICOMweb root"):
        open_destination(url)


def test_read_study_rejects_truncated_response(url, relay, orthanc):
    def truncate_body(response):
        headers = {"content-type": response.headers["content-type"], "content-length": str(len(response.content))}
        return httpx.Response(200, headers=headers, content=response.content[:3000])

    intercept_download(relay, orthanc, truncate_body)
    assert "broke before the reply was complete" in get_read_error(url)


def test_read_study_rejects_incomplete_series(url, relay, orthanc):
    intercept_download(relay, orthanc, drop_last_part)
    assert "1 of its 6 instances didn't arrive" in get_read_error(url)
    intercept_download(relay, orthanc, lambda response: replace_content(response, response.content, 206))
    assert "only a part" in get_read_error(url)
    intercept_download(relay, orthanc, lambda response: replace_content(response, response.content[:-300]))
    assert "can't be read" in get_read_error(url)


def test_read_study_handles_capped_list_and_server_shutdown(tmp_path):
    with run_orthanc(LimitFindInstances=2) as orthanc, open_authenticated_relay(orthanc) as relay:
        url = relay.url + orthanc.upload_series(write_scan(tmp_path / "ct"))
        assert len(read_study(url, "lung")) == 6
        intercept_download(relay, orthanc, drop_last_part)
        assert "1 of its 6 instances didn't arrive" in get_read_error(url)
        intercept_download(relay, orthanc, lambda response: orthanc.kill())
        assert get_read_error(url) == f"{url} can't be read: the server can't be reached, or stopped answering."


def test_read_study_reports_cause_for_wrong_url(url, relay):
    assert "no such series" in get_read_error(url + "9")
    assert "nothing at that URL" in get_read_error(url.replace("dicom-web", "dicom-web/wrong"))
    relay.reply = lambda request: httpx.Response(200, html="Sign in")
    assert "isn't DICOMweb" in get_read_error(url)


def test_rejected_credentials_are_reported_without_disclosure(url, relay, monkeypatch):
    monkeypatch.setenv("EASYLENS_DICOMWEB_USER", "stranger")
    assert get_read_error(url) == f"{url} can't be read: the server refused the credentials."
    with pytest.raises(InputError, match="refused the credentials"):
        open_destination(relay.url)
    monkeypatch.setenv("EASYLENS_DICOMWEB_TOKEN", "token\n")
    get_read_error(url)
    assert relay.requests[-1].headers["Authorization"] == "Bearer token"


def test_credentials_are_sent_only_to_configured_server(url, relay, orthanc, monkeypatch):
    with Relay(orthanc.forward) as other_relay:
        other_url = url.replace(relay.url, other_relay.url)
        monkeypatch.setenv("http_proxy", other_relay.url)
        monkeypatch.setenv("no_proxy", "")
        read_study(url, "lung")
        relay.reply = lambda request: httpx.Response(307, headers={"location": other_url})
        assert "no redirect is followed" in get_read_error(url)
        assert not other_relay.requests
        assert "requires credentials" in get_read_error(other_url)
        assert "Authorization" not in other_relay.requests[0].headers
    monkeypatch.delenv("EASYLENS_DICOMWEB_SERVER")
    assert "Set EASYLENS_DICOMWEB_SERVER" in get_read_error(url)


def test_https_requires_trusted_certificate(url, relay, orthanc, tmp_path, monkeypatch):
    openssl_command = "openssl req -x509 -newkey rsa:2048 -nodes -keyout key -out ca -subj /CN=pacs -addext"
    subprocess.run(
        [*openssl_command.split(), "subjectAltName=IP:127.0.0.1"], cwd=tmp_path, check=True, capture_output=True
    )
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(tmp_path / "ca", tmp_path / "key")
    with Relay(orthanc.forward, tls) as tls_relay:
        url = url.replace(relay.url, tls_relay.url)
        monkeypatch.setenv("EASYLENS_DICOMWEB_SERVER", tls_relay.url)
        assert "no trusted TLS connection" in get_read_error(url)
        monkeypatch.setenv("EASYLENS_CA_FILE", str(tmp_path / "ca"))
        assert len(read_study(url, "lung")) == 6


def test_credentials_are_not_sent_in_clear_text(url, relay, monkeypatch):
    monkeypatch.setattr("easylens.network.is_loopback", lambda host: False)
    assert "clear text" in get_read_error(url)
    assert not relay.requests
    monkeypatch.setenv("EASYLENS_ALLOW_CLEARTEXT_KEY", "1")
    assert len(read_study(url, "lung")) == 6


@pytest.mark.parametrize(
    "source",
    [
        "https://me:hush@pacs.invalid/web/studies/1/series/2",
        "https://me:hu/sh@pacs.invalid/web/studies/1/series/2",
        "https://pacs.invalid/web/studies/1/series/2?key=hush",
        "https://me:hush/web/studies/1/series/2",
        "https://pacs.invalid/hush/studies/1",
        "htps://me:hush@pacs.invalid/web/studies/1/series/2",
    ],
)
def test_check_source_does_not_echo_malformed_url(source):
    with pytest.raises(InputError) as error:
        check_source(source)
    assert "hu" not in str(error.value)


def test_archive_run_rescans_series_that_has_grown(orthanc, relay, tmp_path):
    write_scan(directory := tmp_path / "ct", "oblique")
    last_file = max(directory.iterdir())
    last_file.rename(tmp_path / "late.dcm")
    url, store = relay.url + orthanc.upload_series(directory), {}

    def count_slices():
        (outcome,) = ArchiveRun([url], store, 1, None).process_sources(
            lambda _, source: len(read_study(source, "lung"))
        )
        return outcome.value, outcome.resumed

    assert [count_slices(), count_slices()] == [(5, False), (5, True)]
    (tmp_path / "late.dcm").rename(last_file)
    orthanc.upload_series(directory)
    assert [count_slices(), count_slices()] == [(6, False), (6, True)]
    relay.reply = lambda request: httpx.Response(500)
    assert count_slices() == (None, False)
