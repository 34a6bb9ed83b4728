"""RBF kernels and closed-form kernel ridge regression, with predictions for held-out rows."""

from collections.abc import Sequence
from functools import reduce
from typing import NamedTuple

import torch
from torch import Tensor

from easylens.numerics.tensors import compute_dot_products

MAX_JITTER = 1e6


def compute_gaussian_kernel(left: Tensor, right: Tensor) -> Tensor:
    """Return exp(-distance ** 2) between the rows of `left` and `right`, as [left, right]."""
    left_squares, right_squares = left.square().sum(1, keepdim=True), right.square().sum(1)
    exponents = compute_dot_products(left, right).mul_(2).sub_(left_squares).sub_(right_squares)
    return exponents.clamp_(-30, 0).exp_()


def compute_spherical_kernel(left: Tensor, right: Tensor, concentration: float) -> Tensor:
    """Return exp(concentration * (cosine - 1)) as [left, right]: a Gaussian kernel for unit vectors, without norms."""
    return compute_dot_products(left, right).sub_(1).mul_(concentration).exp_()


def compute_gram_matrix(rows: Tensor) -> Tensor:
    """Return `rows.T @ rows` for a CPU tensor. NumPy detects the symmetry, and computes only one triangle."""
    values = rows.numpy()
    return torch.from_numpy(values.T @ values)


class NystromRidge(NamedTuple):
    """The coefficients of a ridge on kernel values at a set of landmarks."""

    coefficients: Tensor  # [landmarks], fitted to every row
    fold_coefficients: list[Tensor]  # each [landmarks], fitted without one fold; 0 at that fold's landmarks


def fit_nystrom_ridge(
    designs: Sequence[Tensor],
    targets: Sequence[Tensor],
    landmark_kernel: Tensor,
    landmark_folds: Tensor,
    *,
    regularization: float,
    jitter: float,
) -> NystromRidge:
    """Fit a Nyström kernel ridge to all the rows, and once more without each fold's rows and landmarks.

    To give a row the weight w, multiply its design row and its target by sqrt(w). All tensors are on the CPU.

    Args:
        designs: For each fold, the kernel between its rows and the landmarks, [rows, landmarks].
        targets: For each fold, [rows].
        landmark_kernel: [landmarks, landmarks].
        landmark_folds: [landmarks], the fold of each landmark.
        regularization: The weight of `landmark_kernel` in the penalty.
        jitter: Added to the diagonal, so that duplicate landmarks leave the system solvable.
    """
    fold_grams = [compute_gram_matrix(design) for design in designs]
    fold_moments = [fold_targets @ design for fold_targets, design in zip(targets, designs, strict=True)]
    gram = reduce(Tensor.add_, fold_grams, landmark_kernel * regularization)
    gram.diagonal().add_(jitter)
    moment = torch.stack(fold_moments).sum(0)

    fold_coefficients = []
    for fold, (fold_gram, fold_moment) in enumerate(zip(fold_grams, fold_moments, strict=True)):
        retained = (landmark_folds != fold).nonzero()[:, 0]
        remaining_gram = fold_gram.neg_().add_(gram).index_select(0, retained).index_select(1, retained)
        coefficients = torch.zeros_like(moment)
        coefficients[retained] = _solve_positive_definite(remaining_gram, (moment - fold_moment)[retained], jitter)
        fold_coefficients.append(coefficients)
    return NystromRidge(_solve_positive_definite(gram, moment, jitter), fold_coefficients)


def _solve_positive_definite(gram: Tensor, moment: Tensor, jitter: float) -> Tensor:
    """Solve by Cholesky factorization. If rounding has left `gram` indefinite, add growing multiples of `jitter`."""
    while (factorization := torch.linalg.cholesky_ex(gram)).info and 0 < jitter < MAX_JITTER:
        gram = gram + jitter * torch.eye(len(gram))
        jitter *= 4
    return torch.cholesky_solve(moment[:, None], factorization.L)[:, 0]
