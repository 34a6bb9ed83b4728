"""Each family's default presentation of CT, in `index` and in local and remote prompts."""

from types import SimpleNamespace

import numpy as np
import pytest
from PIL import Image
from transformers import AutoProcessor

from easylens import read_study
from easylens.asking import prompt
from easylens.bank.bank import Bank
from easylens.imaging.stamps import stamped
from easylens.presentation import get_presentation
from easylens.serving.client import study_request


@pytest.fixture
def index_ct(run_cli, tiny_model, series_window_option, tmp_path):
    """Return a function that indexes one CT slice with a family and options, and returns the command's result."""
    mask = np.zeros((96, 96), np.uint8)
    mask[65:73, 23:31] = 255
    Image.fromarray(mask).save(tmp_path / "mask.png")
    (tmp_path / "cases.csv").write_text("image,mask\nct/97.dcm,mask.png\n")
    arguments = "index", "cases.csv", "--bank", "bank", "--method", "paper", "--json"
    return lambda family, *options, code=0: run_cli(*arguments, "--model", tiny_model(family), *options, code=code)


def read_bank_window():
    with Bank.open("bank") as bank:
        return bank.open_snapshot().description.recipe.window


def test_index_defaults_to_family_ct_window(index_ct):
    index_ct("gemma3")
    assert read_bank_window() == "medgemma-1.5"


def test_index_prefers_explicit_window_and_keeps_it(index_ct):
    index_ct("gemma3", "--window", "lung")
    assert index_ct("gemma3").json["unchanged"] == 1
    assert read_bank_window() == "lung"


def test_index_requires_window_for_family_without_default(index_ct, tmp_path):
    assert "needs a window" in index_ct("gemma4", code=1).err
    assert not (tmp_path / "bank").exists()


@pytest.mark.parametrize(
    ("family", "window", "image_count", "expected_labels"),
    [
        ("gemma3", "medgemma-1.5", 1, ["SLICE 1"]),
        ("gemma3", "lung", 2, ["SLICE 1", "SLICE 2"]),
        ("gemma3", "0:900", 2, ["SLICE 1", "SLICE 2"]),
        ("gemma3", "0:4095", 1, []),
        ("gemma3", None, 2, []),
        ("idefics3", "lung", 2, []),
    ],
)
def test_build_slice_labels_labels_only_slices(family, window, image_count, expected_labels):
    images = [stamped(Image.new("L", (8, 8)), window)] * image_count
    assert get_presentation(family).build_slice_labels(images) == expected_labels


def test_local_and_remote_prompts_label_slices_alike(tiny_model, series_window_option, tmp_path):
    processor, study = AutoProcessor.from_pretrained(tiny_model("gemma3")), read_study(tmp_path / "ct", "medgemma-1.5")
    inputs = prompt(processor, [study.image(3), study.image(10)], "Any nodule?")
    _, *local_texts = processor.decode(inputs["input_ids"][0]).split("<end_of_image>")
    client = SimpleNamespace(
        base_url="http://127.0.0.1:8000/v1/",
        get=lambda path, cast_to: {"family": "gemma3", "window": "medgemma-1.5", "max_images": 9},
        models=SimpleNamespace(list=lambda: SimpleNamespace(data=[SimpleNamespace(id="a-model")])),
    )
    (message,) = study_request(client, tmp_path / "ct", "Any nodule?", slices=[3, 10])["messages"]

    assert [part.get("text") for part in message["content"]] == [None, "SLICE 1", None, "SLICE 2\n\nAny nodule?"]
    assert local_texts[0].startswith("\n\nSLICE 1\n\n<start_of_image>")
    assert local_texts[1].startswith("\n\nSLICE 2\n\nAny nodule?")
