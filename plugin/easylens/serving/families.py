"""The model families that can be served: the paths of their modules in vLLM, and how vLLM batches their images."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from itertools import accumulate
from typing import TYPE_CHECKING, Any

from easylens.errors import ModelError

if TYPE_CHECKING:
    from easylens.backbones import View

EncoderInputs = Mapping[str, Any]  # the arguments of `embed_multimodal`


def _select_last_tiles(backbone: Any, inputs: EncoderInputs) -> list[View]:
    end_indices = list(accumulate(inputs["num_patches"].tolist()))
    views = backbone.build_views(end_indices[-1])
    return [views[end_index - 1] for end_index in end_indices]


def _select_first_tiles(backbone: Any, inputs: EncoderInputs) -> list[View]:
    *start_indices, tile_count = accumulate(inputs["num_patches"].tolist(), initial=0)
    views = backbone.build_views(tile_count)
    return [views[start_index] for start_index in start_indices]


def _select_all_views(backbone: Any, inputs: EncoderInputs) -> list[View]:
    return list(backbone.views(inputs))


def _select_padded_views(backbone: Any, inputs: EncoderInputs) -> list[View]:
    (position_ids,) = inputs["pixel_position_ids"]
    return list(backbone.build_views(position_ids[None]))


@dataclass(frozen=True)
class Family:
    """One model family's layout in vLLM."""

    architecture: str  # the name of vLLM's own class
    blocks_path: str  # the attribute path from the model to its vision blocks
    select_whole_views: Callable[[Any, EncoderInputs], list[View]]  # (backbone, inputs) -> each image's whole view
    # (backbone, model) -> the mergers by block index, as `observe_blocks` takes them
    get_deepstack_mergers: Callable[[Any, Any], Mapping[int, Any]] = lambda backbone, model: {}
    # False if vLLM splits a batch by the free memory, which would run the blocks several times in one vision pass.
    batches_images: bool = True

    @property
    def lens_architecture(self) -> str:
        """The name of the lens's class. vLLM only logs a plugin's errors, so a shared name would fall back silently."""
        return f"EasyLens{self.architecture}"

    @property
    def vision_encoder_pattern(self) -> str:
        """The glob that matches the vision encoder's layers in a quantization config's `ignore` list."""
        encoder_name = self.blocks_path.removeprefix("model.").partition(".")[0]
        return f"*{encoder_name}.*"


_IDEFICS = Family("Idefics3ForConditionalGeneration", "model.vision_model.encoder.layers", _select_last_tiles)
FAMILIES = {
    "idefics3": _IDEFICS,
    "smolvlm": replace(_IDEFICS, architecture="SmolVLMForConditionalGeneration"),
    "gemma3": Family("Gemma3ForConditionalGeneration", "vision_tower.vision_model.encoder.layers", _select_first_tiles),
    "gemma4": Family(
        "Gemma4ForConditionalGeneration", "vision_tower.encoder.layers", _select_padded_views, batches_images=False
    ),
    "llava": Family("LlavaForConditionalGeneration", "vision_tower.vision_model.encoder.layers", _select_all_views),
    "qwen2_5_vl": Family("Qwen2_5_VLForConditionalGeneration", "visual.blocks", _select_all_views),
    "qwen3_vl": Family(
        "Qwen3VLForConditionalGeneration",
        "visual.blocks",
        _select_all_views,
        lambda backbone, model: backbone.get_deepstack_mergers(model.visual),
    ),
}
_VISION_WEIGHT_NAME = re.compile(
    r"(?:^|\.)(?:vision_model|vision_tower|visual)\."
    r"(?:(?:encoder\.layers|blocks)\.(?P<block>.+)|(?:embeddings|patch_embed|patch_embedder)\.(?P<stem>.+))"
)


def get_family(model_type: str) -> Family:
    """Return the family of a transformers `model_type`. Raise `ModelError` if it can't be served."""
    if model_type not in FAMILIES:
        raise ModelError(f"Models of type {model_type!r} can't be served. Supported types: {', '.join(FAMILIES)}.")
    return FAMILIES[model_type]


def get_fingerprint_name(checkpoint_name: str) -> str | None:
    """Return a checkpoint weight's name in a bank's fingerprint, or None if it is outside the vision encoder."""
    match = _VISION_WEIGHT_NAME.search(checkpoint_name)
    return match and (match["block"] or f"stem.{match['stem']}")
