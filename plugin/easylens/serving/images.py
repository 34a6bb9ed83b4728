"""The description of a prompt's images that the API process sends to the worker."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from easylens.backbones.image_metadata import read_image_metadata


class PromptImage(NamedTuple):
    """One image of a prompt. It crosses the socket as a JSON list, in the order of these fields."""

    hash: str  # vLLM's content hash
    preceding_token_ids: Sequence[int] = ()  # the text between the previous image and this one
    window: str | None = None  # as recorded in the image's metadata
    size: tuple[int, int] | None = None  # width, height
    grid: tuple[int, int] | None = None  # patch rows and columns, in a family whose grid depends on the image


def describe_prompt_images(media: Any, processed_prompt: Mapping[str, Any]) -> list[PromptImage]:
    """Return a `PromptImage` for each image of a prompt.

    Args:
        media: The prompt's image or images, as vLLM decoded them.
        processed_prompt: The output of vLLM's multimodal processor for the prompt.
    """
    decoded_images = media if isinstance(media, list) else [media]
    hashes = processed_prompt["mm_hashes"]["image"]
    items = processed_prompt["mm_kwargs"]["image"]
    placeholders = processed_prompt["mm_placeholders"]["image"]
    prompt_images, text_start = [], placeholders[0].offset
    for image, image_hash, item, placeholder in zip(decoded_images, hashes, items, placeholders, strict=True):
        metadata = read_image_metadata(getattr(image, "media", image))
        grid = _read_grid(item)
        preceding_token_ids = processed_prompt["prompt_token_ids"][text_start : placeholder.offset]
        prompt_images.append(PromptImage(image_hash, preceding_token_ids, metadata.window, metadata.size, grid))
        text_start = placeholder.offset + placeholder.length
    return prompt_images


def _read_grid(item: Mapping[str, Any]) -> tuple[int, int] | None:
    """Return the patch rows and columns of one processed image, or None in a family with a fixed grid."""
    if "image_grid_thw" in item:
        _, row_count, column_count = item["image_grid_thw"].data.tolist()
    elif "pixel_position_ids" in item:
        column_count, row_count = (item["pixel_position_ids"].data.amax(0) + 1).tolist()
    else:
        return None
    return row_count, column_count
