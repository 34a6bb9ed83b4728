"""Measurements read from a mask, and the cropped mask itself."""

from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

from easylens.imaging import Study
from easylens.imaging.geometry import Geometry
from easylens.measurement.lesions import drop_duplicate_findings, measure_lesion
from easylens.results.lesion_mask import LesionMask
from lesion_phantoms import build_study, convert_to_mask

BLOCKS = arrays(bool, (3, 5, 6))


def measure_block(study, block, name=""):
    return measure_lesion(study, convert_to_mask(block), None, name=name, score=1)


@settings(max_examples=25)
@given(st.floats(0, np.pi), st.floats(0.4, 0.8), st.floats(0.4, 0.8))
def test_measure_lesion_returns_axes_of_rotated_ellipse(angle, row_spacing, column_spacing):
    y, x = (np.indices((90, 90)) - 44.6) * np.array([row_spacing, column_spacing])[:, None, None]
    block = np.hypot((x * np.cos(angle) + y * np.sin(angle)) / 15, (y * np.cos(angle) - x * np.sin(angle)) / 6) <= 1
    study = Study(Path("image"), np.zeros((1, 90, 90), np.uint8), spacing_mm=(row_spacing, column_spacing))
    finding = measure_block(study, block[None])
    assert (finding.diameter_mm, finding.short_axis_mm) == pytest.approx((30, 12), abs=1)
    axis_mm = np.subtract(*finding.long_axis) * (column_spacing, row_spacing)
    assert np.linalg.norm(axis_mm) == pytest.approx(finding.diameter_mm, abs=0.07)
    assert finding.volume_mm3 is None


@given(BLOCKS.filter(np.any))
def test_measure_lesion_keeps_size_box_and_mask_consistent(block):
    finding = measure_block(build_study(np.zeros(block.shape), (2, 1, 1)), block)
    rows, columns = np.nonzero(finding.region[finding.slice])
    assert finding.box == (columns.min(), rows.min(), columns.max() + 1, rows.max() + 1)
    assert finding.slices == tuple(np.flatnonzero(block.any(axis=(1, 2))))
    assert finding.volume_mm3 == 2 * block.sum()
    assert finding.short_axis_mm <= finding.diameter_mm
    assert all(finding.region[finding.slice][int(y), int(x)] for x, y in finding.long_axis)


def test_measure_lesion_uses_each_slice_depth_and_unwindowed_values():
    values = np.full((5, 8, 8), -1000, np.int16)
    values[1, 2:4, 2:4], values[3, 2:4, 2:4] = 900, 1301  # above the window
    origins = np.array([[0, 0, depth] for depth in (0.0, 1, 2, 7, 12)])
    geometry = Geometry(origins, np.array([[0, 0, 3], [0, 0.5, 0], [0.5, 0, 0]]), values.shape)
    finding = measure_block(Study(Path("ct"), values, "lung", geometry), values > 0)
    assert finding.volume_mm3 == 1 + 5
    assert finding.mean_intensity == pytest.approx(1100.5, abs=0.5)


def test_measure_lesion_omits_millimeters_without_spacing():
    finding = measure_block(Study(Path("image"), np.full((1, 4, 4, 3), 9, np.uint8)), np.ones((1, 4, 4), bool))
    assert (finding.diameter_mm, finding.short_axis_mm, finding.volume_mm3) == (None, None, None)
    assert finding.mean_intensity == 9


def test_drop_duplicate_findings_removes_part_of_higher_ranked_lesion():
    study, blocks = build_study(np.zeros((2, 8, 8))), np.zeros((3, 2, 8, 8), bool)
    blocks[0, :, :4, :4] = blocks[1, 0, :2, 1:5] = blocks[2, :, :4, 3:] = True
    lesion, part, neighbor = (measure_block(study, block) for block in blocks)
    other_name = measure_block(study, blocks[0], "cyst")
    assert drop_duplicate_findings([lesion, part, neighbor, other_name]) == [lesion, neighbor, other_name]


@given(BLOCKS, BLOCKS)
def test_lesion_mask_equals_uncropped_planes(first, second):
    mask = LesionMask.from_planes(dict(enumerate(first)))
    assert list(mask) == [index for index, plane in enumerate(first) if plane.any()]
    assert all(np.array_equal(plane, first[index]) for index, plane in mask.items())
    assert mask.get(3) is None
    assert mask.count_overlap(convert_to_mask(second)) == (first & second).sum()
