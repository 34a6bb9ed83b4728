"""Files whose size or header would waste memory or give a meaningless result."""

import tracemalloc
import zipfile

import numpy as np
import pytest

from easylens.errors import InputError
from easylens.imaging import read_study
from easylens.imaging.dicom import directories
from imaging.scan_files import make_ct_values, write_ct_series, write_dicom, write_nifti

RAMP = np.arange(1000, 1256, dtype=np.uint16).reshape(16, 16)


@pytest.mark.parametrize("spacing_mm", [(9, 9, 2), (0.001, 0.001, 2), (1, 1, 1000)])
def test_read_study_rejects_impossible_spacing(tmp_path, spacing_mm):
    path = write_nifti(tmp_path / "a.nii", make_ct_values((4, 256, 256)), np.diag([*spacing_mm, 1]))
    with pytest.raises(InputError, match=r"a\.nii measures .* Correct the pixel spacing"):
        read_study(path, "lung")


def test_read_study_accepts_whole_body(tmp_path):
    path = write_nifti(tmp_path / "a.nii", make_ct_values((40, 20, 20)), np.diag([40, 40, 50, 1]))
    assert read_study(path, "lung").extent_mm == pytest.approx((2000, 800, 800))


@pytest.mark.parametrize("has_header", [False, True])
def test_read_study_rejects_oversized_zip_member_without_reading_it(tmp_path, monkeypatch, has_header):
    monkeypatch.setattr(directories, "_MAX_HEADER_BYTES", 100_000)
    content = write_dicom(tmp_path / "a.dcm", RAMP).read_bytes() if has_header else b""
    with zipfile.ZipFile(tmp_path / "a.zip", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("big.dcm", content + bytes(20_000_000))
    tracemalloc.start()
    with pytest.raises(InputError, match=r"big\.dcm has 20,00\d,\d+ bytes"):
        read_study(tmp_path / "a.zip", "lung")
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak_bytes < 5_000_000


def test_read_study_accepts_large_zip_member_that_header_accounts_for(tmp_path, monkeypatch):
    monkeypatch.setattr(directories, "_MAX_HEADER_BYTES", 5000)
    values = make_ct_values((2, 128, 128))
    with zipfile.ZipFile(tmp_path / "a.zip", "w") as archive:
        for path in write_ct_series(tmp_path / "ct", values).iterdir():
            archive.write(path, path.name)
    assert np.array_equal(read_study(tmp_path / "a.zip", "lung").get_values(), values)


@pytest.mark.parametrize("center", [100, 4000])
def test_read_study_rejects_header_window_that_saturates_every_pixel(tmp_path, center):
    path = write_dicom(tmp_path / "a.dcm", RAMP, Modality="DX", WindowCenter=center, WindowWidth=100)
    with pytest.raises(InputError, match=r"header of .*a\.dcm saturates every pixel.* 1000 to 1255"):
        read_study(path)
    assert read_study(path, "1000:1255").get_grayscale(0).max() == 255
