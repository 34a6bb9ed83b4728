"""The mask and measurements of a list item. The page shows them, and an export contains the same."""

import math
from copy import replace

import numpy as np

from easylens.imaging import Study
from easylens.imaging.shapes import Ellipse, Ellipsoid
from easylens.measurement.lesions import measure_lesion
from easylens.measurement.prompted import measure_lesion_at
from easylens.results.lesion_mask import LesionMask
from easylens.results.study_findings import StudyFinding
from easylens_review.decisions import Location
from easylens_review.edits import ListItem
from easylens_review.worklist import CachedScan

TOLERANCE_PIXELS = 2  # of a reader's long axis, and of the center
MAX_CACHED_LOCATION_COUNT = 16  # per study; the page requests the selected item again for each view
MAX_PREVIEW_DIAMETER_MM = 150.0  # a larger sphere has too many voxels to draw at each edit


def get_unchanged_detection(item: ListItem, scan: CachedScan) -> StudyFinding | None:
    """Return the item's detection, under the item's name, unless the reader set its size or position."""
    if item.proposal_index is None:
        return None
    if replace(scan.proposals[item.proposal_index], name=item.location.name) != item.location:
        return None
    return replace(scan.detections[item.proposal_index], name=item.location.name)


def measure_item(item: ListItem, scan: CachedScan, study: Study) -> StudyFinding:
    """Return the item as a finding whose measurements are all read from its mask."""
    if detection := get_unchanged_detection(item, scan):
        return detection
    cache = scan.measured_locations
    if (finding := cache.get(item.location)) is None:
        if len(cache) >= MAX_CACHED_LOCATION_COUNT:
            cache.clear()
        measure_location = measure_sphere if item.proposal_index is not None else measure_added_lesion
        finding = cache[item.location] = measure_location(item.location, study, scan.midline_mm)
    if item.proposal_index is None:
        return finding
    detection = scan.detections[item.proposal_index]
    return replace(finding, score=detection.score, chance=detection.chance, false_findings=detection.false_findings)


def preview_item(item: ListItem, scan: CachedScan, study: Study) -> StudyFinding | None:
    """Return `measure_item`, or None for a reader's lesion that is too large to measure interactively."""
    is_too_large = study.is_volume and item.location.diameter > MAX_PREVIEW_DIAMETER_MM
    return get_unchanged_detection(item, scan) if is_too_large else measure_item(item, scan, study)


def measure_added_lesion(location: Location, study: Study, midline_mm: float | None) -> StudyFinding:
    """Segment the lesion at `location`. Return a sphere if that mask contradicts the reader's size or position."""
    center_index = np.clip(
        (location.slice, location.y - 0.5, location.x - 0.5), 0, np.array([len(study), *study.size[::-1]]) - 1
    )
    finding = measure_lesion_at(None, study, center_index, location.diameter, name=location.name, midline_mm=midline_mm)
    long_axis = finding.diameter_mm or math.dist(*finding.long_axis)
    _, row_offset, column_offset = LesionMask.from_planes(finding.region).centroid - center_index
    size_error_pixels = abs(long_axis - location.diameter) / (study.pixel_mm or 1)
    if max(size_error_pixels, math.hypot(row_offset, column_offset)) <= TOLERANCE_PIXELS:
        return finding
    return measure_sphere(location, study, midline_mm)


def measure_sphere(location: Location, study: Study, midline_mm: float | None) -> StudyFinding:
    """Return a sphere of the reader's size. Resizing a detection rejects its automatic mask."""
    radius = location.diameter / 2
    if location.position_mm:
        region = Ellipsoid(location.position_mm, (radius,) * 3).draw(study)
    else:
        radius_pixels = radius / (study.pixel_mm or 1)
        region = Ellipse((location.x, location.y), (radius_pixels,) * 2, round(location.slice)).draw(study)
    return measure_lesion(study, region, midline_mm, name=location.name, score=math.nan)
