"""Scoring of one image's heat map and findings against its masks."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass

import numpy as np
from scipy import ndimage
from sklearn.metrics import average_precision_score

from easylens.results.image_scan import Box, Scan, compute_patch_box
from easylens_evaluation.images import find_overlapping_patches, iterate_lesion_masks
from easylens_indexer.cases import LabeledImage

STUDY_SIZES = (1, 85, 300)
MAX_FALSE_POSITIVE_COUNT = 32  # kept per image; far beyond the end of the FROC curve


@dataclass(frozen=True)
class ImageDetection:
    """One bank's result on one image, scored against the image's masks."""

    status: str
    score: float  # of the peak: the top-scoring patch that isn't ignored
    hit: bool  # whether the peak overlaps a lesion
    flagged: list[bool]  # at each of STUDY_SIZES
    extrapolated: list[bool]  # at each of STUDY_SIZES
    average_precision: float | None  # of the patch scores; None without a lesion
    lesion_scores: list[float | None]  # each lesion's highest local maximum, or None if it has none
    false_positive_scores: list[float]  # the local maxima outside every lesion, descending


def score_detection(
    scans: Mapping[int, Scan], labeled: LabeledImage, frame: Box, unannotated_names: Collection[str]
) -> ImageDetection:
    """Score an image's heat map and findings against its masks.

    Args:
        scans: The image's scan at each of STUDY_SIZES.
        labeled: The image's masks.
        frame: The part of the image that the model sees.
        unannotated_names: Findings that the image wasn't annotated for. They don't count as flags.
    """
    scan = scans[STUDY_SIZES[0]]
    grid = scan.heat.shape
    scores = scan.heat.ravel().astype(float)  # [patches], like each mask below
    lesion_masks = [find_overlapping_patches(mask, grid, frame) for _, mask in iterate_lesion_masks(labeled)]
    is_lesion = np.any([np.zeros(scores.shape, bool), *lesion_masks], axis=0)
    is_ignored = np.zeros_like(is_lesion)
    if labeled.ignore is not None:
        is_ignored = find_overlapping_patches(labeled.ignore, grid, frame) & ~is_lesion
    ignored_boxes = {compute_patch_box([patch_index], grid) for patch_index in np.flatnonzero(is_ignored).tolist()}
    scores[is_ignored] = scores.min()
    peak_index = int(scores.argmax())
    is_local_maximum = (scores == ndimage.maximum_filter(scores.reshape(grid), 3).ravel()) & (scores > scores.min())

    def is_flagged(scan: Scan) -> bool:
        return scan.flagged and any(
            finding.peak not in ignored_boxes and finding.name not in unannotated_names for finding in scan.findings
        )

    average_precision = 0.0 if lesion_masks else None  # a lesion outside the frame scores 0
    if is_lesion.any():
        average_precision = float(average_precision_score(is_lesion[~is_ignored], scores[~is_ignored]))
    false_positive_scores = sorted(scores[is_local_maximum & ~is_lesion].tolist(), reverse=True)
    return ImageDetection(
        status=scan.status,
        score=float(scores[peak_index]),
        hit=bool(is_lesion[peak_index]),
        flagged=[is_flagged(scans[size]) for size in STUDY_SIZES],
        extrapolated=[scans[size].extrapolated for size in STUDY_SIZES],
        average_precision=average_precision,
        lesion_scores=[max(scores[is_local_maximum & mask].tolist(), default=None) for mask in lesion_masks],
        false_positive_scores=false_positive_scores[:MAX_FALSE_POSITIVE_COUNT],
    )
