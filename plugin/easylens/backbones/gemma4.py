"""The adapter for Gemma 4 and MedGemma 2: each image has its own grid, and is padded to a common number of patches."""

from collections.abc import Mapping
from math import prod
from typing import Any, override

import torch
from PIL import Image
from torch import Tensor

from easylens.backbones.base import TransformersBackbone, View


class Gemma4(TransformersBackbone):
    model_types = ("gemma4",)
    blocks_path = "model.vision_tower.encoder.layers"
    stem_path = "model.vision_tower.patch_embedder"
    pixel_settings = ("image_mean", "image_std", "do_normalize", "patch_size", "pooling_kernel_size", "max_soft_tokens")
    dtypes = (torch.float32, torch.bfloat16)  # trained in bfloat16, whose range float16 lacks

    @override
    def views(self, inputs: Mapping[str, Any]) -> list[View]:
        return self.build_views(inputs["image_position_ids"])

    def build_views(self, position_ids: Tensor) -> list[View]:
        """Return the views of a batch, given [images, padded patches, 2]: each patch's (x, y), or -1 for padding."""
        pooling_size = self.config.vision_config.pooling_kernel_size
        views = []
        token_offset = 0
        for index, (column_count, row_count) in enumerate((position_ids.amax(1) + 1).tolist()):
            patch_offset = index * position_ids.shape[1]
            token_grid = (row_count // pooling_size, column_count // pooling_size)
            patch_rows = slice(patch_offset, patch_offset + row_count * column_count)
            token_rows = slice(token_offset, token_offset + prod(token_grid))  # the pooler drops the padding
            views.append(View((row_count, column_count), patch_rows, token_grid, token_rows))
            token_offset = token_rows.stop
        return views

    @override
    def prepare(self, image: Image.Image) -> dict[str, Tensor]:
        inputs = self.processor.image_processor(images=[image], return_tensors="pt")
        return {name: inputs[name] for name in ("pixel_values", "image_position_ids")}

    @override
    def trim(self, config: Any, blocks: int) -> None:
        config.audio_config = None
        config.text_config.per_layer_config = None
        config.text_config.num_kv_shared_layers = 0
        config.text_config.hidden_size_per_layer_input = 0  # omits the per-layer embedding table
        super().trim(config, blocks)
