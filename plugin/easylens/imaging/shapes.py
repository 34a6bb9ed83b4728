"""Rasterization of point and box annotations, for lesions that have no mask."""

from dataclasses import dataclass
from itertools import product

import numpy as np

from easylens.errors import InputError
from easylens.imaging.alignment import Mask, has_points_outside, reorient_stored_plane
from easylens.imaging.study import Study


@dataclass(frozen=True)
class Ellipsoid:
    """A sphere, or the ellipsoid inscribed in a box, aligned with the patient axes, in LPS millimetres."""

    center: tuple[float, ...]
    radii: tuple[float, ...]

    def draw(self, study: Study) -> Mask:
        """Return the pixels whose centers are inside the ellipsoid, always including the one at its center."""
        geometry = study.geometry
        if geometry is None:
            raise InputError(f"{study.path} has no patient coordinates. Specify its points and boxes in pixels.")
        center = np.array(self.center)
        (nearest_slice,), (coordinates,) = geometry.locate_points(center[None])
        offset_mm, center_pixel = coordinates[0], coordinates[1:]
        normal_radius = np.linalg.norm(self.radii * geometry.normal)
        is_in_gap = abs(offset_mm) > normal_radius + geometry.spacing
        if is_in_gap or has_points_outside(geometry, center[None], exclude_gaps=False):
            position = ", ".join(f"{coordinate:g}" for coordinate in center)
            raise InputError(
                f"The point ({position}) is outside {study.path}. Positions are LPS millimetres, as in DICOM."
            )
        if abs(offset_mm) > normal_radius / 2:  # a thick slice also images the tissue between slice centers
            center = center - offset_mm * geometry.normal

        radii = np.maximum(self.radii, abs(geometry.steps).max(axis=0) / 2)  # at least half a voxel
        corners = geometry.positions_to_voxels(center + radii * np.array(list(product((-1, 1), repeat=3))))
        first, last = np.clip([corners.min(0), corners.max(0) + 1], 0, np.array(geometry.shape) - 1).astype(int)
        box = np.s_[first[1] : last[1] + 1, first[2] : last[2] + 1]
        pixel_offsets_mm = np.moveaxis(np.mgrid[box], 0, -1) @ geometry.steps[1:]
        mask = {int(nearest_slice): _draw_pixel(geometry.shape[1:], np.rint(center_pixel))}
        for index in range(first[0], last[0] + 1):
            inside = np.linalg.norm((geometry.origins[index] + pixel_offsets_mm - center) / radii, axis=-1) <= 1
            if inside.any():
                mask.setdefault(index, np.zeros(geometry.shape[1:], bool))[box] |= inside
        return mask


@dataclass(frozen=True)
class Ellipse:
    """A disc, or the ellipse inscribed in a box, as (x, y) in pixels from the image's top-left corner."""

    center: tuple[float, ...]
    radii: tuple[float, ...]
    slice: int | None = None

    def draw(self, study: Study) -> Mask:
        """Return the pixels whose centers are inside the ellipse, always including the one at its center."""
        if study.is_volume and study.geometry:  # programs index a volume's voxels from different corners
            raise InputError(
                f"{study.path} is a volume with patient coordinates. Specify its points and boxes in millimetres."
            )
        if study.is_volume and self.slice not in range(len(study)):
            raise InputError(f"{study.path} has the slices 0 to {len(study) - 1}. Select one in the slice column.")
        x, y = self.center
        height, width = study.stored_plane_shape
        if not (0 <= x <= width and 0 <= y <= height):
            raise InputError(f"The point ({x:g}, {y:g}) is outside {study.path}, which is {width}x{height}.")
        radius_x, radius_y = np.maximum(self.radii, 0.5)
        rows, columns = np.ogrid[:height, :width]
        inside = ((columns + 0.5 - x) / radius_x) ** 2 <= 1 - ((rows + 0.5 - y) / radius_y) ** 2
        plane = inside | _draw_pixel((height, width), np.floor([y, x]))
        index = (self.slice or 0) if study.is_volume else 0
        return {index: reorient_stored_plane(study, plane)}


type Shape = Ellipsoid | Ellipse


def _draw_pixel(shape: tuple[int, ...], pixel: np.ndarray) -> np.ndarray:
    """Return a bool array in which only `pixel`, a (row, column) clipped to `shape`, is set."""
    plane = np.zeros(shape, bool)
    plane[tuple(np.clip(pixel, 0, np.array(shape) - 1).astype(int))] = True
    return plane
