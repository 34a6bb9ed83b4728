"""A stub vision encoder that costs almost nothing but outputs full-size tokens, and synthetic cases for it.

It fills a full-size bank in seconds, and isolates the indexer's own time and memory.
"""

from collections.abc import Mapping
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn
from torch.nn import functional
from torchvision.transforms.v2.functional import pil_to_tensor

from easylens.backbones import Backbone, View, register, stacked_views
from easylens.loading import LoadedModel
from easylens_indexer.cases import Case, read_cases

IMAGE_SIZE = 256  # pixels


class IdentityBlock(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.gain = nn.Parameter(torch.ones(1))

    def forward(self, tokens: Tensor) -> Tensor:
        return tokens


class StubVisionEncoder(nn.Module):
    def __init__(self, grid_size: int, width: int, depth: int) -> None:
        super().__init__()
        torch.manual_seed(0)
        vision = SimpleNamespace(num_hidden_layers=depth)
        self.config = SimpleNamespace(model_type="stub", grid_size=grid_size, vision_config=vision)
        self.embedding, self.blocks = nn.Linear(64, width), nn.ModuleList(IdentityBlock() for _ in range(depth))

    def features(self, pixels: Tensor) -> Tensor:
        patches = functional.unfold(functional.interpolate(pixels, 8 * self.config.grid_size), 8, stride=8)
        tokens = self.embedding(patches.mT).tanh_().bfloat16()
        for block in self.blocks:
            tokens = block(tokens)
        return tokens  # type: ignore[no-any-return]


@register
class StubBackbone(Backbone):
    model_types = ("stub",)
    blocks_path = "blocks"
    features_path = "features"

    def views(self, inputs: Mapping[str, Any]) -> list[View]:
        grid = (self.config.grid_size,) * 2
        return stacked_views(len(inputs["pixels"]), grid, grid)

    def prepare(self, image: Image.Image) -> dict[str, Tensor]:
        return {"pixels": pil_to_tensor(image)[None, :1] / 32 - 3}

    def preprocessing(self) -> dict[str, Any]:
        return {}


def build_stub_model(grid_size: int, width: int, depth: int) -> LoadedModel:
    return LoadedModel("stub", StubVisionEncoder(grid_size, width, depth), None)


def generate_image(seed: int) -> tuple[Image.Image, np.ndarray]:
    rng = np.random.default_rng(seed)
    x, y = rng.integers(16, IMAGE_SIZE - 16, 2)
    mask = np.hypot(*np.ogrid[-y : IMAGE_SIZE - y, -x : IMAGE_SIZE - x]) < rng.uniform(2, 5)
    return Image.fromarray(rng.integers(40, 140, mask.shape, np.uint8) + mask * np.uint8(60)), mask


def write_synthetic_cases(directory: Path, case_count: int) -> list[Case]:
    """Write and read cases with two images per patient, as in a set of nodule slices."""
    directory.mkdir(parents=True, exist_ok=True)
    for seed in range(case_count):
        if not (directory / f"{seed}-mask.png").exists():
            image, mask = generate_image(seed)
            image.save(directory / f"{seed}.png", compress_level=0)
            Image.fromarray(mask).save(directory / f"{seed}-mask.png")
    rows = [f"{seed}.png,{seed}-mask.png,{seed // 2},lung nodule\n" for seed in range(case_count)]
    (directory / "cases.csv").write_text("".join(["image,mask,patient,finding\n", *rows]))
    return read_cases(directory / "cases.csv")
