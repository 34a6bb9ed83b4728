"""The contrast method's patch scores for one finding, on one device."""

from collections.abc import Sequence
from functools import lru_cache, partial

import torch
from torch import Tensor

from easylens.bank.schema import Arrays
from easylens.detection.image.discriminant import (
    CANDIDATE_COUNT,
    Projection,
    add_knn_margins,
    compute_key_kernel,
    pool_adjacent_scores,
)
from easylens.detection.image_arrays import DetectorArrays, ProjectionArrays
from easylens.detection.out_of_distribution import OodDetector
from easylens.numerics.calibration import ImageCalibration
from easylens.numerics.knn_margin import query_knn_margin
from easylens.numerics.tensors import select_top_indices
from easylens.results.image_scan import Grid
from easylens.retrieval.tables import VectorTable


class PatchScorer:
    """One finding's projection, kernel ridge, k-NN margin, calibration and out-of-distribution test.

    Args:
        finding_index: The finding's index in the bank.
        arrays: The union of its `projection_INDEX` and `detector_INDEX` groups.
        grid: The bank's patch grid.
        lesions: The table of lesion keys.
        hard_negatives: The table of hard negative keys.
        device: The model's device.
    """

    def __init__(
        self,
        finding_index: int,
        arrays: Arrays,
        grid: Grid,
        lesions: VectorTable,
        hard_negatives: VectorTable,
        device: torch.device,
    ) -> None:
        self.finding_index = finding_index
        self.calibration = ImageCalibration.from_arrays(arrays) if ImageCalibration.is_stored_in(arrays) else None
        self.ood_detector = OodDetector(arrays, device)
        self._lesions, self._hard_negatives = lesions, hard_negatives
        self._get_projection = lru_cache(8)(partial(Projection.from_arrays(arrays, device).resample, grid))
        frozen, ridge = ProjectionArrays.from_arrays(arrays), DetectorArrays.from_arrays(arrays)
        self._pooling_weight, self._margin_weight = frozen.pooling_weight, frozen.margin_weight
        self._landmarks = torch.tensor(ridge.landmarks, dtype=torch.float32, device=device)
        self._coefficients = torch.tensor(ridge.coefficients, dtype=torch.float32, device=device)
        self.score_center, self.score_spread = ridge.score_center, ridge.score_spread

    def score_patches(self, layer_tokens: Sequence[Tensor], grid: Grid, rewrite_tokens: Tensor) -> Tensor:
        """Score one image's patches for this finding.

        Args:
            layer_tokens: The tokens of each scoring layer, each [patches, width].
            grid: The image's rows and columns of patches.
            rewrite_tokens: The tokens of the rewrite layer, [patches, width].

        Returns:
            [patches + 1]. Patches that fail the screen score -inf. The last value is the out-of-distribution
            distance; above 1, the image is out of distribution.
        """
        projection = self._get_projection(grid)
        candidates = select_top_indices(projection.compute_screen_scores(layer_tokens), CANDIDATE_COUNT)
        keys = projection.compute_keys(layer_tokens, candidates)
        scores = self._evaluate_ridge(keys)
        scores = pool_adjacent_scores(scores, candidates // grid[1], candidates % grid[1], self._pooling_weight)
        scores = add_knn_margins(scores, lambda indices: self._query_margins(keys[indices]), self._margin_weight)
        outputs = scores.new_full((len(layer_tokens[0]) + 1,), -torch.inf)
        outputs[candidates] = (scores - self.score_center) / self.score_spread
        outputs[-1] = self.ood_detector.compute_distance(rewrite_tokens)
        return outputs

    def estimate_coverage(self, layer_tokens: Sequence[Tensor], grid: Grid) -> Tensor:
        """Return the ridge's estimate of each patch's lesion coverage, from about 0 to 1, to outline a detection."""
        patch_indices = torch.arange(len(layer_tokens[0]), device=layer_tokens[0].device)
        return self._evaluate_ridge(self._get_projection(grid).compute_keys(layer_tokens, patch_indices))

    def _evaluate_ridge(self, keys: Tensor) -> Tensor:
        return compute_key_kernel(keys, self._landmarks) @ self._coefficients

    def _query_margins(self, keys: Tensor) -> Tensor:
        return query_knn_margin(keys, self._lesions, self._hard_negatives, self.finding_index)
