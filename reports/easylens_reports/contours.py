"""A finding's outline and long axis as polylines, for the report and the review page to draw."""

from typing import NamedTuple

import numpy as np
from contourpy import contour_generator
from scipy import ndimage

from easylens.results.lesion_mask import LesionMask
from easylens.results.study_findings import StudyFinding
from easylens_reports.multiplanar_views import PLANE_SIZE, Plane

type Polyline = list[tuple[float, float]]  # of (x, y)

MAX_AXIS_OFFSET = 0.5  # in slices, between the long axis and a plane that shows it
MAX_PLANE_CONDITION = 2.0  # of a plane's projection onto the slices; exceeded by a plane at over 60 degrees to them


class PlaneOverlay(NamedTuple):
    """A finding in one plane. Coordinates are fractions of the plane's side."""

    outlines: list[Polyline]
    long_axis: Polyline  # empty unless the plane shows the key slice


def trace_slice_outlines(finding: StudyFinding) -> dict[int, list[Polyline]]:
    """Return every contour of the finding's mask in source pixels, by slice index."""
    mask = LesionMask.from_planes(finding.region)
    first_slice, row, column = mask.origin
    return {index: _trace_contours(mask.voxels[index - first_slice], (column, row), 1) for index in mask}


def build_plane_overlay(plane: Plane, finding: StudyFinding) -> PlaneOverlay:
    """Return the cross-section of the finding's mask, interpolated like the plane's values, and its long axis."""
    mask = LesionMask.from_planes(finding.region)
    if not mask:
        return PlaneOverlay([], [])
    coordinates = np.moveaxis(plane.voxels - mask.origin, -1, 0)
    occupancy = ndimage.map_coordinates(mask.voxels, coordinates, np.float32, order=1, mode="grid-constant")
    occupancy[np.isnan(plane.values).reshape(PLANE_SIZE, PLANE_SIZE, -1).any(-1)] = 0
    return PlaneOverlay(_trace_contours(occupancy, (0, 0), PLANE_SIZE), _project_long_axis(plane, finding))


def _project_long_axis(plane: Plane, finding: StudyFinding) -> Polyline:
    """Return the axis projected onto the plane, if that is nearly parallel to the key slice and crosses the axis."""
    if not finding.long_axis:
        return []
    center = PLANE_SIZE // 2
    samples = plane.voxels[center - 1 : center + 1, center - 1 : center + 1]
    steps = np.array([samples[0, 1] - samples[0, 0], samples[1, 0] - samples[0, 0]])  # along x and y, in voxels
    pixel_steps = steps[:, 1:]
    if np.linalg.cond(pixel_steps) > MAX_PLANE_CONDITION:
        return []
    origin = samples.mean((0, 1))
    offsets = (np.array(finding.long_axis)[:, ::-1] - 0.5 - origin[1:]) @ np.linalg.inv(pixel_steps)  # in samples
    if abs(origin[0] + offsets.mean(0) @ steps[:, 0] - finding.slice) > MAX_AXIS_OFFSET:
        return []
    return _convert_to_polyline(offsets / PLANE_SIZE + 0.5)


def _trace_contours(occupancy: np.ndarray, origin: tuple[int, int], scale: float) -> list[Polyline]:
    """Return the closed contours at 0.5 of [rows, columns] `occupancy`, whose top-left corner is at `origin`."""
    contours = contour_generator(z=np.pad(occupancy, 1).astype(float), line_type="Separate").lines(0.5)
    return [_convert_to_polyline((np.asarray(contour) + origin - 0.5) / scale) for contour in contours]


def _convert_to_polyline(points: np.ndarray) -> Polyline:
    return [(x, y) for x, y in points.round(4).tolist()]
