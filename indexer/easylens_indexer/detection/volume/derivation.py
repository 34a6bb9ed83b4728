"""A version's 3-D models and lookup tables, derived from the stored rows alone."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
import torch

from easylens.bank.groups import select_finding_groups
from easylens.bank.schema import Arrays, Points
from easylens.detection.volume.detector import LOOKUP_TABLES
from easylens.detection.volume.format2 import convert_spec
from easylens.detection.volume.requirements import MIN_LESION_COUNT, MIN_PATIENT_COUNT
from easylens.detection.volume.views import KeyProjection
from easylens.detection.volume.volume import VolumeSpec
from easylens.numerics.calibration import LengthCalibration
from easylens_indexer.detection.base import DerivedArrays
from easylens_indexer.detection.volume import format2
from easylens_indexer.detection.volume.candidate_table import build_candidate_table
from easylens_indexer.detection.volume.proposer_fitting import PatientFolds, drop_unreliable_negatives, fit_proposer
from easylens_indexer.detection.volume.rows import Role
from easylens_indexer.detection.volume.scorer_fitting import (
    CandidateTable,
    collect_false_positive_scores,
    compute_min_lesion_score,
    fit_scorer,
)
from easylens_indexer.features.feature_tables import FeatureTables, concatenate_rows, index_group_names

TOO_FEW_ROWS = "its capacity leaves too few lesions and hard negatives"


class MissingRequirementError(Exception):
    """The rows don't suffice for 3-D detection. The message completes "The bank has no 3-D detection, since"."""


class _FindingModel(NamedTuple):
    groups: dict[str, Arrays]
    table: CandidateTable


def derive_volume_models(
    tables: FeatureTables, frozen_groups: Mapping[str, Arrays], findings: Sequence[str], seed: int
) -> DerivedArrays:
    """Fit each finding's 3-D model, and record what the findings without one lack."""
    groups: dict[str, Arrays] = {}
    missing_requirements = {}
    lookup_rows: dict[str, list[Arrays]] = {name: [] for name in LOOKUP_TABLES}
    for index, finding in enumerate(findings):
        own = select_finding_groups({**frozen_groups, **tables}, index)
        try:
            if "volumes" in own:
                model = _derive_format2_model(own, seed)
            elif "volume_cases" in own:
                model = _derive_model(own, seed)
            else:
                continue
        except MissingRequirementError as error:
            missing_requirements[finding] = str(error)
            continue
        groups |= index_group_names(model.groups, index)
        for name, is_lesion in zip(LOOKUP_TABLES, (True, False), strict=True):
            lookup_rows[name].append(_build_lookup_rows(model.table, is_lesion, index))
    joined = {name: concatenate_rows(parts) for name, parts in lookup_rows.items() if parts}
    points = {name: Points(rows.pop("vector"), rows, "finding") for name, rows in joined.items()}
    return DerivedArrays(groups, points, missing_requirements)


def _derive_model(tables: FeatureTables, seed: int) -> _FindingModel:
    frozen = tables["volume_spec"]
    cases, rows, spec = tables["volume_cases"], tables["candidate_rows"], VolumeSpec.from_arrays(frozen)
    # A study counts only if the capacity has left all its shortlisted negatives.
    is_shortlisted = (rows["role"] == Role.NEGATIVE) & (rows["priority"] < 1)
    stored_counts = dict(zip(*np.unique_counts(rows["case"][is_shortlisted]), strict=True))
    is_counted = np.array([stored_counts.get(case, 0) for case in cases["case"]]) == cases["shortlist_count"]
    study_lengths = _check_requirements(cases, int(cases["lesion_count"].sum()), is_counted)
    tables, folds = drop_unreliable_negatives(tables), PatientFolds.from_cases(cases)
    if (proposer := fit_proposer(tables, folds, seed)) is None:
        raise MissingRequirementError(TOO_FEW_ROWS)
    table, key_projection = build_candidate_table(tables, proposer, folds, torch.tensor(frozen["token_sketch"]), spec)
    scorer_arrays = _derive_scorer(table, key_projection, study_lengths, cases, spec, seed)
    return _FindingModel({"proposer": proposer.to_arrays(), "scorer": scorer_arrays}, table)


def _derive_format2_model(tables: FeatureTables, seed: int) -> _FindingModel:
    embedding, cases, lesions, negatives = (tables[name] for name in ("embedding", "volumes", *LOOKUP_TABLES))
    is_counted = np.isin(cases["case"], negatives["case"][negatives["counted"]])
    study_lengths = _check_requirements(cases, len(lesions["case"]), is_counted)
    table, key_projection = format2.build_candidate_table(cases, lesions, negatives, embedding)
    scorer_arrays = _derive_scorer(table, key_projection, study_lengths, cases, convert_spec(embedding), seed)
    return _FindingModel({"scorer": scorer_arrays}, table)


def _check_requirements(cases: Arrays, lesion_count: int, is_counted: np.ndarray) -> dict[int, float]:
    """Return the length of each whole study among the counted cases, by case id."""
    is_counted = is_counted & (cases["length_mm"] > 0)
    if lesion_count < MIN_LESION_COUNT:
        raise MissingRequirementError(
            f"it has {lesion_count} of the {MIN_LESION_COUNT} lesions in volumes that it takes"
        )
    if (patient_count := len(set(cases["patient"][is_counted].tolist()))) < MIN_PATIENT_COUNT:
        raise MissingRequirementError(
            f"it has whole, fully read studies of {patient_count} of the {MIN_PATIENT_COUNT} patients that it takes"
        )
    return dict(zip(cases["case"][is_counted].tolist(), cases["length_mm"][is_counted].tolist(), strict=True))


def _derive_scorer(
    table: CandidateTable,
    key_projection: KeyProjection,
    study_lengths: dict[int, float],
    cases: Arrays,
    spec: VolumeSpec,
    seed: int,
) -> Arrays:
    if not (table.lesion_diameters[table.encoded_rows].any() and not table.is_lesion[table.encoded_rows].all()):
        raise MissingRequirementError(TOO_FEW_ROWS)
    scorer, scores = fit_scorer(table, key_projection, spec, seed)
    false_positive_scores = collect_false_positive_scores(table, scores, study_lengths, spec, scorer.region_penalty)
    if len(false_positive_scores) < 2:
        raise MissingRequirementError("its whole studies have no structure besides their lesions to calibrate on")
    calibration = LengthCalibration.fit(false_positive_scores, sum(study_lengths.values()))
    limits = {
        "max_slice_spacing_mm": cases["spacing_mm"].max(keepdims=True),
        "min_lesion_score": np.array([compute_min_lesion_score(table, scores)]),
    }
    return scorer.to_arrays() | calibration.to_arrays() | limits


def _build_lookup_rows(table: CandidateTable, is_lesion: bool, finding_index: int) -> Arrays:
    selected = table.is_lesion[table.encoded_rows] == is_lesion
    rows = table.encoded_rows[selected]
    blobs, lesion_diameters = table.candidates.blobs.select_rows(rows), table.lesion_diameters[rows]
    return {
        "vector": table.keys[selected].half().float().numpy(),  # a directory stores such vectors in half the space
        "finding": np.full(len(rows), finding_index),
        "case": table.cases[rows.numpy()],
        "patient": table.patients[rows.numpy()],
        "diameter_mm": lesion_diameters.where(lesion_diameters > 0, blobs.diameters).numpy(),
        **{f"{axis}_mm": values.contiguous().numpy() for axis, values in zip("xyz", blobs.centers.T, strict=True)},
    }
