"""From a detector's rough localization of a lesion, the prompt, to the lesion's mask."""

from dataclasses import dataclass
from typing import Protocol

import numpy as np
from scipy import ndimage

from easylens.imaging import Study
from easylens.measurement.lesion_grid import has_depth
from easylens.measurement.lesions import DetectionPeak
from easylens.measurement.priors import compute_equivalent_diameter
from easylens.measurement.segmenter import Segmenter
from easylens.results.boxes import PixelBox
from easylens.results.lesion_mask import LesionMask, Planes

EQUIVALENT_DIAMETER_RATIO = 0.85  # of the sphere with a typical lesion's volume, to that lesion's long axis
MIN_THICKNESS_RATIO = 0.4  # an attached structure thinner than this fraction of a blob, such as a vessel, is cut


class LesionPrompt(Protocol):
    @property
    def detection_peak(self) -> DetectionPeak | None:
        """The detection's highest-scoring patch, if it has one."""

    def segment_lesion(self, study: Study, segmenter: Segmenter) -> LesionMask:
        """Return the mask of the lesion at this prompt, which is never empty."""


@dataclass(frozen=True)
class SpherePrompt:
    """A lesion's center and estimated long axis."""

    center_index: np.ndarray  # the study's fractional (slice, row, column)
    diameter_mm: float  # in pixels if the study has no spacing
    detection_peak = None

    def segment_lesion(self, study: Study, segmenter: Segmenter) -> LesionMask:
        diameter = EQUIVALENT_DIAMETER_RATIO * self.diameter_mm
        return segmenter.segment_sphere(study, self.center_index, diameter, is_planar=not has_depth(study))


@dataclass(frozen=True)
class RegionPrompt:
    """A voxel-wise detection's region on the study's own slices."""

    region: Planes
    detection_peak = None

    def segment_lesion(self, study: Study, segmenter: Segmenter) -> LesionMask:
        return segmenter.refine_region(study, LesionMask.from_planes(self.region))


@dataclass(frozen=True)
class BoxPrompt:
    """A 2-D detection's box and peak patch on its key slice. The mask covers at least its `slices`."""

    key_slice: int
    slices: tuple[int, ...]
    box: PixelBox
    peak: PixelBox

    @property
    def detection_peak(self) -> DetectionPeak:
        return DetectionPeak(self.key_slice, self.peak)

    def segment_lesion(self, study: Study, segmenter: Segmenter) -> LesionMask:
        mask = self._segment_slice(study, segmenter, self.key_slice)
        if has_depth(study):
            diameter_mm = compute_equivalent_diameter(study, mask, is_planar=True)
            mask = segmenter.segment_sphere(study, mask.centroid, diameter_mm, is_planar=False)
        sections = {
            index: self._segment_slice(study, segmenter, index)[index] for index in self.slices if index not in mask
        }
        return LesionMask.from_planes(sections | dict(mask)) if sections else mask

    def _segment_slice(self, study: Study, segmenter: Segmenter, slice_index: int) -> LesionMask:
        """Segment one slice. A patch can exceed the lesion, so the blob at the peak gives the first estimate."""
        x0, y0, x1, y1 = self.box
        patch_size = max(self.peak[2] - self.peak[0], self.peak[3] - self.peak[1])
        core, search_area = np.zeros((2, *study.size[::-1]), bool)
        core[_expand_box(self.peak, 0)] = True
        search_area[_expand_box(self.box, patch_size // 2)] = True
        rows, columns = crop = _expand_box(self.box, patch_size + 1)
        values = np.atleast_3d(study.get_values(slice_index, *crop)).mean(axis=2)
        blob = np.argwhere(_find_blob(values, core[crop], search_area[crop])) + np.array([rows.start, columns.start])
        center, diameter_pixels = blob.mean(axis=0), 2 * np.sqrt(len(blob) / np.pi)
        if diameter_pixels < min(x1 - x0, y1 - y0) - 2 * patch_size:  # the blob is a detail of a large lesion
            center, diameter_pixels = np.array([y0 + y1 - 1, x0 + x1 - 1]) / 2, np.sqrt((x1 - x0) * (y1 - y0))
        diameter = float(diameter_pixels) * (study.pixel_mm or 1)
        return segmenter.segment_sphere(study, np.array([slice_index, *center]), diameter, is_planar=True)


def _find_blob(values: np.ndarray, core: np.ndarray, search_area: np.ndarray) -> np.ndarray:
    """Return the bright or dark blob in `core`, thresholded at half its contrast. The result is never empty.

    Args:
        values: [rows, columns].
        core: [rows, columns] of bool, which overlaps the blob.
        search_area: [rows, columns] of bool, which contains the blob. The pixels outside it give the background.
    """
    background = np.median(values if search_area.all() else values[~search_area])
    contrast = ndimage.gaussian_filter(values, 0.6) - background
    low, high = np.quantile(contrast[core], [0.05, 0.95])
    foreground = search_area & (contrast * np.sign(high + low) > max(high, -low) / 2)
    depth = ndimage.distance_transform_edt(np.pad(foreground, 1))[1:-1, 1:-1]
    if not (depth * core).any():
        return core
    seed = np.unravel_index((depth * core).argmax(), depth.shape)
    opening_radius = MIN_THICKNESS_RATIO * depth[seed]
    labels, _ = ndimage.label(depth > opening_radius)
    return np.asarray(foreground & (ndimage.distance_transform_edt(labels != labels[seed]) <= opening_radius + 0.5))


def _expand_box(box: PixelBox, margin: int) -> tuple[slice, slice]:
    x0, y0, x1, y1 = box
    return slice(max(y0 - margin, 0), y1 + margin), slice(max(x0 - margin, 0), x1 + margin)
