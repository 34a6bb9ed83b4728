"""The default segmenter, and the one that is fitted to a bank's masks."""

from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import ndimage

from easylens import InputError
from easylens.imaging import Study
from easylens.imaging.shapes import Ellipsoid
from easylens.measurement.components import split_mask
from easylens.measurement.drawn_shapes import find_outlined_lesions
from easylens.measurement.prompted import measure_lesion_at
from easylens.measurement.segmentation import BoxPrompt, RegionPrompt, SpherePrompt
from easylens.measurement.segmenter import Segmenter
from easylens.results.lesion_mask import LesionMask
from easylens_indexer.detection.base import CaseInputs
from easylens_indexer.detection.segmentation.fitter import SegmenterFitter
from easylens_indexer.features.feature_tables import count_bytes, drop_cases, merge_tables
from easylens_indexer.options import IndexOptions
from lesion_phantoms import build_study, convert_to_mask, draw_ellipsoid, draw_lobulated_lesion, render_lesion

FROZEN = SimpleNamespace(findings=("nodule",), options=IndexOptions())


def extract_tables(case_id, visible, annotated, fitter=None, frozen=FROZEN, pending_count=0):
    entry = SimpleNamespace(case=SimpleNamespace(id=case_id, findings=("nodule",)), holdout_group=100 + case_id)
    labels = SimpleNamespace(lesions={"nodule": convert_to_mask(annotated)})
    inputs = CaseInputs(entry, (), None, (build_study(render_lesion(visible, seed=case_id)), labels), pending_count)
    return merge_tables(list((fitter or SegmenterFitter()).extract_rows(frozen, inputs)), frozen.options.capacity)


def fit_groups(tables):
    return SegmenterFitter().fit_derived_arrays(FROZEN, tables).groups


@pytest.fixture(scope="module")
def case_tables():
    """The rows of six cases whose reader outlines each lesion with a margin of one voxel."""
    lesions = map(draw_lobulated_lesion, range(6))
    return [extract_tables(index, block, ndimage.binary_dilation(block)) for index, block in enumerate(lesions)]


@pytest.mark.parametrize("contrast", [700, -60])
@pytest.mark.parametrize(
    ("diameter", "spacing"), [(3.5, (0.6, 0.6, 0.6)), (16, (5, 0.8, 0.8)), (20, (1, 1, 1.5)), (90, (3, 2, 2))]
)
def test_default_segmenter_recovers_lesion_from_inexact_prompt(diameter, spacing, contrast):
    shape, center = np.ceil(2.4 * diameter / np.array(spacing)).astype(int), np.full(3, 1.2 * diameter)
    block = draw_ellipsoid(shape, spacing, center, np.array([0.4, 0.38, 0.5]) * diameter)
    study = build_study(render_lesion(block, contrast), spacing)
    finding = measure_lesion_at(None, study, (center + 0.07 * diameter) / spacing, 0.88 * diameter, name="")
    assert convert_to_mask(block).compute_dice(LesionMask.from_planes(finding.region)) > 0.88
    assert finding.diameter_mm == pytest.approx(diameter, rel=0.15)


def test_default_segmenter_excludes_attached_vessel():
    block = draw_ellipsoid((40, 40, 40), 1, 20, 6)
    with_vessel = block | draw_ellipsoid(block.shape, 1, 20, (1.5, 1.5, 100))
    finding = measure_lesion_at(None, build_study(render_lesion(with_vessel)), (20, 20, 20), 12, name="")
    assert finding.diameter_mm < 15


@settings(max_examples=25)
@given(st.tuples(*[st.integers(1, 9)] * 3), st.tuples(*[st.floats(0, 1)] * 3), st.floats(0.01, 500), st.booleans())
def test_measure_lesion_at_returns_mask_for_any_prompt(shape, fractions, diameter, is_flat):
    values = np.zeros(shape) if is_flat else np.random.default_rng(0).normal(0, 300, shape)
    study = build_study(values, (5, 1, 1))
    finding = measure_lesion_at(
        None, study, np.multiply(fractions, np.array(study.geometry.shape) - 1), diameter, name=""
    )
    assert finding.region[finding.slice].any()


