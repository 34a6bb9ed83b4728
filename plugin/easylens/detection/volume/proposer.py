"""Candidate generation from two sources, blobs and voxel regions, without the vision encoder."""

from typing import NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from easylens.bank.schema import Arrays
from easylens.detection.volume.blobs import BlobLimits, Blobs, detect_blobs
from easylens.detection.volume.rays import COARSE_RAYS, FINE_RAYS
from easylens.detection.volume.regions import (
    SAMPLE_QUANTILES,
    VoxelClassifier,
    dilate_labels,
    find_regions,
    sample_blob_voxels,
)
from easylens.detection.volume.volume import Volume
from easylens.detection.volume.voxel_features import VoxelFeatures
from easylens.numerics.landmark_ridge import DescriptorClassifier
from easylens.numerics.nms import apply_nms
from easylens.numerics.tensors import select_top_indices

SCREENED_BLOBS_PER_VOXEL = 1e-4  # of the body
MIN_SCREENED_COUNT, MIN_CROP_SCREENED_COUNT = 100, 12
SHORTLISTED_BLOBS_PER_MM = 0.05  # of the study's length
SHORTLISTED_REGION_COUNT = 8
LIKELY_SCORE = 0.55  # a candidate above it is shortlisted in addition to those counts
MAX_SHORTLIST_COUNT = 1000


class Candidates(NamedTuple):
    """Blobs and regions, with the proposer's evidence on each."""

    blobs: Blobs  # a region is given as its sphere of equal volume
    is_region: Tensor  # [candidates] of bool
    shapes: Tensor  # [candidates, dimensions]: whitened ray descriptors
    shape_scores: Tensor  # [candidates]
    voxel_scores: Tensor  # [candidates, samples]; zero without a voxel classifier, and in a crop

    def select_rows(self, rows: Tensor) -> Candidates:
        return Candidates(self.blobs.select_rows(rows), *(column[rows] for column in self[1:]))


class Proposals(NamedTuple):
    candidates: Candidates  # the regions come first, in the order of their labels
    region_labels: np.ndarray | None  # as `Regions.labels`
    all_blobs: Blobs


class Proposer(NamedTuple):
    """A screen on every blob's coarse rays, a classifier on the fine rays of those that pass, and one on voxels."""

    limits: BlobLimits
    screen: DescriptorClassifier
    shape_classifier: DescriptorClassifier
    voxel_classifier: VoxelClassifier | None  # None if the bank has its lesions only in crops

    @classmethod
    def from_arrays(cls, arrays: Arrays) -> Self:
        def load_classifier(prefix: str) -> DescriptorClassifier:
            return DescriptorClassifier.from_arrays(arrays, prefix)

        voxel_classifier = None
        if "voxel_landmarks" in arrays:
            voxel_classifier = VoxelClassifier(load_classifier("voxel_screen"), load_classifier("voxel"))
        limits = BlobLimits(*arrays["blob_limits"].tolist())
        return cls(limits, load_classifier("coarse"), load_classifier("fine"), voxel_classifier)

    def to_arrays(self) -> Arrays:
        arrays = self.screen.to_arrays("coarse") | self.shape_classifier.to_arrays("fine")
        if self.voxel_classifier:
            arrays |= self.voxel_classifier.screen.to_arrays("voxel_screen") | self.voxel_classifier.full.to_arrays(
                "voxel"
            )
        return arrays | {"blob_limits": np.array(self.limits)}

    def propose_candidates(self, volume: Volume) -> Proposals:
        all_blobs = detect_blobs(volume, self.limits)
        screen_scores = self.screen.predict(COARSE_RAYS.describe_blobs(volume, all_blobs))
        blobs = all_blobs.select_rows(select_top_indices(screen_scores, count_screened_blobs(volume)))
        voxel_scores, region_count, region_labels = torch.zeros(blobs.row_count, len(SAMPLE_QUANTILES)), 0, None
        if self.voxel_classifier and not volume.is_crop:
            features = VoxelFeatures(volume)
            scores = self.voxel_classifier.score_body(features.descriptors)
            regions = find_regions(volume, features, scores)
            voxel_scores = scores[torch.cat([regions.sample_rows, sample_blob_voxels(volume, features, blobs)])]
            blobs = Blobs.concatenate([regions.spheres, blobs])
            region_count, region_labels = regions.spheres.row_count, regions.labels
        is_region = torch.arange(blobs.row_count) < region_count
        candidates = self.score_shapes(blobs, is_region, FINE_RAYS.describe_blobs(volume, blobs), voxel_scores)
        return Proposals(candidates, region_labels, all_blobs)

    def score_nearby_blobs(self, volume: Volume, center_mm: np.ndarray, radius_mm: float) -> tuple[Blobs, Tensor]:
        """Return the blobs within `radius_mm` of a position in the volume, and their shape scores."""
        blobs = detect_blobs(volume, self.limits)
        blobs = blobs.select_rows((blobs.centers - torch.from_numpy(center_mm)).norm(dim=1) <= radius_mm)
        return blobs, self.shape_classifier.predict(FINE_RAYS.describe_blobs(volume, blobs))

    def score_shapes(
        self,
        blobs: Blobs,
        is_region: Tensor,
        descriptors: Tensor,
        voxel_scores: Tensor,
        folds: Tensor | int | None = None,
    ) -> Candidates:
        """`descriptors` are from `FINE_RAYS`, and `folds` is as in `LandmarkRidge.predict`."""
        shapes = self.shape_classifier.whitening.project(descriptors)
        return Candidates(blobs, is_region, shapes, self.shape_classifier.ridge.predict(shapes, folds), voxel_scores)


