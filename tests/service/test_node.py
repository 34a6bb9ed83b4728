"""One real `--scan-only` process on the tiny bank, with curl and with a real Orthanc."""

import json
import re
import subprocess
from contextlib import ExitStack
from io import BytesIO
from pathlib import Path

import pytest
from pydicom import dcmread

from easylens.imaging import read_study
from easylens.imaging.masks import read_mask
from easylens_cli.main import main
from orthanc_server import open_authenticated_relay, run_orthanc
from qdrant_server import wait_until
from service_nodes import API_KEY, Node, build_stow_request, zip_directory
from spot_studies import SPOT_POSITIONS_BY_SLICE, WINDOW, write_series

DOCS_PATH = Path(__file__).parents[2] / "docs" / "study-service.md"


def read_docs_block(language, marker):
    blocks = re.findall(rf"```{language}\n(.*?)```", DOCS_PATH.read_text(), re.DOTALL)
    return next(block for block in blocks if marker in block)


@pytest.fixture(scope="module")
def orthanc(tmp_path_factory):
    """An Orthanc with the configuration of the docs page."""
    script_path = tmp_path_factory.mktemp("lua") / "forward.lua"
    script_path.write_text(read_docs_block("lua", "OnStableSeries"))
    settings = json.loads(read_docs_block("json", "DicomWeb").replace("KEY", API_KEY))
    with run_orthanc(**settings | {"LuaScripts": [str(script_path)], "StableAge": 1}) as orthanc:
        yield orthanc


@pytest.fixture(scope="module")
def node(tiny_bank, orthanc, tmp_path_factory):
    with ExitStack() as stack:
        stack.enter_context(open_authenticated_relay(orthanc))  # sets EASYLENS_DICOMWEB_SERVER
        options = f"--window={WINDOW}", "--store-results", "--settle-seconds", 0.5
        node = stack.enter_context(Node(tiny_bank(), tmp_path_factory.mktemp("node"), *options))
        node.wait_until_ready()
        yield node
    assert not re.search(r"Secret|1\.2\.826|Traceback", node.log_path.read_text())


def run_curl(node, path, *arguments):
    command = ["curl", "-sS", "--noproxy", "*", "--fail-with-body", "-H", f"Authorization: Bearer {API_KEY}"]
    return subprocess.check_output([*command, *map(str, arguments), node.url + path])


def test_curl_gets_the_findings_of_the_command_line_and_every_file(node, tiny_bank, tmp_path, capsys):
    series_directory = write_series(tmp_path / "ct")
    (tmp_path / "ct.zip").write_bytes(zip_directory(series_directory))
    job = json.loads(run_curl(node, "/v1/studies?wait=600", "-X", "POST", "-T", tmp_path / "ct.zip"))
    capsys.readouterr()
    with pytest.raises(SystemExit, match="0"):
        main(["scan", str(series_directory), f"--bank={tiny_bank()}", f"--window={WINDOW}", "--json-format=study"])
    assert json.loads(capsys.readouterr().out) == job["result"] | {"image": str(series_directory)}
    assert job["result"]["study_uid"] == dcmread(series_directory / "0.dcm").StudyInstanceUID

    for name in ("seg.dcm", "mask.nii.gz", "sr.dcm", "findings.csv", "report.html"):
        run_curl(node, f"/v1/studies/{job['id']}/{name}", "-o", tmp_path / name)
    for name in ("seg.dcm", "mask.nii.gz"):
        mask = read_mask(tmp_path / name, read_study(series_directory, WINDOW), ("1", "2"))
        assert sorted(mask) == list(SPOT_POSITIONS_BY_SLICE)
    assert dcmread(tmp_path / "sr.dcm").Modality == "SR"
    assert all("bright spot" in (tmp_path / name).read_text() for name in ("findings.csv", "report.html"))
    assert node.client.get(f"/v1/studies/{job['id']}/mask.png").status_code == 404


def test_damaged_upload_fails_without_revealing_a_path(node):
    error = node.scan_upload(b"PK\3\4 and nothing else")["error"]
    assert (error["code"], error["message"].split()[0]) == ("invalid_input", "upload.zip")


def test_forwarded_series_returns_to_orthanc_as_seg_and_sr(node, orthanc, tmp_path):
    orthanc.clear()
    with orthanc.forward_port(node.port):
        orthanc.upload_series(write_series(tmp_path / "ct"))
        wait_until(lambda: orthanc.download_instances("SR") and orthanc.download_instances("SEG"), "the SEG and SR")
    (tmp_path / "seg.dcm").write_bytes(orthanc.download_instances("SEG")[-1])
    mask = read_mask(tmp_path / "seg.dcm", read_study(tmp_path / "ct", WINDOW), ("1", "2"))
    assert sorted(mask) == list(SPOT_POSITIONS_BY_SLICE)
    report = dcmread(BytesIO(orthanc.download_instances("SR")[0]))
    assert report.StudyInstanceUID == dcmread(tmp_path / "ct" / "0.dcm").StudyInstanceUID


def test_uids_and_a_partial_forward_both_scan_the_servers_whole_series(node, orthanc, tmp_path):
    _, _, study_uid, _, series_uid = orthanc.upload_series(write_series(tmp_path / "ct")).split("/")
    node.client.post(f"/v1/dicom-web/studies/{study_uid}", **build_stow_request([(tmp_path / "ct/0.dcm").read_bytes()]))
    for reference in ({"study_uid": study_uid}, {"study_uid": study_uid, "series_uid": series_uid}):
        node.client.post("/v1/studies", json=reference)
    summaries = node.client.get("/v1/studies", params={"study_uid": study_uid}).json()
    results = [node.client.get(f"/v1/studies/{job['id']}", params={"wait": 600}).json()["result"] for job in summaries]
    assert results == [results[0]] * 3
    assert sorted(finding["slices"] for finding in results[0]["findings"]) == [[2, 3, 4], [10]]
    missing_job = node.client.post("/v1/studies?wait=600", json={"study_uid": "1.2.3"}).json()
    assert missing_job["error"]["code"] == "dicomweb"
