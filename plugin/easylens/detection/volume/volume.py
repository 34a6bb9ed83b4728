"""A study resampled to cubic voxels. Positions are (slice, row, column) in millimeters from its first voxel."""

import math
from functools import cached_property
from typing import NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from easylens.bank.schema import Arrays
from easylens.detection.volume.body import segment_body
from easylens.detection.volume.filters import blur_volume, interpolate_volume
from easylens.detection.volume.requirements import MIN_STUDY_WIDTH_MM
from easylens.errors import InputError
from easylens.imaging import Study

MIN_OCTAVE_SIZE = 6  # voxels along the shortest side, below which the pyramid ends
MIN_WIDTH_VOXELS = 8
MAX_VOXEL_COUNT = 10**9  # 2 m of a body in a field of 700 mm, at 1 mm
MAX_WIDTH_MM = 1000.0
RESAMPLED_SLAB_THICKNESS = 32
INTENSITY_RANGE = (-1.0, 2.0)  # where the display range is 0 to 1
MIN_VALUE = -1000.0  # air on CT; scanners pad with lower values


class VolumeSpec(NamedTuple):
    """How a bank resamples its studies. Every stored descriptor depends on it."""

    voxel_mm: float
    max_intensity: float  # some sources clip their values, and the detector must not learn the source
    context_octave: int  # the pyramid level of the body mask and the voxel-wise detector
    reads_display_pixels: bool = False  # a bank built in format 2 reads the model's 8-bit image

    @classmethod
    def from_arrays(cls, arrays: Arrays) -> Self:
        return cls(float(arrays["voxel_mm"][0]), float(arrays["max_intensity"][0]), int(arrays["context_octave"][0]))

    def to_arrays(self) -> Arrays:
        return {key: np.array([getattr(self, key)]) for key in ("voxel_mm", "max_intensity", "context_octave")}

    @property
    def view_kind_count(self) -> int:
        """How many kinds of view of a candidate are encoded: projections, and in format 2 planes as well."""
        return 2 if self.reads_display_pixels else 1

    @property
    def context_mm(self) -> float:
        return float(self.voxel_mm * 2**self.context_octave)


def read_intensities(study: Study, *index: int | slice) -> np.ndarray:
    """Return the scan's own values, scaled so that its display range is 0 to 1, without rounding."""
    values = study.get_values(*index)
    if values.ndim > 3 - sum(isinstance(item, int) for item in index):
        values = values.mean(-1)
    black, white = study.display_range
    scaled = np.fmax(values, np.float32(min(MIN_VALUE, black, white)))  # fmax also replaces NaN
    scaled -= black
    scaled *= 1 / (white - black)
    return np.asarray(scaled.clip(*INTENSITY_RANGE, out=scaled))


def check_extent(study: Study, voxel_mm: float) -> None:
    """Refuse a volume whose header gives it an impossible size."""
    length_mm, *widths_mm = study.extent_mm or (0.0, 0.0, 0.0)
    size = " x ".join(f"{side:.4g}" for side in (*widths_mm[::-1], length_mm))
    if min(widths_mm) < MIN_WIDTH_VOXELS * voxel_mm or max(widths_mm) > MAX_WIDTH_MM:
        raise InputError(
            f"{study.path} measures {size} mm, and 3-D detection with this bank needs a width in "
            f"[{MIN_WIDTH_VOXELS * voxel_mm:g}, {MAX_WIDTH_MM:g}] mm. Check the pixel spacing in its header."
        )
    if length_mm * math.prod(widths_mm) > MAX_VOXEL_COUNT * voxel_mm**3:
        raise InputError(
            f"{study.path} measures {size} mm, which exceeds {MAX_VOXEL_COUNT:,} of the bank's {voxel_mm:g} mm voxels. "
            "Check the spacing in its header, or split the scan."
        )


