"""Selection of the patches of one image that a finding's detector is fitted on."""

from collections.abc import Sequence

import numpy as np
import torch
from scipy import ndimage
from torch import Tensor

from easylens.detection.image.discriminant import CANDIDATE_COUNT, Projection
from easylens.results.image_scan import Grid
from easylens_indexer.features.encoding import EncodedImage
from easylens_indexer.features.feature_tables import FeatureTables
from easylens_indexer.features.provenance import build_image_rows

MAX_LESION_PATCH_COUNT = 16  # per image and finding
OTHER_FINDING_PATCH_COUNT = 2  # per image and other finding
AUGMENTED_NORMAL_COUNT = 12
MIN_RELATIVE_OCCUPANCY = 0.15  # of a lesion's fullest patch; patches below it are left out
NORMAL_MARGIN = 1  # patches this close to a mask are neither lesion nor normal
CALIBRATION_MARGIN = 2  # calibration counts only the patches farther than this from every mask


def select_lesion_patches(image: EncodedImage, finding_name: str) -> tuple[np.ndarray, np.ndarray]:
    """Return patch indices and their regression targets in (0, 1]: each lesion's fullest patch, then random ones."""
    occupancy = image.lesions[finding_name]
    components, component_count = ndimage.label(occupancy, np.ones((3, 3)))
    max_occupancies = np.ones(1 + component_count)  # by component; 0 is the background
    if component_count:
        max_occupancies[1:] = ndimage.maximum(occupancy, components, range(1, component_count + 1))
    relative_occupancy = (occupancy / max_occupancies[components]).ravel()
    eligible = np.flatnonzero(relative_occupancy >= MIN_RELATIVE_OCCUPANCY)
    shuffled = np.random.default_rng(image.seed).permutation(eligible)
    by_occupancy = shuffled[np.argsort(-relative_occupancy[shuffled], kind="stable")]
    peaks = by_occupancy[np.unique(components.ravel()[by_occupancy], return_index=True)[1]]
    patch_indices = np.concatenate([peaks, shuffled[~np.isin(shuffled, peaks)]])[:MAX_LESION_PATCH_COUNT]
    return patch_indices, (relative_occupancy[patch_indices] ** 1.5).astype(np.float32)


def rank_patches(projection: Projection, layer_tokens: Sequence[Tensor]) -> np.ndarray:
    """Return all the patch indices, by descending screen score."""
    return np.argsort(-projection.compute_screen_scores(layer_tokens).cpu().numpy(), kind="stable")


def select_normal_patches(image: EncodedImage, ranking: np.ndarray) -> np.ndarray:
    """Return the patch indices in `ranking` that are normal, in the same order."""
    return ranking[image.compute_normal_mask(NORMAL_MARGIN)[ranking]]  # type: ignore[no-any-return]


def extract_candidate_rows(
    image: EncodedImage, finding_name: str, projection: Projection, layer_tokens: Sequence[Tensor], grid: Grid
) -> FeatureTables:
    """Return the image's `lesions` and `normals` rows for one finding, whose projection was fitted on `grid`.

    Both tables store a patch's `key` and, as `place`, its (row, column). The other stored columns:

    - `target`: the regression target.
    - `screened`: whether the patch passed the screen.
    - `tested`: whether model selection scores the patch.
    - `free`: whether calibration counts the patch.
    - `area`: the fraction of the image that calibration counts.
    """
    projection = projection.resample(grid, image.grid)
    ranking = rank_patches(projection, layer_tokens)
    is_original = not image.is_augmented
    normal_count = CANDIDATE_COUNT if is_original else AUGMENTED_NORMAL_COUNT
    # These are the candidates that the image would have had without its lesions.
    normal_indices = select_normal_patches(image, ranking)[
        : normal_count if image.is_annotated_for(finding_name) else 0
    ]
    calibration_mask = image.compute_normal_mask(CALIBRATION_MARGIN) & is_original
    lesion_indices, targets = _select_labeled_patches(image, finding_name)

    patch_indices = np.concatenate([lesion_indices, normal_indices])
    keys = projection.compute_keys(layer_tokens, torch.from_numpy(patch_indices).to(layer_tokens[0].device))
    stored_keys = keys.half().cpu().numpy()
    positions = np.column_stack(np.divmod(patch_indices, image.grid[1])).astype(np.int16)
    lesion_count = len(lesion_indices)
    return {
        "lesions": build_image_rows(
            image,
            np.arange(lesion_count),
            key=stored_keys[:lesion_count],
            place=positions[:lesion_count],
            target=targets,
            screened=np.isin(lesion_indices, ranking[:CANDIDATE_COUNT]),
            tested=(targets > 0) & is_original,
        ),
        "normals": build_image_rows(
            image,
            np.zeros(len(normal_indices)),
            key=stored_keys[lesion_count:],
            place=positions[lesion_count:],
            free=calibration_mask[normal_indices],
            area=np.full(len(normal_indices), calibration_mask.mean(), np.float32),
        ),
    }


def _select_labeled_patches(image: EncodedImage, finding_name: str) -> tuple[np.ndarray, np.ndarray]:
    """Return the finding's lesion patches and targets, then a few of each other finding's with a target of 0."""
    has_finding = finding_name in image.lesions
    patch_indices, targets = np.zeros(0, np.int64), np.zeros(0, np.float32)
    if has_finding:
        patch_indices, targets = select_lesion_patches(image, finding_name)
    for other_name in sorted(image.lesions.keys() - {finding_name}):
        other_indices = select_lesion_patches(image, other_name)[0][:OTHER_FINDING_PATCH_COUNT]
        if has_finding:
            other_indices = other_indices[image.lesions[finding_name].ravel()[other_indices] == 0]
        patch_indices = np.concatenate([patch_indices, other_indices])
        targets = np.pad(targets, (0, len(other_indices)))
    return patch_indices, targets
