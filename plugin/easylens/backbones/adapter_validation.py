"""Validation of a `Backbone` adapter against its model. It needs no bank, and works with random weights."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from math import prod
from operator import attrgetter
from typing import Any, NamedTuple

import torch
from PIL import Image
from torch import Tensor

from easylens.backbones.base import Backbone, View
from easylens.backbones.hooks import (
    Forward,
    StopForward,
    bind_arguments,
    flatten_tokens,
    get_hidden_states,
    replace_hidden_states,
    resolve_method_owner,
    wrap_method,
)
from easylens.backbones.prompts import find_whole_images
from easylens.backbones.registry import create_model_backbone
from easylens.errors import ModelError
from easylens.numerics.tensors import overwrite_rows
from easylens.results.image_scan import Box, Grid

type ImageSize = tuple[int, int]  # width and height, in pixels
type PixelBox = tuple[int, int, int, int]  # left, top, right and bottom, in pixels
type PromptBuilder = Callable[[list[Image.Image]], Mapping[str, Any]]

SQUARE_SIZE, WIDE_SIZE, TALL_SIZE = (448, 448), (616, 392), (392, 616)
SPOT_POSITIONS = ((0.3, 0.65), (0.72, 0.35), (0.6, 0.58))  # (x, y) as fractions of the model's frame, clear of padding
SPOT_EXTENT = (0.15, 0.85)  # start and end of a spot, as fractions of its patch
RELATIVE_TOLERANCE = 0.02


@torch.no_grad()
def check_adapter(model: Any, processor: Any, prompt: PromptBuilder | None = None) -> list[str]:
    """Validate the adapter that is registered for `model`, and return a description of each check that passed.

    Args:
        model: The model, in eval mode.
        processor: The model's processor.
        prompt: Builds the arguments of `generate` for one prompt from a list of images. The default applies the
            processor's chat template.

    Raises:
        ModelError: A check failed. The message names the adapter members to review.
    """
    backbone = create_model_backbone(model, processor)
    checks: dict[str, Callable[[], None]] = {
        "the adapter's module paths resolve": lambda: _check_module_paths(model, backbone),
        "a spot maps to its own patch and token": lambda: _check_spatial_layout(model, backbone),
        "blocks can be edited and replayed": lambda: _check_block_replay(model, backbone),
        "a cue can be written, if the tokens form a grid": lambda: _check_cue_writable(model, backbone),
        "a prompt's images match the indexer's": lambda: _check_prompt_images(model, backbone, prompt),
    }
    for description, check in checks.items():
        with _prefix_errors(f"The adapter {type(backbone).__name__} fails the check that {description}"):
            check()
    return list(checks)


@contextmanager
def _prefix_errors(prefix: str) -> Iterator[None]:
    """Re-raise any exception as a `ModelError` whose message starts with `prefix`."""
    try:
        yield
    except Exception as error:
        cause = str(error) if isinstance(error, ModelError) else repr(error)
        raise ModelError(f"{prefix}: {cause}") from error


def _require_condition(condition: Any, message: str) -> None:
    if not condition:
        raise ModelError(message)


class _BypassObserver:
    """Replaces each block's output with its input, so that a token depends only on its own patch.

    Args:
        perturbed_block: The index of a block whose output channels are reversed, if any.
    """

    def __init__(self, perturbed_block: int | None = None) -> None:
        self._perturbed_block = perturbed_block
        self.patch_embeddings = torch.empty(0)  # [rows, width]: the input of block 0

    def after_block(
        self, index: int, forward: Forward, args: tuple[Any, ...], kwargs: dict[str, Any], output: Any
    ) -> Any:
        _require_condition(
            args and isinstance(args[0], Tensor), "a block must take the tokens as its first positional argument."
        )
        block_input = args[0]
        if index == 0:
            self.patch_embeddings = flatten_tokens(block_input).float().clone()
        return replace_hidden_states(output, block_input.flip(-1) if index == self._perturbed_block else block_input)


class _ReplayObserver:
    """Runs each block a second time on the previous block's output, as the token rewrite does."""

    def __init__(self) -> None:
        self._outputs: list[tuple[Tensor, Tensor]] = []  # each block's output, and a copy of it

    def after_block(
        self, index: int, forward: Forward, args: tuple[Any, ...], kwargs: dict[str, Any], output: Any
    ) -> Any:
        _require_condition(index == len(self._outputs), "each block in `blocks_path` must be called once, in order.")
        hidden_states = get_hidden_states(output)
        if self._outputs:
            previous_output, previous_copy = self._outputs[-1]
            _require_condition(
                torch.equal(previous_output, previous_copy), f"block {index} modifies its input in place."
            )
            replayed_states = get_hidden_states(forward(previous_copy, *args[1:], **kwargs))
            _require_condition(
                _are_close(replayed_states, hidden_states),
                f"block {index} is not reproducible from the output of block {index - 1}. Is the model in eval mode?",
            )
        self._outputs.append((hidden_states, hidden_states.clone()))
        return output