class Volume:
    """A Gaussian pyramid of a study's intensities: `octaves[k]` has voxels of `voxel_mm * 2**k`."""

    def __init__(self, study: Study, spec: VolumeSpec, device: torch.device | str = "cpu") -> None:
        assert study.geometry is not None and study.extent_mm is not None
        check_extent(study, spec.voxel_mm)
        self.spec, self.voxel_mm, self.device = spec, spec.voxel_mm, torch.device(device)
        self.length_mm, self.slice_spacing_mm = study.extent_mm[0], study.geometry.spacing
        self.is_crop = min(study.extent_mm[1:]) < MIN_STUDY_WIDTH_MM
        self.slice_depths_mm = study.geometry.depths - study.geometry.depths[0]
        self.pixel_mm = np.linalg.norm(study.geometry.steps[1:], axis=1)
        self.octaves = [self._resample_study(study)]
        while min(self.octaves[-1].shape) >= MIN_OCTAVE_SIZE:
            self.octaves.append(blur_volume(self.octaves[-1], stride=2))

    @cached_property
    def context_intensities(self) -> Tensor:
        """The intensities on voxels of `spec.context_mm`."""
        values = self.octaves[min(self.spec.context_octave, len(self.octaves) - 1)]
        for _ in range(self.spec.context_octave - len(self.octaves) + 1):
            values = blur_volume(values, stride=2)
        return values

    @cached_property
    def body_mask(self) -> np.ndarray:
        """On voxels of `spec.context_mm`. All of a crop counts as body."""
        intensities = self.context_intensities.cpu().numpy()
        return np.ones(intensities.shape, bool) if self.is_crop else segment_body(intensities)

    def locate_context_voxels(self, positions_mm: Tensor) -> tuple[np.ndarray, ...]:
        """Return the index arrays of the `body_mask` voxels nearest to [..., 3] positions."""
        indices = np.rint(positions_mm.cpu().numpy() / self.spec.context_mm).astype(int)
        return tuple(np.moveaxis(indices.clip(0, np.array(self.body_mask.shape) - 1), -1, 0))

    def sample_intensities(self, centers_mm: Tensor, scales_mm: Tensor, offsets: Tensor, octave: int) -> Tensor:
        """Interpolate one octave at `center + scale * offset`. The edge voxels repeat beyond the scan.

        Args:
            centers_mm: [n, 3]. Centers on nearby slices are interpolated faster, and more precisely.
            scales_mm: [n].
            offsets: [m, 3].
            octave: Clipped to the last one.

        Returns:
            [n, m] on the volume's device.
        """
        octave = min(octave, len(self.octaves) - 1)
        values, voxel_mm = self.octaves[octave], self.voxel_mm * 2**octave
        centers, scales = centers_mm.to(self.device) / voxel_mm, scales_mm.to(self.device)[:, None] / voxel_mm
        slices, rows, columns = (
            torch.addcmul(centers[:, axis, None], scales, axis_offsets).clamp_(0, values.shape[axis] - 1)
            for axis, axis_offsets in enumerate(offsets.to(self.device).T.contiguous())
        )
        return interpolate_volume(values, slices, rows, columns)

    def convert_to_indices(self, positions_mm: np.ndarray) -> np.ndarray:
        """Convert [n, 3] positions to the study's fractional (slice, row, column)."""
        slices = np.interp(positions_mm[:, 0], self.slice_depths_mm, np.arange(len(self.slice_depths_mm)))
        return np.column_stack([slices, positions_mm[:, 1:] / self.pixel_mm])

    def convert_to_positions(self, indices: np.ndarray) -> np.ndarray:
        """Invert `convert_to_indices`."""
        depths = np.interp(indices[:, 0], np.arange(len(self.slice_depths_mm)), self.slice_depths_mm)
        return np.column_stack([depths, indices[:, 1:] * self.pixel_mm])

    def _resample_study(self, study: Study) -> Tensor:
        row_weights, column_weights = (
            _build_resampling_matrix(np.arange(count) * step, step, self.voxel_mm).to_sparse().to(self.device)
            for count, step in zip(study.size[::-1], self.pixel_mm, strict=True)
        )

        def resample_slice(index: int) -> Tensor:
            pixels = (
                study.get_grayscale(index) / 255 if self.spec.reads_display_pixels else read_intensities(study, index)
            )
            plane = torch.from_numpy(pixels).to(self.device).clamp_(max=self.spec.max_intensity)
            return (column_weights @ (row_weights @ plane).T.contiguous()).T

        slice_weights = _build_resampling_matrix(self.slice_depths_mm, self.slice_spacing_mm, self.voxel_mm)
        result = torch.empty(len(slice_weights), len(row_weights), len(column_weights), device=self.device)
        slabs = zip(slice_weights.split(RESAMPLED_SLAB_THICKNESS), result.split(RESAMPLED_SLAB_THICKNESS), strict=True)
        for weights, slab in slabs:
            sources = weights.any(0).nonzero()[:, 0]
            planes = torch.stack([resample_slice(index) for index in sources.tolist()])
            slab.flatten(1).copy_(weights[:, sources].to_sparse().to(self.device) @ planes.flatten(1))
        return result


def _build_resampling_matrix(positions_mm: np.ndarray, step_mm: float, voxel_mm: float) -> Tensor:
    """Return [voxels, positions] weights: linear interpolation, widened to an average where the source is finer."""
    targets = np.arange(int(positions_mm[-1] / voxel_mm + 1e-6) + 1) * voxel_mm
    sources = np.arange(len(positions_mm))
    distances = abs(np.interp(targets, positions_mm, sources)[:, None] - sources)
    weights = (1 - distances / max(1, voxel_mm / step_mm)).clip(min=0)
    return torch.from_numpy(weights / weights.sum(1, keepdims=True)).float()
