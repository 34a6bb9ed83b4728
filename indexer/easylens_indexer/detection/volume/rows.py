"""The raw descriptor rows that one volume adds to a bank, for one finding. docs/bank-format.md lists their columns."""

from enum import IntEnum
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from easylens.bank.schema import Arrays
from easylens.detection.volume.blobs import Blobs
from easylens.detection.volume.proposer import Candidates, Proposer, count_screened_blobs, select_shortlist
from easylens.detection.volume.rays import COARSE_RAYS, FINE_RAYS
from easylens.detection.volume.regions import SAMPLE_QUANTILES, Regions, find_regions, sample_blob_voxels
from easylens.detection.volume.voxel_features import VOXEL_FEATURE_COUNT
from easylens.numerics.tensors import select_top_indices
from easylens_indexer.detection.volume.sampling import CaseSampler
from easylens_indexer.features.feature_tables import FeatureTables

# Of negative blobs in a study, and for each scale and polarity.
HARD_SCREEN_ROW_COUNT, STRATUM_SCREEN_ROW_COUNTS = 2500, (40, 120)
HARD_CANDIDATE_COUNT, STRATUM_CANDIDATE_COUNTS = 800, (10, 4)
CROP_NEGATIVE_COUNT = 4
MIN_CROP_NEGATIVE_SCORE = 0.3  # a crop's best negative is encoded if its shape score exceeds this
MIN_REGION_OVERLAP = 0.1  # the fraction of a region in lesions from which it is a true positive
RANKS_PER_PRIORITY = 64  # negatives below the shortlist lose one unit of priority for this many ranks


class Role(IntEnum):
    NEGATIVE = 0
    LESION = 1  # the candidate that represents a lesion for its source
    LESION_DUPLICATE = 2  # a further blob of a lesion
    MISSED_LESION = 3  # constructed from the annotation, since the source proposed nothing there
    REJECTED = 4  # a negative that a reader marked


LESION_ROLES = (Role.LESION, Role.LESION_DUPLICATE, Role.MISSED_LESION)


class CaseRows(NamedTuple):
    tables: FeatureTables  # without the `case` and `patient` columns
    candidates: Candidates  # one per row of `candidate_rows`
    encoded_rows: Tensor  # those of them that the vision encoder should see


class _Group(NamedTuple):
    """Candidates of one source."""

    blobs: Blobs
    roles: Tensor
    lesion_indices: Tensor  # -1 for all but a lesion's blobs
    voxel_rows: Tensor | None = None  # for regions


