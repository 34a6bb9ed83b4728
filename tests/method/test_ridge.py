"""The ridge of a bank that has more normal candidates than hard negatives, against a direct solution."""

import numpy as np
import pytest

from easylens_indexer.detection.image.ridge import PatchRidge
from method.contrast_oracle import compute_kernel

IMAGE_COUNT, CAPACITY = 60, 400


def generate_rows(rows_per_image, shift, seed):
    generator, case = np.random.default_rng(seed), np.arange(IMAGE_COUNT).repeat(rows_per_image)
    keys = generator.normal(size=(len(case), 12)) + shift * np.eye(1, 12)
    return {
        "case": case,
        "patient": case // 2,
        "view": case * 7,
        "key": (keys / np.linalg.norm(keys, axis=1, keepdims=True)).astype(np.float16),
        "place": generator.integers(16, size=(len(case), 2), dtype=np.int16),
    }


def test_patch_ridge_with_subsampled_normals_matches_direct_solution():
    lesions = generate_rows(2, 3, seed=0) | {"target": np.ones(2 * IMAGE_COUNT, np.float32)}
    normals = generate_rows(32, 0, seed=1) | {"area": np.ones(32 * IMAGE_COUNT, np.float32)}
    ridge = PatchRidge(lesions, normals, CAPACITY)
    keys, targets = ridge.keys.double().numpy(), np.arange(len(ridge.keys)) < 2 * IMAGE_COUNT
    row_weights = ridge._compute_row_weights().numpy()
    assert (row_weights == 1).sum() == 2 * IMAGE_COUNT + CAPACITY
    assert row_weights.sum() == pytest.approx(len(keys), rel=0.1)

    def predict_directly(row_weights, is_included):
        landmarks = keys[[row for row in ridge.landmark_rows.tolist() if is_included[row]]]
        design, weights = compute_kernel(keys, landmarks), row_weights * is_included
        gram = design.T * weights @ design + 0.1 * compute_kernel(landmarks, landmarks) + 0.02 * np.eye(len(landmarks))
        return design @ np.linalg.solve(gram, design.T @ (weights * targets))

    all_rows = np.ones(len(keys), bool)
    values = compute_kernel(keys, keys[ridge.landmark_rows]) @ ridge.coefficients.numpy()
    np.testing.assert_allclose(values, predict_directly(row_weights, all_rows), atol=0.01)
    assert np.abs(values - predict_directly(all_rows, all_rows)).mean() < 0.02
    for fold in range(5):
        is_in_fold = ridge.folds == fold
        np.testing.assert_allclose(
            ridge._held_out_predictions[is_in_fold], predict_directly(row_weights, ~is_in_fold)[is_in_fold], atol=0.01
        )