class _ProbeResult(NamedTuple):
    """One image encoded with the vision blocks bypassed."""

    view: View
    patches: Tensor  # [patches, encoder width], in row-major order
    tokens: Tensor  # [tokens, language model width], in row-major order; empty if the tokens form no grid


def _are_close(actual: Tensor, expected: Tensor) -> bool:
    if actual.shape != expected.shape:
        return False
    return bool((actual - expected).float().norm() <= RELATIVE_TOLERANCE * expected.float().norm())


def _create_test_image(size: ImageSize, spot_box: PixelBox | None = None) -> Image.Image:
    """Return a uniform image, with a white rectangle at `spot_box` if one is given."""
    image = Image.new("RGB", size, (60, 70, 80))
    if spot_box:
        image.paste((255, 255, 255), spot_box)
    return image


def _probe_image(
    model: Any, backbone: Backbone, image: Image.Image, perturbed_block: int | None = None
) -> _ProbeResult:
    """Encode `image` with the blocks bypassed, and check the row counts of its view."""
    inputs = backbone.prepare(image)
    observer = _BypassObserver(perturbed_block)
    with backbone.watched(model, observer):
        projected = backbone.projected(backbone.features(model, inputs))
    views = backbone.views(inputs)
    _require_condition(len(views) == 1, f"`prepare` must return one view, but `views` found {len(views)}.")
    _require_condition(
        len(observer.patch_embeddings), "the features method never called the first block in `blocks_path`."
    )
    view = views[0]

    patch_rows = torch.arange(len(observer.patch_embeddings))[view.patches]
    distinct_row_count = len(patch_rows.unique())
    _require_condition(
        distinct_row_count == prod(view.grid),
        f"`patches` must be the rows of the {view.grid} grid, got {distinct_row_count} distinct rows.",
    )

    all_tokens = torch.cat([flatten_tokens(part).float() for part in projected]) if projected else torch.empty(0, 1)
    tokens = all_tokens[view.tokens]
    _require_condition(
        len(tokens) == prod(view.token_grid),
        f"`tokens` must be the rows of the {view.token_grid} token grid, got {len(tokens)} rows.",
    )
    return _ProbeResult(view, observer.patch_embeddings[patch_rows], tokens)


def _check_module_paths(model: Any, backbone: Backbone) -> None:
    block_count = len(backbone.blocks(model))
    depth = backbone.depth()
    _require_condition(2 <= depth <= block_count, f"`depth` is {depth}, but must be in [2, {block_count}].")
    attrgetter(backbone.features_path, backbone.stem_path or backbone.blocks_path)(model)
    backbone.preprocessing()


def _check_spatial_layout(model: Any, backbone: Backbone) -> None:
    """Draw a spot inside one patch, and check that this patch and its token change the most."""
    for size in (SQUARE_SIZE, WIDE_SIZE, TALL_SIZE):
        baseline = _probe_image(model, backbone, _create_test_image(size))
        grid, token_grid = baseline.view.grid, baseline.view.token_grid
        for x, y in SPOT_POSITIONS:
            row, column = int(y * grid[0]), int(x * grid[1])
            spot_box = _compute_spot_box(row, column, grid, backbone.frame(size), size)
            result = _probe_image(model, backbone, _create_test_image(size, spot_box))
            center = ((row + 0.5) / grid[0], (column + 0.5) / grid[1])
            patch_difference = result.patches - baseline.patches
            _check_peak_position(patch_difference, grid, center, size, "patch", "`grid`, `patches` and `frame`")
            if len(result.tokens):
                token_difference = result.tokens - baseline.tokens
                _check_peak_position(token_difference, token_grid, center, size, "token", "`token_grid` and `tokens`")


def _compute_spot_box(row: int, column: int, grid: Grid, frame: Box, size: ImageSize) -> PixelBox:
    """Return the source pixels of the inner part of the patch at (`row`, `column`)."""
    x0, y0, x1, y1 = frame
    left, right = (round((x0 + (x1 - x0) * (column + offset) / grid[1]) * size[0]) for offset in SPOT_EXTENT)
    top, bottom = (round((y0 + (y1 - y0) * (row + offset) / grid[0]) * size[1]) for offset in SPOT_EXTENT)
    return left, top, right, bottom


