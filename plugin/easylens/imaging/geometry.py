"""The mapping between voxels and patient coordinates.

Positions are LPS millimetres, and arrays are [slices, rows, columns].
"""

from dataclasses import dataclass
from functools import cached_property
from itertools import permutations, product
from typing import NamedTuple

import numpy as np

LPS_TO_RAS = np.diag([-1.0, -1.0, 1.0, 1.0])  # self-inverse

# By the patient axis of the slice direction: the (patient axis, sign) of slices, rows and columns in radiological
# orientation.
_RADIOLOGICAL_AXES = {
    0: ((0, 1), (2, -1), (1, 1)),  # sagittal
    1: ((1, 1), (2, -1), (0, 1)),  # coronal
    2: ((2, 1), (1, 1), (0, 1)),  # axial
}
_SUPERIOR_AXIS = 2
_THICK_SLICE_RATIO = 1.6  # of the longest voxel side to the median one


class AxisTransform(NamedTuple):
    """A permutation of an array's first three axes, followed by flips: from stored to display orientation."""

    order: tuple[int, ...] = (0, 1, 2)
    flips: tuple[int, ...] = ()

    @property
    def changes_slice_axis(self) -> bool:
        """Whether the displayed slices are in another plane than the stored ones."""
        return self.order[0] != 0

    def apply(self, array: np.ndarray) -> np.ndarray:
        """Return a view of a stored array in display orientation."""
        return np.flip(array.transpose(*self.order, *range(3, array.ndim)), self.flips)

    def apply_inverse(self, array: np.ndarray) -> np.ndarray:
        """Return a view of a displayed array in stored orientation."""
        return np.flip(array, self.flips).transpose(*np.argsort(self.order), *range(3, array.ndim))


