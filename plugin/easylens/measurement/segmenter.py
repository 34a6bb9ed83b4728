"""Voxel-wise segmentation of one lesion, by a kernel ridge that was fitted to a bank's masks."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Annotated, Literal, Self

import numpy as np
import torch
from scipy import ndimage

from easylens.bank.schema import Arrays
from easylens.imaging import Study
from easylens.measurement.mask_features import LesionPrior, compute_mask_features
from easylens.measurement.priors import build_region_prior, build_sphere_prior, compute_equivalent_diameter
from easylens.numerics.kernel_ridge import compute_gaussian_kernel
from easylens.numerics.stored_arrays import StoredArrays, StoredKey, format_group_name
from easylens.results.lesion_mask import LesionMask

# A center and a diameter in a volume, the same on one slice, and a rough mask in a volume. Each has its own ridge.
type PromptKind = Literal["sphere", "disc", "region"]
PROMPT_KINDS: tuple[PromptKind, ...] = ("sphere", "disc", "region")

MASK_THRESHOLD = 0.42  # below 0.5, which underestimates the volume when the boundary is uncertain
MAX_PASS_COUNT = 3
CONVERGENCE_TOLERANCE = 0.12  # a further pass runs if the center or the diameter changed by this much of the diameter
SEED_EXTENT = 0.6  # a connected component belongs to the lesion if it reaches this far into the prompt
MAX_NECK_FRACTION = 0.45  # of a lesion's inscribed radius; what is attached by a thinner neck is cut off
BATCH_SIZE = 1024  # voxels, so that their kernel values stay in the cache
CONNECTIVITY = ndimage.generate_binary_structure(3, 2)


@dataclass(frozen=True, eq=False)
class MaskRidge(StoredArrays):
    """A Nyström kernel ridge that corrects the threshold segmentation. Far from its landmarks, it changes nothing."""

    mean: Annotated[np.ndarray, StoredKey("mean")]  # [features]
    projection: Annotated[np.ndarray, StoredKey("projection")]  # [features, dimensions]
    landmarks: Annotated[np.ndarray, StoredKey("landmarks")]  # [landmarks, dimensions]
    coefficients: Annotated[np.ndarray, StoredKey("coefficients")]  # [landmarks]

    def predict_scores(self, rows: np.ndarray) -> np.ndarray:
        """Return about the probability that each of [voxels, features] `rows` is in the lesion."""
        landmarks, coefficients = torch.tensor(self.landmarks), torch.tensor(self.coefficients)
        batches = torch.from_numpy((rows - self.mean) @ self.projection).split(BATCH_SIZE)
        corrections = torch.cat([compute_gaussian_kernel(batch, landmarks) @ coefficients for batch in batches])
        return np.asarray(rows[:, 0] + corrections.numpy())


@dataclass(frozen=True)
class Segmenter:
    """One finding's segmenter. Without a ridge for a kind of prompt, it thresholds at half the lesion's contrast."""

    ridges: Mapping[PromptKind, MaskRidge] = field(default_factory=dict)

    @classmethod
    def from_groups(cls, groups: Mapping[str, Arrays], finding_index: int) -> Self:
        """Return a finding's segmenter from the array groups of a bank version."""
        names = {kind: format_group_name(f"{kind}_segmenter", finding_index) for kind in PROMPT_KINDS}
        return cls({kind: MaskRidge.from_arrays(groups[name]) for kind, name in names.items() if name in groups})

    def segment_sphere(self, study: Study, center_index: np.ndarray, diameter: float, *, is_planar: bool) -> LesionMask:
        """Return the mask of the lesion at a fractional (slice, row, column). Each pass prompts the next."""
        ridge = self.ridges.get("disc" if is_planar else "sphere")
        voxel_size = np.array([study.slice_spacing_mm or 1, *(study.spacing_mm or (1, 1))])
        for _ in range(MAX_PASS_COUNT):
            mask = _segment_prior(build_sphere_prior(study, center_index, diameter, is_planar=is_planar), ridge)
            centroid, new_diameter = mask.centroid, compute_equivalent_diameter(study, mask, is_planar=is_planar)
            change = max(float(np.linalg.norm((centroid - center_index) * voxel_size)), abs(new_diameter - diameter))
            if change <= CONVERGENCE_TOLERANCE * diameter:
                break
            center_index, diameter = centroid, new_diameter
        return mask if is_planar else _cut_attachments(mask, voxel_size)

    def refine_region(self, study: Study, region: LesionMask) -> LesionMask:
        """Return the mask of the lesion that roughly fills `region`. Without a ridge, that is `region` itself."""
        ridge = self.ridges.get("region")
        return _segment_prior(build_region_prior(study, region), ridge) if ridge else region


def _cut_attachments(mask: LesionMask, voxel_size: np.ndarray) -> LesionMask:
    """Return the mask without the structures, such as vessels, that are attached to its core by a thin neck."""
    block, pixel_size = np.pad(mask.voxels, 1), voxel_size[1:].mean()
    depths = ndimage.distance_transform_edt(block, voxel_size)
    if (neck_radius := MAX_NECK_FRACTION * depths.max()) < pixel_size:
        return mask
    labels, _ = ndimage.label(depths > neck_radius)
    distances = ndimage.distance_transform_edt(labels != labels.flat[depths.argmax()], voxel_size)
    block &= distances <= max(neck_radius + 1.5 * pixel_size, voxel_size[0] + pixel_size)
    return LesionMask.from_block(block, np.array(mask.origin) - 1, mask.plane_shape)


def _segment_prior(prior: LesionPrior, ridge: MaskRidge | None) -> LesionMask:
    """Return the voxels above the threshold that are connected to the prompt's core, or else that core."""
    grid, features = prior.grid, compute_mask_features(prior)
    grid_scores = np.zeros(prior.extent.shape, np.float32)
    grid_scores[features.is_searched] = ridge.predict_scores(features.rows) if ridge else features.threshold_scores
    scores, extent = grid.upsample(grid_scores), grid.upsample(prior.extent)
    is_core = extent <= max(SEED_EXTENT, extent.min())

    labels, _ = ndimage.label(scores > MASK_THRESHOLD, CONNECTIVITY)
    seed_labels = np.unique(labels[is_core & (labels > 0)])
    block = np.isin(labels, seed_labels) if len(seed_labels) else extent <= max(1, extent.min())
    return LesionMask.from_block(block, grid.origin, grid.plane_shape)
