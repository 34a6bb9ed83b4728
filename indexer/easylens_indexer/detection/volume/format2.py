"""Updating a 3-D detector that was built in format 2, whose rows are keyed by its frozen proposer and token basis."""

from collections.abc import Mapping

import numpy as np
import torch
from torch import Tensor

from easylens.bank.schema import Arrays
from easylens.detection.volume.blobs import Blobs
from easylens.detection.volume.proposer import Candidates
from easylens.detection.volume.views import KeyProjection
from easylens.numerics.kernel_ridge import compute_gaussian_kernel
from easylens.numerics.landmark_ridge import LandmarkRidge
from easylens_indexer.detection.volume.proposer_fitting import PatientFolds
from easylens_indexer.detection.volume.rows import LESION_ROLES, CaseRows
from easylens_indexer.detection.volume.scorer_fitting import CandidateTable
from easylens_indexer.features.feature_tables import FeatureTables, concatenate_rows, select_rows

SYNTHETIC_MARKER = "has_synthetic_landmarks"
MIN_SYNTHETIC_LANDMARK_COUNT = 512
NEIGHBORHOOD_SIZE = 12  # old landmarks that each synthetic one is drawn around
PROBES_PER_LANDMARK = 6
DISTILLATION_PENALTY = 1e-4


def load_key_projection(embedding: Arrays) -> KeyProjection:
    return KeyProjection(torch.tensor(embedding["token_centres"]), torch.tensor(embedding["token_bases"]))


def build_candidate_table(
    cases: Arrays, lesions: Arrays, negatives: Arrays, embedding: Arrays
) -> tuple[CandidateTable, KeyProjection]:
    columns = ("case", "patient", "key", "shape", "proposal", "blob_mm", "position_mm")
    rows = concatenate_rows([{column: table[column] for column in columns} for table in (lesions, negatives)])
    count, lesion_count = len(rows["case"]), len(lesions["case"])
    never = torch.zeros(count, dtype=torch.bool)
    blobs = Blobs(torch.tensor(rows["position_mm"]), torch.tensor(rows["blob_mm"]), torch.ones(count))
    shapes, shape_scores = torch.tensor(rows["shape"]).float(), torch.tensor(rows["proposal"])
    folds = PatientFolds.from_cases(cases | {"lesion_count": np.isin(cases["case"], lesions["case"])})
    table = CandidateTable(
        Candidates(blobs, never, shapes, shape_scores, torch.zeros(count, 1)),
        rows["case"],
        rows["patient"],
        folds.get_folds(rows["patient"]),
        is_lesion=torch.arange(count) < lesion_count,
        is_proposed=~never,
        is_crop=never,
        lesion_diameters=torch.tensor(np.pad(lesions["diameter_mm"], (0, count - lesion_count))),
        encoded_rows=torch.arange(count),
        keys=torch.tensor(rows["key"]).float(),
    )
    return table, load_key_projection(embedding)


def convert_case_rows(case_rows: CaseRows, tables: FeatureTables, tokens: Tensor, embedding: Arrays) -> FeatureTables:
    """Convert one case's `tables` to the rows of format 2. `tokens` are those of its encoded candidates."""
    case, source = tables["volume_cases"], select_rows(tables["candidate_rows"], case_rows.encoded_rows.numpy())
    candidates, is_lesion = (
        case_rows.candidates.select_rows(case_rows.encoded_rows),
        np.isin(source["role"], LESION_ROLES),
    )
    rows = {column: source[column] for column in ("case", "patient", "priority", "position_mm")} | {
        "key": load_key_projection(embedding).compute_keys(tokens).half().numpy(),
        "shape": candidates.shapes.half().numpy(),
        "proposal": candidates.shape_scores.numpy(),
        "blob_mm": source["diameter_mm"],
    }
    sizes = {"diameter_mm": source["lesion_mm"], "margin": np.zeros(len(is_lesion), np.float32)}
    return {
        "volumes": {column: case[column] for column in ("case", "patient", "length_mm", "spacing_mm")},
        "lesions_3d": select_rows(rows | sizes, is_lesion),
        "look_alikes_3d": select_rows(
            rows | {"counted": np.full(len(is_lesion), case["length_mm"][0] > 0)}, ~is_lesion
        ),
    }


def replace_landmarks(frozen_groups: Mapping[str, Arrays], seed: int) -> dict[str, Arrays]:
    """Return the groups with synthetic landmarks in each frozen proposer.

    Format 2 took single blobs' descriptors as landmarks, and didn't record whose they are. So all of them must go,
    for a removal to be complete.
    """
    groups, generator = dict(frozen_groups), torch.Generator().manual_seed(seed)
    for name, arrays in frozen_groups.items():
        if name.startswith("embedding_") and SYNTHETIC_MARKER not in arrays:
            groups[name] = arrays | {SYNTHETIC_MARKER: np.array([True])}
            for prefix in ("coarse", "fine"):
                groups[name] |= _distill_ridge(LandmarkRidge.from_arrays(arrays, prefix), generator).to_arrays(prefix)
    return groups


def _distill_ridge(ridge: LandmarkRidge, generator: torch.Generator) -> LandmarkRidge:
    """Fit each fold's function again, on landmarks that are random draws from the old ones' neighborhoods."""
    old = ridge.landmarks
    neighborhoods = torch.cdist(old, old).topk(min(NEIGHBORHOOD_SIZE, len(old)), largest=False).indices

    def draw_points(count: int, spread: float) -> Tensor:
        members = old[neighborhoods[torch.arange(count) % len(old)]]
        means, weights = members.mean(1), torch.randn(*members.shape[:2], 1, generator=generator)
        return means + spread * (weights * (members - means[:, None])).sum(1) / members.shape[1] ** 0.5

    landmarks = draw_points(max(len(old), MIN_SYNTHETIC_LANDMARK_COUNT), 0.8)
    probes = torch.cat([old, old, draw_points(PROBES_PER_LANDMARK * len(landmarks), 1.2)])
    design = compute_gaussian_kernel(probes, landmarks).double()
    targets = (compute_gaussian_kernel(probes, old) @ ridge.coefficients.T).double()
    gram = design.T @ design + DISTILLATION_PENALTY * torch.eye(len(landmarks))
    return LandmarkRidge(landmarks, torch.linalg.solve(gram, design.T @ targets).T.float().contiguous())
