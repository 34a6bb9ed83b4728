"""`Study`: references to source instances, and cropping in millimetres."""

from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from pydicom import dcmread

from easylens.imaging import Study, read_study
from easylens.imaging.dicom.pixels import build_study_from_datasets
from easylens.imaging.geometry import Geometry
from imaging.scan_files import make_ct_values, stack_display_pixels, write_ct_slice

VALUES = make_ct_values()


@pytest.fixture
def series_directory(tmp_path):
    for index, values in enumerate(VALUES):
        write_ct_slice(tmp_path / f"{9 - index}", values, index, InstanceNumber=20 - index)
    return tmp_path


def test_instances_are_in_slice_order(series_directory):
    assert [instance.number for instance in read_study(series_directory, "lung").instances] == [20, 19, 18, 17, 16, 15]


def test_build_study_from_datasets_matches_read_study(series_directory):
    from_datasets, from_files = (
        build_study_from_datasets(map(dcmread, series_directory.iterdir()), "lung"),
        read_study(series_directory, "lung"),
    )
    assert np.array_equal(stack_display_pixels(from_datasets), stack_display_pixels(from_files))
    assert from_datasets.instances == from_files.instances


@given(st.permutations(range(3)), st.tuples(*[st.sampled_from([-1, 1])] * 3))
def test_crop_and_axis_transform_are_independent_of_storage_order(order, signs):
    steps = np.eye(3)[list(order)] * np.array(signs)[:, None] * 2
    geometry = Geometry.from_regular_grid(-4.5 * steps.sum(0), steps, (10, 10, 10))
    positions = geometry.origins[0] + np.moveaxis(np.indices(geometry.shape), 0, -1) @ steps
    stored = (128 + positions @ [1, 3, 9]).astype(np.uint8)
    study = Study(Path("ramp"), stored, None, geometry)
    z, y, x = np.indices((3, 3, 3)) - 1
    assert np.array_equal(study.crop((2, 0, -1), 3, 1), 128 + (x + 2) + 3 * y + 9 * (z - 1))
    assert np.array_equal(study.axis_transform.apply_inverse(stack_display_pixels(study)), stored)