def extract_case_rows(
    sampler: CaseSampler, proposer: Proposer | None, fold: int | None, encoded_count: int
) -> CaseRows:
    """Mine a volume's rows with the proposer that excluded `fold`, or without a model if there is no proposer yet.

    The vision encoder is to see at least `encoded_count` of a study's negative blobs.
    """
    volume, tables = sampler.volume, {}
    ranked = sampler.rank_negatives(proposer, fold)
    tables["screen_rows"] = _build_screen_rows(sampler, ranked)
    voxel_scores, groups = None, []
    # A format 2 bank stores nothing of voxels.
    has_context = not (volume.is_crop or volume.spec.reads_display_pixels)
    if has_context:
        regions = None
        if proposer and proposer.voxel_classifier:
            voxel_scores = proposer.voxel_classifier.score_body(sampler.voxel_features.descriptors, fold)
            regions = find_regions(volume, sampler.voxel_features, voxel_scores)
        tables["voxel_rows"] = _build_voxel_rows(sampler, voxel_scores)
        groups += _label_regions(sampler, regions)
    screened = ranked[: count_screened_blobs(volume) if proposer else HARD_CANDIDATE_COUNT]
    stratified = screened[:0] if volume.is_crop else sampler.stratify_negatives(*STRATUM_CANDIDATE_COUNTS)
    groups += _label_blobs(sampler, torch.cat([stratified, screened[~torch.isin(screened, stratified)]]))

    blobs = Blobs.concatenate([group.blobs for group in groups])
    roles = torch.cat([group.roles for group in groups])
    lesion_indices = torch.cat([group.lesion_indices for group in groups])
    is_region = torch.cat([torch.full((len(group.roles),), group.voxel_rows is not None) for group in groups])
    descriptors = FINE_RAYS.describe_blobs(volume, blobs)
    sample_scores = torch.zeros(blobs.row_count, len(SAMPLE_QUANTILES))
    if has_context:
        region_rows = [group.voxel_rows for group in groups if group.voxel_rows is not None]
        blob_rows = sample_blob_voxels(volume, sampler.voxel_features, blobs.select_rows(~is_region))
        voxel_rows = torch.cat([*region_rows, blob_rows])
        sample_scores = sample_scores if voxel_scores is None else voxel_scores[voxel_rows]
    if proposer:
        candidates = proposer.score_shapes(blobs, is_region, descriptors, sample_scores, fold)
    else:
        isolation = COARSE_RAYS.compute_isolation(COARSE_RAYS.describe_blobs(volume, blobs))
        candidates = Candidates(blobs, is_region, descriptors[:, :0], isolation / 4, sample_scores)
    roles = _demote_duplicates(roles, lesion_indices, candidates.shape_scores)

    is_stratified = torch.zeros(blobs.row_count, dtype=torch.bool)
    is_stratified[((roles == Role.NEGATIVE) & ~is_region).nonzero()[: len(stratified), 0]] = True
    priorities, is_encoded = _prioritize_candidates(sampler, candidates, roles, is_stratified, encoded_count)
    kept = priorities.isfinite().nonzero()[:, 0]
    lesion_diameters = torch.cat([sampler.annotations.lesions.diameters, torch.zeros(1)])[lesion_indices]
    voxel_descriptors = torch.zeros(len(kept), len(SAMPLE_QUANTILES), VOXEL_FEATURE_COUNT)
    if has_context:
        voxel_descriptors = sampler.voxel_features.descriptors[voxel_rows[kept]].cpu()
    tables["candidate_rows"] = {
        "priority": priorities[kept].double().numpy(),
        "index": np.arange(len(kept), dtype=np.int32),
        "role": roles[kept].numpy().astype(np.int8),
        "is_region": is_region[kept].numpy(),
        "diameter_mm": blobs.diameters[kept].numpy(),
        "contrast": blobs.contrasts[kept].numpy(),
        "lesion_mm": lesion_diameters[kept].numpy(),
        "descriptor": descriptors[kept].half().numpy(),
        "voxel_descriptors": voxel_descriptors.half().contiguous().numpy(),
    }
    return CaseRows(tables, candidates.select_rows(kept), is_encoded[kept].nonzero()[:, 0])


def _build_screen_rows(sampler: CaseSampler, ranked: Tensor) -> Arrays:
    if sampler.volume.is_crop:
        negatives = ranked[: 4 * CROP_NEGATIVE_COUNT]
    else:
        # The hardest, an even sample of the next ten times as many, and the strata.
        middle = ranked[HARD_SCREEN_ROW_COUNT : 11 * HARD_SCREEN_ROW_COUNT : 10]
        strata = sampler.stratify_negatives(*STRATUM_SCREEN_ROW_COUNTS)
        negatives = torch.cat([ranked[:HARD_SCREEN_ROW_COUNT], middle, strata]).unique()
    positives = COARSE_RAYS.describe_blobs(sampler.volume, sampler.lesion_blobs.blobs).half()
    negatives = negatives[torch.randperm(len(negatives), generator=torch.Generator().manual_seed(sampler.seed))]
    return _build_labeled_rows(positives, sampler.describe_coarse(negatives))


def _build_voxel_rows(sampler: CaseSampler, scores: Tensor | None) -> Arrays:
    descriptors = sampler.voxel_features.descriptors
    return _build_labeled_rows(
        *(descriptors[torch.from_numpy(rows)].half().cpu() for rows in sampler.sample_voxels(scores))
    )


def _build_labeled_rows(positives: Tensor, negatives: Tensor) -> Arrays:
    """Both are in random order. A full table thins every case evenly, and keeps twice the fraction of positives."""
    priorities = [np.linspace(0, end, len(rows), endpoint=False) for end, rows in ((0.5, positives), (1, negatives))]
    return {
        "priority": np.concatenate(priorities),
        "is_lesion": np.arange(len(positives) + len(negatives)) < len(positives),
        "descriptor": torch.cat([positives, negatives]).contiguous().numpy(),
    }


