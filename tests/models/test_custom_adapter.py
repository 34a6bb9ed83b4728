"""Registration and validation of an adapter for a remote-code model, using the example in docs/models.md."""

import re
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
import transformers
from PIL import ImageOps

from easylens import Lens, ModelError
from easylens.backbones import Backbone, check_adapter, register, registry, stacked_views
from easylens.loading import ModelSource
from models.model_fixture import SPOT_POSITION, create_clean_image, create_spot_image
from models.toy import Block, ToyConfig, ToyForCausalLM

MODELS_DOC_PATH = Path(__file__).parents[2] / "docs" / "models.md"


@pytest.fixture(scope="module")
def toy_model(tiny_model, tmp_path_factory):
    checkpoint = tmp_path_factory.mktemp("toy")
    processor = transformers.AutoProcessor.from_pretrained(tiny_model("llava"))
    processor.patch_size = 16
    ToyConfig.register_for_auto_class()
    ToyForCausalLM.register_for_auto_class("AutoModelForCausalLM")
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 1}
    torch.manual_seed(0)
    config = ToyConfig(**sizes, vocab_size=len(processor.tokenizer), image_token_id=processor.image_token_id)
    model = ToyForCausalLM(config).eval()
    processor.image_processor.size = {"height": 128, "width": 128}
    model.save_pretrained(checkpoint)
    processor.save_pretrained(checkpoint)
    return SimpleNamespace(
        checkpoint=checkpoint, model=model, processor=transformers.AutoProcessor.from_pretrained(checkpoint)
    )


@pytest.fixture(autouse=True)
def adapter_class(monkeypatch, tmp_path):
    """The example adapter, registered in a temporary copy of the registry."""
    monkeypatch.setattr(registry, "_adapter_classes", dict(registry._adapter_classes))
    monkeypatch.setattr(transformers.dynamic_module_utils, "HF_MODULES_CACHE", str(tmp_path / "modules"))
    namespace = {}
    example = re.search(
        r"```python\n(from easylens.backbones import Backbone.*?)```", MODELS_DOC_PATH.read_text(), re.S
    )[1]
    exec(example, namespace)
    return namespace["Toy"]


def test_model_source_does_not_run_remote_code_by_default(toy_model, tmp_path):
    with pytest.raises(ModelError, match=r"custom code, which was not run.*--trust-remote-code"):
        ModelSource(toy_model.checkpoint)
    assert not list(tmp_path.rglob("toy.py"))


def test_documented_adapter_indexes_scans_and_cues(toy_model, bank_factory):
    source = ModelSource(toy_model.checkpoint, "cpu", "float32", trust_remote_code=True)
    model, processor = source.load(), source.backbone.processor
    assert check_adapter(model, processor)

    inputs = processor(
        images=[create_clean_image(), create_spot_image()], text=["<image> Is there a spot?"] * 2, return_tensors="pt"
    )
    options = {"max_new_tokens": 1, "output_logits": True, "return_dict_in_generate": True}
    with Lens.open(bank_factory(source)) as lens:
        with lens.apply(model, processor) as run:
            (lens_logits,) = model.generate(**inputs, **options).logits
        (direct_scan,) = lens.scan([create_spot_image()], encoder=lens.encoder(source))
    (baseline_logits,) = model.generate(**inputs, **options).logits
    assert list(map(torch.equal, lens_logits, baseline_logits, strict=False)) == [True, False]
    assert run.scans[1].cued[0].centre == pytest.approx(SPOT_POSITION, abs=0.07)
    assert direct_scan.peak == run.scans[1].peak


def test_registry_loads_adapter_from_entry_point(toy_model, adapter_class, monkeypatch, tmp_path):
    del registry._adapter_classes["toy"]
    (tmp_path / "toys-1.dist-info").mkdir()
    (tmp_path / "toys-1.dist-info" / "METADATA").write_text("Name: toys\nVersion: 1\n")
    (tmp_path / "toys-1.dist-info" / "entry_points.txt").write_text("[easylens.backbones]\ntoy = models.toy:Adapter\n")
    monkeypatch.setattr("models.toy.Adapter", adapter_class, raising=False)
    monkeypatch.syspath_prepend(tmp_path)
    assert type(registry.create_model_backbone(toy_model.model, toy_model.processor)) is adapter_class


def test_register_rejects_invalid_model_types():
    with pytest.raises(ModelError, match="`model_types`, a tuple"):
        register(type("InvalidAdapter", (Backbone,), {"model_types": "toy"}))


def override_views(**overrides):
    """Return class members that replace fields of the correct views."""

    def build_views(self, inputs):
        return [replace(view, **overrides) for view in stacked_views(len(inputs["pixel_values"]), (16, 16), (8, 8), 1)]

    return {"views": build_views}


def prepare_mirrored(self, image):
    return Backbone.prepare(self, ImageOps.mirror(image))


def prepare_brightened(self, image):
    return {"pixel_values": Backbone.prepare(self, image)["pixel_values"] + 1}


DEFECTS = {
    "wrong path": ({"blocks_path": "tower.layers"}, "has no tower.layers"),
    "wrong depth": ({"depth": lambda self: 12}, "`depth` is 12"),
    "missing class token offset": (
        override_views(patches=slice(0, 256)),
        r"spot at patch \(10, 4\) appears at \(10, 5\)",
    ),
    "transposed grid": (override_views(patches=torch.arange(1, 257).view(16, 16).T.flatten()), r"appears at \(4, 10\)"),
    "wrong grid": (override_views(grid=(14, 14)), "`patches` must be"),
    "wrong token grid": (override_views(token_grid=(4, 16)), "`token_grid`"),
    "frame without a crop": ({"frame": lambda self, size: (0.2, 0, 0.8, 1)}, "`frame`"),
    "mirrored image": ({"prepare": prepare_mirrored}, "a spot at patch"),
    "different preprocessing": ({"prepare": prepare_brightened}, "differs from the output of `prepare`"),
    "copied tokens": ({"projected": lambda self, output: [output.clone()]}, "not copies"),
    "image classified as a tile": (
        {"is_whole": lambda self, texts: len(texts) == 1},
        "expected 2 whole images, found 1",
    ),
}


@pytest.mark.parametrize("defect", DEFECTS)
def test_check_adapter_reports_defect(toy_model, adapter_class, defect):
    overrides, message_pattern = DEFECTS[defect]
    register(type("Defective", (adapter_class,), overrides))
    with pytest.raises(ModelError, match=f"The adapter Defective fails .*{message_pattern}"):
        check_adapter(toy_model.model, toy_model.processor)


def test_check_adapter_rejects_in_place_blocks(toy_model, monkeypatch):
    monkeypatch.setattr(Block, "forward", lambda self, hidden_states: hidden_states.add_(1))
    with pytest.raises(ModelError, match="block 1 modifies its input in place"):
        check_adapter(toy_model.model, toy_model.processor)
