"""The one score of a candidate, from the proposer's evidence and the vision encoder's key, and its diameter."""

from typing import NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from easylens.bank.schema import Arrays
from easylens.detection.volume.proposer import Candidates
from easylens.detection.volume.rays import MAX_DESCRIBED_DIAMETER
from easylens.detection.volume.views import KeyProjection
from easylens.numerics.landmark_ridge import LandmarkRidge

APPEARANCE_WEIGHTS = 1.1, 0.5  # of the key and the shape, in the appearance ridge's inputs
DIAMETER_WEIGHTS = 0.3, 0.25, 0.6  # of the key, the shape and the log diameter, in the diameter ridge's inputs
# The columns of the evidence. The first three need no anatomical context, so a crop has them too.
EVIDENCE = ("shape_score", "appearance_score", "neighbor_margin", "mean_voxel_score", "max_voxel_score", "log_diameter")
BLOB, REGION, CROP_BLOB = range(3)  # a candidate's source, which selects the weights of its evidence


class Scorer(NamedTuple):
    key_projection: KeyProjection
    appearance_ridge: LandmarkRidge
    evidence_weights: Tensor  # [sources, len(EVIDENCE) + 1]; the last column is the intercept
    # Already subtracted from the regions' intercept: a region adds a detection only if no blob finds its lesion.
    region_penalty: float
    diameter_ridge: LandmarkRidge  # of the log ratio of a lesion's long axis to its blob's diameter
    mean_log_ratio: float

    @classmethod
    def from_arrays(cls, arrays: Arrays) -> Self:
        return cls(
            KeyProjection(torch.tensor(arrays["token_centres"]), torch.tensor(arrays["token_bases"])),
            LandmarkRidge.from_arrays(arrays, "appearance"),
            torch.tensor(arrays["evidence_weights"]),
            float(arrays["region_penalty"][0]),
            LandmarkRidge.from_arrays(arrays, "diameter"),
            float(arrays["mean_log_ratio"][0]),
        )

    def to_arrays(self) -> Arrays:
        return {
            "token_centres": self.key_projection.centers.contiguous().numpy(),
            "token_bases": self.key_projection.bases.contiguous().numpy(),
            "evidence_weights": self.evidence_weights.numpy(),
            "region_penalty": np.array([self.region_penalty]),
            "mean_log_ratio": np.array([self.mean_log_ratio]),
            **self.appearance_ridge.to_arrays("appearance"),
            **self.diameter_ridge.to_arrays("diameter"),
        }

    def estimate_diameters(self, candidates: Candidates, keys: Tensor, voxel_mm: float) -> Tensor:
        """Return each blob's estimated long axis, and each region's own diameter, in millimeters."""
        log_ratios = self.mean_log_ratio + self.diameter_ridge.predict(
            build_diameter_inputs(candidates, keys, voxel_mm)
        )
        return candidates.blobs.diameters * log_ratios.masked_fill(candidates.is_region, 0).exp()


def build_appearance_inputs(candidates: Candidates, keys: Tensor) -> Tensor:
    return torch.cat([APPEARANCE_WEIGHTS[0] * keys, APPEARANCE_WEIGHTS[1] * candidates.shapes], 1)


def build_diameter_inputs(candidates: Candidates, keys: Tensor, voxel_mm: float) -> Tensor:
    log_diameters = (candidates.blobs.diameters / voxel_mm).clamp(max=MAX_DESCRIBED_DIAMETER).log()
    parts = keys, candidates.shapes, log_diameters[:, None]
    return torch.cat([weight * part for weight, part in zip(DIAMETER_WEIGHTS, parts, strict=True)], 1)


def build_evidence(candidates: Candidates, appearance_scores: Tensor, margins: Tensor, context_mm: float) -> Tensor:
    """Return [candidates, len(EVIDENCE) + 1]; the last column is 1."""
    voxel_scores, log_diameters = candidates.voxel_scores, (candidates.blobs.diameters / context_mm).log()
    columns = candidates.shape_scores, appearance_scores, margins, voxel_scores.mean(1), voxel_scores.amax(1)
    return torch.stack([*columns, log_diameters, torch.ones_like(margins)], 1)


def combine_evidence(evidence: Tensor, weights: Tensor, is_region: Tensor, is_crop: bool = False) -> np.ndarray:
    """Return each candidate's score, which estimates the log-odds that it is a lesion."""
    sources = torch.where(is_region, REGION, CROP_BLOB if is_crop else BLOB)
    return (evidence * weights[sources]).sum(1).double().numpy()
