"""Separable filters on [slices, rows, columns] tensors. Each repeats the edge voxels beyond the border."""

from collections.abc import Callable, Iterator

import torch
from torch import Tensor
from torch.nn import functional

SLAB_VOXEL_COUNT = 2**19  # voxels blurred together, so that they stay in the processor's cache


def pad_edges(values: Tensor, width: int) -> Tensor:
    return functional.pad(values[None], (width,) * 6, mode="replicate")[0]


def blur_volume(values: Tensor, stride: int = 1) -> Tensor:
    """Blur with a binomial kernel whose standard deviation is one voxel, and keep every `stride`-th voxel."""
    result = values.new_empty([(size - 1) // stride + 1 for size in values.shape])
    for start, slab in _iterate_padded_slabs(values):
        for axis in range(3):
            taps = [slab.narrow(axis, offset, slab.shape[axis] - 4) for offset in range(5)]
            taps = [tap[(slice(None),) * axis + (slice(None, None, stride),)] for tap in taps]
            slab = (taps[0] + taps[4]).add_(taps[1], alpha=4).add_(taps[3], alpha=4).add_(taps[2], alpha=6)
        torch.div(slab, 16**3, out=result[start // stride : start // stride + len(slab)])
    return result


def dilate_volume(values: Tensor, radius: int) -> Tensor:
    """Return each voxel's maximum over the cube of side 2 * radius + 1."""
    return _reduce_cube(values, radius, torch.maximum)


def erode_volume(values: Tensor, radius: int) -> Tensor:
    """Return each voxel's minimum over the cube of side 2 * radius + 1."""
    return _reduce_cube(values, radius, torch.minimum)


def upsample_volume(values: Tensor, shape: torch.Size) -> Tensor:
    """Interpolate the output of `blur_volume(stride=2)` back to `shape`."""
    for axis, size in enumerate(shape):
        result = values.new_empty((*values.shape[:axis], size, *values.shape[axis + 1 :]))
        source, target = values.movedim(axis, 0), result.movedim(axis, 0)
        target[::2], target[-1] = source, source[-1]
        torch.lerp(source[:-1], source[1:], 0.5, out=target[1 : 2 * len(source) - 1 : 2])
        values = result
    return values


def interpolate_volume(values: Tensor, slices: Tensor, rows: Tensor, columns: Tensor) -> Tensor:
    """Interpolate contiguous `values` trilinearly at [n, m] fractional indices, which lie within its bounds.

    On a CPU, `grid_sample` is vectorized only in 2-D. So the slices are viewed as one tall image, whose second channel
    holds each slice's successor.
    """
    slice_count, row_count, column_count = values.shape
    lower = slices.floor().clamp_(max=max(slice_count - 2, 0))
    first, last = map(int, lower.aminmax())
    height, channel_stride = (last - first + 1) * row_count, values.stride(0) if slice_count > 1 else 0
    image = values[first:].as_strided((1, 2, height, column_count), (0, channel_stride, column_count, 1))
    x = columns.mul(2 / max(column_count - 1, 1)).sub_(1)
    y = rows.add(lower - first, alpha=row_count).mul_(2 / max(height - 1, 1)).sub_(1)
    grid = torch.view_as_real(torch.complex(x, y))  # interleaves faster than `stack`
    below, above = functional.grid_sample(image, grid[None], padding_mode="border", align_corners=True)[0]
    return torch.lerp(below, above, slices - lower)


def _reduce_cube(values: Tensor, radius: int, reduce: Callable[[Tensor, Tensor], Tensor]) -> Tensor:
    values = pad_edges(values, radius)
    for axis in range(3):
        width = 1
        while width < 2 * radius + 1:
            shift = min(width, 2 * radius + 1 - width)
            length = values.shape[axis] - shift
            values = reduce(values.narrow(axis, 0, length), values.narrow(axis, shift, length))
            width += shift
    return values


def _iterate_padded_slabs(values: Tensor) -> Iterator[tuple[int, Tensor]]:
    """Yield each slab's first slice, and the slab with a margin of two voxels on every side."""
    thickness = 2 * max(4, SLAB_VOXEL_COUNT // (2 * values[0].numel())) if values.is_cpu else 64
    for start in range(0, len(values), thickness):
        stop = min(start + thickness, len(values))
        first, last = max(start - 2, 0), min(stop + 2, len(values))
        padding = (2, 2, 2, 2, first - start + 2, stop + 2 - last)
        yield start, functional.pad(values[None, first:last], padding, mode="replicate")[0]
