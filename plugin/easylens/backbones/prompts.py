"""Parsing of a batch's prompts: which views are whole images, and the prompt and chat turn of each."""

from collections import Counter
from collections.abc import Sequence
from itertools import accumulate
from typing import NamedTuple

from torch import Tensor

from easylens.backbones.base import Backbone, View
from easylens.errors import ModelError


class WholeImage(NamedTuple):
    """A view that covers a whole image rather than a tile."""

    prompt_index: int  # the row of the batch
    view: View
    turn_size: int  # the number of whole images in the same chat turn, including this one


class _PromptView(NamedTuple):
    preceding_ids: list[int]  # the token ids since the previous view, or since the start of the prompt
    view: View


def compute_turn_sizes(backbone: Backbone, preceding_ids: Sequence[Sequence[int]]) -> list[int]:
    """Return, for each image of a prompt, the number of images in its chat turn.

    Counting per turn keeps an image's threshold constant when later turns add images.

    Args:
        backbone: The model's adapter.
        preceding_ids: For each image, the token ids between the previous image and this one.
    """
    starts_turn = (index > 0 and backbone.holds_reply(token_ids) for index, token_ids in enumerate(preceding_ids))
    turn_indices = list(accumulate(map(int, starts_turn)))
    image_counts = Counter(turn_indices)
    return [image_counts[turn_index] for turn_index in turn_indices]


def find_whole_images(backbone: Backbone, views: Sequence[View], input_ids: Tensor | None) -> list[WholeImage]:
    """Return the `views` that are whole images, in order. `input_ids` is [prompts, tokens]."""
    if len(views) == 1 or all(view.prompt is not None for view in views):
        image_counts = Counter(view.prompt for view in views)
        return [WholeImage(view.prompt or 0, view, image_counts[view.prompt]) for view in views]
    whole_images = [
        whole_image
        for prompt_index, prompt_views in _group_views_by_prompt(backbone, views, input_ids).items()
        for whole_image in _find_prompt_images(backbone, prompt_index, prompt_views)
    ]
    if not whole_images:
        raise ModelError(f"The lens never ran: the prompt marks none of its {len(views)} views as a whole image.")
    return whole_images


def _find_prompt_images(backbone: Backbone, prompt_index: int, prompt_views: Sequence[_PromptView]) -> list[WholeImage]:
    """Return the whole images among the views of one prompt."""
    ids_by_view = [prompt_view.preceding_ids for prompt_view in prompt_views]
    whole_views: list[View] = []
    ids_by_image: list[list[int]] = []
    pending_ids: list[int] = []  # the token ids since the previous whole image
    for index, (preceding_ids, view) in enumerate(prompt_views):
        pending_ids.extend(preceding_ids)
        if backbone.is_whole(ids_by_view[: index + 1]):
            whole_views.append(view)
            ids_by_image.append(pending_ids)
            pending_ids = []
    turn_sizes = compute_turn_sizes(backbone, ids_by_image)
    return [WholeImage(prompt_index, view, turn_size) for view, turn_size in zip(whole_views, turn_sizes, strict=True)]


def _group_views_by_prompt(
    backbone: Backbone, views: Sequence[View], input_ids: Tensor | None
) -> dict[int, list[_PromptView]]:
    """Return the views of each prompt, by prompt index."""
    if input_ids is None:
        raise ModelError(
            f"The lens needs input_ids to assign {len(views)} views to prompts, and to distinguish images from tiles."
        )
    input_ids = input_ids.cpu()
    expected_token_count = views[-1].tokens.stop
    image_token_positions = (input_ids == backbone.image_token_id).nonzero().tolist()  # [prompt index, position]
    if len(input_ids) == 1:  # a chat's earlier images may already be in the KV cache
        image_token_positions = image_token_positions[-expected_token_count:]
    if len(image_token_positions) != expected_token_count:
        raise ModelError(
            f"The prompt's image tokens don't match its images: expected {expected_token_count} in input_ids, got "
            f"{len(image_token_positions)}. Use the model's own processor."
        )

    views_by_prompt: dict[int, list[_PromptView]] = {}
    first_token = 0
    for view in views:
        prompt_index, view_start = image_token_positions[first_token]
        text_start = image_token_positions[first_token - 1][1] + 1 if prompt_index in views_by_prompt else 0
        preceding_ids = input_ids[prompt_index, text_start:view_start].tolist()
        views_by_prompt.setdefault(prompt_index, []).append(_PromptView(preceding_ids, view))
        first_token = view.tokens.stop
    return views_by_prompt