@dataclass(frozen=True, eq=False)
class Geometry:
    """A voxel grid with one origin per slice, so that uneven spacing, missing slices and gantry tilt are exact."""

    origins: np.ndarray  # [slices, 3], the center of each slice's first pixel
    steps: np.ndarray  # [3, 3], the typical displacement to the next slice, row and column
    shape: tuple[int, ...]

    @classmethod
    def from_regular_grid(cls, origin: np.ndarray, steps: np.ndarray, shape: tuple[int, ...]) -> Geometry:
        """Return the geometry of evenly spaced slices, the first of which is at `origin`."""
        return cls(origin + np.arange(shape[0])[:, None] * steps[0], steps, shape)

    @cached_property
    def normal(self) -> np.ndarray:
        """The unit normal of the slices, in the direction of increasing slice index."""
        normal = np.cross(self.steps[1], self.steps[2])
        return normal / np.linalg.norm(normal) * np.sign(normal @ self.steps[0])

    @cached_property
    def depths(self) -> np.ndarray:
        """Each slice's position along the normal, ascending."""
        return self.origins @ self.normal

    @property
    def spacing(self) -> float:
        """The typical distance between slices along the normal, in millimetres."""
        return float(self.steps[0] @ self.normal)

    @property
    def is_regular(self) -> bool:
        """Whether the slices are evenly spaced, to within 5%."""
        return bool(np.allclose(np.diff(self.origins, axis=0), self.steps[0], atol=0.05 * self.spacing))

    def voxel_to_position(self, slice: float, row: float, column: float) -> np.ndarray:
        """Return the LPS position [3] of fractional voxel coordinates, extrapolated beyond the end slices."""
        clipped_slice = np.clip(slice, 0, len(self.origins) - 1)
        slice_indices = np.arange(len(self.origins))
        origin = [np.interp(clipped_slice, slice_indices, coordinates) for coordinates in self.origins.T]
        return origin + np.array([slice - clipped_slice, row, column]) @ self.steps

    def find_nearest_slices(self, depths: np.ndarray) -> np.ndarray:
        """Return the index of the nearest slice to each of `depths`."""
        midpoints = (self.depths[1:] + self.depths[:-1]) / 2
        return np.searchsorted(midpoints, depths)

    def locate_points(self, points: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the nearest slice to each of the [n, 3] `points`, and their coordinates relative to it.

        Returns:
            The slice indices [n], and [n, 3] of (offset from that slice in millimetres, row, column).
        """
        slice_indices = self.find_nearest_slices(points @ self.normal)
        return slice_indices, (points - self.origins[slice_indices]) @ np.linalg.inv([self.normal, *self.steps[1:]])

    def positions_to_voxels(self, points: np.ndarray) -> np.ndarray:
        """Return [..., 3] LPS `points` as fractional (slice, row, column), with the slice clipped to the scan."""
        slice_indices = np.arange(len(self.depths))
        slices = np.interp(points @ self.normal, self.depths, slice_indices)
        position_to_pixel = np.linalg.inv([self.normal, *self.steps[1:]])[:, 1:]
        origin_pixels = self.origins @ position_to_pixel
        offsets = np.stack([np.interp(slices, slice_indices, coordinates) for coordinates in origin_pixels.T], -1)
        return np.concatenate([slices[..., None], points @ position_to_pixel - offsets], -1)

    def matches_grid(self, other: Geometry) -> bool:
        """Return whether each voxel coincides with its counterpart in the regular grid `other`, in any axis order."""
        projections = self.steps @ (other.steps.T / np.linalg.norm(other.steps, axis=1))
        order = abs(projections).argmax(axis=1)
        if len(set(order)) < 3 or tuple(other.shape[axis] for axis in order) != self.shape:
            return False
        max_index = np.array(self.shape) - 1
        corners = np.array(list(product(range(self.shape[0]), (0, max_index[1]), (0, max_index[2]))))
        positions = self.origins[corners[:, 0]] + corners[:, 1:] @ self.steps[1:]
        actual_voxels = ((positions - other.origins[0]) @ np.linalg.inv(other.steps))[:, order]
        expected_voxels = np.where(projections[range(3), order] > 0, corners, max_index - corners)
        return bool((abs(actual_voxels - expected_voxels) < 0.5).all())

    def reorient(self) -> tuple[Geometry, AxisTransform]:
        """Return the geometry in radiological orientation, and the transform that reorients an array to match.

        The result is axial, unless the scan was acquired as thick slices, or as a thin slab, in another plane.
        """
        step_lengths = np.linalg.norm(self.steps, axis=1)
        cosines = abs(self.steps) / step_lengths[:, None]
        patient_axes = max(permutations(range(3)), key=lambda axes: cosines[range(3), axes].sum())  # by array axis
        slice_axis = self._select_slice_axis(step_lengths, axial_axis=patient_axes.index(_SUPERIOR_AXIS))

        target_axes = _RADIOLOGICAL_AXES[patient_axes[slice_axis]]
        order = [patient_axes.index(patient_axis) for patient_axis, _ in target_axes]
        signs = np.array(
            [
                sign * np.sign(self.steps[array_axis, patient_axis])
                for array_axis, (patient_axis, sign) in zip(order, target_axes, strict=True)
            ]
        )
        steps = self.steps[order] * signs[:, None]
        shape = tuple(self.shape[array_axis] for array_axis in order)
        old_origin_voxel = (signs < 0) * (np.array(shape) - 1)  # in the new grid
        if slice_axis == 0:
            geometry = Geometry(self.origins[:: int(signs[0])] - old_origin_voxel[1:] @ steps[1:], steps, shape)
        else:
            geometry = Geometry.from_regular_grid(self.origins[0] - old_origin_voxel @ steps, steps, shape)
        return geometry, AxisTransform(tuple(order), tuple(np.flatnonzero(signs < 0).tolist()))

    def _select_slice_axis(self, step_lengths: np.ndarray, axial_axis: int) -> int:
        """Return the array axis to display slices along."""
        if not self.is_regular:
            return 0
        if 1 in self.shape:
            return self.shape.index(1)
        if step_lengths.max() > _THICK_SLICE_RATIO * np.median(step_lengths):
            return int(step_lengths.argmax())
        extents = step_lengths * self.shape
        thinnest_axis = int(extents.argmin())
        # A cropped axial scan can be thin too, so the limit is stricter across the stored slice direction.
        max_slab_extent = np.median(extents) / (2 if thinnest_axis == 0 else 4)
        return thinnest_axis if extents[thinnest_axis] < max_slab_extent else axial_axis
