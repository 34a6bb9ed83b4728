"""Rotation-invariant shape descriptors, sampled along rays from a blob's center.

Each ray is also read as its running minimum, which stays high only while the ray is inside the center's structure.
That separates a lesion from a vessel, which continues, and ignores unconnected structures nearby.
"""

from collections.abc import Sequence

import numpy as np
import torch
from scipy.special import sph_harm_y
from torch import Tensor

from easylens.detection.volume.blobs import SCALE_DIAMETERS, Blobs
from easylens.detection.volume.volume import Volume

MAX_DESCRIBED_DIAMETER = 20  # voxels. A wider blob is described as this wide, so large lesions share small ones' data.
MIN_CONTRAST = 0.03
LEVEL_COUNT = 4  # features at the start of each block: background, foreground, contrast and size
CHUNK_SAMPLE_COUNT = 2**18


class RayDescriptor:
    """One layout of rays, and the descriptor computed from it.

    Args:
        radii: Of the sampled shells, as multiples of the blob's radius.
        ray_count: Samples per shell.
        max_degree: Of the spherical harmonics that each shell is expanded in.
        max_shell_offset: Each shell is correlated with this many outer shells.
        ranks: The order statistics of each shell to include.
    """

    def __init__(
        self, radii: Sequence[float], ray_count: int, max_degree: int, max_shell_offset: int, ranks: Sequence[int] = ()
    ) -> None:
        directions = build_sphere_directions(ray_count)
        self._offsets = torch.cat([torch.zeros(1, 3), (torch.tensor(radii)[:, None, None] * directions).flatten(0, 1)])
        self._harmonics = [_build_harmonics(degree, directions) for degree in range(1, max_degree + 1)]
        self._background_shells = [shell for shell, radius in enumerate(radii) if 1 <= radius < 3]
        self._ray_count, self._max_shell_offset, self._ranks = ray_count, max_shell_offset, list(ranks)
        # The descriptor's blocks, which are whitened separately.
        blocks = self._compute_blocks(torch.zeros(1, len(self._offsets)), torch.ones(1))
        self.block_widths = [block.shape[1] for block in blocks]

    def describe_blobs(self, volume: Volume, blobs: Blobs) -> Tensor:
        """Return [blobs, features] on the CPU."""
        octaves = (blobs.diameters / (1.5 * SCALE_DIAMETERS[0] * volume.voxel_mm)).log2().floor().clamp(min=0)
        descriptors, order = torch.empty(blobs.row_count, sum(self.block_widths)), blobs.centers[:, 0].argsort()
        for octave in octaves.unique().tolist():
            for rows in order[octaves[order] == octave].split(CHUNK_SAMPLE_COUNT // len(self._offsets)):
                centers, diameters, contrasts = (column.to(volume.device) for column in blobs.select_rows(rows))
                samples = volume.sample_intensities(centers, diameters / 2, self._offsets, int(octave))
                samples *= contrasts.sign()[:, None]  # a dark blob is described as a bright one
                descriptors[rows] = torch.cat(self._compute_blocks(samples, diameters / volume.voxel_mm), 1).cpu()
        return descriptors

    def get_levels(self, descriptors: Tensor) -> tuple[Tensor, Tensor]:
        """Return each blob's background and foreground intensity. Both are negated for a dark blob."""
        return descriptors[:, 0], descriptors[:, 1]

    def compute_isolation(self, descriptors: Tensor) -> Tensor:
        """Return how far the running minima fall from the first shell to the background: about 1 for a free sphere."""
        first_mean = self.block_widths[0] + LEVEL_COUNT
        return descriptors[:, first_mean] - 3 * descriptors[:, first_mean + self._background_shells[1]].clamp(min=0)

    def _compute_blocks(self, samples: Tensor, voxel_diameters: Tensor) -> list[Tensor]:
        """Take [blobs, 1 + shells * rays] samples, and return two or three [blobs, features] blocks."""
        shells = samples[:, 1:].unflatten(1, (-1, self._ray_count))
        surround = shells[:, self._background_shells].flatten(1)
        background = _sort_rows(surround)[:, surround.shape[1] // 10 - 1] if self._ranks else surround.amin(1)
        foreground = torch.maximum(samples[:, 0], shells[:, 0].mean(1))
        contrast = (foreground - background).clamp(min=MIN_CONTRAST)
        relative = (shells - background[:, None, None]).div_(contrast[:, None, None]).clamp_(-0.2, 1.5)
        minima = relative.clone()
        for shell in range(1, minima.shape[1]):
            minima[:, shell].clamp_(max=minima[:, shell - 1])
        log_diameters = voxel_diameters.clamp(max=MAX_DESCRIBED_DIAMETER).log()
        levels = torch.stack([background, foreground, 0.3 * contrast.log(), 0.3 * log_diameters], 1)
        blocks = [self._compute_spectrum(relative), self._compute_spectrum(minima)]
        if self._ranks:
            blocks.append(_sort_rows(minima)[..., self._ranks].flatten(1) / 3)
        return [torch.cat([levels, block], 1) for block in blocks]

    def _compute_spectrum(self, shells: Tensor) -> Tensor:
        """Return each shell's mean, its amplitude at each degree, and its correlation with outer shells."""
        features = [shells.mean(2)]
        for harmonics in self._harmonics:
            terms = (harmonics.to(shells.device) @ shells.flatten(0, 1).T).unflatten(1, shells.shape[:2])
            amplitudes = terms.square().sum(0).sqrt()
            features.append(amplitudes)
            for offset in range(1, self._max_shell_offset + 1):
                overlap = (terms[..., offset:] * terms[..., :-offset]).sum(0)
                features.append(overlap / 2 / (amplitudes[:, offset:] * amplitudes[:, :-offset] + 1e-3).sqrt())
        return torch.cat(features, 1)


def build_sphere_directions(count: int) -> Tensor:
    """Return [count, 3] unit vectors: a Fibonacci spiral over a hemisphere, then their opposites."""
    steps = torch.arange(count // 2)
    heights, angles = (steps + 0.5) / len(steps), steps * torch.pi * (3 - 5**0.5)
    widths = (1 - heights**2).sqrt()
    hemisphere = torch.stack([heights, widths * angles.cos(), widths * angles.sin()], 1)
    return torch.cat([hemisphere, -hemisphere])


def _sort_rows(values: Tensor) -> Tensor:
    """Sort along the last axis. On a CPU, numpy's vectorized sort is many times faster than torch's."""
    return torch.from_numpy(np.sort(values.numpy())) if values.is_cpu else values.sort().values


def _build_harmonics(degree: int, directions: Tensor) -> Tensor:
    """Return the [2 * degree + 1, directions] weights of a shell's real spherical harmonics of one degree."""
    z, y, x = directions.double().numpy().T
    values = sph_harm_y(degree, np.arange(degree + 1), np.arccos(z)[:, None], np.arctan2(x, y)[:, None])
    real = np.column_stack([values[:, 0].real, 2**0.5 * values[:, 1:].real, 2**0.5 * values[:, 1:].imag])
    return torch.from_numpy(real.T * np.sqrt(4 * np.pi) / len(directions)).float().contiguous()


COARSE_RAYS = RayDescriptor((0.4, 0.8, 1.25, 1.8, 2.7), ray_count=24, max_degree=2, max_shell_offset=1)
FINE_RAYS = RayDescriptor(
    (0.25, 0.5, 0.75, 1, 1.25, 1.5, 1.8, 2.2, 2.7, 3.3, 4, 5),
    ray_count=128,
    max_degree=4,
    max_shell_offset=3,
    ranks=(0, 12, 32, 52, 72, 88, 100, 110, 118, 123, 126, 127),
)
