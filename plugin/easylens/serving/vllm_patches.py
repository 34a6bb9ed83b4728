"""Patches of the two methods that all of vLLM's endpoints call: multimodal preprocessing, and generation."""

from collections.abc import AsyncGenerator, Callable, Iterator, Sequence
from contextlib import aclosing, contextmanager
from http import HTTPStatus
from typing import Any

import torch
from vllm.exceptions import GracefulHTTPError, VLLMValidationError
from vllm.multimodal.inputs import (
    MultiModalBatchedField,
    MultiModalFieldElem,
    MultiModalKwargsItem,
    MultiModalKwargsItems,
)

from easylens.backbones.hooks import wrap_method
from easylens.errors import BankUnavailableError, InputError
from easylens.serving.exchange import Exchange, current_exchange
from easylens.serving.images import describe_prompt_images
from easylens.serving.options import EXTENSION_KEY

UNSUPPORTED_ENDPOINT_MESSAGE = (
    "This endpoint would skip the lens, or couldn't report its findings. "
    "Send images to /v1/chat/completions, /v1/responses or /v1/messages."
)


@contextmanager
def patch_engine(engine: Any) -> Iterator[None]:
    """Route the engine client's images and outputs through the current `Exchange`."""
    with (
        wrap_method(engine.renderer, "_process_multimodal_async", _process_multimodal),
        wrap_method(engine, "generate", _generate_outputs),
    ):
        engine.renderer.mm_processor.lens_middleware_active = True
        yield


@contextmanager
def _convert_to_http_errors() -> Iterator[None]:
    try:
        yield
    except InputError as error:
        raise VLLMValidationError(str(error)) from None
    except BankUnavailableError as error:
        raise GracefulHTTPError(str(error), HTTPStatus.SERVICE_UNAVAILABLE) from None


async def _process_multimodal(
    stock_method: Callable[..., Any], prompt: list[int], media: dict[str, Any], **kwargs: Any
) -> Any:
    """Replace each image's hash with the registry's cache key, and attach that key to the image's tensors."""
    exchange = current_exchange.get()
    with _convert_to_http_errors():
        lens_enabled = exchange is not None and exchange.options.enabled
        if lens_enabled and set(media) != {"image"}:
            raise InputError(
                f"The lens examines only images, got {', '.join(media)}. "
                "Send a video's frames as images, or set `enabled` to false."
            )
        # With skip_mm_cache the result has the pixels, even if the engine has cached them under another key.
        inputs = await stock_method(prompt, media, **kwargs | {"skip_mm_cache": True})
        if exchange is None:
            return inputs
        if not lens_enabled:
            exchange.cache_keys.update(_get_cache_keys(inputs))
            return inputs
        cache_keys = await exchange.register_images(describe_prompt_images(media["image"], inputs))
    items = [_attach_cache_key(item, key) for item, key in zip(inputs["mm_kwargs"]["image"], cache_keys, strict=True)]
    return inputs | {"mm_hashes": {"image": cache_keys}, "mm_kwargs": MultiModalKwargsItems({"image": items})}


def _attach_cache_key(item: MultiModalKwargsItem, cache_key: str) -> MultiModalKwargsItem:
    key_bytes = torch.tensor(list(cache_key.encode()), dtype=torch.uint8)
    key_field = MultiModalFieldElem(key_bytes, MultiModalBatchedField(keep_on_cpu=True))
    return MultiModalKwargsItem({**item, EXTENSION_KEY: key_field})


def _get_cache_keys(prompt: Any) -> list[str]:
    return [key for keys in prompt.get("mm_hashes", {}).values() for key in keys]


def _generate_outputs(stock_method: Callable[..., Any], prompt: Any, *args: Any, **kwargs: Any) -> Any:
    """Call the engine's `generate`, unless `prompt` has media that bypassed `_process_multimodal`."""
    exchange, cache_keys = current_exchange.get(), _get_cache_keys(prompt)
    registered_keys = exchange.cache_keys if exchange else set()
    with _convert_to_http_errors():
        if prompt.get("multi_modal_data") or not registered_keys.issuperset(cache_keys):
            raise InputError(UNSUPPORTED_ENDPOINT_MESSAGE)
        outputs = stock_method(prompt, *args, **kwargs)
        if exchange is None:
            return outputs
        return _verify_outputs(outputs, exchange, cache_keys if exchange.options.enabled else [])


async def _verify_outputs(outputs: Any, exchange: Exchange, cache_keys: Sequence[str]) -> AsyncGenerator[Any]:
    """Yield `outputs`, fetching the report before the first and the last: preemption encodes the images again."""
    is_first_output = True
    async with aclosing(outputs):
        async for output in outputs:
            if is_first_output or output.finished:
                with _convert_to_http_errors():
                    await exchange.fetch_report(cache_keys)
            is_first_output = False
            yield output
