"""Which of a volume's blobs and voxels a bank stores.

Part of each sample is mined with the current proposer. The rest doesn't depend on any model, and covers every scale
and polarity, so that it still holds negatives for a kind of lesion that the bank gets later.
"""

from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch
from scipy import ndimage
from torch import Tensor

from easylens.detection.volume.blobs import SCALE_DIAMETERS, BlobLimits, Blobs, detect_blobs, select_blobs
from easylens.detection.volume.proposer import Proposer
from easylens.detection.volume.rays import COARSE_RAYS, build_sphere_directions
from easylens.detection.volume.regions import SAMPLE_QUANTILES, Regions, get_min_region_voxel_count
from easylens.detection.volume.volume import Volume
from easylens.detection.volume.voxel_features import VoxelFeatures
from easylens.numerics.tensors import select_top_indices
from easylens_indexer.detection.volume.annotations import Annotations

MIN_STORED_CONTRAST = 0.008  # of the blobs that are sampled, unless the proposer's limits are lower
SPHERE_RESPONSE = 0.17  # a sphere's difference of Gaussians, as a fraction of its contrast
MAX_LESION_COUNT = 64  # of one case
MAX_BLOBS_PER_LESION = 4
UNSCREENED_BLOB_COUNT = 30_000  # the strongest, which are ranked by isolation while there is no proposer
VOXELS_PER_LESION, MAX_LESION_VOXEL_COUNT = 6, 1200  # the first is multiplied by the square root of the voxel count
BORDER_WIDTH = 3  # voxels around a lesion, which are negatives even in a partly read study
RANDOM_VOXEL_COUNT, EXTREME_VOXEL_COUNT, HARD_VOXEL_COUNT = 1200, 300, 1200


class MatchedBlobs(NamedTuple):
    blobs: Blobs
    sphere_indices: Tensor  # [blobs]: the annotation that each one matches
    is_detected: Tensor  # [blobs] of bool; False for one that was constructed, since no detected blob matches


