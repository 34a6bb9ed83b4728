"""Descriptors of single voxels: local texture, morphology at several scales, and anatomical context."""

from collections.abc import Iterator
from functools import reduce
from itertools import product

import numpy as np
import torch
from scipy import ndimage
from torch import Tensor

from easylens.detection.volume.filters import blur_volume, dilate_volume, erode_volume, pad_edges, upsample_volume
from easylens.detection.volume.volume import Volume

DIRECTIONS = [offset for offset in product((-1, 0, 1), repeat=3) if any(offset)]
LOCAL_RADII = (1, 2, 3)  # voxels
MIN_PEAK_HEIGHT = 0.05
RAY_LENGTHS = (3, 7)  # in half-resolution voxels
RAY_RANKS = [1, 7, 13, 19, 25]  # order statistics among `DIRECTIONS`
BOX_MARGIN = 2  # voxels around the body
VOXEL_FEATURE_COUNT = 52


class VoxelFeatures:
    """The descriptors of all body voxels of a volume, on its context grid.

    Attributes:
        descriptors: [body voxels, VOXEL_FEATURE_COUNT].
        row_indices: On the context grid, each voxel's row in `descriptors`, or -1 outside the body.
        voxel_indices: [body voxels, 3]: each row's index on the context grid.
    """

    def __init__(self, volume: Volume) -> None:
        body = volume.body_mask
        self.voxel_indices = np.argwhere(body)
        self.row_indices = np.full(body.shape, -1, np.int32)
        self.row_indices[body] = np.arange(len(self.voxel_indices))
        first, last = self.voxel_indices.min(0), self.voxel_indices.max(0)
        box = tuple(map(slice, (first - BOX_MARGIN).clip(min=0), last + BOX_MARGIN + 1, strict=True))
        rows = torch.from_numpy(np.flatnonzero(body[box])).to(volume.device)
        columns = torch.empty(VOXEL_FEATURE_COUNT, len(rows), device=volume.device)
        maps = _iterate_feature_maps(volume.context_intensities[box].contiguous(), body[box])
        for column, feature_map in zip(columns, maps, strict=True):
            torch.index_select(feature_map.reshape(-1), 0, rows, out=column)
        self.descriptors = columns.T


def _iterate_feature_maps(intensities: Tensor, body: np.ndarray) -> Iterator[Tensor]:
    smoothed, coarse = blur_volume(intensities), blur_volume(intensities, stride=2)
    maxima = [dilate_volume(intensities, radius) for radius in LOCAL_RADII]
    yield from _iterate_local_maps(intensities, smoothed, maxima)
    body_mask = torch.from_numpy(body).to(intensities.device)
    # Intensity relative to the rest of this scan, as the log-odds of its rank.
    quantiles = intensities[body_mask][::7].sort().values
    ranks = (torch.searchsorted(quantiles, intensities) + 1.0) / (len(quantiles) + 2)
    yield ranks.logit(eps=1e-4)
    # The same position on the other side of the body.
    column_count = intensities.shape[2]
    midline = float(body.sum((0, 1)) @ np.arange(column_count) / body.sum())
    mirror = (2 * midline - torch.arange(column_count, device=intensities.device)).round().long()
    mirror = mirror.clamp(0, column_count - 1)
    yield smoothed[..., mirror]
    yield dilate_volume(smoothed, 2)[..., mirror]
    yield maxima[-1][..., mirror]
    for index, feature_map in enumerate(_iterate_wide_maps(coarse, body[::2, ::2, ::2])):
        feature_map = upsample_volume(feature_map, intensities.shape)
        yield feature_map
        if index == 0:
            yield feature_map[..., mirror]
    # The voxel's level between the body's mean intensity around it and each nearby maximum. Borders lie near a half.
    weights = body_mask[::2, ::2, ::2].to(coarse)
    background = (blur_volume(blur_volume(coarse * weights)) + 1e-3 * coarse) / (
        blur_volume(blur_volume(weights)) + 1e-3
    )
    background, wide_maximum = (
        upsample_volume(values, intensities.shape) for values in (background, dilate_volume(coarse, 4))
    )
    yield from (background, wide_maximum)
    for maximum in (*maxima, wide_maximum):
        yield ((intensities - background) / (maximum - background).clamp(min=MIN_PEAK_HEIGHT)).clamp(-0.5, 1)
    for axis, size in enumerate(intensities.shape):
        position = torch.linspace(-1, 1, size, device=intensities.device)
        shape = [size if other == axis else 1 for other in range(3)]
        yield (position.abs() if axis == 2 else position).view(shape).expand(intensities.shape)


