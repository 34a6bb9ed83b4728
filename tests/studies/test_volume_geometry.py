"""The 3-D detector's filters, body mask, blobs, rays and merging."""

from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import ndimage
from scipy.spatial.transform import Rotation

from easylens.detection.volume import blobs as blob_detection
from easylens.detection.volume.blobs import BlobLimits, Blobs, detect_blobs
from easylens.detection.volume.body import segment_body
from easylens.detection.volume.filters import blur_volume, dilate_volume, interpolate_volume, upsample_volume
from easylens.detection.volume.rays import COARSE_RAYS, FINE_RAYS
from easylens.detection.volume.regions import convert_to_mask
from easylens.detection.volume.suppression import ScoredSpheres, merge_candidates
from easylens.detection.volume.volume import Volume, VolumeSpec
from easylens.imaging import Study
from easylens.imaging.geometry import Geometry
from easylens.measurement.components import find_lesion_components
from easylens.measurement.laterality import estimate_midline

SPEC = VolumeSpec(voxel_mm=1.0, max_intensity=2.0, context_octave=2)
OFFSETS = np.moveaxis(np.indices((41,) * 3), 0, -1) - 20.0
CENTRAL_BLOB = Blobs(torch.full((1, 3), 20.0), torch.tensor([6.2]), torch.tensor([0.1]))
SHAPES = st.tuples(*[st.integers(1, 24)] * 3)


def build_study(voxels, spacing, origin=(0, 0, 0), window=None):
    geometry = Geometry.from_regular_grid(np.array(origin, float), np.diag(spacing)[:, ::-1], voxels.shape)
    return Study(Path("ct"), voxels if window else voxels.astype(np.uint8), window, geometry)


def draw_sphere(center=(0, 0, 0)):
    return (4 - np.linalg.norm(OFFSETS - center, axis=-1)).clip(0, 1)


def draw_vessel(direction):
    return (3.5 - np.linalg.norm(np.cross(OFFSETS, direction), axis=-1)).clip(0, 1)


def describe_structure(coverage, blobs=CENTRAL_BLOB, rays=FINE_RAYS):
    return rays.describe_blobs(Volume(build_study(30 + 160 * coverage, (1, 1, 1)), SPEC), blobs)


@given(SHAPES, st.sampled_from([1, 2]))
def test_blur_volume_equals_binomial_convolution(shape, stride):
    values = expected = np.random.default_rng(0).random(shape, np.float32)
    for axis in range(3):
        expected = ndimage.convolve1d(expected, np.array([1, 4, 6, 4, 1]) / 16, axis, mode="nearest")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("easylens.detection.volume.filters.SLAB_VOXEL_COUNT", 1)
        actual = blur_volume(torch.tensor(values), stride)
    np.testing.assert_allclose(actual, expected[::stride, ::stride, ::stride], atol=1e-5)


@given(SHAPES, st.integers(1, 4))
def test_dilate_volume_equals_maximum_filter(shape, radius):
    values = np.random.default_rng(0).random(shape, np.float32)
    expected = ndimage.maximum_filter(values, 2 * radius + 1, mode="nearest")
    np.testing.assert_array_equal(dilate_volume(torch.tensor(values), radius), expected)


@given(SHAPES)
def test_upsample_volume_interpolates_linearly(shape):
    values = np.random.default_rng(0).random(shape, np.float32)[::2, ::2, ::2]
    expected = ndimage.map_coordinates(values, np.indices(shape) / 2, order=1, mode="nearest")
    np.testing.assert_allclose(upsample_volume(torch.tensor(values), torch.Size(shape)), expected, atol=1e-5)


def test_volume_reads_scan_values_without_rounding_or_clipping_to_window():
    values = np.stack([np.full((20, 20), value, np.float32) for value in (40.0, 40.1, 120.0)])
    volume = Volume(build_study(values, (1, 1, 1), window="0:80"), SPEC)
    np.testing.assert_allclose(volume.octaves[0][:, 5, 5], [0.5, 0.50125, 1.5], atol=1e-5)


