"""Reducing scored candidates of both sources to one per lesion."""

from typing import NamedTuple

import numpy as np

from easylens.detection.volume.volume import VolumeSpec
from easylens.numerics.nms import apply_nms

MIN_SEPARATION_MM = 2.0  # centers that are closer than this plus the larger radius belong to one lesion
MIN_ABSORBING_SCORE = -2.0  # log-odds from which a region absorbs even the higher-scoring blobs in it
# On a grid coarser than the blobs', a region yields to its best blob unless it is this many times wider than that
# blob, or this many voxels wide. At that width, its outline is more accurate than a sphere.
MIN_REGION_DIAMETER_RATIO, MIN_RESOLVED_DIAMETER = 1.5, 8
PART_DIAMETER_RATIO = 3  # a detected blob absorbs the blobs in it that are this many times smaller


class ScoredSpheres(NamedTuple):
    centers: np.ndarray  # [candidates, 3], in millimeters
    diameters: np.ndarray
    scores: np.ndarray
    is_region: np.ndarray


def merge_candidates(
    spheres: ScoredSpheres, containment: np.ndarray, spec: VolumeSpec, threshold: float, region_penalty: float = 0
) -> tuple[np.ndarray, np.ndarray]:
    """Return the rows that represent the lesions, and the lesions' scores, in descending order of score.

    Args:
        spheres: The candidates.
        containment: [candidates, candidates] of bool: whether the region of a row contains the center of a column.
        spec: The bank's.
        threshold: The score above which a candidate is a detection.
        region_penalty: As in `Scorer`. It doesn't apply to whether a region is a lesion's outline.
    """
    centers, diameters, scores, is_region = spheres
    scores, is_kept = scores.copy(), np.ones(len(scores), bool)
    # On a coarser grid, a weak region is often a lesion joined to the vessels around it, and many times its size.
    min_absorbing_score = threshold if spec.context_octave else MIN_ABSORBING_SCORE - region_penalty
    for region in np.flatnonzero(is_region)[np.argsort(-scores[is_region], kind="stable")]:
        members = np.flatnonzero(containment[region] & is_kept & ~is_region)
        if not len(members):
            continue
        blob = members[scores[members].argmax()]
        min_diameter_mm = min(MIN_REGION_DIAMETER_RATIO * diameters[blob], MIN_RESOLVED_DIAMETER * spec.context_mm)
        if spec.context_octave and diameters[region] < min_diameter_mm:
            scores[blob], is_kept[region] = max(scores[blob], scores[region]), False
        elif scores[region] >= min(min_absorbing_score, scores[blob]):
            scores[region], is_kept[members] = max(scores[blob], scores[region]), False
        else:
            is_kept[region] = False

    blobs = np.flatnonzero(is_kept & ~is_region)
    blobs = blobs[np.argsort(-scores[blobs], kind="stable")]
    radii = diameters[blobs] / 2
    distances = np.linalg.norm(centers[blobs, None] - centers[blobs], axis=-1)
    absorbs = (scores[blobs, None] > threshold) & (radii[:, None] > PART_DIAMETER_RATIO * radii)
    is_whole = ~(absorbs & (distances < radii[:, None])).any(0)
    reach = np.maximum(radii[:, None], radii.clip(max=PART_DIAMETER_RATIO * radii[:, None])) + MIN_SEPARATION_MM
    blobs = blobs[is_whole][apply_nms((distances < reach)[np.ix_(is_whole, is_whole)])]

    rows = np.concatenate([np.flatnonzero(is_kept & is_region), blobs])
    rows = rows[np.argsort(-scores[rows], kind="stable")]
    return rows, scores[rows]
