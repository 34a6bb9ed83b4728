"""Voxel-wise detection: a score for each body voxel, and the connected regions of high scores."""

from typing import NamedTuple

import numpy as np
import torch
from scipy import ndimage
from torch import Tensor

from easylens.detection.volume.blobs import Blobs
from easylens.detection.volume.filters import dilate_volume
from easylens.detection.volume.volume import Volume, VolumeSpec
from easylens.detection.volume.voxel_features import VoxelFeatures
from easylens.imaging import Study
from easylens.imaging.alignment import Mask
from easylens.numerics.landmark_ridge import DescriptorClassifier

SCREENED_FRACTION, CERTAIN_SCREEN_SCORE = 0.12, 0.6  # the voxels that pass: the highest, and all above that score
MIN_REGION_SCORE = 0.25
PEAK_FRACTION = 0.5  # a region is thresholded at this fraction of its highest scores
MIN_BORDER_SCORE, MAX_BORDER_WIDTH = 0.3, 2  # it then grows by up to this many voxels, where they score this much
MAX_REGION_COUNT = 250  # labels have 8 bits
MIN_COARSE_DIAMETER = 4  # voxels. On a context grid coarser than the blobs', smaller regions are left to the blobs.
SAMPLE_QUANTILES = np.array(
    [1, 0.92, 0.8, 0.65, 0.5, 0.35, 0.15]
)  # of the scores of the voxels that represent a region
CONNECTIVITY = np.ones((3, 3, 3), bool)


class VoxelClassifier(NamedTuple):
    """A cascade: a small ridge on every voxel, and a large one on those that pass."""

    screen: DescriptorClassifier
    full: DescriptorClassifier

    def score_body(self, descriptors: Tensor, fold: int | None = None) -> Tensor:
        """Return, on the CPU, the score of each of one volume's voxels. It is 0 for those that the screen rejects."""
        screen_scores = self.screen.predict(descriptors, fold).cpu()
        cutoff = min(float(np.quantile(screen_scores[::5].numpy(), 1 - SCREENED_FRACTION)), CERTAIN_SCREEN_SCORE)
        rows, scores = (screen_scores >= cutoff).nonzero()[:, 0], torch.zeros(len(descriptors))
        scores[rows] = self.full.predict(descriptors[rows], fold).cpu()
        return scores


class Regions(NamedTuple):
    spheres: Blobs  # of equal volume. Each center lies inside its region.
    sample_rows: Tensor  # [regions, samples]: rows of `VoxelFeatures.descriptors`
    labels: np.ndarray  # on the context grid: 0, or 1 + the region's index


def get_min_region_voxel_count(spec: VolumeSpec) -> float:
    return np.pi / 6 * MIN_COARSE_DIAMETER**3 if spec.context_octave else 1