class CaseSampler:
    """One annotated volume. It caches what successive proposers share."""

    def __init__(self, volume: Volume, annotations: Annotations, limits: BlobLimits | None, seed: int) -> None:
        self.volume, self.annotations, self.seed = volume, annotations, seed
        min_contrasts = limits.min_contrasts if limits else (1, 1)
        self.blobs = detect_blobs(volume, BlobLimits(*(min(MIN_STORED_CONTRAST, limit) for limit in min_contrasts)))
        self.is_negative = annotations.select_negatives(self.blobs)
        self._coarse_descriptors = torch.empty(self.blobs.row_count, sum(COARSE_RAYS.block_widths), dtype=torch.float16)
        self._is_described = torch.zeros(self.blobs.row_count, dtype=torch.bool)
        self._hard_voxel_rows = np.zeros(0, int)

    @cached_property
    def voxel_features(self) -> VoxelFeatures:
        return VoxelFeatures(self.volume)

    @cached_property
    def lesion_blobs(self) -> MatchedBlobs:
        return self._match_spheres(self.annotations.lesions.select_rows(slice(MAX_LESION_COUNT)))

    @cached_property
    def rejected_blobs(self) -> MatchedBlobs:
        return self._match_spheres(self.annotations.rejected)

    def describe_coarse(self, rows: Tensor) -> Tensor:
        """Return the float16 `COARSE_RAYS` descriptors of these rows of `blobs`."""
        missing = rows[~self._is_described[rows]]
        self._coarse_descriptors[missing] = COARSE_RAYS.describe_blobs(
            self.volume, self.blobs.select_rows(missing)
        ).half()
        self._is_described[missing] = True
        return self._coarse_descriptors[rows]

    def rank_negatives(self, proposer: Proposer | None, fold: int | None) -> Tensor:
        """Return the rows of the negative blobs, in descending order of the screen's score."""
        if proposer:
            rows = (self.is_negative & select_blobs(self.volume, self.blobs, proposer.limits)).nonzero()[:, 0]
            scores = proposer.screen.predict(self.describe_coarse(rows).float(), fold)
        else:
            rows = self.is_negative.nonzero()[:, 0]
            rows = rows[select_top_indices(self.blobs.contrasts[rows].abs(), UNSCREENED_BLOB_COUNT)]
            scores = COARSE_RAYS.compute_isolation(self.describe_coarse(rows).float())
        return rows[select_top_indices(scores, len(rows))]

    def stratify_negatives(self, strongest_count: int, random_count: int) -> Tensor:
        """Return rows of negative blobs: for each scale and polarity, the strongest and some at random."""
        generator, rows = torch.Generator().manual_seed(self.seed), [torch.zeros(0, dtype=torch.long)]
        strata = self.blobs.diameters * self.blobs.contrasts.sign()
        for stratum in strata[self.is_negative].unique():
            members = (self.is_negative & (strata == stratum)).nonzero()[:, 0]
            members = members[self.blobs.contrasts[members].abs().argsort(descending=True, stable=True)]
            others = members[strongest_count:]
            rows += [members[:strongest_count], others[torch.randperm(len(others), generator=generator)[:random_count]]]
        return torch.cat(rows)

    def sample_voxels(self, scores: Tensor | None) -> tuple[np.ndarray, np.ndarray]:
        """Return rows of `voxel_features`: positives, and negatives. `scores` are a classifier's, for mining."""
        random, body, annotations = np.random.default_rng(self.seed), self.volume.body_mask, self.annotations
        # A small lesion gets more than its share, by repeated rows if need be.
        samples = [
            np.resize(random.permutation(rows), int(VOXELS_PER_LESION * len(rows) ** 0.5) + 1)
            for (rows,) in ndimage.value_indices(annotations.lesion_labels[body], ignore_value=0).values()
        ]
        positives = random.permutation(np.concatenate([np.zeros(0, int), *samples]))[:MAX_LESION_VOXEL_COUNT]
        is_unmarked = ~annotations.annotated_voxels[body]
        is_border = ndimage.maximum_filter(annotations.lesion_voxels, 2 * BORDER_WIDTH + 1)[body] & is_unmarked
        negatives = [
            random.permutation(np.flatnonzero(is_border))[: len(positives)],
            random.permutation(np.flatnonzero(annotations.rejected_voxels[body]))[:HARD_VOXEL_COUNT],
        ]
        unmarked = np.flatnonzero(is_unmarked)
        # Also in a partly read study: unmarked lesions fill too little of a body to matter in a uniform sample.
        # Without it, the classifier would take whatever distinguishes these studies' scanner for a lesion.
        negatives.append(random.permutation(unmarked)[:RANDOM_VOXEL_COUNT])
        if annotations.is_complete and len(unmarked):
            order = unmarked[self.voxel_features.descriptors[:, 0].cpu().numpy()[unmarked].argsort()]
            extremes = order[: len(order) // 40 + 1], order[-len(order) // 40 :]
            negatives += [random.choice(rows, EXTREME_VOXEL_COUNT) for rows in extremes]
            if scores is not None:
                hardest = unmarked[np.argsort(-scores.numpy()[unmarked])[: 2 * HARD_VOXEL_COUNT]]
                # All of the first half's top, and a sample of the rest, which reaches further structures.
                hardest = np.append(hardest[: HARD_VOXEL_COUNT // 2], hardest[HARD_VOXEL_COUNT // 2 :: 3])
                self._hard_voxel_rows = np.union1d(self._hard_voxel_rows, hardest)
            negatives.append(self._hard_voxel_rows)
        return positives, random.permutation(np.unique(np.concatenate(negatives)))

    def build_lesion_regions(self, found_labels: np.ndarray | None) -> Regions:
        """Return a region for each lesion that is large enough, and that no region in `found_labels` overlaps."""
        features, labels = self.voxel_features, self.annotations.lesion_labels[self.volume.body_mask]
        found = set() if found_labels is None else set(labels[found_labels[self.volume.body_mask] > 0].tolist())
        columns, sample_rows = [], []
        for label, (rows,) in ndimage.value_indices(labels, ignore_value=0).items():
            if label not in found and len(rows) >= get_min_region_voxel_count(self.volume.spec):
                voxels = features.voxel_indices[rows]
                order = np.linalg.norm(voxels - voxels.mean(0), axis=1).argsort()
                columns.append([*voxels[order[0]], (6 / np.pi * len(rows)) ** (1 / 3)])
                sample_rows.append(rows[order[np.rint((1 - SAMPLE_QUANTILES) * (len(rows) - 1) / 2).astype(int)]])
        spheres = torch.tensor(np.reshape(columns, (-1, 4))[:MAX_LESION_COUNT]).float() * self.volume.spec.context_mm
        blobs = Blobs(spheres[:, :3], spheres[:, 3], self._measure_contrasts(spheres[:, :3], spheres[:, 3]))
        rows_tensor = torch.tensor(np.reshape(sample_rows, (-1, len(SAMPLE_QUANTILES)))[:MAX_LESION_COUNT]).long()
        return Regions(blobs, rows_tensor, self.annotations.lesion_labels)

    def _match_spheres(self, spheres: Blobs) -> MatchedBlobs:
        """Return each sphere's strongest matching blobs of its own polarity, or else a blob constructed for it."""
        contrasts = self._measure_contrasts(spheres.centers, spheres.diameters)
        matches = self.annotations.match_blobs(self.blobs, spheres) & (self.blobs.contrasts[:, None] * contrasts > 0)
        diameters = (0.8 * spheres.diameters).clamp(min=SCALE_DIAMETERS[0] * self.volume.voxel_mm)
        constructed, parts = Blobs(spheres.centers, diameters, contrasts), []
        for index, column in enumerate(matches.T):
            rows = column.nonzero()[:, 0]
            rows = rows[select_top_indices(self.blobs.contrasts[rows].abs(), MAX_BLOBS_PER_LESION)]
            parts.append(self.blobs.select_rows(rows) if len(rows) else constructed.select_rows([index]))
        indices = torch.repeat_interleave(torch.tensor([part.row_count for part in parts], dtype=torch.long))
        return MatchedBlobs(Blobs.concatenate(parts), indices, matches.any(0)[indices])

    def _measure_contrasts(self, centers: Tensor, diameters: Tensor) -> Tensor:
        """Return the difference of Gaussians that a sphere with the intensities of each one would have."""
        if not len(centers):
            return torch.empty(0)
        scales, directions = diameters.clamp(min=2 * self.volume.voxel_mm), build_sphere_directions(48)
        inner, outer = (
            self.volume.sample_intensities(centers, scales, torch.cat([radius * directions for radius in radii]), 0)
            for radii in ((0.1, 0.25, 0.35), (0.75,))
        )
        contrasts = SPHERE_RESPONSE * (inner.mean(1) - outer.mean(1)).cpu()
        return contrasts.where(contrasts != 0, 1e-6)