def count_screened_blobs(volume: Volume) -> int:
    """Return how many of a volume's blobs pass the screen."""
    if volume.is_crop:
        return MIN_CROP_SCREENED_COUNT
    body_voxel_count = int(volume.body_mask.sum()) * 8**volume.spec.context_octave
    return max(round(SCREENED_BLOBS_PER_VOXEL * body_voxel_count), MIN_SCREENED_COUNT)


def select_shortlist(candidates: Candidates, length_mm: float, voxel_mm: float, min_blob_count: int = 0) -> Tensor:
    """Return the rows for the vision encoder and the scorer: the best regions, and then the best distinct blobs."""
    region_rows, blob_rows = (mask.nonzero()[:, 0] for mask in (candidates.is_region, ~candidates.is_region))
    region_scores, blob_scores = candidates.voxel_scores[region_rows].mean(1), candidates.shape_scores[blob_rows]
    region_count = SHORTLISTED_REGION_COUNT + int((region_scores > LIKELY_SCORE).sum())
    unlikely_count = max(int(SHORTLISTED_BLOBS_PER_MM * length_mm) + 4, min_blob_count)
    pool_count = min(4 * (unlikely_count + int((blob_scores > LIKELY_SCORE).sum())), 4 * MAX_SHORTLIST_COUNT)
    blob_rows = blob_rows[select_top_indices(blob_scores, pool_count)]
    centers, diameters, _ = candidates.blobs.select_rows(blob_rows)
    # Blobs of about one size at one position are duplicates.
    is_near = torch.cdist(centers, centers) < torch.minimum(diameters[:, None], diameters) / 2 + 1.5 * voxel_mm
    is_similar = diameters[:, None] < 2.1 * diameters
    blob_rows = blob_rows[apply_nms((is_near & is_similar & is_similar.T).numpy())]
    blob_count = min(
        unlikely_count + int((candidates.shape_scores[blob_rows] > LIKELY_SCORE).sum()), MAX_SHORTLIST_COUNT
    )
    return torch.cat([region_rows[select_top_indices(region_scores, region_count)], blob_rows[:blob_count]])


def find_region_labels(volume: Volume, region_labels: np.ndarray | None, centers: Tensor) -> np.ndarray:
    """Return the label of the region at or next to each of [n, 3] positions, or 0."""
    if region_labels is None:
        return np.zeros(len(centers), int)
    return np.asarray(dilate_labels(region_labels)[volume.locate_context_voxels(centers)])
