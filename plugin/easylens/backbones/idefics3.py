"""The adapter for Idefics3 and SmolVLM. The whole image follows its tiles."""

from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any, override

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from transformers.image_utils import SizeDict

from easylens.backbones.base import TransformersBackbone, View, stacked_views


class Idefics3(TransformersBackbone):
    model_types = ("idefics3", "smolvlm")
    blocks_path = "model.vision_model.encoder.layers"
    stem_path = "model.vision_model.embeddings"
    pixel_settings = ("image_mean", "image_std", "do_normalize", "max_image_size")

    @override
    def views(self, inputs: Mapping[str, Any]) -> list[View]:
        pixels = inputs["pixel_values"].flatten(0, -4)  # [views, channels, height, width]
        # The model drops the all-zero images that pad a batch.
        view_count = 1 if len(pixels) == 1 else int(pixels.flatten(1).any(1).sum())
        return self.build_views(view_count, pixels.shape[-1])

    def build_views(self, view_count: int, image_size: int | None = None) -> list[View]:
        """Return the views of square images of `image_size` pixels a side, by default the config's size."""
        vision_config = self.config.vision_config
        grid_size = (image_size or vision_config.image_size) // vision_config.patch_size
        token_grid_size = grid_size // self.config.scale_factor
        return stacked_views(view_count, (grid_size, grid_size), (token_grid_size, token_grid_size))

    @cached_property
    def _global_image_token_ids(self) -> list[int]:
        return self.encode("<global-img>")

    @override
    def is_whole(self, texts: Sequence[Sequence[int]]) -> bool:
        marker_ids = self._global_image_token_ids
        return list(texts[-1][-len(marker_ids) :]) == marker_ids

    @override
    def prepare(self, image: Image.Image) -> dict[str, Tensor]:
        image_processor = self.processor.image_processor
        if image_processor.backend == "pil":
            return {"pixel_values": super().prepare(image)["pixel_values"][:, -1:].clone()}

        # Repeat the processor's resizes without the tiles, in channels-last layout, which torch resizes fastest.
        pixels = torch.from_numpy(np.array(image.convert("RGB")))[None].permute(0, 3, 1, 2)
        image_size = image_processor.max_image_size["longest_edge"]
        resample = image_processor.resample
        if image_processor.do_resize:
            pixels = image_processor.resize(pixels, SizeDict(**dict(image_processor.size)), resample=resample)
        if image_processor.do_image_splitting:
            pixels = image_processor.resize_for_vision_encoder(pixels, image_size, resample=resample)
        pixels = image_processor.resize(pixels, SizeDict(height=image_size, width=image_size), resample=resample)
        pixel_values = image_processor.rescale_and_normalize(
            pixels.contiguous(),
            image_processor.do_rescale,
            image_processor.rescale_factor,
            image_processor.do_normalize,
            image_processor.image_mean,
            image_processor.image_std,
        )
        return {"pixel_values": pixel_values[None]}