def _iterate_local_maps(intensities: Tensor, smoothed: Tensor, maxima: list[Tensor]) -> Iterator[Tensor]:
    yield intensities
    yield smoothed
    yield blur_volume((intensities - smoothed).abs())
    for radius, maximum in zip(LOCAL_RADII, maxima, strict=True):
        minimum = erode_volume(intensities, radius)
        yield from (maximum, minimum, dilate_volume(minimum, radius))
        if radius != 2:
            yield erode_volume(maximum, radius)
    padded = pad_edges(intensities, 2)
    for step in (1, 2):
        # Along each line through the voxel, the mean of its two neighbors. A tube or a sheet has a high maximum.
        lines = [
            _shift_volume(padded, offset, step, 2) + _shift_volume(padded, offset, -step, 2)
            for offset in DIRECTIONS[: len(DIRECTIONS) // 2]
        ]
        yield from (reduce(torch.maximum, lines) / 2, reduce(torch.minimum, lines) / 2)
        if step == 1:
            yield lines[DIRECTIONS.index((-1, 0, 0))] / 2


def _iterate_wide_maps(coarse: Tensor, body: np.ndarray) -> Iterator[Tensor]:
    """Yield the maps that are computed at half resolution."""
    smoothed = blur_volume(coarse)
    yield smoothed
    quarter = blur_volume(blur_volume(coarse, stride=2))
    yield upsample_volume(quarter, coarse.shape)
    eighth = blur_volume(blur_volume(quarter, stride=2))
    yield upsample_volume(upsample_volume(eighth, quarter.shape), coarse.shape)
    yield blur_volume((coarse - smoothed).abs())
    yield dilate_volume(erode_volume(coarse, 3), 3)
    # The distance to the skin within each slice, since a scan may end anywhere along the body.
    depths = np.stack([ndimage.distance_transform_edt(np.pad(plane, 1))[1:-1, 1:-1] for plane in body])
    yield torch.from_numpy(depths).to(coarse).log1p()
    # Minima along rays, sorted over directions: the fraction of directions in which the structure ends.
    padded = pad_edges(coarse, max(RAY_LENGTHS))
    minima = coarse.expand(len(DIRECTIONS), *coarse.shape).clone()
    for step in range(1, max(RAY_LENGTHS) + 1):
        for minimum, offset in zip(minima, DIRECTIONS, strict=True):
            torch.minimum(minimum, _shift_volume(padded, offset, step, max(RAY_LENGTHS)), out=minimum)
        if step in RAY_LENGTHS:
            ordered = np.sort(minima.movedim(0, -1).contiguous().cpu().numpy())[..., RAY_RANKS]
            yield from torch.from_numpy(ordered).to(coarse.device).movedim(-1, 0)
    weights = torch.from_numpy(body).to(coarse)
    yield blur_volume(weights)
    yield erode_volume(coarse, 4)
    yield erode_volume(dilate_volume(coarse, 3), 3)


def _shift_volume(padded: Tensor, offset: tuple[int, ...], step: int, padding: int) -> Tensor:
    """Return the view of a padded volume that is displaced by about `step` voxels in the direction `offset`."""
    distance = step if abs(step) == 1 else round(step / sum(map(abs, offset)) ** 0.5)
    starts = [padding + distance * component for component in offset]
    return padded[
        tuple(slice(start, start + size - 2 * padding) for start, size in zip(starts, padded.shape, strict=True))
    ]
