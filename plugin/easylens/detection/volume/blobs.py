"""Blob detection by a difference of Gaussians, at two scales per octave."""

import math
from collections.abc import Iterator, Sequence
from itertools import product
from typing import NamedTuple, Self

import numpy as np
import torch
from scipy import ndimage
from torch import Tensor

from easylens.detection.volume.filters import blur_volume
from easylens.detection.volume.volume import Volume

MAX_DIAMETER_MM = 140.0
SCALE_DIAMETERS = (4.5, 6.2)  # in voxels: the spheres that an octave's two filters respond to most
BACKGROUND_DIAMETERS, BACKGROUND_MARGIN_VOXELS = 0.65, 1.5  # the margin is in context voxels
SKIN_FILTER_SIZE = 3, 5, 5  # context voxels
SLAB_THICKNESS = 64  # slices filtered together, which bounds the temporary memory
PEAK_CHUNK_VOXEL_COUNT = 2**17  # voxels compared together, so that they stay in the processor's cache
SLAB_MARGIN = 6  # voxels: half the widest filter's support, without its negligible ends, and one neighbor
NEIGHBOR_OFFSETS = sorted(product((-1, 0, 1), repeat=3), key=lambda offset: sum(map(abs, offset)))[1:]


class Blobs(NamedTuple):
    centers: Tensor  # [blobs, 3], in the volume's millimeters
    diameters: Tensor  # [blobs], in millimeters
    contrasts: Tensor  # [blobs]: the difference of Gaussians, which is negative for a dark blob

    @classmethod
    def concatenate(cls, parts: Sequence[Blobs]) -> Self:
        empty = torch.empty(0, 3), torch.empty(0), torch.empty(0)
        return cls(*(torch.cat(column) for column in zip(empty, *parts, strict=True)))

    @property
    def row_count(self) -> int:
        return len(self.diameters)

    def select_rows(self, rows: Tensor | slice | list[int]) -> Blobs:
        return Blobs(*(column[rows] for column in self))


class BlobLimits(NamedTuple):
    """Which blobs to detect. A minimum contrast of 1 or more skips that polarity."""

    min_bright_contrast: float
    min_dark_contrast: float
    # Some tissue next to a blob must be at most this intense. For a dark blob, intensities are negated.
    max_bright_background: float = math.inf
    max_dark_background: float = math.inf

    @property
    def min_contrasts(self) -> tuple[float, float]:
        return self.min_bright_contrast, self.min_dark_contrast


class _Polarity(NamedTuple):
    sign: int
    min_contrast: float
    background_distances: np.ndarray  # on the context grid, in millimeters; infinite outside the body

    def build_search_mask(self, volume: Volume, diameter_mm: float) -> np.ndarray:
        """Return the context voxels in which a blob of `diameter_mm` may be centered."""
        return self.background_distances <= _compute_reach_mm(volume, diameter_mm)

    def select_blobs(self, volume: Volume, blobs: Blobs) -> Tensor:
        distances = torch.from_numpy(self.background_distances[volume.locate_context_voxels(blobs.centers)])
        is_near = distances <= _compute_reach_mm(volume, blobs.diameters)
        return is_near & (self.sign * blobs.contrasts >= self.min_contrast)


def detect_blobs(volume: Volume, limits: BlobLimits) -> Blobs:
    """Return the local extrema of contrast at each scale that lie inside the body and within `limits`."""
    parts, polarities = [], _list_polarities(volume, limits)
    for octave in range(len(volume.octaves) if polarities else 0):
        voxel_mm = volume.voxel_mm * 2**octave
        masks = [polarity.build_search_mask(volume, SCALE_DIAMETERS[-1] * voxel_mm) for polarity in polarities]
        for origin, slab, slice_range in _iterate_slabs(volume, octave, np.logical_or.reduce(masks)):
            inner = blur_volume(slab)
            for diameter, pass_count in zip(SCALE_DIAMETERS, (1, 2), strict=True):
                if diameter * voxel_mm > MAX_DIAMETER_MM:
                    break
                outer = inner
                for _ in range(pass_count):
                    outer = blur_volume(outer)
                response, inner = inner.sub_(outer), outer
                for polarity in polarities:
                    signed = response if polarity.sign > 0 else -response
                    voxels, peaks = _find_peaks(signed, polarity.min_contrast, slice_range)
                    centers, diameters = (voxels + origin) * voxel_mm, torch.full_like(peaks, diameter * voxel_mm)
                    blobs = Blobs(centers, diameters, polarity.sign * peaks)
                    parts.append(blobs.select_rows(polarity.select_blobs(volume, blobs)))
    return Blobs.concatenate(parts)


def select_blobs(volume: Volume, blobs: Blobs, limits: BlobLimits) -> Tensor:
    """Return [blobs] of bool: those within `limits`."""
    is_selected = torch.zeros(blobs.row_count, dtype=torch.bool)
    for polarity in _list_polarities(volume, limits):
        is_selected |= polarity.select_blobs(volume, blobs)
    return is_selected


