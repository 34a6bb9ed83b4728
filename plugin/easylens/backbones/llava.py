"""The adapter for LLaVA with a CLIP encoder, such as LLaVA-Med: a class token, then a center crop or padded square."""

from collections.abc import Mapping
from typing import Any, override

from transformers import AutoConfig, LlavaProcessor

from easylens.backbones.base import TransformersBackbone, View, stacked_views
from easylens.errors import ModelError
from easylens.results.image_scan import Box


def complete_processor(processor: Any, config: Any = None) -> None:
    """Set the attributes that an older LLaVA processor, such as LLaVA-Med's, needs to count an image's tokens.

    Args:
        processor: Any processor. It is modified only if it is a `LlavaProcessor` without a `patch_size`.
        config: The model's config. By default, it is loaded from the processor's checkpoint.
    """
    if isinstance(processor, LlavaProcessor) and processor.patch_size is None:
        config = config or AutoConfig.from_pretrained(processor.tokenizer.name_or_path)
        processor.vision_feature_select_strategy = config.vision_feature_select_strategy
        processor.num_additional_image_tokens = 1  # CLIP's class token
        processor.patch_size = config.vision_config.patch_size


class Llava(TransformersBackbone):
    model_types = ("llava",)
    blocks_path = "model.vision_tower.encoder.layers"
    stem_path = "model.vision_tower.embeddings"
    pixel_settings = (*TransformersBackbone.pixel_settings, "do_center_crop", "crop_size", "do_pad")

    def __init__(self, config: Any, processor: Any) -> None:
        encoder_type = config.vision_config.model_type
        if encoder_type != "clip_vision_model":
            raise ModelError(
                f"LLaVA is supported only with a CLIP vision encoder, got vision_config.model_type={encoder_type!r}."
            )
        super().__init__(config, processor)
        complete_processor(processor, config)

    @override
    def views(self, inputs: Mapping[str, Any]) -> list[View]:
        return self.build_views(len(inputs["pixel_values"]))

    def build_views(self, view_count: int) -> list[View]:
        grid_size = self.config.vision_config.image_size // self.config.vision_config.patch_size
        grid = (grid_size, grid_size)
        projects_class_token = self.config.vision_feature_select_strategy == "full"
        return stacked_views(view_count, grid, grid, skip=1, skip_tokens=int(projects_class_token))

    @override
    def depth(self) -> int:
        """Return the index of the lowest hidden state that the projector reads. State 0 is the input of block 0."""
        feature_layer = self.config.vision_feature_layer
        state_indices = [feature_layer] if isinstance(feature_layer, int) else feature_layer
        state_count = super().depth() + 1
        return int(min(index % state_count for index in state_indices))

    @override
    def frame(self, size: tuple[int, int]) -> Box:
        image_processor = self.processor.image_processor
        pads_to_square = image_processor.do_pad and hasattr(image_processor, "pad_to_square")
        padded_size = (max(size), max(size)) if pads_to_square else size
        if shortest_edge := image_processor.size.get("shortest_edge"):
            resized_size = [length * shortest_edge // min(padded_size) for length in padded_size]
        else:
            resized_size = [image_processor.size["width"], image_processor.size["height"]]
        crop_size = self.config.vision_config.image_size

        def compute_interval(axis: int) -> tuple[float, float]:
            """Return the start and the end of the crop along `axis`, as fractions of the source image."""
            fraction_per_pixel = padded_size[axis] / resized_size[axis] / size[axis]
            crop_offset = (resized_size[axis] - crop_size) // 2 * fraction_per_pixel
            padding_offset = (padded_size[axis] - size[axis]) // 2 / size[axis]
            start = crop_offset - padding_offset
            return start, start + crop_size * fraction_per_pixel

        x0, x1 = compute_interval(0)
        y0, y1 = compute_interval(1)
        return (x0, y0, x1, y1)
