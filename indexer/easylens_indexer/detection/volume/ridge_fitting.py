"""Fitting Nyström ridges with hard negative mining, once for each held-out fold of patients."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from easylens.numerics.kernel_ridge import compute_gaussian_kernel, fit_nystrom_ridge
from easylens.numerics.landmark_ridge import DescriptorClassifier, LandmarkRidge, Whitening
from easylens.numerics.tensors import select_top_indices

FOLD_COUNT = 5
CHUNK_ROW_COUNT = 4096
LANDMARK_JITTER = 3e-3  # on the diagonal, since landmarks may coincide
JITTER_PER_ROW = 5e-7  # exceeds the rounding error of a float32 Gram matrix
MAX_WHITENING_ROW_COUNT = 3000  # of each class
MAX_POSITIVE_COUNT = 24_000
HARD_NEGATIVES_PER_LANDMARK = 16  # the pool that negative landmarks are drawn from


class ClassifierSpec(NamedTuple):
    block_widths: Sequence[int]  # the descriptor's blocks are whitened separately, and get equal weight
    dimension_count: int
    # Each round's landmarks, and the negatives that it adds: at random in the first round, and then the hardest.
    rounds: Sequence[tuple[int, int]]
    penalty: float = 0.1
    standardize: bool = False  # the features have different units
    spread: float = 1.0  # the positives' mean squared distance from their mean, in the kernel's units


class LabeledRows(NamedTuple):
    descriptors: Tensor  # [rows, features]
    is_positive: Tensor  # [rows] of bool
    folds: Tensor  # [rows]


def fit_classifiers(rows: LabeledRows, spec: ClassifierSpec, seed: int) -> list[DescriptorClassifier]:
    """Return the classifier of each mining round. They share one whitening, and the last is the most accurate."""
    generator = torch.Generator().manual_seed(seed)
    positives, negatives = (
        shuffle_rows(selected.nonzero()[:, 0], generator) for selected in (rows.is_positive, ~rows.is_positive)
    )
    positives = positives[:MAX_POSITIVE_COUNT]
    typical_count = min(max(len(positives), 64), MAX_WHITENING_ROW_COUNT)
    typical_positives = rows.descriptors[positives[:typical_count]].float()
    typical_negatives = rows.descriptors[negatives[:typical_count]].float()
    whitening = _fit_whitening(typical_positives, typical_negatives, spec=spec)
    inputs = torch.cat([whitening.project(chunk.float()) for chunk in rows.descriptors.split(CHUNK_ROW_COUNT)])
    classifiers: list[DescriptorClassifier] = []
    mined, ranked = negatives[:0], negatives
    for landmark_count, negative_count in spec.rounds:
        if classifiers:
            ranked = negatives[select_top_indices(classifiers[-1].ridge.predict(inputs[negatives]), negative_count)]
        mined = torch.cat([mined, ranked[:negative_count]]).unique()
        per_class = min(landmark_count // 2, max(2 * len(positives), 32))
        hardest = shuffle_rows(ranked[: min(HARD_NEGATIVES_PER_LANDMARK * per_class, negative_count // 4)], generator)
        # The first round has few negatives, and must not be swamped by positives.
        training = torch.cat([positives[: len(mined)], mined])
        landmarks = torch.cat([positives[:per_class], hardest[:per_class]])
        ridge = fit_ridge(inputs, rows.is_positive.float(), rows.folds, training, landmarks, spec.penalty)
        classifiers.append(DescriptorClassifier(whitening, ridge))
    return classifiers


def fit_ridge(
    inputs: Tensor, targets: Tensor, folds: Tensor, training_rows: Tensor, landmark_rows: Tensor, penalty: float
) -> LandmarkRidge:
    """Fit one ridge per fold, without that fold's training rows and landmarks.

    Args:
        inputs: [rows, dimensions].
        targets: [rows].
        folds: [rows], each in [0, FOLD_COUNT).
        training_rows: Indices of the rows to fit.
        landmark_rows: Indices of the rows that become landmarks.
        penalty: The weight of the function's squared norm.
    """
    landmarks = inputs[landmark_rows]
    by_fold = [training_rows[folds[training_rows] == fold] for fold in range(FOLD_COUNT)]
    solution = fit_nystrom_ridge(
        [compute_gaussian_kernel(inputs[rows], landmarks) for rows in by_fold],
        [targets[rows] for rows in by_fold],
        compute_gaussian_kernel(landmarks, landmarks),
        folds[landmark_rows],
        regularization=penalty,
        jitter=LANDMARK_JITTER + JITTER_PER_ROW * len(training_rows),
    )
    return LandmarkRidge(landmarks, torch.stack(solution.fold_coefficients))


def shuffle_rows(rows: Tensor, generator: torch.Generator) -> Tensor:
    return rows[torch.randperm(len(rows), generator=generator)]


def _fit_whitening(positives: Tensor, negatives: Tensor, spec: ClassifierSpec) -> Whitening:
    """Whiten each block halfway, and keep the principal components of the result."""
    typical = torch.cat([positives, negatives])
    scales = 1 / typical.std(0).clamp(min=1e-2) if spec.standardize else torch.ones(typical.shape[1])
    blocks = []
    for block in (typical * scales).split(list(spec.block_widths), 1):
        values, vectors = torch.linalg.eigh(block.T.cov())
        matrix = vectors * (values.clamp(min=0) + 0.01 * values.mean() + 1e-9) ** -0.25
        variances = [(part @ matrix).var(0, correction=0).sum() for part in (block[: len(positives)], block)]
        # Nearly identical positives would make the kernel too narrow for any other lesion.
        blocks.append(matrix / max(variances[0], 0.25 * variances[1], 1e-12) ** 0.5)
    matrix = scales[:, None] * torch.block_diag(*blocks) * (spec.spread / len(blocks)) ** 0.5
    _, components = torch.linalg.eigh((typical @ matrix).T.cov())
    return Whitening(positives.mean(0), (matrix @ components[:, -spec.dimension_count :]).T.contiguous())
