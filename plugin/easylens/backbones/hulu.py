"""The adapter for Hulu-Med as `AutoModelForCausalLM` loads it: one packed sequence, with a grid per image size."""

from collections.abc import Mapping
from typing import Any, override

from PIL import Image
from torch import Tensor

from easylens.backbones.base import Backbone, View, packed_views
from easylens.errors import ModelError


class HuluMed(Backbone):
    model_types = ("hulumed_qwen2", "hulumed_qwen3")
    auto_class = "AutoModelForCausalLM"
    blocks_path = "model.vision_encoder.encoder.layers"
    stem_path = "model.vision_encoder.embeddings"
    features_path = "encode_images"
    pixel_settings = ("image_mean", "image_std", "do_normalize", "patch_size")
    reply_mark = "<|im_start|>assistant"

    @override
    def views(self, inputs: Mapping[str, Any]) -> list[View]:
        grids = []
        for frame_count, row_count, column_count in inputs["grid_sizes"].tolist():
            if frame_count > 1:  # the model may drop tokens of such input, including those of a cue
                raise ModelError(
                    f"The lens can't edit Hulu-Med's video or 3-D input, and grid_sizes has {frame_count} frames. "
                    "Pass the slices as images."
                )
            grids.append((row_count, column_count))
        return packed_views(grids, inputs["merge_sizes"].tolist())

    @override
    def prepare(self, image: Image.Image) -> dict[str, Tensor]:
        return dict(self.processor.image_processor(images=[image], merge_size=1, return_tensors="pt"))

    @property
    @override
    def image_token_id(self) -> int:
        return int(self.config.image_token_index)

    @override
    def depth(self) -> int:
        return int(self.config.vision_encoder_config.num_hidden_layers)
