"""A finding's scorer and its false-positive calibration, from candidates whose evidence excludes their own patient."""

import math
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from easylens.detection.volume.proposer import Candidates, select_shortlist
from easylens.detection.volume.scorer import (
    REGION,
    Scorer,
    build_appearance_inputs,
    build_diameter_inputs,
    build_evidence,
    combine_evidence,
)
from easylens.detection.volume.suppression import ScoredSpheres, merge_candidates
from easylens.detection.volume.views import KeyProjection
from easylens.detection.volume.volume import VolumeSpec
from easylens.numerics.knn_margin import compute_knn_margin
from easylens.numerics.landmark_ridge import LandmarkRidge
from easylens_indexer.detection.volume.ridge_fitting import fit_ridge, shuffle_rows

RIDGE_PENALTY = 0.3
LANDMARKS_PER_CLASS = 512
NEWTON_STEP_COUNT = 30
# Gaussian priors on each source's evidence weights, as (means, standard deviations); `EVIDENCE` gives their order.
LOCAL_PRIOR = (5, 3.5, 1.5, 0, 0, 0, -6), (2, 2, 2, 1e-3, 1e-3, 1e-3, 3)
CONTEXT_DEVIATIONS = 0.7, 0.7, 0.7, 2, 2, 0.3, 3  # around the weights that were fitted without context
REGION_PRIOR = (0, 0, 0, 6, 3, 1, -8), (1, 1, 1, 2, 2, 0.7, 2)
MAX_FALSE_POSITIVE_COUNT = 20_000  # stored scores


class CandidateTable(NamedTuple):
    """A finding's stored candidates, scored by proposers that excluded each one's patient."""

    candidates: Candidates  # their centers are LPS positions
    cases: np.ndarray
    patients: np.ndarray
    folds: Tensor
    is_lesion: Tensor  # otherwise a negative
    is_proposed: Tensor  # otherwise a lesion that its source would miss
    is_crop: Tensor
    lesion_diameters: Tensor  # the annotation's long axis, for a lesion's blob; otherwise 0
    encoded_rows: Tensor  # the candidates that the vision encoder saw
    keys: Tensor  # [encoded rows, key width]


def fit_scorer(
    table: CandidateTable, key_projection: KeyProjection, spec: VolumeSpec, seed: int
) -> tuple[Scorer, np.ndarray]:
    """Return the scorer, and each candidate's held-out score."""
    generator, rows = torch.Generator().manual_seed(seed), table.encoded_rows
    encoded, is_lesion, folds = table.candidates.select_rows(rows), table.is_lesion[rows], table.folds[rows]
    inputs = build_appearance_inputs(encoded, table.keys)
    by_class = [shuffle_rows(mask.nonzero()[:, 0], generator)[:LANDMARKS_PER_CLASS] for mask in (is_lesion, ~is_lesion)]
    appearance = fit_ridge(
        inputs, is_lesion.float(), folds, torch.arange(len(rows)), torch.cat(by_class), RIDGE_PENALTY
    )

    unknown = torch.zeros(len(table.cases))
    evidence = build_evidence(table.candidates, unknown, unknown, spec.context_mm)
    margins = _compute_held_out_margins(table.keys, is_lesion, folds)
    _fill_encoder_evidence(evidence, rows, torch.stack([appearance.predict(inputs, folds), margins], 1), table)
    weights = _fit_evidence_weights(evidence, table)
    region_penalty = _estimate_region_penalty(table, combine_evidence(evidence, weights, table.candidates.is_region))
    weights[REGION, -1] -= region_penalty
    scorer = Scorer(
        key_projection, appearance, weights, region_penalty, *_fit_diameters(table, encoded, spec, generator)
    )
    return scorer, combine_evidence(evidence, weights, table.candidates.is_region)


def collect_false_positive_scores(
    table: CandidateTable, scores: np.ndarray, study_lengths: dict[int, float], spec: VolumeSpec, region_penalty: float
) -> np.ndarray:
    """Shortlist and merge each whole study's negatives as a scan does, and return the highest of their scores.

    `study_lengths` has the length in millimeters of each study to count, by case id.
    """
    false_positive_scores = []
    for case, length_mm in study_lengths.items():
        rows = torch.from_numpy(np.flatnonzero((table.cases == case) & ~table.is_lesion.numpy()))
        rows = rows[select_shortlist(table.candidates.select_rows(rows), length_mm, spec.voxel_mm)]
        (centers, diameters, _), is_region = table.candidates.blobs.select_rows(rows), table.candidates.is_region[rows]
        containment = torch.cdist(centers, centers) < diameters[:, None] / 2 + spec.context_mm
        spheres = ScoredSpheres(centers.numpy(), diameters.numpy(), scores[rows.numpy()], is_region.numpy())
        false_positive_scores.append(merge_candidates(spheres, containment.numpy(), spec, np.inf, region_penalty)[1])
    return np.sort(np.concatenate(false_positive_scores))[-MAX_FALSE_POSITIVE_COUNT:]


def compute_min_lesion_score(table: CandidateTable, scores: np.ndarray) -> float:
    """Return the lowest held-out score of any lesion. Each counts with the best of the candidates that overlap it."""
    lesion_scores = []
    for case in np.unique(table.cases[table.is_lesion.numpy()]):
        rows = (torch.from_numpy(table.cases == case) & table.is_lesion).nonzero()[:, 0]
        centers, diameters, _ = table.candidates.blobs.select_rows(rows)
        overlaps = (torch.cdist(centers, centers) < torch.maximum(diameters[:, None], diameters) / 2).numpy()
        lesion_scores.append(np.where(overlaps, scores[rows.numpy()], -np.inf).max(1).min())
    return float(min(lesion_scores))


