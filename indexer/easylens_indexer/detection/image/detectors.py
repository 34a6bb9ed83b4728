"""Fitting a version's 2-D detectors, and building the tables in which they look up candidates."""

import numpy as np

from easylens.bank.schema import Arrays, Points
from easylens.detection.image_arrays import DetectorArrays, ProjectionArrays
from easylens.numerics.calibration import ImageCalibration
from easylens.numerics.stored_arrays import format_group_name
from easylens.settings import Settings
from easylens_indexer.detection.base import DerivedArrays, FrozenFit
from easylens_indexer.detection.image.ridge import PatchRidge, ScoreWeights
from easylens_indexer.detection.out_of_distribution import fit_ood_reference
from easylens_indexer.features.feature_tables import FeatureTables, concatenate_rows, get_finding_tables

MIN_STANDARDIZATION_COUNT = 10  # scores; with fewer, DEFAULT_STANDARDIZATION is used
DEFAULT_STANDARDIZATION = 0.0, 0.1  # center and spread


def fit_detectors(frozen: FrozenFit, tables: FeatureTables) -> DerivedArrays:
    """Return a `detector_INDEX` group for each finding that has lesions, and the two tables of keys."""
    projections = [
        ProjectionArrays.from_arrays(frozen.groups[format_group_name("projection", index)])
        for index in range(len(frozen.findings))
    ]
    no_ids, no_vectors = np.zeros(0, np.int64), np.zeros((0, len(projections[0].key_weights)), np.float32)
    no_points: Arrays = {"vector": no_vectors, "finding": no_ids, "case": no_ids, "patient": no_ids}
    groups, point_parts = {}, {"lesions": [no_points], "look_alikes": [no_points]}
    for finding_index, projection in enumerate(projections):
        finding_tables = get_finding_tables(tables, finding_index)
        if not _has_lesion_rows(finding_tables):
            continue
        ridge = PatchRidge(finding_tables["lesions"], finding_tables["normals"], frozen.options.capacity)
        groups[format_group_name("detector", finding_index)] = _build_detector_group(ridge, projection, finding_tables)
        point_parts["lesions"].append(_build_points(ridge, ridge.lesion_rows.numpy(), finding_index))
        point_parts["look_alikes"].append(
            _build_points(ridge, np.sort(ridge.hard_negative_rows.numpy()), finding_index)
        )
    points = {}
    for name, parts in point_parts.items():
        columns = concatenate_rows(parts)
        points[name] = Points(columns.pop("vector"), columns, "finding")
    return DerivedArrays(groups, points)


def _has_lesion_rows(finding_tables: FeatureTables) -> bool:
    has_images = all(name in finding_tables and len(finding_tables[name]["case"]) for name in ("means", "summaries"))
    return has_images and bool(finding_tables["lesions"]["target"].any())


def _build_detector_group(ridge: PatchRidge, projection: ProjectionArrays, finding_tables: FeatureTables) -> Arrays:
    normals = finding_tables["normals"]
    rows, scores = ridge.score_normal_images(ScoreWeights(projection.pooling_weight, projection.margin_weight))
    finite_scores = scores[np.isfinite(scores)]
    center, spread = DEFAULT_STANDARDIZATION
    if len(finite_scores) >= MIN_STANDARDIZATION_COUNT:
        center, spread = np.median(finite_scores), max(finite_scores.std(), 1e-3)
    detector = DetectorArrays(
        landmarks=ridge.keys[ridge.landmark_rows].half().numpy(),
        coefficients=ridge.coefficients.numpy(),
        score_center=float(center),
        score_spread=float(spread),
        growth_factor=len(finding_tables["means"]["case"]) / projection.lesion_image_count,
    )
    reference = fit_ood_reference(
        finding_tables["summaries"], finding_tables.get("surroundings"), projection.color_probe
    )
    calibration = ImageCalibration.fit(
        (scores - center) / spread,
        normals["area"][rows],
        normals["patient"][rows],
        ridge.folds[ridge.first_normal_row + rows],
        required_p_value=Settings().false_alarm_rate,
    )
    return detector.to_arrays() | reference.to_arrays() | (calibration.to_arrays() if calibration else {})


def _build_points(ridge: PatchRidge, rows: np.ndarray, finding_index: int) -> Arrays:
    return {
        "vector": ridge.keys.numpy()[rows],
        "finding": np.full(len(rows), finding_index),
        "case": ridge.cases[rows],
        "patient": ridge.patients[rows],
    }
