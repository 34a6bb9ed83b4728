"""The adapter for Gemma 3 and MedGemma. With pan and scan, the whole image precedes its crops."""

from collections.abc import Mapping, Sequence
from math import isqrt
from typing import Any, override

import torch
from PIL import Image
from torch import Tensor

from easylens.backbones.base import TransformersBackbone, View, stacked_views

FIRST_CROP_PREFIX = "and here are some crops to help you see better"  # inserted by the processor


class Gemma3(TransformersBackbone):
    model_types = ("gemma3",)
    blocks_path = "model.vision_tower.encoder.layers"
    stem_path = "model.vision_tower.embeddings"
    dtypes = (torch.float32, torch.bfloat16)  # the language model overflows in float16

    @override
    def views(self, inputs: Mapping[str, Any]) -> list[View]:
        return self.build_views(len(inputs["pixel_values"]))

    def build_views(self, view_count: int) -> list[View]:
        grid_size = self.config.vision_config.image_size // self.config.vision_config.patch_size
        token_grid_size = isqrt(self.config.mm_tokens_per_image)
        return stacked_views(view_count, (grid_size, grid_size), (token_grid_size, token_grid_size))

    @override
    def is_whole(self, texts: Sequence[Sequence[int]]) -> bool:
        tokenizer = self.processor.tokenizer
        crop_separator = f"{tokenizer.eoi_token}\n\n \n\n{tokenizer.boi_token}"
        # A view is a crop if only crop separators lie between it and `FIRST_CROP_PREFIX`.
        for token_ids in reversed(texts[1:]):
            text = tokenizer.decode(token_ids)
            if text != crop_separator:
                inner_text = text.removeprefix(tokenizer.eoi_token).removesuffix(tokenizer.boi_token).strip()
                return inner_text != FIRST_CROP_PREFIX
        return True

    @override
    def prepare(self, image: Image.Image) -> dict[str, Tensor]:
        inputs = self.processor.image_processor(images=[image], do_pan_and_scan=False, return_tensors="pt")
        return {"pixel_values": inputs["pixel_values"]}
