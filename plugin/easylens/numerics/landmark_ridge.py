"""Prediction with fitted Nyström kernel ridges, and the whitening of their inputs."""

from typing import NamedTuple, Self

import torch
from torch import Tensor

from easylens.bank.schema import Arrays
from easylens.numerics.kernel_ridge import compute_gaussian_kernel
from easylens.numerics.tensors import compute_dot_products

CHUNK_ELEMENT_COUNT = 2**19  # kernel values computed together, so that they stay in the processor's cache
ACCELERATOR_CHUNK_ELEMENT_COUNT = 2**26


class LandmarkRidge(NamedTuple):
    """The mean of several ridges that share their landmarks. Each was fitted without one fold of patients."""

    landmarks: Tensor  # [landmarks, dimensions]
    coefficients: Tensor  # [folds, landmarks]

    @classmethod
    def from_arrays(cls, arrays: Arrays, prefix: str) -> Self:
        return cls(*(torch.tensor(arrays[f"{prefix}_{key}"]).float() for key in ("landmarks", "coefficients")))

    def to_arrays(self, prefix: str) -> Arrays:
        return {f"{prefix}_landmarks": self.landmarks.numpy(), f"{prefix}_coefficients": self.coefficients.numpy()}

    def predict(self, inputs: Tensor, folds: Tensor | int | None = None) -> Tensor:
        """Return [rows] predictions for [rows, dimensions] inputs.

        With `folds`, one for all rows or one per row, each row is predicted by the ridge that excluded its fold.
        """
        landmarks, coefficients = self.landmarks.to(inputs.device), self.coefficients.to(inputs.device)
        if not isinstance(folds, Tensor):
            coefficients = coefficients.mean(0) if folds is None else coefficients[folds]
        chunks = inputs.split(_count_chunk_rows(inputs, len(landmarks)))
        weights = coefficients.t()
        predictions = torch.cat([compute_gaussian_kernel(chunk, landmarks) @ weights for chunk in chunks])
        return predictions.gather(1, folds[:, None])[:, 0] if isinstance(folds, Tensor) else predictions


class Whitening(NamedTuple):
    """An affine map from raw descriptors to a ridge's inputs."""

    center: Tensor  # [features]
    matrix: Tensor  # [dimensions, features]

    @classmethod
    def from_arrays(cls, arrays: Arrays, prefix: str) -> Self:
        return cls(torch.tensor(arrays[f"{prefix}_centre"]), torch.tensor(arrays[f"{prefix}_whitening"]))

    def to_arrays(self, prefix: str) -> Arrays:
        return {f"{prefix}_centre": self.center.numpy(), f"{prefix}_whitening": self.matrix.contiguous().numpy()}

    def project(self, descriptors: Tensor) -> Tensor:
        """Map [rows, features] to [rows, dimensions]."""
        device = descriptors.device
        return compute_dot_products(descriptors - self.center.to(device), self.matrix.to(device))


class DescriptorClassifier(NamedTuple):
    """A ridge on whitened descriptors. Its output is about 1 for a typical positive, and 0 for most negatives."""

    whitening: Whitening
    ridge: LandmarkRidge

    @classmethod
    def from_arrays(cls, arrays: Arrays, prefix: str) -> Self:
        return cls(Whitening.from_arrays(arrays, prefix), LandmarkRidge.from_arrays(arrays, prefix))

    def to_arrays(self, prefix: str) -> Arrays:
        return self.whitening.to_arrays(prefix) | self.ridge.to_arrays(prefix)

    def predict(self, descriptors: Tensor, folds: Tensor | int | None = None) -> Tensor:
        inputs = [
            self.whitening.project(chunk)
            for chunk in descriptors.split(_count_chunk_rows(descriptors, descriptors.shape[1]))
        ]
        return self.ridge.predict(torch.cat(inputs), folds)


def _count_chunk_rows(rows: Tensor, column_count: int) -> int:
    return (CHUNK_ELEMENT_COUNT if rows.is_cpu else ACCELERATOR_CHUNK_ELEMENT_COUNT) // column_count
