"""The kernel ridge on lesion and normal patches, and its scores for held-out patients."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from easylens.bank.schema import Arrays
from easylens.detection.image.discriminant import add_knn_margins, compute_key_kernel, pool_adjacent_scores
from easylens.numerics.kernel_ridge import compute_gram_matrix, fit_nystrom_ridge
from easylens.numerics.knn_margin import compute_knn_margin
from easylens.numerics.tensors import select_top_indices

FOLD_COUNT = 5
REGULARIZATION = 0.1
JITTER = 0.02
CHUNK_SIZE = 2048  # rows
# An update's time grows with the square of the landmark count. With fewer, strict thresholds pass fewer lesions.
MAX_LANDMARK_COUNT = 3072
MAX_LESION_LANDMARK_COUNT = 2048


class ScoreWeights(NamedTuple):
    """The weights of the terms that are added to the ridge's prediction."""

    pooling: float = 0.25  # of adjacent candidates' scores
    margin: float = 1.0  # of the k-NN margin between lesions and hard negatives


class ImageScores(NamedTuple):
    """The best held-out score of each of a set of images."""

    rows: np.ndarray  # [images], one table row of each image
    scores: np.ndarray  # [images]


class PatchRidge:
    """A ridge fitted to all the rows, and once more without each fold of patients.

    Its rows are those of `lesions`, then those of `normals`. `capacity` is the count of hard negatives.
    """

    def __init__(self, lesions: Arrays, normals: Arrays, capacity: int) -> None:
        self._lesions, self._normals = lesions, normals
        self.first_normal_row = len(lesions["case"])
        self.cases = np.concatenate([lesions["case"], normals["case"]])
        self.patients = np.concatenate([lesions["patient"], normals["patient"]])
        self.keys = torch.from_numpy(np.concatenate([lesions["key"], normals["key"]])).float()
        self.folds = assign_folds(self.cases, self.patients)
        self._folds = torch.from_numpy(self.folds)
        self._targets = torch.from_numpy(np.pad(lesions["target"], (0, len(normals["case"]))))
        self.lesion_rows = self._targets.nonzero()[:, 0]
        self.hard_negative_rows = self._mine_hard_negatives(capacity)
        landmark_count = min(capacity // 2, MAX_LANDMARK_COUNT)
        lesion_landmark_count = min(self.first_normal_row, capacity // 4, MAX_LESION_LANDMARK_COUNT)
        self.landmark_rows = torch.cat(
            [torch.arange(lesion_landmark_count), self.hard_negative_rows[: landmark_count - lesion_landmark_count]]
        )
        self.coefficients, self._held_out_predictions = self._fit_coefficients()

    def score_normal_images(self, weights: ScoreWeights) -> ImageScores:
        """Return the best score in each image's lesion-free area. The rows index `normals`."""
        rows = np.flatnonzero(self._normals["area"] > 0)
        return self._score_images(self._normals, rows, self._normals["free"], self.first_normal_row, weights)

    def score_lesion_images(self, weights: ScoreWeights) -> ImageScores:
        """Return the best score of each image's lesion patches; -inf where none passed the screen."""
        rows = np.flatnonzero(self._lesions["tested"])
        return self._score_images(self._lesions, rows, self._lesions["screened"], 0, weights)

    def _mine_hard_negatives(self, count: int) -> Tensor:
        """Return the rows of the `count` normals that a linear ridge scores highest."""
        features = functional.pad(self.keys, (0, 1), value=1)
        gram = compute_gram_matrix(features) + torch.eye(features.shape[1])
        direction = torch.linalg.solve(gram, self._targets @ features)
        return self.first_normal_row + select_top_indices(features[self.first_normal_row :] @ direction, count)

    def _compute_row_weights(self) -> Tensor:
        """Return each row's weight. Of the easy normals, one position in each 2 x 2 block has weight 4, and the rest 0.

        The position depends on the image alone, so an update draws no new sample.
        """
        row_parity, column_parity = self._normals["place"].T % 2
        is_sampled = 2 * row_parity + column_parity == self._normals["view"] % 4
        weights = torch.cat([torch.ones(self.first_normal_row), 4.0 * torch.from_numpy(is_sampled)])
        return weights.index_fill_(0, self.hard_negative_rows, 1)

    def _fit_coefficients(self) -> tuple[Tensor, Tensor]:
        """Return the landmarks' coefficients, and each row's prediction by the fit without its fold."""
        landmarks, landmark_folds = self.keys[self.landmark_rows], self._folds[self.landmark_rows]
        scales = self._compute_row_weights().sqrt_()
        fitted_rows = [self._select_fold_rows(fold, scales > 0) for fold in range(FOLD_COUNT)]
        designs = [compute_key_kernel(self.keys[rows], landmarks).mul_(scales[rows, None]) for rows in fitted_rows]
        ridge = fit_nystrom_ridge(
            designs,
            [(scales * self._targets)[rows] for rows in fitted_rows],
            compute_key_kernel(landmarks, landmarks),
            landmark_folds,
            regularization=REGULARIZATION,
            jitter=JITTER,
        )

        is_calibration_row = torch.from_numpy(np.pad(self._normals["area"] > 0, (self.first_normal_row, 0)))
        needs_prediction = (scales == 0) & is_calibration_row
        predictions = torch.zeros(len(self.keys))
        for fold, coefficients in enumerate(ridge.fold_coefficients):
            predictions[fitted_rows[fold]] = designs[fold] @ coefficients / scales[fitted_rows[fold]]
            retained = landmark_folds != fold
            for rows in self._select_fold_rows(fold, needs_prediction).split(CHUNK_SIZE):
                predictions[rows] = compute_key_kernel(self.keys[rows], landmarks[retained]) @ coefficients[retained]
        return ridge.coefficients, predictions

    def _select_fold_rows(self, fold: int, mask: Tensor) -> Tensor:
        return ((self._folds == fold) & mask).nonzero()[:, 0]

    def _score_images(
        self, table: Arrays, rows: np.ndarray, is_counted: np.ndarray, row_offset: int, weights: ScoreWeights
    ) -> ImageScores:
        """Score each image's `rows` together, as `PatchScorer` scores its candidates, and take the best counted one."""
        if not len(rows):
            return ImageScores(rows, np.zeros(0))
        rows = rows[np.argsort(table["view"][rows], kind="stable")]
        _, image_starts, row_counts = np.unique(table["view"][rows], return_index=True, return_counts=True)
        slots = np.arange(row_counts.max())
        table_rows = rows[image_starts[:, None] + np.minimum(slots, row_counts[:, None] - 1)]  # [images, slots]
        is_filled = torch.from_numpy(slots < row_counts[:, None])
        ridge_rows = torch.from_numpy(table_rows + row_offset)
        patch_rows, patch_columns = torch.from_numpy(table["place"][table_rows]).long().unbind(-1)

        scores = self._held_out_predictions[ridge_rows].where(is_filled, -torch.inf)
        scores = pool_adjacent_scores(scores, patch_rows, patch_columns, weights.pooling)
        scores = add_knn_margins(
            scores, lambda indices: self._compute_margins(ridge_rows.gather(1, indices)), weights.margin
        )
        best_scores = scores.where(torch.from_numpy(is_counted[table_rows]), -torch.inf).amax(1)
        return ImageScores(table_rows[:, 0], best_scores.numpy())

    def _compute_margins(self, rows: Tensor) -> Tensor:
        """Return the k-NN margin of each of `rows` against the lesions and hard negatives of the other folds."""
        margins = torch.zeros(len(self.keys))
        for fold in range(FOLD_COUNT):
            query_rows = rows[self._folds[rows] == fold].unique()
            lesions, hard_negatives = (
                self.keys[table_rows[self._folds[table_rows] != fold]]
                for table_rows in (self.lesion_rows, self.hard_negative_rows)
            )
            margins[query_rows] = compute_knn_margin(self.keys[query_rows], lesions, hard_negatives)
        return margins[rows]


def assign_folds(cases: np.ndarray, patients: np.ndarray) -> np.ndarray:
    """Return each row's fold. Patients go round-robin by their lowest case id, which the bank's salt doesn't affect."""
    _, patient_indices = np.unique(patients, return_inverse=True)
    first_cases = np.full(patient_indices.max() + 1, np.iinfo(np.int64).max)
    np.minimum.at(first_cases, patient_indices, cases)
    patient_ranks = first_cases.argsort().argsort()
    return (patient_ranks % FOLD_COUNT)[patient_indices]  # type: ignore[no-any-return]
