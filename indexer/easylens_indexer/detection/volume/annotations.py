"""One finding's labels in a volume: which blobs and voxels are lesions, and which are known negatives."""

from functools import cached_property

import numpy as np
import torch
from scipy import ndimage
from scipy.spatial import KDTree
from torch import Tensor

from easylens.detection.volume.blobs import Blobs
from easylens.detection.volume.regions import CONNECTIVITY
from easylens.detection.volume.volume import Volume
from easylens.imaging import Study
from easylens.imaging.alignment import Mask, unite_masks
from easylens.measurement.components import find_lesion_components
from easylens_indexer.cases.labels import Labels

CLEARANCE_VOXELS = 2.0  # a blob this near any annotation is no known negative
DIAMETER_RATIO_RANGE = 0.4, 1.9  # of a blob to the lesion that it matches
MAX_PLANE_POINT_COUNT = 400  # a larger annotation is subsampled for distance queries


class Annotations:
    """Holds no pixels of the study.

    Attributes:
        lesions: A sphere per lesion, with its long axis as the diameter.
        rejected: The same for the structures that a reader rejected.
        is_complete: Whether everything without an annotation is known to be lesion-free.
    """

    def __init__(self, study: Study, volume: Volume, labels: Labels, finding: str) -> None:
        self._volume, self.is_complete = volume, labels.complete
        lesion_mask = labels.lesions.get(finding, {})
        self.lesions, self.rejected = (_fit_spheres(mask, study, volume) for mask in (lesion_mask, labels.rejected))
        annotated = unite_masks(labels.ignore, labels.rejected, *labels.lesions.values())
        self._annotated_positions = volume.convert_to_positions(_list_voxels(annotated))
        if not volume.is_crop:
            self.lesion_voxels, self.rejected_voxels, self.annotated_voxels = (
                _resample_mask(mask, volume) for mask in (lesion_mask, labels.rejected, annotated)
            )

    @cached_property
    def lesion_labels(self) -> np.ndarray:
        """The connected components of `lesion_voxels`, on the context grid."""
        return np.asarray(ndimage.label(self.lesion_voxels, CONNECTIVITY)[0])

    def match_blobs(self, blobs: Blobs, spheres: Blobs) -> Tensor:
        """Return [blobs, spheres] of bool: the blobs that have about the position and the size of each sphere."""
        voxel_mm = self._volume.voxel_mm
        is_near = torch.cdist(blobs.centers, spheres.centers) < 0.35 * spheres.diameters + 1.2 * voxel_mm
        ratios = blobs.diameters[:, None] / spheres.diameters.clamp(min=3 * voxel_mm)
        return is_near & (ratios > DIAMETER_RATIO_RANGE[0]) & (ratios < DIAMETER_RATIO_RANGE[1])

    def select_negatives(self, blobs: Blobs) -> Tensor:
        """Return [blobs] of bool: away from every annotation, in a study that was read completely."""
        if not (len(self._annotated_positions) and self.is_complete):
            return torch.full((blobs.row_count,), self.is_complete)
        # A thick slice's annotation extends to half the spacing on both sides of it.
        clearance_mm = float(np.hypot(CLEARANCE_VOXELS * self._volume.voxel_mm, self._volume.slice_spacing_mm / 2))
        tree = KDTree(self._annotated_positions, balanced_tree=False)
        return torch.from_numpy(np.isinf(tree.query(blobs.centers.numpy(), distance_upper_bound=clearance_mm)[0]))


def _fit_spheres(mask: Mask, study: Study, volume: Volume) -> Blobs:
    components = find_lesion_components(mask, study)
    centers = volume.convert_to_positions(np.reshape([component.center for component in components], (-1, 3)))
    diameters = torch.tensor([component.diameter for component in components]).float()
    return Blobs(torch.from_numpy(centers).float(), diameters, torch.zeros_like(diameters))


def _list_voxels(mask: Mask) -> np.ndarray:
    """Return [n, 3] indices of the mask's voxels."""
    voxels = [np.zeros((0, 3), int)]
    for index, plane in mask.items():
        pixels = np.argwhere(plane)
        pixels = pixels[~(pixels % 2).any(1)] if len(pixels) > MAX_PLANE_POINT_COUNT else pixels
        voxels.append(np.insert(pixels, 0, index, 1))
    return np.concatenate(voxels)


def _resample_mask(mask: Mask, volume: Volume) -> np.ndarray:
    """Return the mask on the context grid, by nearest neighbors."""
    resampled, context_mm = np.zeros(volume.body_mask.shape, bool), volume.spec.context_mm
    depths, rows, columns = (np.arange(resampled.shape[axis]) * context_mm for axis in range(3))
    slice_indices = np.rint(np.interp(depths, volume.slice_depths_mm, np.arange(len(volume.slice_depths_mm))))
    for target, index in zip(resampled, slice_indices.astype(int).tolist(), strict=True):
        if index in mask:
            plane = mask[index].take(np.rint(rows / volume.pixel_mm[0]).astype(int), 0, mode="clip")
            target[:] = plane.take(np.rint(columns / volume.pixel_mm[1]).astype(int), 1, mode="clip")
    return resampled
