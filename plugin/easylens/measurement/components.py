"""The separate lesions of a mask: its connected components."""

from typing import NamedTuple

import numpy as np
from scipy import ndimage

from easylens.imaging import Study
from easylens.measurement.diameter import compute_longest_diameter, select_key_slice
from easylens.results.lesion_mask import LesionMask, Planes


class LesionComponent(NamedTuple):
    mask: LesionMask
    center: np.ndarray  # the study's fractional (slice, row, column)
    diameter: float  # the longest on any slice: in millimeters, or in pixels if the study has no spacing
    widest_slice: int  # the slice that has that diameter
    pixels: np.ndarray  # [n, 2]: the component's (row, column) on that slice


def split_mask(mask: Planes) -> list[LesionMask]:
    """Return the 26-connected components of `mask`, from inferior to superior."""
    if not mask:
        return []
    slice_indices = np.array(sorted(mask), int)
    components = []
    for consecutive in np.split(slice_indices, np.flatnonzero(np.diff(slice_indices) > 1) + 1):
        slab = LesionMask.from_planes({slice_index: mask[slice_index] for slice_index in consecutive.tolist()})
        labels, _ = ndimage.label(slab.voxels, np.ones((3, 3, 3)))
        for label, crop in enumerate(ndimage.find_objects(labels) if slab else (), 1):
            origin = np.add(slab.origin, [axis.start for axis in crop])
            components.append(LesionMask.from_block(labels[crop] == label, origin, slab.plane_shape))
    return components


def find_lesion_components(mask: Planes, study: Study) -> list[LesionComponent]:
    """Return the components of `split_mask` with their centers and diameters."""
    return [_measure_component(component, study) for component in split_mask(mask)]


def _measure_component(mask: LesionMask, study: Study) -> LesionComponent:
    key_slice = select_key_slice(mask, study)
    pixels = mask.get_pixel_indices(key_slice)
    return LesionComponent(mask, mask.centroid, compute_longest_diameter(pixels, study), key_slice, pixels)
