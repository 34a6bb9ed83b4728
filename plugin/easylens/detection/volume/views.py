"""The 2-D views of a candidate that the vision encoder sees, and the key made from their tokens."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from easylens.backbones.crops import CROP_GRID_SIZE, encode_crops
from easylens.backbones.encoder import Encoder
from easylens.detection.volume.blobs import Blobs
from easylens.detection.volume.volume import Volume
from easylens.numerics.tensors import normalize_vectors

VIEW_PIXELS = 40  # along a view's side
VIEW_MARGIN_VOXELS, VIEW_DIAMETERS = 16, 1.8  # a view's side is the margin plus this many blob diameters
MIN_VIEW_DIAMETERS = 2.6  # so that all blobs of 20 voxels or more appear equally large
RING_COUNT = 3
PROJECTION_PLANE_COUNT = 7  # a projection's depth is a third of the view's side
BATCH_SIZE = 8  # blobs


class KeyProjection(NamedTuple):
    """The map from pooled tokens to unit vectors that are nearly rotation-invariant."""

    centers: Tensor  # [kinds, rings, width]: the mean tokens of each kind of view
    bases: Tensor  # [rings, width, dimensions]: partly whitened principal components

    def compute_keys(self, tokens: Tensor) -> Tensor:
        """Map [blobs, kinds, rings, width] to [blobs, kinds * rings * dimensions]."""
        return normalize_vectors(torch.einsum("ngrw,rwd->ngrd", tokens - self.centers, self.bases).flatten(1))


def render_views(volume: Volume, blobs: Blobs) -> Tensor:
    """Return [blobs, kinds, 3, rows, columns]: an intensity projection along each axis.

    For a bank that was built in format 2, the three central planes precede them as another kind of view.
    """
    across, through = torch.linspace(-0.5, 0.5, VIEW_PIXELS), torch.linspace(-1 / 6, 1 / 6, PROJECTION_PLANE_COUNT)
    axial = torch.stack(torch.meshgrid(through, across, across, indexing="ij"), -1)
    offsets = torch.stack([axial, axial[..., [1, 0, 2]], axial[..., [1, 2, 0]]])
    views = []
    for center, diameter, contrast in zip(*blobs, strict=True):
        side_mm = max(VIEW_MARGIN_VOXELS * volume.voxel_mm + VIEW_DIAMETERS * diameter, MIN_VIEW_DIAMETERS * diameter)
        octave = int((side_mm / VIEW_PIXELS / volume.voxel_mm).log2().clamp(min=0))
        slabs = volume.sample_intensities(center[None], side_mm[None], offsets.view(-1, 3), octave)
        slabs = slabs.view(offsets.shape[:-1])
        kinds = [slabs[:, PROJECTION_PLANE_COUNT // 2], slabs.amax(1) if contrast > 0 else slabs.amin(1)]
        views.append(torch.stack(kinds[-volume.spec.view_kind_count :]))
    return torch.stack(views)


def encode_views(
    encoder: Encoder,
    volume: Volume,
    blobs: Blobs,
    block: int,
    report_progress: Callable[[int, int], None] = lambda done, total: None,
) -> Tensor:
    """Return [blobs, kinds, rings, width] on the CPU: tokens pooled over the three axes, and over each ring."""
    distances = (torch.arange(CROP_GRID_SIZE) - CROP_GRID_SIZE // 2).abs()
    rings = (torch.maximum(distances[:, None], distances) == torch.arange(RING_COUNT)[:, None, None]).float()
    rings /= rings.sum((1, 2), keepdim=True)
    pooled = []
    for start in range(0, blobs.row_count, BATCH_SIZE):
        report_progress(start, blobs.row_count)
        views = render_views(volume, blobs.select_rows(slice(start, start + BATCH_SIZE)))
        tokens = encode_crops(encoder, views.flatten(1, 2), block).unflatten(1, views.shape[1:3])
        pooled.append(torch.einsum("ngyxw,ryx->ngrw", tokens.mean(2), rings))
    return torch.cat(pooled)
