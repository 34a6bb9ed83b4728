"""Multiplanar reconstruction around a point in a study. The report and the review page show the same views.

Lengths are in millimeters, or in pixels where a study has no spacing.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from PIL import Image
from scipy import ndimage

from easylens.imaging.study import Point, Study
from easylens.imaging.windows import scale_to_uint8
from easylens.results.study_findings import StudyFinding

PLANE_SIZE = 192  # samples along each side of a plane
MIN_VIEW_SPAN = 48.0  # so that most small lesions are shown at one scale
_LEFT, _POSTERIOR, _SUPERIOR = np.eye(3)
_PLANE_DIRECTIONS = {  # in patient coordinates: down the image, across it, and normal to it
    "Axial": (_POSTERIOR, _LEFT, _SUPERIOR),
    "Coronal": (-_SUPERIOR, _LEFT, _POSTERIOR),
    "Sagittal": (-_SUPERIOR, _POSTERIOR, _LEFT),
}


class SlicePoint(NamedTuple):
    """A point on or between slices, in pixels; (0, 0) is the top-left corner of the top-left pixel."""

    slice: float
    x: float
    y: float


class Plane(NamedTuple):
    """A square section through a study."""

    name: str
    edges: str  # as from `get_edge_letters`
    values: np.ndarray  # [PLANE_SIZE, PLANE_SIZE] voxel values, with a last axis of 3 for color; NaN outside the study
    voxels: np.ndarray  # [PLANE_SIZE, PLANE_SIZE, 3]: each sample's fractional (slice, row, column)

    def render_image(self, study: Study) -> Image.Image:
        """Return the plane as an 8-bit image in the study's window."""
        return Image.fromarray(scale_to_uint8(self.values, *study.display_range))


def get_length_unit(study: Study) -> str:
    """Return "mm", or "px" if the study has no pixel spacing."""
    return "mm" if study.pixel_mm else "px"


def locate_position(study: Study, position_mm: Point) -> SlicePoint | None:
    """Convert an LPS position to slice coordinates. Return None if the study has no geometry."""
    if study.geometry is None:
        return None
    slice_index, row, column = study.geometry.positions_to_voxels(np.array([position_mm]))[0].tolist()
    return SlicePoint(slice_index, column + 0.5, row + 0.5)


def compute_center(study: Study, finding: StudyFinding) -> SlicePoint:
    """Return the finding's position, or else the center of its bounding box."""
    if finding.position_mm and (center := locate_position(study, finding.position_mm)):
        return center
    vertices = _get_vertices(finding)
    x, y = ((vertices.min(0) + vertices.max(0)) / 2).tolist()
    return SlicePoint(finding.slice, x, y)


def compute_view_center(study: Study, finding: StudyFinding) -> SlicePoint:
    """Return the middle of the finding's long axis, so that a view through it shows where it was measured."""
    if not finding.long_axis:
        return compute_center(study, finding)
    return SlicePoint(finding.slice, *np.mean(finding.long_axis, axis=0).tolist())


def compute_diameter(study: Study, finding: StudyFinding) -> float:
    """Return the finding's measured diameter, or else the mean side of its bounding box."""
    if finding.diameter_mm:
        return finding.diameter_mm
    return round(float(np.ptp(_get_vertices(finding), axis=0).mean()) * (study.pixel_mm or 1), 1)


def compute_view_span(diameter: float | None) -> float:
    """Return the side length of a view that shows a lesion with its surroundings."""
    return max(MIN_VIEW_SPAN, 3 * (diameter or 0))


def get_edge_letters(study: Study) -> str:
    """Return the patient's direction at a slice's left, right, top and bottom edges, such as "RLAP"; "" if unknown."""
    return "" if study.geometry is None else _format_edge_letters(*study.geometry.steps[1:])


def sample_planes(study: Study, center: SlicePoint, span: float, shifts: Sequence[float] = (0, 0, 0)) -> list[Plane]:
    """Return the axial, coronal and sagittal planes through `center`.

    A single image, or a stack without positions, gives only its own plane.

    Args:
        study: The study to sample.
        center: The center of each plane.
        span: The side length of each plane.
        shifts: The offsets of the three planes toward superior, posterior and left.
    """
    offsets = ((np.arange(PLANE_SIZE) + 0.5) / PLANE_SIZE - 0.5) * span
    row_offsets, column_offsets = (grid[..., None] for grid in np.meshgrid(offsets, offsets, indexing="ij"))
    geometry = study.geometry
    if geometry is None or not study.is_volume:
        pixel_spacing = np.linalg.norm(geometry.steps[1:], axis=1) if geometry else study.pixel_mm or 1
        pixels = np.concatenate([row_offsets, column_offsets], -1) / pixel_spacing + (center.y - 0.5, center.x - 0.5)
        voxels = np.concatenate([np.full_like(row_offsets, round(center.slice)), pixels], -1)
        return [Plane("Close-up", get_edge_letters(study), _interpolate_values(study, voxels), voxels)]

    planes = []
    center_mm = np.array(study.position_mm(*center))
    for (name, (down, across, normal)), shift in zip(_PLANE_DIRECTIONS.items(), shifts, strict=True):
        positions = row_offsets * down + column_offsets * across + shift * normal + center_mm
        voxels = geometry.positions_to_voxels(positions)
        values = _interpolate_values(study, voxels)
        depths = positions @ geometry.normal
        distances_outside = abs(depths - depths.clip(*geometry.depths[[0, -1]]))
        values[distances_outside > geometry.spacing / 2] = np.nan
        planes.append(Plane(name, _format_edge_letters(down, across), values, voxels))
    return planes


def _get_vertices(finding: StudyFinding) -> np.ndarray:
    """Return [n, 2] (x, y): the finding's outline, or else two corners of its box."""
    return np.array(finding.outline or [finding.box[:2], finding.box[2:]], float)


def _interpolate_values(study: Study, voxels: np.ndarray) -> np.ndarray:
    """Interpolate linearly at [rows, columns, 3] (slice, row, column) `voxels`, reading only their bounding box."""
    clipped_voxels = voxels.clip(0, np.array([len(study), *study.size[::-1]]) - 1)
    first_voxel, last_voxel = clipped_voxels.min((0, 1)).astype(int), clipped_voxels.max((0, 1)).astype(int)
    crop = study.get_values(*map(slice, first_voxel, last_voxel + 2, strict=True))
    coordinates = np.moveaxis(clipped_voxels - first_voxel, -1, 0)
    is_color = crop.ndim == 4
    channels = [
        ndimage.map_coordinates(channel, coordinates, order=1, mode="nearest")
        for channel in (np.moveaxis(crop, -1, 0) if is_color else [crop])
    ]
    values: np.ndarray = np.stack(channels, -1) if is_color else channels[0]
    values[(abs(voxels - clipped_voxels) > 0.5).any(-1)] = np.nan
    return values


def _format_edge_letters(down: np.ndarray, across: np.ndarray) -> str:
    def format_axis(direction: np.ndarray) -> str:
        axis = abs(direction).argmax()
        letters = ("RL", "AP", "IS")[axis]
        return letters if direction[axis] > 0 else letters[::-1]

    return format_axis(across) + format_axis(down)
