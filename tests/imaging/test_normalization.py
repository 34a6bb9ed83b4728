"""Volumes whose values have no fixed scale."""

import numpy as np
import pytest
import SimpleITK

from easylens.errors import InputError, MissingWindowError
from easylens.imaging import read_study
from easylens_indexer.cases import build_cases
from easylens_indexer.cases.validation import adapt_cases
from imaging.scan_files import make_ct_values, stack_display_pixels, write_ct_series, write_nifti

MR_HEADER = {"Modality": "MR", "WindowCenter": 300, "WindowWidth": 600}


def make_mri_values(background=0):
    """Return a block of tissue whose median is 200, with a lesion of 900."""
    generator = np.random.default_rng(0)
    values = generator.integers(0, background + 1, (8, 24, 24), np.int16)
    values[1:7, 6:18, 6:18] = generator.choice([160, 200, 240], (6, 12, 12))
    values[3, 10:12, 10:12] = 900
    return values


@pytest.mark.parametrize("background", [0, 12], ids=["skull-stripped", "whole head"])
def test_read_study_normalizes_mri_in_every_format_and_gain(tmp_path, background):
    values = make_mri_values(background)
    nifti_path = write_nifti(tmp_path / "a.nii", values, axes="RAS")
    SimpleITK.WriteImage(SimpleITK.ReadImage(nifti_path), tmp_path / "a.mha")
    gains = {
        nifti_path: 1,
        tmp_path / "a.mha": 1,
        write_nifti(tmp_path / "b.nii", values / 1024): 1 / 1024,
        write_ct_series(tmp_path / "with-window", values * np.int16(8), **MR_HEADER): 8,
        write_ct_series(tmp_path / "without-window", values, Modality="MR"): 1,
    }
    for path, gain in gains.items():
        study = read_study(path)
        assert (study.window, study.display_range) == ("auto", (0, 600 * gain)), path
        assert np.array_equal(study.get_values(), values * gain), path
        assert np.array_equal(stack_display_pixels(study), np.rint(values.clip(0, 600) / 600 * 255)), path


def test_read_study_shows_negative_half_of_z_scored_mri(tmp_path):
    values = make_mri_values()
    z_scores = np.where(values > 0, (values - 205) / 35, 0)
    pixels = stack_display_pixels(read_study(write_nifti(tmp_path / "a.nii", z_scores)))
    dark, typical, bright = (pixels[values == level][0] for level in (160, 200, 240))
    assert dark < typical < bright < 255


def test_read_study_rejects_window_of_other_modality(tmp_path):
    ct_paths = write_nifti(tmp_path / "ct.nii", make_ct_values()), write_ct_series(tmp_path / "ct", make_ct_values())
    for path in ct_paths:
        with pytest.raises(MissingWindowError, match="contains CT, so it needs a window"):
            read_study(path)
        with pytest.raises(InputError, match="contains CT, but the window auto"):
            read_study(path, "auto")

    with_overshoot = make_mri_values()
    with_overshoot[1, 5, 6:10] = -60
    assert read_study(write_nifti(tmp_path / "mr.nii", with_overshoot)).window == "auto"
    with pytest.raises(InputError, match="isn't in Hounsfield units"):
        read_study(tmp_path / "mr.nii", "lung")


def test_read_study_requires_window_for_ct_without_intercept(tmp_path):
    values = np.random.default_rng(0).choice([24, 924, 1070], (8, 24, 24)).astype(np.uint16)
    with pytest.raises(MissingWindowError):
        read_study(write_nifti(tmp_path / "a.nii", values))


def test_case_id_is_that_of_native_display(tmp_path):
    values = make_mri_values()
    dicom_path = write_ct_series(tmp_path / "mr", values, **MR_HEADER | {"WindowWidth": 300})
    eight_bit_path = write_nifti(tmp_path / "a.nii", (values // 4).astype(np.uint8))
    for path in (dicom_path, eight_bit_path):
        default, native, normalized = (
            build_cases([{"image": path}], window=window) for window in (None, "native", "auto")
        )
        assert default[0].id == native[0].id == normalized[0].id
        assert native[0].image_ids != normalized[0].image_ids
        assert adapt_cases(default, None) == native
        assert adapt_cases(default, "auto") == normalized
