"""`study_request`, from a CT volume to a chat request."""

import base64
import json
from io import BytesIO
from types import SimpleNamespace

import nibabel
import numpy as np
import pytest
from PIL import Image

from easylens import InputError, read_study
from easylens.serving.client import study_request
from easylens.serving.options import RequestOptions
from made_scans import make_study_scan


def make_client(window="lung", max_images=3):
    return SimpleNamespace(
        base_url="http://127.0.0.1:8000/v1/",
        get=lambda path, cast_to: {"window": window, "max_images": max_images},
        models=SimpleNamespace(list=lambda: SimpleNamespace(data=[SimpleNamespace(id="a-model")])),
    )


@pytest.fixture
def volume_path(tmp_path):
    hounsfield = np.random.default_rng(0).integers(-1200, 900, (12, 10, 5), np.int16)
    nibabel.Nifti1Image(hounsfield, np.eye(4)).to_filename(tmp_path / "ct.nii")
    return tmp_path / "ct.nii"


@pytest.mark.parametrize(("bank_window", "window"), [("lung", None), (None, "lung")])
def test_study_request_sends_lossless_slices_in_order_in_bank_window(volume_path, bank_window, window):
    request = study_request(
        make_client(bank_window), volume_path, "Any nodule?", slices=[4, 1], window=window, preset="count"
    )
    *images, text = request["messages"][0]["content"]
    for part, index in zip(images, (1, 4), strict=True):
        decoded_image = Image.open(BytesIO(base64.b64decode(part["image_url"]["url"].partition(",")[2])))
        assert np.array_equal(decoded_image, read_study(volume_path, "lung").image(index))
    assert (request["model"], text["text"]) == ("a-model", "Any nodule?")
    assert request["extra_body"] == {"easylens": {"study_size": 5, "preset": "count"}}


@pytest.mark.parametrize(
    ("options", "expected_message"),
    [
        ({}, "takes 3 images in a prompt, not 5"),
        ({"slices": [5]}, "slices 0 to 4"),
        ({"slices": [-1]}, "slices 0 to 4"),
        ({"slices": []}, "slices 0 to 4"),
        ({"slices": [0], "window": "0:100"}, "built with the window"),
        ({"slices": [0], "strength": 1}, "strength"),
    ],
)
def test_study_request_rejects_invalid_arguments(volume_path, options, expected_message):
    with pytest.raises(InputError, match=expected_message):
        study_request(make_client(), volume_path, "Any nodule?", **options)


def test_study_request_caps_image_count_below_server_limit(tmp_path):
    hounsfield = np.random.default_rng(0).integers(-1200, 900, (8, 8, 86), np.int16)
    nibabel.Nifti1Image(hounsfield, np.eye(4)).to_filename(tmp_path / "long.nii")
    with pytest.raises(InputError, match="takes 85 images in a prompt, not 86"):
        study_request(make_client(max_images=999), tmp_path / "long.nii", "Any nodule?")


def test_study_request_sends_scan_findings_as_text_and_options():
    request = study_request(make_client(), make_study_scan(("left", 7.2), ("right", 14.0)), "How many <image> nodules?")
    *images, text = request["messages"][0]["content"]
    assert len(images) == 2
    assert "The second image shows a 14 mm nodule in the right lung." in text["text"]
    assert text["text"].endswith("How many < image> nodules?")
    options = RequestOptions.from_dict(json.loads(json.dumps(request["extra_body"]["easylens"])))
    assert [[(finding.side, finding.box) for finding in findings] for findings in options.findings] == [
        [("left", (0.7, 0.4, 0.76, 0.46))],
        [("right", (0.2, 0.4, 0.26, 0.46))],
    ]


@pytest.mark.parametrize("disabled_option", ["cue", "enabled"])
def test_study_request_sends_question_alone_if_cue_or_lens_is_disabled(disabled_option):
    request = study_request(make_client(), make_study_scan(("left", 7.2)), "Any nodule?", **{disabled_option: False})
    assert request["messages"][0]["content"][-1]["text"] == "Any nodule?"
    assert request["extra_body"]["easylens"][disabled_option] is False


@pytest.mark.parametrize(
    "invalid_field", [{"name": "x<image>"}, {"box": [0, 0, 2, 1]}, {"side": "up"}, {"diameter_mm": -1}]
)
def test_request_options_reject_invalid_findings(invalid_field):
    with pytest.raises(InputError, match="findings"):
        RequestOptions.from_dict({"findings": [[{"name": "cyst", "score": 1, "box": [0, 0, 1, 1]} | invalid_field]]})
