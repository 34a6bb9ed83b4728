"""The adapters for Qwen2.5-VL (Lingshu) and Qwen3-VL: one packed sequence of 2x2 patch groups, with dynamic grids."""

from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any, override

import torch
from PIL import Image
from torch import Tensor, nn
from transformers.vision_utils import get_vision_window_index

from easylens.backbones.base import TransformersBackbone, View, packed_views
from easylens.backbones.hooks import BlockObserver, observe_blocks
from easylens.results.image_scan import Grid


class _Qwen(TransformersBackbone):
    blocks_path = "model.visual.blocks"
    stem_path = "model.visual.patch_embed"
    pixel_settings = ("image_mean", "image_std", "do_normalize", "patch_size", "merge_size")

    @override
    def views(self, inputs: Mapping[str, Any]) -> list[View]:
        return self.build_views(inputs["image_grid_thw"].tolist())

    def build_views(self, grid_thw: Sequence[Sequence[int]]) -> list[View]:
        """Return the views of images whose (frames, rows, columns) of patches are in `grid_thw`."""
        grids = [(row_count, column_count) for _, row_count, column_count in grid_thw]
        merge_sizes = [self.config.vision_config.spatial_merge_size] * len(grids)
        return packed_views(grids, merge_sizes, self._compute_group_orders(grids))

    def _compute_group_orders(self, grids: Sequence[Grid]) -> list[Tensor] | None:
        """Return the sequence position of each image's patch groups, or None for row-major order."""
        return None

    @override
    def prepare(self, image: Image.Image) -> dict[str, Tensor]:
        return dict(self.processor.image_processor(images=[image], return_tensors="pt"))

    @override
    def depth(self) -> int:
        return int(self.config.vision_config.depth)

    @override
    def trim(self, config: Any, blocks: int) -> None:
        super().trim(config, blocks)
        config.vision_config.depth = blocks


class Qwen25(_Qwen):
    """Qwen2.5-VL, which sorts the patch groups by attention window."""

    model_types = ("qwen2_5_vl",)

    @override
    def _compute_group_orders(self, grids: Sequence[Grid]) -> list[Tensor]:
        config = self.config.vision_config
        group_orders = []
        for grid in grids:
            window_index = get_vision_window_index(
                torch.tensor([[1, *grid]]), config.spatial_merge_size, config.window_size, config.patch_size
            )[0]
            group_orders.append(window_index.argsort())
        return group_orders


class Qwen3(_Qwen):
    """Qwen3-VL, which also projects some intermediate blocks into the language model's first layers (DeepStack)."""

    model_types = ("qwen3_vl",)

    def get_deepstack_mergers(self, vision_encoder: Any) -> dict[int, nn.Module]:
        """Return the modules that project intermediate blocks, by block index."""
        return dict(zip(vision_encoder.deepstack_visual_indexes, vision_encoder.deepstack_merger_list, strict=True))

    @override
    def watched(self, model: Any, watcher: BlockObserver) -> AbstractContextManager[None]:
        return observe_blocks(self.blocks(model), watcher, self.get_deepstack_mergers(model.model.visual))

    @override
    def side_inputs(self, output: Any) -> list[list[Tensor]]:
        return [list(level) for level in output.deepstack_features]

    @override
    def trim(self, config: Any, blocks: int) -> None:
        super().trim(config, blocks)
        config.vision_config.deepstack_visual_indexes = []
