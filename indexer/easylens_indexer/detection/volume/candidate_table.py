"""Stored candidate rows, scored with a version's own proposer and keyed with its own token basis."""

import numpy as np
import torch
from torch import Tensor

from easylens.bank.schema import Arrays
from easylens.detection.volume.blobs import Blobs
from easylens.detection.volume.proposer import Candidates, Proposer
from easylens.detection.volume.regions import MIN_REGION_SCORE, get_min_region_voxel_count
from easylens.detection.volume.views import KeyProjection
from easylens.detection.volume.volume import VolumeSpec
from easylens.numerics.nms import apply_nms
from easylens_indexer.detection.volume.proposer_fitting import PatientFolds
from easylens_indexer.detection.volume.rows import LESION_ROLES, Role
from easylens_indexer.detection.volume.scorer_fitting import CandidateTable
from easylens_indexer.features.feature_tables import FeatureTables, select_rows

KEY_DIMENSION_COUNT = 48  # per ring
MIN_IMPLIED_REGION_SCORE = MIN_REGION_SCORE + 0.1  # voxels that average this much would form a region in a scan


def build_candidate_table(
    tables: FeatureTables, proposer: Proposer, folds: PatientFolds, token_sketch: Tensor, spec: VolumeSpec
) -> tuple[CandidateTable, KeyProjection]:
    rows, cases = tables["candidate_rows"], tables["volume_cases"]
    rows = select_rows(rows, rows["role"] != Role.LESION_DUPLICATE)
    row_folds, roles = folds.get_folds(rows["patient"]), torch.tensor(rows["role"])
    is_crop = torch.from_numpy(np.isin(rows["case"], cases["case"][cases["is_crop"]]))
    voxel_scores = torch.zeros(rows["voxel_descriptors"].shape[:2])
    if proposer.voxel_classifier:
        descriptors, sample_count = torch.tensor(rows["voxel_descriptors"])[~is_crop].float(), voxel_scores.shape[1]
        sample_folds = row_folds[~is_crop].repeat_interleave(sample_count)
        scores = proposer.voxel_classifier.full.predict(descriptors.flatten(0, 1), sample_folds)
        voxel_scores[~is_crop] = scores.view(-1, sample_count)
    blobs = Blobs(*(torch.tensor(rows[column]) for column in ("position_mm", "diameter_mm", "contrast")))
    is_region, descriptors = torch.tensor(rows["is_region"]), torch.tensor(rows["descriptor"]).float()
    candidates = proposer.score_shapes(blobs, is_region, descriptors, voxel_scores, row_folds)

    row_by_id = {key: row for row, key in enumerate(zip(rows["case"].tolist(), rows["index"].tolist(), strict=True))}
    token_table = tables["token_rows"]
    token_ids = zip(token_table["case"].tolist(), token_table["index"].tolist(), strict=True)
    encoded_rows = torch.tensor([row_by_id.get(key, -1) for key in token_ids], dtype=torch.long)
    tokens, encoded_rows = (
        torch.tensor(token_table["tokens"])[encoded_rows >= 0].float(),
        encoded_rows[encoded_rows >= 0],
    )
    projection = _fit_key_projection(tokens)

    may_be_region = roles == Role.NEGATIVE
    may_be_region[encoded_rows] = False
    is_implied = voxel_scores.mean(1) > MIN_IMPLIED_REGION_SCORE
    table = CandidateTable(
        candidates._replace(is_region=_add_implied_regions(candidates, rows, may_be_region & is_implied, spec)),
        rows["case"],
        rows["patient"],
        row_folds,
        is_lesion=torch.from_numpy(np.isin(rows["role"], LESION_ROLES)),
        is_proposed=(roles != Role.MISSED_LESION) | (is_region & is_implied),
        is_crop=is_crop,
        lesion_diameters=torch.tensor(rows["lesion_mm"]),
        encoded_rows=encoded_rows,
        keys=projection.compute_keys(tokens),
    )
    # The sketch's columns are orthonormal, so this projection gives the same keys from the encoder's own tokens.
    return table, KeyProjection(projection.centers @ token_sketch.T, token_sketch @ projection.bases)


def _add_implied_regions(candidates: Candidates, rows: Arrays, is_eligible: Tensor, spec: VolumeSpec) -> Tensor:
    """Return `is_region`, with the eligible blobs that stand for regions which only this version would find.

    A study's regions were found by the voxel classifier of its time. After unlike lesions are added, the classifier
    responds elsewhere too, and the calibration must count those false positives.
    """
    is_region, (centers, diameters, _) = candidates.is_region.clone(), candidates.blobs
    is_eligible = (
        is_eligible & ~is_region & (np.pi / 6 * (diameters / spec.context_mm) ** 3 >= get_min_region_voxel_count(spec))
    )
    for case in np.unique(rows["case"][is_eligible.numpy()]):
        is_own = torch.from_numpy(rows["case"] == case)
        eligible = (is_own & is_eligible).nonzero()[:, 0]
        members = torch.cat(
            [(is_own & is_region).nonzero()[:, 0], eligible[diameters[eligible].argsort(descending=True)]]
        )
        radii = diameters[members] / 2
        overlaps = torch.cdist(centers[members], centers[members]) < radii[:, None] + radii
        is_region[members[apply_nms(overlaps.numpy())]] = True
    return is_region


def _fit_key_projection(tokens: Tensor) -> KeyProjection:
    """Fit halfway-whitened principal components to [rows, kinds, rings, width] tokens. Each ring gets equal weight."""
    centers, bases = tokens.mean(0), []
    for ring in (tokens - centers).flatten(0, 1).unbind(1):
        values, vectors = torch.linalg.eigh(ring.T @ ring / len(ring))
        values, vectors = values[-KEY_DIMENSION_COUNT:], vectors[:, -KEY_DIMENSION_COUNT:]
        basis = vectors * values.clamp(min=1e-4 * values[-1] + 1e-12) ** -0.25
        bases.append(basis / (ring @ basis).square().sum(1).mean().sqrt().clamp(min=1e-9))
    return KeyProjection(centers, torch.stack(bases))
