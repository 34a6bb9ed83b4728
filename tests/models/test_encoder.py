"""Prefetching of images while the vision encoder runs."""

from itertools import count, islice

import pytest
import torch

from easylens.backbones.encoder import PREPROCESSING_THREAD_COUNT, prefetch_items

# Only the device's type is read, so no GPU is needed.
parametrize_device = pytest.mark.parametrize("device", [torch.device("cpu"), torch.device("cuda")], ids=str)


@parametrize_device
def test_prefetch_items_preserves_order_with_bounded_lookahead(device):
    source = count()
    prepared_items = prefetch_items(source, str, device, batch_size=4)
    assert list(islice(prepared_items, 50)) == list(map(str, range(50)))
    prepared_items.close()
    assert next(source) <= 50 + 4 + PREPROCESSING_THREAD_COUNT


@parametrize_device
def test_prefetch_items_raises_iterator_error_in_order(device):
    prepared_items = prefetch_items((1 / number for number in (1, 2, 4, 0)), float, device)
    assert list(islice(prepared_items, 3)) == [1, 0.5, 0.25]
    with pytest.raises(ZeroDivisionError):
        next(prepared_items)


@parametrize_device
def test_prefetch_items_raises_prepare_error_in_order(device):
    prepared_items = prefetch_items(["1", "2", "x", "4"], int, device)
    assert list(islice(prepared_items, 2)) == [1, 2]
    with pytest.raises(ValueError, match="'x'"):
        next(prepared_items)