def _label_regions(sampler: CaseSampler, regions: Regions | None) -> list[_Group]:
    """Return the regions with a known label, and one for each lesion that they miss."""

    def build_group(source: Regions, selected: Tensor, role: Role) -> _Group:
        roles = torch.full((int(selected.sum()),), role)
        return _Group(
            source.spheres.select_rows(selected), roles, torch.full_like(roles, -1), source.sample_rows[selected]
        )

    missed = sampler.build_lesion_regions(regions.labels if regions else None)
    groups = [build_group(missed, torch.ones(missed.spheres.row_count, dtype=torch.bool), Role.MISSED_LESION)]
    if regions:
        annotations = sampler.annotations
        size, in_lesion, in_annotation, in_rejected = (
            torch.from_numpy(np.bincount(regions.labels[mask], minlength=regions.spheres.row_count + 1)[1:])
            for mask in (
                regions.labels > 0,
                annotations.lesion_voxels,
                annotations.annotated_voxels,
                annotations.rejected_voxels,
            )
        )
        is_lesion = in_lesion >= MIN_REGION_OVERLAP * size
        is_rejected = (in_rejected >= MIN_REGION_OVERLAP * size) & ~is_lesion
        is_negative = annotations.select_negatives(regions.spheres) & (in_annotation < MIN_REGION_OVERLAP * size)
        labeled = (is_lesion, Role.LESION), (is_rejected, Role.REJECTED), (is_negative, Role.NEGATIVE)
        groups += [build_group(regions, selected, role) for selected, role in labeled]
    return groups


def _label_blobs(sampler: CaseSampler, negative_rows: Tensor) -> list[_Group]:
    lesions, rejected = sampler.lesion_blobs, sampler.rejected_blobs
    groups = [
        _Group(lesions.blobs, torch.where(lesions.is_detected, Role.LESION, Role.MISSED_LESION), lesions.sphere_indices)
    ]
    is_strongest = rejected.sphere_indices.diff(prepend=torch.tensor([-1])) > 0
    for blobs, role in (
        (rejected.blobs.select_rows(is_strongest), Role.REJECTED),
        (sampler.blobs.select_rows(negative_rows), Role.NEGATIVE),
    ):
        groups.append(_Group(blobs, torch.full((blobs.row_count,), role), torch.full((blobs.row_count,), -1)))
    return groups


def _demote_duplicates(roles: Tensor, lesion_indices: Tensor, scores: Tensor) -> Tensor:
    """Leave each lesion's role to the blob that scores highest."""
    roles = roles.clone()
    for lesion_index in lesion_indices[lesion_indices >= 0].unique():
        rows = (lesion_indices == lesion_index).nonzero()[:, 0]
        roles[rows[select_top_indices(scores[rows], len(rows))[1:]]] = Role.LESION_DUPLICATE
    return roles


def _prioritize_candidates(
    sampler: CaseSampler, candidates: Candidates, roles: Tensor, is_stratified: Tensor, encoded_count: int
) -> tuple[Tensor, Tensor]:
    """Return each candidate's priority, which is infinite if it isn't stored, and whether it is encoded.

    The shortlisted negatives have priority 0, so a full table keeps or drops a study's false positives together.
    """
    volume, priorities = sampler.volume, torch.full((len(roles),), torch.inf)
    negatives = (roles == Role.NEGATIVE).nonzero()[:, 0]
    negatives = negatives[select_top_indices(candidates.shape_scores[negatives], len(negatives))]
    ranks = torch.arange(len(negatives))
    is_stored = ranks < (CROP_NEGATIVE_COUNT if volume.is_crop else HARD_CANDIDATE_COUNT)
    priorities[negatives[is_stored]] = 1 + ranks[is_stored] / RANKS_PER_PRIORITY
    covering = negatives[is_stratified[negatives] | candidates.is_region[negatives]]
    priorities[covering] = priorities[covering].clamp(max=3)
    if volume.is_crop:
        encoded = negatives[:1][candidates.shape_scores[negatives[:1]] > MIN_CROP_NEGATIVE_SCORE]
    else:
        select_rows = partial(select_shortlist, candidates.select_rows(negatives), volume.length_mm, volume.voxel_mm)
        priorities[negatives[select_rows()]] = 0
        encoded = negatives[torch.cat([select_rows(), select_rows(encoded_count)])]
    is_primary = (roles == Role.LESION) | (roles == Role.MISSED_LESION)
    priorities[is_primary] = torch.arange(int(is_primary.sum())) / RANKS_PER_PRIORITY
    priorities[roles == Role.LESION_DUPLICATE] = 2
    priorities[roles == Role.REJECTED] = -1
    is_encoded = is_primary | (roles == Role.REJECTED)
    is_encoded[encoded] = True
    return priorities, is_encoded