@pytest.mark.parametrize(("center", "diameter"), [((0, 0, 9), 3), ((0, 0), 3), ((0, 0, 0), 0), ((0, 0, 0), np.nan)])
def test_measure_lesion_at_rejects_invalid_prompt(center, diameter):
    with pytest.raises(InputError, match=r"center_index|diameter_mm"):
        measure_lesion_at(None, build_study(np.zeros((2, 4, 4))), center, diameter, name="")


def test_box_prompt_segments_whole_lesion_from_one_slice():
    block = draw_ellipsoid((20, 48, 48), 1, (10, 21, 26), 4.5)
    prompt = BoxPrompt(11, (11,), (16, 16, 32, 32), (16, 16, 32, 32))
    assert (
        prompt.segment_lesion(build_study(render_lesion(block)), Segmenter()).compute_dice(convert_to_mask(block)) > 0.9
    )


def test_box_prompt_segments_color_image():
    block = draw_ellipsoid((1, 48, 48), 1, (0, 21, 26), 4.5)
    study = Study(Path("image"), np.where(block[..., None], (90, 20, 20), (200, 120, 120)).astype(np.uint8))
    mask = BoxPrompt(0, (0,), (16, 16, 32, 32), (16, 16, 32, 32)).segment_lesion(study, Segmenter())
    assert mask.compute_dice(convert_to_mask(block)) > 0.95


def test_fitted_segmenter_follows_annotation_convention(case_tables):
    segmenter = Segmenter.from_groups(fit_groups(merge_tables(case_tables, 8192)), 0)
    block = draw_lobulated_lesion(99)
    study, expected = build_study(render_lesion(block)), convert_to_mask(ndimage.binary_dilation(block))
    for prompt in (SpherePrompt(np.full(3, 12.0), 10.5), RegionPrompt(convert_to_mask(block))):
        assert prompt.segment_lesion(study, Segmenter()).compute_dice(expected) < 0.8
        assert prompt.segment_lesion(study, segmenter).compute_dice(expected) > 0.9


def test_fit_derived_arrays_is_exact_after_removal_in_any_order(case_tables):
    expected = fit_groups(merge_tables(case_tables[:5], 8192))
    actual = fit_groups(drop_cases(merge_tables(case_tables[::-1], 8192), [5]))
    assert expected.keys() == {"sphere_segmenter_0", "disc_segmenter_0", "region_segmenter_0"}
    np.testing.assert_equal(actual, expected)
    assert all((table["patient"] == 105).all() for table in case_tables[5].values())


def test_extract_rows_skips_drawn_sphere():
    assert extract_tables(0, draw_lobulated_lesion(0), draw_ellipsoid((24, 24, 24), 1, 12.3, 5)) == {}


@settings(max_examples=20)
@given(st.tuples(*[st.floats(14, 18)] * 3), st.tuples(*[st.floats(1, 12)] * 3), st.floats(0.7, 5))
def test_find_outlined_lesions_rejects_any_point_annotation(center, radii, slice_spacing):
    study = build_study(np.zeros((int(32 / slice_spacing), 40, 40)), (slice_spacing, 0.8, 0.8))
    assert not any(find_outlined_lesions(split_mask(Ellipsoid(center, radii).draw(study)), study))


def test_find_outlined_lesions_separates_outlines_from_shapes_in_one_mask():
    block = draw_lobulated_lesion(0, (24, 60, 60))
    block[0, 0, 0] = block[20:, 50:, 50:] = True  # a voxel, which is too small to tell, and a box
    assert find_outlined_lesions(split_mask(convert_to_mask(block)), build_study(block)) == [True, True, False]


def test_extract_rows_skips_only_prompts_that_full_table_evicts():
    frozen = SimpleNamespace(findings=("nodule",), options=IndexOptions(capacity=64))
    lesions, fitter = [draw_lobulated_lesion(seed) for seed in range(14)], SegmenterFitter()
    separate = [extract_tables(index, block, block, None, frozen) for index, block in enumerate(lesions)]
    shared = [extract_tables(index, block, block, fitter, frozen, 13 - index) for index, block in enumerate(lesions)]
    assert sum(map(count_bytes, shared)) < 0.8 * sum(map(count_bytes, separate))
    np.testing.assert_equal(merge_tables(shared, 64), merge_tables(separate, 64))