def refine_centers(lesions: Blobs, blobs: Blobs) -> Tensor:
    """Move each lesion to the strongest nearby blob of about its size, since a smaller one can lie anywhere in it."""
    centers = lesions.centers.clone()
    for row, (center, diameter, contrast) in enumerate(zip(*lesions, strict=True)):
        nearby = blobs.select_rows((blobs.centers[:, 0] - center[0]).abs() < 0.4 * diameter)
        fits = (nearby.diameters > 0.55 * diameter) & (nearby.diameters < 1.2 * diameter)
        strengths = (
            nearby.contrasts * contrast.sign() * (fits & ((nearby.centers - center).norm(dim=1) < 0.4 * diameter))
        )
        if len(strengths) and strengths.max() > 0:
            centers[row] = nearby.centers[strengths.argmax()]
    return centers


def _compute_reach_mm[Length: (float, Tensor)](volume: Volume, diameter_mm: Length) -> Length:
    """Return how far from a blob's center its background may lie."""
    return BACKGROUND_DIAMETERS * diameter_mm + BACKGROUND_MARGIN_VOXELS * volume.spec.context_mm


def _list_polarities(volume: Volume, limits: BlobLimits) -> list[_Polarity]:
    polarities, body = [], volume.body_mask
    for sign, min_contrast, max_background in zip((1, -1), limits[:2], limits[2:], strict=True):
        if min_contrast >= 1:
            continue
        distances = np.zeros(body.shape, np.float32)
        if max_background < math.inf and not volume.is_crop:
            # The body's outermost voxels are blurred with the air around it, which is no lesion's background.
            interior = ndimage.minimum_filter(body, SKIN_FILTER_SIZE, mode=("nearest", "constant", "constant"))
            is_background = interior & (sign * volume.context_intensities.cpu().numpy() <= max_background)
            if not is_background.any():
                continue
            distances[:] = volume.spec.context_mm * ndimage.distance_transform_cdt(~is_background)
        distances[~body] = np.inf
        polarities.append(_Polarity(sign, min_contrast, distances))
    return polarities


def _iterate_slabs(volume: Volume, octave: int, search_mask: np.ndarray) -> Iterator[tuple[Tensor, Tensor, range]]:
    """Yield overlapping slabs that cover `search_mask`: each one's origin, voxels, and slices without the overlap."""
    values, scale = volume.octaves[octave], 2.0 ** (volume.spec.context_octave - octave)
    for start in range(0, len(values), SLAB_THICKNESS):
        stop = min(start + SLAB_THICKNESS, len(values))
        first_context = min(int(start / scale), len(search_mask) - 1)
        occupied = np.argwhere(search_mask[first_context : math.ceil(stop / scale) + 1])
        if not len(occupied):
            continue
        occupied[:, 0] += first_context
        low = np.maximum(np.floor((occupied.min(0) - 0.5) * scale).astype(int), (start, 0, 0))
        high = np.minimum(np.ceil((occupied.max(0) + 0.5) * scale).astype(int) + 1, (stop, *values.shape[1:]))
        if (low < high).all():
            origin = (low - SLAB_MARGIN).clip(min=0)
            slab = values[*map(slice, origin, high + SLAB_MARGIN, strict=True)]
            yield torch.from_numpy(origin), slab, range(low[0] - origin[0], high[0] - origin[0])


def _find_peaks(values: Tensor, min_value: float, slice_range: range) -> tuple[Tensor, Tensor]:
    """Return the [peaks, 3] fractional voxels that exceed `min_value` and their 26 neighbors, and their values."""
    padded = torch.nn.functional.pad(values, (1,) * 6)
    flat, (slice_stride, row_stride, _) = padded.view(-1), padded.stride()
    found = []
    step = max(PEAK_CHUNK_VOXEL_COUNT // slice_stride, 1) if values.is_cpu else len(values)
    for start in range(slice_range.start + 1, slice_range.stop + 1, step):
        first, last = start * slice_stride, min(start + step, slice_range.stop + 1) * slice_stride
        rival = torch.maximum(flat[first - 1 : last - 1], flat[first + 1 : last + 1]).clamp_(min=min_value)
        for stride in (-row_stride, row_stride, -slice_stride, slice_stride):
            torch.maximum(rival, flat[first + stride : last + stride], out=rival)
        found.append((flat[first:last] >= rival).nonzero()[:, 0] + first)
    indices = torch.cat(found)
    offsets = torch.tensor([int(np.dot(padded.stride(), offset)) for offset in NEIGHBOR_OFFSETS], device=values.device)
    indices = indices[flat[indices] > flat[indices - 1]]  # one voxel of a plateau
    indices = indices[flat[indices] >= flat[indices[:, None] + offsets[6:]].amax(1)]
    strides = torch.tensor(padded.stride(), device=values.device)
    before, peaks, after = flat[indices[:, None] - strides], flat[indices], flat[indices[:, None] + strides]
    shifts = (after - before) / (2 * (2 * peaks[:, None] - before - after)).clamp(min=1e-9)  # a parabola's vertex
    return (torch.stack(torch.unravel_index(indices, padded.shape), 1) - 1 + shifts).cpu(), peaks.cpu()
