"""A scan as registration reads it: a pyramid of cubic voxels in patient coordinates, with its field of view."""

from itertools import product

import numpy as np
import SimpleITK as sitk
import torch
from scipy import ndimage

from easylens.detection.volume.filters import blur_volume
from easylens.detection.volume.volume import Volume, VolumeSpec
from easylens.imaging import Study

OCTAVE_COUNT = 4
BODY_OCTAVE = 1
PADDING_RADIUS = 1.04  # of the inscribed circle's; a CT is padded with one value beyond it
THICKNESS_SIGMA = 0.4  # the standard deviation of a slice's profile, as a fraction of its spacing


class ScanGrid:
    """The windowed intensities of a volume, on voxels of `voxel_mm * 2**octave`.

    Args:
        study: A volume with patient coordinates.
        voxel_mm: The side of the finest voxels.
        slice_mm: Thinner slices are blurred to this spacing, so that two scans have one resolution.
    """

    def __init__(self, study: Study, voxel_mm: float, slice_mm: float) -> None:
        assert study.geometry
        self.study, self.voxel_mm, self._geometry = study, voxel_mm, study.geometry
        volume = Volume(study, VolumeSpec(voxel_mm, max_intensity=1, context_octave=BODY_OCTAVE))
        self._body_mask, values = volume.body_mask, volume.octaves[0].clamp_(min=0)
        excess_variance = slice_mm**2 - max(volume.slice_spacing_mm, voxel_mm) ** 2
        if excess_variance > 0:
            sigma = THICKNESS_SIGMA * excess_variance**0.5 / voxel_mm
            values = torch.from_numpy(ndimage.gaussian_filter1d(values.numpy(), sigma, 0, mode="nearest", truncate=2.5))
        self._octaves = [values]
        while len(self._octaves) < OCTAVE_COUNT:
            self._octaves.append(blur_volume(self._octaves[-1], stride=2))
        # The displacement of one millimeter along each axis. With gantry tilt, they aren't orthogonal.
        self._axes = self._geometry.steps / np.array([volume.slice_spacing_mm, *volume.pixel_mm])[:, None]
        self._is_round = _has_round_field(study)

    def covers_positions(self, positions_mm: np.ndarray) -> np.ndarray:
        """Return whether each of [n, 3] LPS positions lies on a slice, and within the field of view."""
        geometry = self._geometry
        offsets_mm, rows, columns = geometry.locate_points(positions_mm)[1].T
        return (abs(offsets_mm) <= 0.8 * geometry.spacing) & self._covers_pixels(rows, columns)

    def sample_intensities(self, positions_mm: np.ndarray) -> np.ndarray:
        """Interpolate the finest octave at [..., 3] LPS positions."""
        indices = (positions_mm - self._geometry.origins[0]) @ np.linalg.inv(self._axes * self.voxel_mm)
        return ndimage.map_coordinates(self._octaves[0].numpy(), np.moveaxis(indices, -1, 0), order=1, mode="nearest")

    def sample_body_positions(self, count: int) -> np.ndarray:
        """Return [count, 3] LPS positions within the body, drawn with a fixed seed."""
        indices = np.random.default_rng(0).choice(np.argwhere(self._body_mask), count)
        return np.asarray(self._geometry.origins[0] + indices @ self._axes * self.voxel_mm * 2**BODY_OCTAVE)

    def get_body_mask(self, octave: int) -> np.ndarray:
        """Return the body's mask at an octave from `BODY_OCTAVE` on."""
        return self._body_mask[(slice(None, None, 2 ** (octave - BODY_OCTAVE)),) * 3]

    def build_images(self, octave: int) -> tuple[sitk.Image, sitk.Image]:
        """Return an octave's intensities, and the mask of its field of view."""
        values, voxel_mm = self._octaves[octave].numpy(), self.voxel_mm * 2**octave
        pixels = np.indices(values.shape[1:]) * voxel_mm / np.reshape(self.study.spacing_mm or (), (2, 1, 1))
        coverage = np.broadcast_to(self._covers_pixels(*pixels), values.shape).astype(np.uint8)
        lengths = np.linalg.norm(self._axes, axis=1)
        image, mask = sitk.GetImageFromArray(values), sitk.GetImageFromArray(coverage)
        image.SetOrigin(self._geometry.origins[0].tolist())
        image.SetSpacing((voxel_mm * lengths[::-1]).tolist())
        image.SetDirection((self._axes / lengths[:, None])[::-1].T.ravel().tolist())
        mask.CopyInformation(image)
        return image, mask

    def build_axis_aligned_images(self, octave: int) -> tuple[sitk.Image, sitk.Image]:
        """Return `build_images`, resampled along the patient's axes."""
        image, mask = self.build_images(octave)
        corner_indices = product(*((0, size - 1) for size in image.GetSize()))
        corners = np.array([image.TransformIndexToPhysicalPoint(index) for index in corner_indices])
        voxel_mm = self.voxel_mm * 2**octave
        reference = sitk.Image((np.ptp(corners, axis=0) / voxel_mm + 1.5).astype(int).tolist(), sitk.sitkUInt8)
        reference.SetOrigin(corners.min(0).tolist())
        reference.SetSpacing([voxel_mm] * 3)
        aligned_mask = sitk.Resample(mask, reference, interpolator=sitk.sitkNearestNeighbor)
        return sitk.Resample(image, reference), sitk.Cast(aligned_mask, sitk.sitkFloat32)

    def _covers_pixels(self, rows: np.ndarray, columns: np.ndarray) -> np.ndarray:
        return _compute_field_radii(self.study, rows, columns, self._is_round) <= 1


def _compute_field_radii(study: Study, rows: np.ndarray, columns: np.ndarray, is_round: bool) -> np.ndarray:
    """Return each pixel's distance from the image's center, which is 1 on the edge of its field of view."""
    width, height = study.size
    offsets = abs(2 * rows + 1 - height) / height, abs(2 * columns + 1 - width) / width
    return np.asarray(np.hypot(*offsets) if is_round else np.maximum(*offsets))


def _has_round_field(study: Study) -> bool:
    plane = study.get_values(len(study) // 2)
    rows, columns = np.arange(plane.shape[0])[:, None], np.arange(plane.shape[1])
    corners = plane[_compute_field_radii(study, rows, columns, is_round=True) > PADDING_RADIUS]
    return bool(corners.size and corners.min() == corners.max())
