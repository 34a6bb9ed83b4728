"""Truncated forward passes of a vision encoder for indexing and scanning, and prefetching of their inputs."""

from collections import deque
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from math import prod
from typing import Any

import torch
from torch import Tensor, nn

from easylens.backbones import Backbone
from easylens.backbones.finetuning import unwrap_model
from easylens.backbones.hooks import Forward, StopForward, flatten_tokens, get_hidden_states
from easylens.devices import disable_tf32
from easylens.errors import ModelError
from easylens.results.image_scan import Grid

MAX_BATCH_PATCH_COUNT = 2**14  # per forward pass on a GPU: 16 SmolVLM images, or 4 MedGemma images
PREPROCESSING_THREAD_COUNT = 8  # threads that resize images for a GPU

type EncodedImage = tuple[dict[int, Tensor], Grid]  # [patches, width] tokens by block index, and the patch grid


class _HiddenStateRecorder:
    """Records the outputs of the blocks in `layers`, and stops the forward pass after the last of them."""

    def __init__(self, layers: Collection[int]) -> None:
        self._layers = layers
        self.hidden_states: dict[int, Tensor] = {}

    def after_block(
        self, index: int, forward: Forward, args: tuple[Any, ...], kwargs: dict[str, Any], output: Any
    ) -> Any:
        if index in self._layers:
            self.hidden_states[index] = get_hidden_states(output)
        if len(self.hidden_states) == len(self._layers):
            raise StopForward
        return output


class Encoder:
    """Runs a model's vision encoder up to the requested blocks."""

    def __init__(self, model: nn.Module, backbone: Backbone) -> None:
        self.model = unwrap_model(model)
        self.backbone = backbone
        self.device, _ = backbone.placement(self.model)
        disable_tf32(self.device)

    def encode(self, inputs: dict[str, Tensor], layers: Collection[int]) -> EncodedImage:
        """Return one image's tokens after each block in `layers`, in row-major order.

        Args:
            inputs: An output of `backbone.prepare`.
            layers: Block indices.
        """
        (encoded_image,) = self._run_blocks(inputs, layers)
        return encoded_image

    def get_batch_size(self, grid: Grid) -> int:
        """Return the batch size for images with about `grid` patches. On a CPU it is 1, as batching is no faster."""
        if self.device.type != "cuda" or not self.backbone.joinable:
            return 1
        return max(MAX_BATCH_PATCH_COUNT // prod(grid), 1)

    def encode_batch(self, batch: Sequence[dict[str, Tensor]], layers: Collection[int]) -> list[EncodedImage]:
        """Return the result of `encode` for each image in `batch`, from a single forward pass."""
        if len(batch) == 1:
            return self._run_blocks(batch[0], layers)
        batch_inputs = {name: torch.cat([inputs[name].to(self.device) for inputs in batch]) for name in batch[0]}
        return self._run_blocks(batch_inputs, layers)

    @torch.no_grad()
    def _run_blocks(self, inputs: dict[str, Tensor], layers: Collection[int]) -> list[EncodedImage]:
        views = self.backbone.views(inputs)  # before the forward pass, because it may synchronize with the device
        recorder = _HiddenStateRecorder(set(layers))
        with self.backbone.watched(self.model, recorder), suppress(StopForward):
            self.backbone.features(self.model, inputs)
            raise ModelError(f"Vision block {max(layers)} was not called.")
        tokens_by_layer = {layer: flatten_tokens(states) for layer, states in recorder.hidden_states.items()}
        return [
            ({layer: tokens[view.patches] for layer, tokens in tokens_by_layer.items()}, view.grid) for view in views
        ]


def prefetch_items[Item, Prepared](
    items: Iterable[Item], prepare: Callable[[Item], Prepared], device: torch.device, batch_size: int = 1
) -> Iterator[Prepared]:
    """Yield `prepare(item)` for each item, in order, while a background thread decodes the following items.

    For an accelerator, a thread pool also prepares the next `batch_size + PREPROCESSING_THREAD_COUNT` items. On a
    CPU, `prepare` runs in the calling thread, because a pool would compete with the vision encoder for cores.
    """
    if device.type == "cpu":
        yield from map(prepare, _iterate_in_background(items))
    else:
        with ThreadPoolExecutor(PREPROCESSING_THREAD_COUNT) as pool:
            futures = (pool.submit(prepare, item) for item in items)
            yield from map(Future.result, _iterate_in_background(futures, batch_size + PREPROCESSING_THREAD_COUNT))


def _iterate_in_background[Item](items: Iterable[Item], buffer_size: int = 2) -> Iterator[Item]:
    """Yield `items`, with a worker thread advancing the iterator up to `buffer_size` items ahead."""
    iterator = iter(items)
    sentinel = object()
    with ThreadPoolExecutor(1) as pool:
        pending: deque[Future[Any]] = deque(pool.submit(next, iterator, sentinel) for _ in range(buffer_size))
        while (item := pending.popleft().result()) is not sentinel:
            pending.append(pool.submit(next, iterator, sentinel))
            yield item