def fit_logistic_regression(inputs: Tensor, targets: Tensor, prior_means: Tensor, prior_deviations: Tensor) -> Tensor:
    """Return the most probable weights under a Gaussian prior, by damped Newton steps."""
    inputs, weights, precisions = inputs.double(), prior_means.double().clone(), prior_deviations.double() ** -2
    for _ in range(NEWTON_STEP_COUNT):
        probabilities = (inputs @ weights).sigmoid()
        gradient = inputs.T @ (targets.double() - probabilities) - precisions * (weights - prior_means)
        hessian = (inputs.T * probabilities * (1 - probabilities)) @ inputs + precisions.diag()
        step = torch.linalg.solve(hessian, gradient)
        weights += step / step.abs().max().clamp(min=1)
    return weights.float()


def _fit_evidence_weights(evidence: Tensor, table: CandidateTable) -> Tensor:
    """Return `Scorer.evidence_weights`. All blobs weigh the local evidence, and those outside crops the context."""
    is_region, is_known = table.candidates.is_region, torch.zeros(len(evidence), dtype=torch.bool)
    is_known[table.encoded_rows] = True
    is_known &= table.is_proposed

    def fit_weights(selected: Tensor, means: Tensor | tuple[float, ...], deviations: tuple[float, ...]) -> Tensor:
        prior = torch.as_tensor(means).float(), torch.tensor(deviations)
        return fit_logistic_regression(evidence[selected], table.is_lesion[selected], *prior)

    local_weights = blob_weights = fit_weights(is_known & ~is_region, *LOCAL_PRIOR)
    if table.candidates.voxel_scores.any():
        blob_weights = fit_weights(is_known & ~is_region & ~table.is_crop, local_weights, CONTEXT_DEVIATIONS)
    return torch.stack([blob_weights, fit_weights(table.is_proposed & is_region, *REGION_PRIOR), local_weights])


def _estimate_region_penalty(table: CandidateTable, scores: np.ndarray) -> float:
    """Return minus the log of the fraction of the regions' lesions that no blob detects, with a uniform prior.

    A blob counts as detected above the score of about one negative blob per study.
    """
    is_region, (centers, diameters, _) = table.candidates.is_region, table.candidates.blobs
    is_found = table.is_lesion & table.is_proposed
    regions = (is_found & is_region).nonzero()[:, 0]
    is_negative = (~table.is_lesion & ~is_region & ~table.is_crop).numpy()
    threshold = np.sort(scores[is_negative])[-len(set(table.cases[is_negative].tolist())) :].min(initial=np.inf)
    blobs = (is_found & ~is_region & torch.from_numpy(scores > threshold)).nonzero()[:, 0]
    is_same_case = torch.from_numpy(table.cases[regions.numpy(), None] == table.cases[blobs.numpy()])
    overlaps = is_same_case & (torch.cdist(centers[regions], centers[blobs]) < diameters[regions, None] / 2)
    return math.log((len(regions) + 2) / (int((~overlaps.any(1)).sum()) + 1))


def _fill_encoder_evidence(evidence: Tensor, encoded_rows: Tensor, values: Tensor, table: CandidateTable) -> None:
    """Set columns 1 and 2 to `values` for encoded rows. For the rest, predict them from the other columns."""
    predictors, is_region = evidence[:, [0, 3, 4, 6]], table.candidates.is_region
    for source in (False, True):
        is_known = (is_region[encoded_rows] == source) & ~table.is_crop[encoded_rows]
        known = predictors[encoded_rows[is_known]]
        coefficients = torch.linalg.solve(
            known.T @ known + 0.01 * torch.eye(known.shape[1]), known.T @ values[is_known]
        )
        evidence[is_region == source, 1:3] = predictors[is_region == source] @ coefficients
    evidence[encoded_rows, 1:3] = values


def _compute_held_out_margins(keys: Tensor, is_lesion: Tensor, folds: Tensor) -> Tensor:
    """Return each key's k-NN margin against the keys of the other folds."""
    margins = torch.zeros(len(keys))
    for fold in folds.unique():
        is_own = folds == fold
        margins[is_own] = compute_knn_margin(keys[is_own], keys[is_lesion & ~is_own], keys[~is_lesion & ~is_own])
    return margins


def _fit_diameters(
    table: CandidateTable, encoded: Candidates, spec: VolumeSpec, generator: torch.Generator
) -> tuple[LandmarkRidge, float]:
    """Return a ridge of the log ratio of each lesion's long axis to its blob's diameter, around that ratio's mean."""
    lesion_diameters = table.lesion_diameters[table.encoded_rows]
    rows = shuffle_rows((lesion_diameters > 0).nonzero()[:, 0], generator)
    log_ratios = (lesion_diameters / encoded.blobs.diameters).log()
    mean = float(log_ratios[rows].mean())
    inputs, folds = build_diameter_inputs(encoded, table.keys, spec.voxel_mm), table.folds[table.encoded_rows]
    return fit_ridge(inputs, log_ratios - mean, folds, rows, rows[:LANDMARKS_PER_CLASS], RIDGE_PENALTY), mean
