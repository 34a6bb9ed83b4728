"""Tracking of each image's window and size through the image processor, whose output tensor has neither.

Callers may move and cast that tensor, so the cache is keyed by a sample of its values instead of its identity.
"""

from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterator
from contextlib import AbstractContextManager, nullcontext
from threading import Lock
from typing import Any, NamedTuple

import torch
from PIL import Image
from torch import Tensor

from easylens.backbones.hooks import wrap_method
from easylens.imaging.stamps import get_stamped_window

PIXEL_SAMPLE_COUNT = 4099  # a prime, so that the samples don't align with an image's edge
MAX_CACHE_ENTRY_COUNT = 30_000  # each tensor has one entry for each of `CACHE_KEY_DTYPES`
CACHE_KEY_DTYPES = (torch.float32, torch.bfloat16, torch.float16)


class ImageMetadata(NamedTuple):
    """Properties of an image before preprocessing. An unknown property is None."""

    window: str | None = None
    size: tuple[int, int] | None = None  # width and height


_metadata_cache: OrderedDict[Hashable, list[ImageMetadata]] = OrderedDict()
_lock = Lock()


def read_image_metadata(image: Any) -> ImageMetadata:
    """Return the metadata that is available from `image`, which is any input of an image processor."""
    if isinstance(image, Image.Image):
        return ImageMetadata(get_stamped_window(image), image.size)
    if getattr(image, "ndim", None) == 3:  # an array or a tensor
        is_channels_first = image.shape[0] <= 4
        height, width = image.shape[1:] if is_channels_first else image.shape[:2]
        return ImageMetadata(size=(width, height))
    return ImageMetadata()


def record_image_metadata(processor: Any) -> AbstractContextManager[None]:
    """Return a context in which the metadata of each image passed to `processor` is recorded."""
    if not hasattr(processor, "image_processor"):
        return nullcontext()
    # Wrap the class, because a processor saves and pickles every instance attribute.
    return wrap_method(type(processor.image_processor), "__call__", _process_and_record)


def get_recorded_metadata(pixel_values: Any, image_count: int) -> list[ImageMetadata]:
    """Return the metadata of the `image_count` images in `pixel_values`, or empty metadata if none was recorded."""
    metadata: list[ImageMetadata] = []
    if isinstance(pixel_values, Tensor):
        metadata = _metadata_cache.get(_compute_cache_key(pixel_values, _sample_pixels(pixel_values)), [])
    return metadata if len(metadata) == image_count else [ImageMetadata()] * image_count


def _process_and_record(original_call: Callable[..., Any], image_processor: Any, /, *args: Any, **kwargs: Any) -> Any:
    output = original_call(image_processor, *args, **kwargs)
    if isinstance(pixel_values := output.get("pixel_values"), Tensor):
        images = args[0] if args else kwargs.get("images")
        metadata = [read_image_metadata(image) for image in _flatten_images(images)]
        sample = _sample_pixels(pixel_values)
        with _lock:
            for dtype in CACHE_KEY_DTYPES:
                key = _compute_cache_key(pixel_values, sample.to(dtype))
                _metadata_cache[key] = metadata
                _metadata_cache.move_to_end(key)
            while len(_metadata_cache) > MAX_CACHE_ENTRY_COUNT:
                _metadata_cache.popitem(last=False)
    return output


def _flatten_images(images: Any) -> Iterator[Any]:
    if isinstance(images, list | tuple):
        for element in images:
            yield from _flatten_images(element)
    else:
        yield images


def _sample_pixels(pixel_values: Tensor) -> Tensor:
    indices = torch.arange(PIXEL_SAMPLE_COUNT, device=pixel_values.device) * pixel_values.numel() // PIXEL_SAMPLE_COUNT
    return pixel_values.detach().take(indices).cpu()


def _compute_cache_key(pixel_values: Tensor, sample: Tensor) -> Hashable:
    return pixel_values.numel(), hash(sample.float().numpy().tobytes())
