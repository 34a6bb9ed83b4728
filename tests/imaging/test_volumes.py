import tracemalloc
from itertools import permutations, product

import nibabel
import numpy as np
import pytest
import SimpleITK
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.spatial.transform import Rotation

from easylens.errors import InputError
from easylens.export.nifti import write_maps
from easylens.imaging import read_study
from easylens.imaging.masks import read_mask
from imaging.scan_files import (
    ORIGIN,
    RAS_AFFINE,
    SPACING,
    apply_lung_window,
    make_ct_values,
    make_lesion_mask,
    stack_display_pixels,
    to_dense_mask,
    write_ct_series,
    write_nifti,
)

VALUES = make_ct_values()
ALL_ORIENTATIONS = ["".join(axes) for axis_codes in product("LR", "PA", "SI") for axes in permutations(axis_codes)]


def test_read_volume_is_independent_of_axis_order(tmp_path):
    for axes in ALL_ORIENTATIONS:
        study = read_study(write_nifti(tmp_path / f"{axes}.nii", VALUES, axes=axes), "lung")
        assert np.array_equal(stack_display_pixels(study), apply_lung_window(VALUES)), axes
        assert study.position_mm(4, 2.5, 3.5) == pytest.approx(ORIGIN + SPACING * [2, 3, 4]), axes


@settings(derandomize=True, max_examples=25, deadline=None, database=None)
@given(st.sampled_from(ALL_ORIENTATIONS), st.sampled_from(ALL_ORIENTATIONS), st.tuples(*[st.floats(-0.3, 0.3)] * 3))
def test_read_mask_aligns_oblique_scan_in_any_axis_order(tmp_path_factory, scan_axes, mask_axes, angles):
    directory = tmp_path_factory.mktemp("oblique")
    affine = nibabel.affines.from_matvec(Rotation.from_rotvec(angles).as_matrix()) @ RAS_AFFINE
    study = read_study(write_nifti(directory / "scan.nii", VALUES, affine, scan_axes), "lung")
    assert np.array_equal(stack_display_pixels(study), apply_lung_window(VALUES))
    assert np.array_equal(
        to_dense_mask(read_mask(write_nifti(directory / "mask.nii", make_lesion_mask(), affine, mask_axes), study)),
        make_lesion_mask(),
    )


def test_reorient_preserves_plane_of_thick_coronal_slices(tmp_path):
    study = read_study(write_nifti(tmp_path / "a.nii", VALUES, np.diag([-1, -5, 1, 1]), "RAS"), "lung")
    assert np.array_equal(stack_display_pixels(study), apply_lung_window(VALUES).transpose(1, 0, 2)[:, ::-1])


@pytest.mark.parametrize("name", ["a.nrrd", "a.nhdr"])
def test_read_volume_reads_nrrd_like_nifti(tmp_path, name):
    for values, target in ((VALUES, name), (make_lesion_mask(), "mask.seg.nrrd")):
        image = SimpleITK.ReadImage(write_nifti(tmp_path / "a.nii", values, axes="SRA"))
        SimpleITK.WriteImage(image, tmp_path / target, useCompression=True)
    SimpleITK.WriteImage(SimpleITK.Compose(image * 0, image), tmp_path / "layers.nrrd")
    study = read_study(tmp_path / name, "lung")
    assert np.array_equal(stack_display_pixels(study), apply_lung_window(VALUES))
    assert study.position_mm(0, 0.5, 0.5) == pytest.approx(ORIGIN)
    assert np.array_equal(to_dense_mask(read_mask(tmp_path / "mask.seg.nrrd", study)), make_lesion_mask())
    assert np.array_equal(to_dense_mask(read_mask(tmp_path / "layers.nrrd", study, channel=1)), make_lesion_mask())