def find_regions(volume: Volume, features: VoxelFeatures, scores: Tensor) -> Regions:
    """Return the regions of high `scores`, one per row of `features`, in descending order of their peaks."""
    score_map = np.zeros(volume.body_mask.shape, np.float32)
    score_map[volume.body_mask] = scores.cpu().numpy()
    foreground = score_map > MIN_REGION_SCORE
    for box, mask in _list_components(foreground):
        foreground[box][mask] = score_map[box][mask] > PEAK_FRACTION * np.quantile(score_map[box][mask], 0.95)
    min_voxel_count = get_min_region_voxel_count(volume.spec)
    components = [(box, mask) for box, mask in _list_components(foreground) if mask.sum() >= min_voxel_count]
    components.sort(key=lambda component: -score_map[component[0]][component[1]].max())
    labels = np.zeros(score_map.shape, np.uint8)
    intensities = volume.context_intensities.cpu().numpy()
    spheres, sample_rows = [], []
    for label, (box, mask) in enumerate(components[:MAX_REGION_COUNT], 1):
        labels[box][mask] = label
        voxels, weights = np.argwhere(mask) + [side.start for side in box], score_map[box][mask]
        center = weights @ voxels / weights.sum()
        if labels[*np.rint(center).astype(int)] != label:
            center = voxels[np.linalg.norm(voxels - center, axis=1).argmin()]
        surround = intensities[tuple(slice(max(side.start - 2, 0), side.stop + 2) for side in box)]
        polarity = 1 if intensities[box][mask].mean() >= surround.mean() else -1
        spheres.append([*center, (6 / np.pi * len(voxels)) ** (1 / 3), polarity])
        ranks = np.rint(SAMPLE_QUANTILES * (len(voxels) - 1)).astype(int)
        sample_rows.append(features.row_indices[box][mask][np.argsort(weights)[ranks]])
    for _ in range(MAX_BORDER_WIDTH if components else 0):
        labels = np.where((labels == 0) & (score_map > MIN_BORDER_SCORE), dilate_labels(labels), labels)
    columns = torch.tensor(np.reshape(spheres, (-1, 5))).float()
    millimeters = columns[:, :4] * volume.spec.context_mm
    rows = torch.tensor(np.reshape(sample_rows, (-1, len(SAMPLE_QUANTILES)))).long()
    return Regions(Blobs(millimeters[:, :3], millimeters[:, 3], columns[:, 4]), rows, labels)


def dilate_labels(labels: np.ndarray) -> np.ndarray:
    """Give each unlabeled voxel the highest label among its 26 neighbors."""
    return np.where(labels > 0, labels, dilate_volume(torch.from_numpy(labels), 1).numpy())


def sample_blob_voxels(volume: Volume, features: VoxelFeatures, blobs: Blobs) -> Tensor:
    """Return [blobs, samples] rows of `features`: each center, and six voxels at half the radius from it."""
    offsets = torch.cat([torch.zeros(1, 3), torch.eye(3), -torch.eye(3)]) / 4
    positions = blobs.centers[:, None] + blobs.diameters[:, None, None] * offsets
    rows = torch.from_numpy(features.row_indices[volume.locate_context_voxels(positions)]).long()
    return rows.where(rows >= 0, rows.amax(1, keepdim=True).clamp(min=0))


def convert_to_mask(volume: Volume, region: np.ndarray, study: Study) -> Mask:
    """Interpolate a region from the context grid to the study's own slices. The result is never empty."""
    context_mm, occupied = volume.spec.context_mm, np.argwhere(region)
    first, last = volume.convert_to_indices(np.array([occupied.min(0) - 1, occupied.max(0) + 1]) * context_mm)
    last = np.minimum(np.ceil(last), np.array([len(study), *study.size[::-1]]) - 1)
    box = tuple(slice(max(int(low), 0), int(high) + 1) for low, high in zip(first, last, strict=True))
    coverage = region.astype(np.float32)
    for axis, side in enumerate(box):
        indices = np.arange(side.start, side.stop)
        positions = (indices * volume.pixel_mm[axis - 1] if axis else volume.slice_depths_mm[indices]) / context_mm
        positions = positions.clip(max=coverage.shape[axis] - 1)
        lower, upper = (coverage.take(rounded(positions).astype(int), axis) for rounded in (np.floor, np.ceil))
        fractions = np.expand_dims((positions % 1).astype(np.float32), [other for other in range(3) if other != axis])
        coverage = lower + fractions * (upper - lower)
    inside = coverage >= min(0.5, 0.999 * coverage.max())
    mask = {}
    for index in np.flatnonzero(inside.any((1, 2))).tolist():
        plane = mask[box[0].start + index] = np.zeros(study.size[::-1], bool)
        plane[box[1:]] = inside[index]
    return mask


def _list_components(foreground: np.ndarray) -> list[tuple[tuple[slice, ...], np.ndarray]]:
    """Return each connected component's bounding box, and its mask within that box."""
    labels, _ = ndimage.label(foreground, CONNECTIVITY)
    return [(box, labels[box] == label) for label, box in enumerate(ndimage.find_objects(labels), 1)]