@pytest.mark.parametrize("columns", [np.s_[:], np.s_[25:65]], ids=["whole", "lungs cut by the field of view"])
def test_segment_body_includes_lungs_and_excludes_table_and_cable(columns):
    row, column = np.indices((90, 90))
    torso = np.hypot((column - 45) / 40, (row - 42) / 28) < 1
    lungs = np.hypot((abs(column - 45) - 18) / 13, (row - 42) / 18) < 1
    external = (abs(row - 78) < 1) | (np.hypot(column - 40, row - 8) < 1.5)
    image = np.where(lungs, 0.1, 0.7 * (torso | external))[:, columns]
    body = segment_body(np.stack([image] * 6))[3]
    assert body[lungs[:, columns]].all()
    assert not body[external[:, columns]].any()


@settings(max_examples=12)
@given(st.floats(5, 24), st.floats(0.8, 2.5), st.floats(0.5, 1), st.floats(0.5, 1), st.sampled_from([1, -1]))
def test_detect_blobs_finds_bright_or_dark_sphere_at_any_spacing(diameter, slice_mm, row_mm, column_mm, sign):
    spacing, center = np.array([slice_mm, row_mm, column_mm]), np.array([31.0, 33.5, 29.2])
    shape = (64 / spacing).astype(int)
    sphere = np.linalg.norm(np.moveaxis(np.indices(shape), 0, -1) * spacing - center, axis=-1) <= diameter / 2
    study = build_study(128 + sign * 100 * sphere, spacing)
    blobs = detect_blobs(Volume(study, SPEC), BlobLimits(0.01, 0.01))
    strongest = (sign * blobs.contrasts).argmax()
    assert blobs.centers[strongest].tolist() == pytest.approx(center, abs=1 + diameter / 20)
    assert 0.6 < blobs.diameters[strongest] / diameter < 1.4
    (lesion,) = find_lesion_components({index: plane for index, plane in enumerate(sphere) if plane.any()}, study)
    assert lesion.diameter == pytest.approx(diameter, abs=1.2)


def test_detect_blobs_is_independent_of_slab_size(monkeypatch):
    noise = ndimage.gaussian_filter(np.random.default_rng(0).normal(0, 600, (130, 30, 30)), 2)
    volume = Volume(build_study((128 + noise).clip(0, 255), (1, 1, 1)), SPEC)
    expected = detect_blobs(volume, BlobLimits(0.01, 1))
    monkeypatch.setattr(blob_detection, "SLAB_THICKNESS", 25)
    actual = detect_blobs(volume, BlobLimits(0.01, 1))
    assert actual.row_count == expected.row_count > 50
    assert torch.cdist(actual.centers, expected.centers).amin(1).max() < 0.1


@settings(max_examples=10, derandomize=True, deadline=None)
@given(st.integers(0, 1000))
def test_describe_blobs_changes_less_with_rotation_than_with_shape(seed):
    direction = Rotation.random(rng=seed).apply([1, 0, 0])
    upright, rotated, sphere = map(describe_structure, (draw_vessel([1, 0, 0]), draw_vessel(direction), draw_sphere()))
    assert torch.dist(upright, rotated) < torch.dist(upright, sphere) / 2


def test_describe_blobs_ignores_unconnected_neighbor_in_running_minima():
    alone, with_neighbor = map(describe_structure, (draw_sphere(), np.maximum(draw_sphere(), draw_sphere((0, 0, 10)))))
    width = FINE_RAYS.block_widths[0]
    assert torch.dist(alone[:, :width], with_neighbor[:, :width]) > 0.2
    torch.testing.assert_close(alone[:, width:], with_neighbor[:, width:], atol=0.01, rtol=0)


@pytest.mark.parametrize("rays", [COARSE_RAYS, FINE_RAYS])
def test_describe_blobs_gives_dark_blob_same_shape_as_bright(rays):
    bright = describe_structure(draw_sphere(), rays=rays)
    dark = describe_structure(1 - draw_sphere(), CENTRAL_BLOB._replace(contrasts=-CENTRAL_BLOB.contrasts), rays)
    columns = slice(2, rays.block_widths[0])
    torch.testing.assert_close(bright[:, columns], dark[:, columns], atol=0.03, rtol=0)
    assert describe_structure(draw_sphere(), CENTRAL_BLOB.select_rows(slice(0)), rays).shape == (0, bright.shape[1])


