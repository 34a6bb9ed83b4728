"""The two model sizes that the benchmarks run at, and full-size banks for them."""

from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import nibabel
import numpy as np
import torch
import transformers

from benchmarks.stub_model import build_stub_model, write_synthetic_cases
from easylens.backbones.fingerprint import compute_fingerprint
from easylens.bank.bank import Bank
from easylens.bank.schema import Method
from easylens.loading import LoadedModel, ModelSource
from easylens_cli.phantoms import generate_phantom_slice
from easylens_indexer.building import index
from easylens_indexer.detection.image.model_selection import list_layer_choices
from easylens_indexer.options import IndexOptions
from easylens_indexer.versions.publish import publish_version

SMOLVLM_NAME = "HuggingFaceTB/SmolVLM-256M-Instruct"
BANK_CASE_COUNT = 700


@dataclass
class ModelConfig:
    """A model size: its patch grid, token width and block count."""

    name: str
    grid_size: int
    width: int
    depth: int
    round_count: int  # of a timed forward pass
    directory: Path

    @cached_property
    def source(self) -> ModelSource:
        smolvlm = ModelSource(SMOLVLM_NAME)
        return smolvlm if self.name == "smolvlm" else _build_random_medgemma(smolvlm)

    @cached_property
    def model(self) -> Any:
        return self.source.load()

    def build_index_options(self, method: Method) -> IndexOptions:
        layers = list_layer_choices(self.depth, 0)[0] if method == "contrast" else None
        return IndexOptions(method=method, score_layers=layers, sample=64)

    def build_bank(self, method: Method) -> Path:
        """Return a bank indexed with the stub model. Lookup time depends on the number of points, not their values."""
        if not (location := self.directory / f"{self.name}-{method}").exists():
            cases, stub_model = (
                write_synthetic_cases(self.directory / "cases", BANK_CASE_COUNT),
                build_stub_model(self.grid_size, self.width, self.depth),
            )
            index(location, cases, stub_model, options=self.build_index_options(method))
        return location

    def write_series(self, slice_count: int) -> Path:
        """Return the path of a CT volume of `slice_count` 512x512 phantom slices."""
        if not (path := self.directory / f"series-{slice_count}.nii").exists():
            slices = np.stack(
                [np.asarray(generate_phantom_slice(seed).image.resize((512, 512))) for seed in range(slice_count)]
            )
            nibabel.save(nibabel.Nifti1Image((slices.T * 5.5 - 1000).astype(np.int16), np.diag([-1, -1, 2, 1])), path)
        return path

    def build_forced_bank(self, flagged: bool) -> Path:
        """Return the contrast bank with this model's fingerprint, and a threshold that flags every image or none."""
        with Bank.open(self.build_bank("contrast")) as bank:
            content, backbone = bank.open_snapshot(1).read_content(), self.source.backbone
            recipe = content.description.recipe
            recipe_overrides = {
                "model": self.source.name,
                "family": backbone.model_types[0],
                "fingerprint": compute_fingerprint(self.model, backbone, max(recipe.score_layers)),
                "preprocessing": backbone.preprocessing(),
            }
            detector = content.arrays["detector_0"]
            detector["gate_scores"] += -1e4 if flagged else 1e4
            detector["familiar"][:], detector["familiar_scale"][:] = 0, np.inf
            description = content.description.model_copy(update={"recipe": recipe.model_copy(update=recipe_overrides)})
            publish_version(bank, "force", lambda base, state: replace(content, description=description))
        return self.build_bank("contrast")


def build_model_configs(directory: Path) -> dict[str, ModelConfig]:
    configs = ModelConfig("smolvlm", 32, 768, 12, 96, directory), ModelConfig("medgemma", 64, 1152, 27, 3, directory)
    return {config.name: config for config in configs}


def _build_random_medgemma(smolvlm: ModelSource) -> LoadedModel:
    """Return a model with MedGemma 4B's shapes, random weights and SmolVLM's tokenizer."""
    special_tokens = {
        "boi_token": "<start_of_image>",
        "eoi_token": "<end_of_image>",
        "image_token": "<image_soft_token>",
    }
    tokenizer = transformers.TokenizersBackend(
        tokenizer_object=smolvlm.backbone.processor.tokenizer.backend_tokenizer, extra_special_tokens=special_tokens
    )
    image_processor = transformers.Gemma3ImageProcessor(size={"height": 896, "width": 896})
    template = "<start_of_image>{{ messages[0]['content'][-1]['text'] }}"
    processor = transformers.Gemma3Processor(image_processor, tokenizer, chat_template=template, image_seq_length=256)
    vision_settings = {
        "hidden_size": 1152,
        "intermediate_size": 4304,
        "num_hidden_layers": 27,
        "num_attention_heads": 16,
    }
    text_settings = {"hidden_size": 2560, "intermediate_size": 10240, "num_hidden_layers": 34, "vocab_size": 262208}
    config = transformers.Gemma3Config(
        vision_config=vision_settings | {"image_size": 896, "patch_size": 14, "vision_use_head": False},
        text_config=text_settings | {"num_attention_heads": 8, "num_key_value_heads": 4, "sliding_window": 1024},
        boi_token_index=tokenizer.boi_token_id,
        eoi_token_index=tokenizer.eoi_token_id,
        image_token_index=tokenizer.image_token_id,
    )
    with smolvlm.device, transformers.initialization.no_init_weights():
        model = transformers.AutoModelForImageTextToText.from_config(config, dtype=smolvlm.dtype)
    model.tie_weights()
    noise = 0.02 * torch.randn(
        2**22 + 1, device=smolvlm.device, dtype=smolvlm.dtype
    )  # tiled: drawing 4 billion is slow
    for name, weight in model.named_parameters():
        for chunk in weight.data.view(-1).split(len(noise)):
            chunk.copy_(noise[: len(chunk)] + ("norm" in name and name.endswith("weight")))
    return LoadedModel("random MedGemma", model, processor)