def test_read_volume_supports_scaled_and_skewed_nifti(tmp_path):
    skewed = RAS_AFFINE.copy()
    skewed[0, 1] = 0.004
    image = nibabel.Nifti1Image(((VALUES + 1000) // 2).astype(np.uint16).T, skewed)
    image.header.set_slope_inter(2, -1000)
    nibabel.save(image, tmp_path / "a.nii.gz")
    study = read_study(tmp_path / "a.nii.gz", "lung")
    assert np.array_equal(stack_display_pixels(study), apply_lung_window(VALUES))
    assert np.array_equal(
        to_dense_mask(read_mask(write_nifti(tmp_path / "mask.nii", make_lesion_mask()), study)), make_lesion_mask()
    )


@pytest.mark.parametrize(
    "values",
    [
        VALUES / 1000,
        VALUES + 1024,
        apply_lung_window(VALUES).astype(np.uint8),
        np.where(VALUES < -700, -2000, VALUES // 20 + 1050),
    ],
    ids=["normalized", "not rescaled", "8-bit", "not rescaled, padded"],
)
def test_read_volume_rejects_ct_outside_hounsfield_units(tmp_path, values):
    with pytest.raises(InputError, match="isn't in Hounsfield units"):
        read_study(write_nifti(tmp_path / "a.nii", values), "lung")


def test_read_volume_accepts_other_units_with_explicit_window(tmp_path):
    assert np.array_equal(
        stack_display_pixels(read_study(write_nifti(tmp_path / "a.nii", VALUES + 1024), "24:1424")),
        apply_lung_window(VALUES),
    )


def test_read_volume_rejects_invalid_files(tmp_path):
    write_nifti(tmp_path / "phases.nii", np.stack([VALUES, VALUES]))
    nibabel.save(nibabel.Nifti1Image(VALUES.T, None), tmp_path / "unoriented.nii")
    (tmp_path / "truncated.nii.gz").write_bytes(
        write_nifti(tmp_path / "a.nii.gz", make_ct_values((9, 64, 64))).read_bytes()[:-500]
    )
    header = nibabel.Nifti1Image(VALUES.T, RAS_AFFINE).header
    header.set_data_shape((8000, 8000, 8000))
    (tmp_path / "huge.nii").write_bytes(header.binaryblock + bytes(4))
    expected_messages = {
        "phases.nii": "2 volumes",
        "unoriented.nii": "no orientation",
        "truncated.nii.gz": "be read",
        "huge.nii": "too large",
    }
    for name, expected_message in expected_messages.items():
        with pytest.raises(InputError, match=f"{name}.*{expected_message}"):
            read_study(tmp_path / name, "lung")


@pytest.mark.parametrize("file_format", ["nifti", "dicom"])
def test_read_study_peak_memory_is_near_stored_size(tmp_path, file_format):
    values = np.tile(make_ct_values((256, 256)), (60, 1, 1))
    path = (
        write_nifti(tmp_path / "a.nii.gz", values, axes="RAI")
        if file_format == "nifti"
        else write_ct_series(tmp_path, values)
    )
    read_study(path, "lung")  # warm up, so that imports aren't measured
    tracemalloc.start()
    read_study(path, "lung").image(30)
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak_bytes < 1.4 * values.nbytes


@pytest.mark.parametrize("depths", [[0, 2, 4, 6, 8, 10], [0, 2, 4, 8, 10, 12]], ids=["even", "a slice missing"])
def test_heat_map_is_aligned_in_simpleitk(tmp_path, depths):
    study = read_study(write_ct_series(tmp_path / "scan", VALUES, depths), "lung")
    maps = np.arange(6 * 3 * 4, dtype=float).reshape(6, 3, 4)
    write_maps(tmp_path / "heat.nii", maps, study)
    heat_map = SimpleITK.ReadImage(tmp_path / "heat.nii")
    for index, row, column in np.ndindex(maps.shape):
        voxel = heat_map.TransformPhysicalPointToContinuousIndex(study.position_mm(index, column * 4 + 2, row * 4 + 2))
        assert voxel[:2] == pytest.approx((column, row), abs=1e-4)
        assert heat_map[[round(axis) for axis in voxel]] == maps[index, row, column]
    assert b"secret" not in (tmp_path / "heat.nii").read_bytes().lower()
