"""Selection of the slices that represent a volume in a bank."""

from collections.abc import Sequence

import numpy as np
from scipy import ndimage

from easylens.imaging import Study
from easylens.imaging.alignment import Mask
from easylens_indexer.cases.labels import Labels

SLICES_PER_LESION = 3
LESION_FREE_SLICE_COUNT = 16
LESION_MARGIN_MM = 5.0  # the minimum distance from a lesion-free slice to a lesion or an ignored region
REJECTED_DILATION_FRACTION = 3 / 32  # of the image's longer side: covers a patch and its contrast ring


def select_slices(study: Study, labels: Labels) -> list[int]:
    """Return the sorted indices of a few slices per lesion and rejected region, and evenly spaced lesion-free ones.

    Constant slices aren't sampled as lesion-free: they contain no information, and are identical across patients.
    """
    if not study.is_volume:
        is_informative = labels.lesions or labels.rejected or (labels.complete and not _is_constant(study, 0))
        return [0] if is_informative else []
    depths = study.geometry.depths if study.geometry else np.arange(len(study))  # without geometry, 1 mm per slice
    is_lesion_free = np.full(len(study), labels.complete)
    for index in set(labels.ignore).union(*labels.lesions.values()):
        is_lesion_free &= abs(depths - depths[index]) >= LESION_MARGIN_MM - 1e-3
    lesion_free_sample = sample_evenly(np.flatnonzero(is_lesion_free), LESION_FREE_SLICE_COUNT)
    selected = {index for index in lesion_free_sample if not _is_constant(study, index)}
    for mask in (*labels.lesions.values(), labels.rejected):
        selected |= _select_component_slices(mask)
    return sorted(selected)


def select_required_slices(labels: Labels, slice_indices: Sequence[int]) -> frozenset[int]:
    """Return those of `slice_indices` that have a rejected region, or the largest section of a finding."""
    required = {index for index in slice_indices if index in labels.rejected}
    for mask in labels.lesions.values():
        required.add(max((np.count_nonzero(mask[index]), index) for index in slice_indices if index in mask)[1])
    return frozenset(required)


def compute_ignore_mask(labels: Labels, index: int, shape: tuple[int, int]) -> np.ndarray | None:
    """Return [rows, columns] of bool: the pixels of slice `index` that are neither lesion nor normal, or None."""
    ignore = labels.ignore.get(index)
    if labels.complete:
        return ignore
    labeled = np.zeros(shape, bool)
    if index in labels.rejected:
        dilation_radius = round(REJECTED_DILATION_FRACTION * max(shape))
        labeled = ndimage.maximum_filter(labels.rejected[index], 2 * dilation_radius + 1)
    for mask in labels.lesions.values():
        labeled |= mask.get(index, False)
    return ~labeled if ignore is None else ~labeled | ignore


def _is_constant(study: Study, index: int) -> bool:
    return study.image(index).getcolors(1) is not None


def sample_evenly(indices: Sequence[int] | np.ndarray, count: int) -> list[int]:
    """Split `indices` into `count` equal chunks, and return the middle element of each non-empty one."""
    return [int(chunk[len(chunk) // 2]) for chunk in np.array_split(indices, count) if len(chunk)] if count > 0 else []


def _select_component_slices(mask: Mask) -> set[int]:
    """Return, for each 3-D connected component, its largest slice and an even sample of its other slices."""
    if not mask:
        return set()
    indices = np.array(sorted(mask))
    selected = set()
    for contiguous_indices in np.split(indices, np.flatnonzero(np.diff(indices) > 1) + 1):
        planes = [mask[index] for index in contiguous_indices.tolist()]
        (box,) = ndimage.find_objects(np.any(planes, axis=0).astype(np.uint8))
        components, _ = ndimage.label(np.stack([plane[box] for plane in planes]), np.ones((3, 3, 3)))
        for label, component_box in enumerate(ndimage.find_objects(components), 1):
            slice_indices = contiguous_indices[component_box[0]]
            largest = (components[component_box] == label).sum(axis=(1, 2)).argmax()
            selected.add(int(slice_indices[largest]))
            selected.update(sample_evenly(np.delete(slice_indices, largest), SLICES_PER_LESION - 1))
    return selected
