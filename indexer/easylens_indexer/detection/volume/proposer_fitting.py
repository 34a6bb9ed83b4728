"""A finding's proposer, fitted on the stored raw descriptors."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from easylens.bank.schema import Arrays
from easylens.detection.volume.blobs import BlobLimits
from easylens.detection.volume.proposer import Proposer
from easylens.detection.volume.rays import COARSE_RAYS, FINE_RAYS
from easylens.detection.volume.regions import VoxelClassifier
from easylens.detection.volume.voxel_features import VOXEL_FEATURE_COUNT
from easylens_indexer.detection.volume.ridge_fitting import FOLD_COUNT, ClassifierSpec, LabeledRows, fit_classifiers
from easylens_indexer.detection.volume.rows import LESION_ROLES, Role
from easylens_indexer.features.feature_tables import FeatureTables, select_rows

SCREEN_SPEC = ClassifierSpec(COARSE_RAYS.block_widths, 32, [(64, 6000), (256, 16_000)])
SHAPE_SPEC = ClassifierSpec(FINE_RAYS.block_widths, 128, [(128, 4000), (1024, 8000)])
VOXEL_SPEC = ClassifierSpec(
    [VOXEL_FEATURE_COUNT], 32, [(48, 8000), (128, 12_000), (384, 20_000)], 0.3, standardize=True, spread=0.6
)
MIN_CLASS_COUNT = 3  # rows of each class, for a classifier
CONTRAST_QUANTILE, CONTRAST_FRACTION, MIN_CONTRAST = 0.03, 0.6, 0.002  # the limit is this fraction of that quantile
# A blob's background may lie this far from the lesions' typical background to their foreground, or this far past any.
TYPICAL_BACKGROUND_MARGIN, EXTREME_BACKGROUND_MARGIN = 0.6, 0.1


class PatientFolds(NamedTuple):
    patients: np.ndarray  # sorted hashes
    folds: np.ndarray

    @classmethod
    def from_cases(cls, cases: Arrays) -> PatientFolds:
        """Deal the patients into folds in the order of their smallest case hash, so all of a patient's cases share one.

        Those with whole studies come first, and among them those with lesions, so that even a small bank is balanced.
        """
        order = np.lexsort((cases["case"], cases["lesion_count"] == 0, cases["length_mm"] == 0))
        patients, first_rows = np.unique(cases["patient"][order], return_index=True)
        return cls(patients, first_rows.argsort().argsort() % FOLD_COUNT)

    def get_folds(self, patients: np.ndarray) -> Tensor:
        return torch.from_numpy(self.folds[np.searchsorted(self.patients, patients)])

    def get_fold(self, patient: int) -> int | None:
        """Return None for a patient who is in no fold."""
        return int(self.get_folds(np.array([patient]))[0]) if patient in self.patients else None


def drop_unreliable_negatives(tables: FeatureTables) -> FeatureTables:
    """Drop a crop's negatives if its patient has a lesion in another case, which this crop may show unmarked."""
    cases = tables["volume_cases"]
    has_lesion = cases["lesion_count"] > 0
    _, patient_indices = np.unique(cases["patient"], return_inverse=True)
    other_count = np.bincount(patient_indices, has_lesion)[patient_indices] - has_lesion
    unreliable = cases["case"][cases["is_crop"] & (other_count > 0)]
    screen, candidates = tables["screen_rows"], tables["candidate_rows"]
    return tables | {
        "screen_rows": select_rows(screen, screen["is_lesion"] | ~np.isin(screen["case"], unreliable)),
        "candidate_rows": select_rows(
            candidates, (candidates["role"] != Role.NEGATIVE) | ~np.isin(candidates["case"], unreliable)
        ),
    }


def fit_proposer(tables: FeatureTables, folds: PatientFolds, seed: int) -> Proposer | None:
    """Return None if the tables have too few lesions or negatives."""

    def label_rows(rows: Arrays, is_lesion: np.ndarray) -> LabeledRows | None:
        if min(is_lesion.sum(), (~is_lesion).sum()) < MIN_CLASS_COUNT:
            return None
        return LabeledRows(torch.tensor(rows["descriptor"]), torch.tensor(is_lesion), folds.get_folds(rows["patient"]))

    screen_table, candidate_table = tables["screen_rows"], tables["candidate_rows"]
    screen_rows = label_rows(screen_table, screen_table["is_lesion"])
    shape_rows = label_rows(candidate_table, np.isin(candidate_table["role"], LESION_ROLES))
    if screen_rows is None or shape_rows is None:
        return None
    voxel_table, voxel_classifier = tables.get("voxel_rows"), None
    if voxel_table and (voxel_rows := label_rows(voxel_table, voxel_table["is_lesion"])):
        classifiers = fit_classifiers(voxel_rows, VOXEL_SPEC, seed)
        voxel_classifier = VoxelClassifier(classifiers[0], classifiers[-1])
    is_primary = np.isin(candidate_table["role"], (Role.LESION, Role.MISSED_LESION)) & ~candidate_table["is_region"]
    return Proposer(
        _choose_limits(select_rows(candidate_table, is_primary)),
        fit_classifiers(screen_rows, SCREEN_SPEC, seed)[-1],
        fit_classifiers(shape_rows, SHAPE_SPEC, seed)[-1],
        voxel_classifier,
    )


def _choose_limits(lesions: Arrays) -> BlobLimits:
    """Detect each polarity that more than a few lesions have, with a margin around their contrasts and backgrounds."""
    contrasts, min_contrasts, max_backgrounds = lesions["contrast"], [1.0, 1.0], [np.inf, np.inf]
    min_count = min(0.1 * len(contrasts), 5 + 0.01 * len(contrasts))
    for index, sign in enumerate((1, -1)):
        if (is_own := sign * contrasts > 0).sum() > min_count:
            faint_contrast = float(np.quantile(sign * contrasts[is_own], CONTRAST_QUANTILE))
            min_contrasts[index] = max(CONTRAST_FRACTION * faint_contrast, MIN_CONTRAST)
            if (is_detected := is_own & (lesions["role"] == Role.LESION)).any():
                max_backgrounds[index] = _choose_max_background(torch.tensor(lesions["descriptor"][is_detected]))
    return BlobLimits(*min_contrasts, *max_backgrounds)


def _choose_max_background(descriptors: Tensor) -> float:
    backgrounds, foregrounds = FINE_RAYS.get_levels(descriptors.float())
    contrast = (foregrounds - backgrounds).median()
    typical_limit = backgrounds.median() + TYPICAL_BACKGROUND_MARGIN * contrast
    return float(torch.maximum(typical_limit, backgrounds.max() + EXTREME_BACKGROUND_MARGIN * contrast))
