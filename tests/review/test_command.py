"""The `review` command, run as in docs/review.md."""

import io
import signal
import subprocess
import sys
from functools import partial

import httpx
import pydicom
import pytest

from easylens.bank.bank import Bank
from easylens_cli.main import main
from orthanc_server import PASSWORD, open_authenticated_relay, run_orthanc
from review_client import ReviewClient
from spot_studies import WINDOW


def test_review_reads_from_orthanc_promotes_a_version_and_exports_seg_and_sr(bank, ct_directory, tmp_path):
    with run_orthanc() as orthanc, open_authenticated_relay(orthanc) as relay:
        series = relay.url + orthanc.upload_series(ct_directory)
        options = ["--bank", bank, f"--window={WINDOW}", "--export", relay.url, "--no-browser"]
        command = [sys.executable, "-m", "easylens_cli", "review", series, *options]
        restore_sigint = partial(signal.signal, signal.SIGINT, signal.SIG_DFL)  # a background job would inherit SIG_IGN
        with subprocess.Popen(
            command, cwd=tmp_path, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True, preexec_fn=restore_sigint
        ) as process:
            try:
                url = process.stdout.readline().strip()
                assert url, process.stderr.read()
                with httpx.Client(base_url=f"{url}api", timeout=120, trust_env=False) as http:
                    review = ReviewClient(http)
                    review.post_edit("judge", item=review.find_finding_id(3), role="rejected")
                    review.post_edit("judge", item=review.find_finding_id(10), role="lesion")
                    review.post_edit("add", slice=7, x=20.5, y=40.5, diameter=3)
                    review.post("promote", version=review.stage_version()["version"])
                    review.post("studies/0/export")
            finally:
                process.send_signal(signal.SIGINT)
            stderr = process.communicate()[1]
        (seg,), (sr,) = (
            [pydicom.dcmread(io.BytesIO(content)) for content in orthanc.download_instances(kind)]
            for kind in ("SEG", "SR")
        )
    assert process.returncode == 130
    assert "Traceback" not in stderr
    assert PASSWORD not in stderr + (tmp_path / "easylens-review" / "cases.csv").read_text()
    assert [segment.SegmentLabel for segment in seg.SegmentSequence if segment.SegmentNumber] == [
        "1. bright spot",
        "2. bright spot",
    ]
    assert seg.StudyInstanceUID == sr.StudyInstanceUID == pydicom.dcmread(ct_directory / "0.dcm").StudyInstanceUID
    with Bank.open(bank) as opened:
        assert (opened.read_state().current, opened.read_state().get_version().case_count) == (2, 41)


@pytest.mark.parametrize(
    ("arguments", "expected_message"),
    [
        (["missing.png"], "missing.png doesn't exist"),
        (["ct", "--held-out", "missing.csv"], "missing.csv doesn't exist"),
        (["ct", "--cases", "ct"], "images/ and masks/"),
        (["ct", "--set", "nonsense=1"], "Bad setting"),
        (["ct", "--out", "ct/0.dcm"], "ct/0.dcm"),
    ],
)
def test_review_rejects_invalid_arguments_before_serving(
    bank, ct_directory, arguments, expected_message, capsys, monkeypatch
):
    monkeypatch.chdir(ct_directory.parent)
    with pytest.raises(SystemExit, match="1"):
        main(["review", *arguments, "--bank", str(bank), "--no-browser"])
    out, err = capsys.readouterr()
    assert expected_message in err
    assert not out
    assert not (ct_directory.parent / "easylens-review").exists()