def test_convert_to_mask_keeps_region_position_and_volume():
    study = build_study(np.zeros((30, 100, 100)), (2.5, 0.7, 0.7))
    volume = Volume(study, SPEC)
    region = np.linalg.norm(np.moveaxis(np.indices(volume.body_mask.shape), 0, -1) - (9, 8, 10), axis=-1) < 5
    mask = convert_to_mask(volume, region, study)
    (component,) = find_lesion_components(mask, study)
    assert component.center * (2.5, 0.7, 0.7) == pytest.approx((36, 32, 40), abs=0.5)
    assert sum(map(np.sum, mask.values())) * 2.5 * 0.7**2 == pytest.approx(region.sum() * 4**3, rel=0.06)


@pytest.mark.parametrize(("region_score", "expected_rows"), [(1.0, [0, 3]), (-5.0, [1, 2, 3])])
def test_merge_candidates_lets_only_likely_region_absorb_its_blobs(region_score, expected_rows):
    centers = np.array([[0, 0, 0], [0, 0, 15], [0, 0, -15], [0, 0, 90.0]])
    spheres = ScoredSpheres(centers, np.array([60, 6, 6, 6.0]), np.array([region_score, 4, 3, 2]), np.arange(4) == 0)
    containment = np.zeros((4, 4), bool)
    containment[0, :3] = True
    rows, scores = merge_candidates(spheres, containment, SPEC, threshold=0)
    assert (rows.tolist(), scores[0]) == (expected_rows, 4)


def test_estimate_midline_returns_body_center_or_none_for_limb_and_crop():
    rows, columns = np.indices((100, 200))

    def estimate(half_width, kept=np.s_[:]):
        body = np.hypot((columns - 110) / half_width, (rows - 50) / 40) < 1
        return estimate_midline(build_study(np.stack([180 * body[:, kept]] * 2), (2, 2, 2), (1000, 0, 0)))

    assert estimate(70) == pytest.approx(1220, abs=3)
    assert estimate(25) is None
    assert estimate(70, np.s_[90:170]) is None


def test_detect_blobs_skips_blobs_far_from_required_background():
    values = np.zeros((48, 160, 160), np.float32)
    values[:, 20:140, 20:140], values[:, 40:120, 40:80] = 150, 20  # a body, and a cavity in it
    centers = {"in the cavity": (24, 80, 60), "in tissue": (24, 80, 115), "on the skin": (24, 80, 143)}
    for center in centers.values():
        values[np.linalg.norm(np.moveaxis(np.indices(values.shape), 0, -1) - center, axis=-1) < 4] = 240
    volume = Volume(build_study(values, (1, 1, 1)), SPEC._replace(context_octave=2))

    def find_names(limits):
        found = detect_blobs(volume, limits).centers.numpy()
        return {name for name, center in centers.items() if np.linalg.norm(found - center, axis=1).min() < 3}

    assert find_names(BlobLimits(0.01, 1)) == set(centers)
    assert find_names(BlobLimits(0.01, 1, max_bright_background=0.3)) == {"in the cavity"}


@given(st.tuples(*[st.integers(1, 6)] * 3), st.integers(0, 1000))
def test_interpolate_volume_equals_trilinear_interpolation(shape, seed):
    generator = np.random.default_rng(seed)
    values, indices = generator.random(shape, np.float32), generator.uniform(-1, 7, (3, 4, 5)).astype(np.float32)
    indices = indices.clip(0, np.float32(shape)[:, None, None] - 1)
    actual = interpolate_volume(torch.from_numpy(values), *torch.from_numpy(indices))
    np.testing.assert_allclose(actual, ndimage.map_coordinates(values, indices, order=1, mode="nearest"), atol=1e-4)


@pytest.mark.parametrize(("region_score", "expected_row"), [(-1.4, 1), (0.2, 0)])
def test_merge_candidates_lets_only_detected_coarse_region_absorb_detected_blob(region_score, expected_row):
    spheres = ScoredSpheres(
        np.zeros((2, 3)), np.array([40.0, 10]), np.array([region_score, 2.5]), np.array([True, False])
    )
    containment = np.array([[True, True], [False, False]])
    rows, scores = merge_candidates(spheres, containment, SPEC._replace(context_octave=2), -0.5, 1.7)
    assert (rows.tolist(), scores.tolist()) == ([expected_row], [2.5])
