"""`easylens ask --server`, on a tiny Idefics3."""

import json

import nibabel
import numpy as np
import openai
import pytest

from easylens import Lens, read_study, scan_study
from easylens.serving.client import study_request
from easylens_cli.main import main
from servers import API_KEY, SINGLE_VIEW_FLAGS, build_lens_flags, start_vllm_server
from spots import spot_image

WINDOW = "0:255"


@pytest.fixture(scope="module")
def server(tiny_model, tiny_bank, tmp_path_factory):
    flags = build_lens_flags("Idefics3ForConditionalGeneration", bank=str(tiny_bank()))
    log_path = tmp_path_factory.mktemp("ask") / "log"
    with start_vllm_server(tiny_model(), log_path, "--dtype", "float32", *SINGLE_VIEW_FLAGS, *flags) as server:
        yield server


@pytest.fixture
def volume_path(tmp_path):
    """The path of a volume of six slices, with a spot on the fourth."""
    slices = [spot_image([7, index], spots=[(0.28, 0.72)] * (index == 3))[0].convert("L") for index in range(6)]
    nibabel.Nifti1Image(np.stack(slices).astype(np.int16).T, np.diag([-3.0, -3, 3, 1])).to_filename(tmp_path / "ct.nii")
    return tmp_path / "ct.nii"


def test_ask_command_gives_same_replies_locally_and_remotely(server, tiny_bank, volume_path, capsys, monkeypatch):
    monkeypatch.setenv("VLLM_API_KEY", API_KEY)

    def run_ask_command(*options):
        questions = "Describe the findings.", "Is this an MRI?"
        common_options = "--bank", str(tiny_bank()), "--window", WINDOW, "--max-new-tokens", "3", "--compare", "--json"
        with pytest.raises(SystemExit, match="0"):
            main(["ask", str(volume_path), *questions, *common_options, "--slices", "2", *options])
        lines = map(json.loads, capsys.readouterr().out.splitlines())
        return [{name: value for name, value in line.items() if name != "scans"} for line in lines]

    remote_replies = run_ask_command("--server", server.url)
    assert remote_replies == run_ask_command()
    assert "of" in remote_replies[0]["cued"][0]["cue"].split()  # the cue states the size
    assert [bool(reply["prompt_text"]) for reply in remote_replies] == [True, False]


def test_request_findings_replace_server_detection(server, tiny_bank, volume_path):
    with Lens.open(tiny_bank()) as lens:
        scan = scan_study(lens, read_study(volume_path, WINDOW))
    request = study_request(server.client, scan, "Where is it?", slices=[0, 3])
    findings = request["extra_body"]["easylens"]["findings"]

    def fetch_statuses():
        response = server.client.chat.completions.create(**request, max_tokens=1)
        return [image["status"] for image in response.easylens["images"]]

    assert fetch_statuses() == ["not_flagged", "flagged"]
    findings.reverse()
    assert fetch_statuses() == ["flagged", "not_flagged"]
    findings.pop()
    with pytest.raises(openai.BadRequestError, match="findings are for 1 images"):
        fetch_statuses()
