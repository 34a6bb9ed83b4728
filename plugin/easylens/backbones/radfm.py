"""The adapter for RadFM.

RadFM has no config or processor, so `self.config` is the model itself. Its resampler's tokens form no grid, so the
token rewrite applies and the cue does not.
"""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any, override

import torch
from PIL import Image
from torch import Tensor
from torchvision.transforms.v2.functional import pil_to_tensor

from easylens.backbones.base import Backbone, View, stacked_views
from easylens.backbones.hooks import BlockObserver, Forward, observe_blocks, run_observed_block, wrap_method
from easylens.errors import ModelError

IMAGE_SIZE = 512  # pixels
FRAME_COUNT = 4  # a 2-D image is repeated to the depth of one patch


class RadFM(Backbone):
    model_types = ("radfm", "MultiLLaMAForCausalLM")
    blocks_path = "embedding_layer.vision_encoder.transformer.layers"
    stem_path = "embedding_layer.vision_encoder.to_patch_embedding"
    features_path = "embedding_layer.forward"

    @override
    def views(self, inputs: Mapping[str, Any]) -> list[View]:
        prompt_count, images_per_prompt, _, height, width, frame_count = inputs["vision_x"].shape
        if frame_count != FRAME_COUNT:
            raise ModelError(
                f"The lens can't edit RadFM's 3-D input, and vision_x has depth {frame_count}. Pass each slice as an "
                f"image of depth {FRAME_COUNT}."
            )
        patch_size = self.config.embedding_layer.patch_size
        views = stacked_views(prompt_count * images_per_prompt, (height // patch_size, width // patch_size), (0, 0))
        return [replace(view, prompt=index // images_per_prompt) for index, view in enumerate(views)]

    @override
    def prepare(self, image: Image.Image) -> dict[str, Tensor]:
        resized_image = image.convert("RGB").resize((IMAGE_SIZE, IMAGE_SIZE), Image.Resampling.BICUBIC)
        pixels = pil_to_tensor(resized_image) / 255
        volume = pixels[None, None, ..., None].repeat(1, 1, 1, 1, 1, FRAME_COUNT)  # [1, 1, 3, height, width, frames]
        return {"text_input": torch.zeros(1, 1, dtype=torch.long), "vision_x": volume}

    @override
    def projected(self, output: Any) -> list[Tensor]:
        return []

    @contextmanager
    @override
    def watched(self, model: Any, watcher: BlockObserver) -> Iterator[None]:
        """Replace the transformer's loop, because a block is a pair of modules whose residuals that loop adds."""
        transformer = model.embedding_layer.vision_encoder.transformer
        run_transformer = partial(_run_observed_blocks, transformer.layers)
        with wrap_method(transformer, "forward", run_transformer), observe_blocks([], watcher):
            yield

    @override
    def depth(self) -> int:
        return len(self.blocks(self.config))

    @override
    def preprocessing(self) -> dict[str, Any]:
        return {"size": IMAGE_SIZE}


def _run_observed_blocks(blocks: Any, _original_forward: Forward, hidden_states: Tensor) -> Tensor:
    for index, block in enumerate(blocks):
        hidden_states = run_observed_block(index, partial(_run_residual_block, block), hidden_states)
    return hidden_states


def _run_residual_block(sublayers: Any, hidden_states: Tensor) -> Tensor:
    for sublayer in sublayers:
        hidden_states = hidden_states + sublayer(hidden_states)
    return hidden_states
