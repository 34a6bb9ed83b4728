"""The 3-D detector of a bank that was built in format 2, expressed in this format's arrays.

Such a bank has a frozen blob proposer in `embedding_F`, and no raw descriptors to fit another from. Its versions from
before the migration have `verifier_F` in place of `scorer_F`.
"""

import math

import numpy as np

from easylens.bank.schema import Arrays
from easylens.detection.volume.volume import VolumeSpec
from easylens.numerics.calibration import LengthCalibration

EVIDENCE_WEIGHTS = np.array([1.5, 1, 0.5, 0, 0, 0, 0], np.float32)
CONTEXT_MM = 4.0


def convert_spec(embedding: Arrays) -> VolumeSpec:
    voxel_mm, max_intensity = embedding["scale"][:2].tolist()
    return VolumeSpec(
        voxel_mm, max_intensity, max(round(math.log2(CONTEXT_MM / voxel_mm)), 0), reads_display_pixels=True
    )


def convert_proposer(embedding: Arrays) -> Arrays:
    return embedding | {"blob_limits": embedding["scale"][2:]}


def convert_scorer(embedding: Arrays, verifier: Arrays) -> Arrays:
    mean_log_ratio, max_slice_spacing_mm, _ = verifier["typical"][:, None]
    # The last score is the end of the tail, and the finest rate was that of one false positive.
    calibration = LengthCalibration.fit(verifier["gate_scores"][:-1], 1 / float(verifier["gate_finest"][0]))
    return {
        "token_centres": embedding["token_centres"],
        "token_bases": embedding["token_bases"],
        "appearance_landmarks": verifier["scored"],
        "appearance_coefficients": verifier["coefficients"][None],
        "diameter_landmarks": verifier["sized"],
        "diameter_coefficients": verifier["size_coefficients"][None],
        "evidence_weights": np.tile(EVIDENCE_WEIGHTS, (3, 1)),
        "region_penalty": np.zeros(1),
        "mean_log_ratio": mean_log_ratio,
        "min_lesion_score": np.array([-np.inf]),
        "max_slice_spacing_mm": max_slice_spacing_mm,
    } | calibration.to_arrays()