def _check_peak_position(
    difference: Tensor, grid: Grid, center: tuple[float, float], size: ImageSize, cell_name: str, member_names: str
) -> None:
    """Raise if the largest row of `difference` is not the grid cell that contains `center`, a fractional (y, x)."""
    expected_cell = (int(center[0] * grid[0]), int(center[1] * grid[1]))
    actual_cell = divmod(int(difference.norm(dim=1).argmax()), grid[1])
    _require_condition(
        actual_cell == expected_cell,
        f"in a {size[0]}x{size[1]} image, a spot at {cell_name} {expected_cell} appears at {actual_cell}. "
        f"See {member_names}.",
    )


def _check_block_replay(model: Any, backbone: Backbone) -> None:
    image = _create_test_image(WIDE_SIZE, (250, 150, 300, 200))
    with backbone.watched(model, _ReplayObserver()):
        backbone.features(model, backbone.prepare(image))

    last_block = backbone.depth() - 1
    baseline_tokens = _probe_image(model, backbone, image).tokens
    perturbed_tokens = _probe_image(model, backbone, image, last_block).tokens
    _require_condition(
        not len(baseline_tokens) or not torch.equal(baseline_tokens, perturbed_tokens),
        f"the output of block {last_block} doesn't reach the projector. See `depth`.",
    )


def _check_cue_writable(model: Any, backbone: Backbone) -> None:
    inputs = backbone.prepare(_create_test_image(SQUARE_SIZE))
    if backbone.views(inputs)[0].token_grid == (0, 0):
        return
    token_ids = backbone.encode(" nodule")
    _require_condition(token_ids, "`encode` returned no token ids.")
    embedding = backbone.embed(model, torch.tensor(token_ids[:1]))  # [1, width]
    output = backbone.features(model, inputs)
    projected_width, embedding_width = backbone.projected(output)[0].shape[-1], embedding.shape[-1]
    _require_condition(
        projected_width == embedding_width,
        f"`projected` has width {projected_width}, but the language model's embeddings have width {embedding_width}.",
    )

    overwrite_rows(backbone.projected(output), [0], embedding)
    first_token = flatten_tokens(backbone.projected(output)[0])[0]
    _require_condition(
        torch.equal(first_token, embedding[0].to(first_token)),
        "`projected` must return the output's own tensors, not copies.",
    )


def _check_prompt_images(model: Any, backbone: Backbone, build_prompt: PromptBuilder | None) -> None:
    """Check that `generate` passes the vision encoder the same whole images as `prepare` does."""
    images = [
        _create_test_image(SQUARE_SIZE, (200, 220, 240, 260)),
        _create_test_image(WIDE_SIZE, (200, 220, 240, 290)),
    ]
    inputs = dict(build_prompt(images) if build_prompt else _build_chat_inputs(model, backbone, images))
    observer = _BypassObserver()
    views: list[View] = []

    def record_views(compute_features: Forward, /, *args: Any, **kwargs: Any) -> None:
        views.extend(backbone.views(bind_arguments(compute_features, args, kwargs)))
        with backbone.watched(model, observer):
            compute_features(*args, **kwargs)
        raise StopForward

    with wrap_method(*resolve_method_owner(model, backbone.features_path), record_views), suppress(StopForward):
        model.generate(**inputs)
    _require_condition(views, "`generate` never called the method at `features_path`.")

    whole_images = find_whole_images(backbone, views, inputs.get("input_ids"))
    _require_condition(
        len(whole_images) == len(images),
        f"expected {len(images)} whole images, found {len(whole_images)}. See `is_whole`.",
    )
    for image, whole_image in zip(images, whole_images, strict=True):
        prompt_patches = observer.patch_embeddings[whole_image.view.patches]
        _require_condition(
            _are_close(prompt_patches, _probe_image(model, backbone, image).patches),
            "an image in the prompt differs from the output of `prepare`. See `prepare`, `views` and `is_whole`.",
        )


def _build_chat_inputs(model: Any, backbone: Backbone, images: list[Image.Image]) -> dict[str, Any]:
    content = [*({"type": "image", "image": image} for image in images), {"type": "text", "text": "Describe them."}]
    inputs = backbone.processor.apply_chat_template(
        [{"role": "user", "content": content}], tokenize=True, return_dict=True, return_tensors="pt"
    )
    device, dtype = backbone.placement(model)
    return {**inputs.to(device, dtype=dtype), "max_new_tokens": 1}
