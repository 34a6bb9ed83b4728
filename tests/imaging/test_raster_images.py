import subprocess
import sys

import numpy as np
import pytest
import SimpleITK
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

from easylens.errors import InputError
from easylens.imaging import normalize_window, read_study
from easylens.imaging.masks import read_mask
from imaging.scan_files import stack_display_pixels, write_image

PIXELS = np.random.default_rng(0).integers(0, 256, (24, 32), np.uint8)
LESION = np.zeros((24, 32), bool)
LESION[8:16, 16:24] = True


@pytest.fixture
def study(tmp_path):
    return read_study(write_image(tmp_path / "image.png", PIXELS))


@pytest.mark.parametrize("name", ["a.png", "a.tif"])
def test_read_study_treats_8_bit_image_as_windowed(tmp_path, name):
    study = read_study(write_image(tmp_path / name, PIXELS), "lung")
    assert (study.image(0).mode, study.size, study.is_volume, study.position_mm(0, 1, 1)) == (
        "RGB",
        (32, 24),
        False,
        None,
    )
    assert np.array_equal(stack_display_pixels(study)[0], PIXELS)


@pytest.mark.parametrize("name", ["a.png", "a.tif"])
def test_read_study_requires_window_for_16_bit_image(tmp_path, name):
    path = write_image(tmp_path / name, PIXELS.astype(np.uint16) * 16 + 1000)
    assert np.array_equal(stack_display_pixels(read_study(path, "1000:5080"))[0], PIXELS)
    with pytest.raises(InputError, match="needs a window"):
        read_study(path)
    with pytest.raises(InputError, match="isn't in Hounsfield units"):
        read_study(path, "lung")


@pytest.mark.parametrize("name", ["a.png", "a.tif"])
def test_read_study_rejects_16_bit_color(tmp_path, name):
    SimpleITK.WriteImage(SimpleITK.GetImageFromArray(np.ones((4, 4, 3), np.uint16), isVector=True), tmp_path / name)
    with pytest.raises(InputError, match="16-bit channels"):
        read_study(tmp_path / name)


@pytest.mark.parametrize("suffix", ["png", "tif", "jpg"])
def test_exif_orientation_applies_to_image_and_mask(tmp_path, suffix):
    exif = Image.Exif()
    exif[0x0112] = 6
    path = write_image(tmp_path / f"a.{suffix}", LESION * np.uint8(255), exif=exif)
    study = read_study(path)
    assert np.array_equal(stack_display_pixels(study)[0] > 127, np.rot90(LESION, -1))
    assert np.array_equal(read_mask(path, study)[0], np.rot90(LESION, -1))


def test_read_study_error_names_invalid_file(tmp_path, monkeypatch):
    valid_path = write_image(tmp_path / "valid.png", PIXELS)
    (tmp_path / "truncated.png").write_bytes(valid_path.read_bytes()[:200])
    (tmp_path / "text.png").write_text("not an image")
    write_image(tmp_path / "pages.tif", PIXELS, save_all=True, append_images=[Image.fromarray(PIXELS)])
    for name in ("truncated.png", "text.png", "pages.tif", "missing.png"):
        with pytest.raises(InputError, match=name):
            read_study(tmp_path / name)
    monkeypatch.setattr("easylens.imaging.files.MAX_SLICE_PIXELS", 100)
    with pytest.raises(InputError, match="too large: 32x24"):
        read_study(valid_path)


def test_read_raster_image_imports_no_heavy_library(study):
    code = "import sys, easylens_indexer.cases, easylens.imaging as i; i.read_study(sys.argv[1]); print(*sys.modules)"
    loaded_modules = subprocess.check_output([sys.executable, "-c", code, study.path], text=True).split()
    assert not {"torch", "pydicom", "SimpleITK", "nibabel"} & set(loaded_modules)


def test_read_mask_uses_palette_indices(tmp_path, study):
    mask = Image.fromarray(LESION * np.uint8(2))
    mask.putpalette([255, 255, 255, 9, 9, 9, 0, 0, 0])  # a white background and a black lesion
    mask.save(tmp_path / "mask.png")
    assert np.array_equal(read_mask(tmp_path / "mask.png", study)[0], LESION)
    assert read_mask(tmp_path / "mask.png", study, ("1",)) == {}


@pytest.mark.parametrize(
    "pixels",
    [
        LESION,
        LESION.astype(np.uint8),
        LESION * np.uint16(256),
        np.where(LESION[..., None], [0, 0, 1], 0).astype(np.uint8),
        np.where(LESION[..., None], [255, 0, 0, 255], [0, 0, 0, 255]).astype(np.uint8),
        np.where(LESION[..., None], [255, 0, 0, 128], [255, 255, 255, 0]).astype(np.uint8),
        np.where(LESION[..., None], [0, 0, 0, 255], 0).astype(np.uint8),
    ],
    ids=["1-bit", "0 and 1", "16-bit", "color", "opaque", "overlay", "alpha only"],
)
def test_read_mask_selects_only_non_zero_value(tmp_path, study, pixels):
    assert np.array_equal(read_mask(write_image(tmp_path / "mask.png", pixels), study)[0], LESION)


def test_read_mask_thresholds_jpeg(tmp_path, study):
    path = write_image(tmp_path / "mask.jpg", np.where(LESION, 255 - PIXELS % 8, PIXELS % 8))
    assert np.array_equal(read_mask(path, study)[0], LESION)


@pytest.mark.parametrize("name", ["mask.png", "mask.jpeg"])
def test_read_mask_selects_colors(tmp_path, study, name):
    other_region = np.roll(LESION, -16, axis=1)
    path = write_image(
        tmp_path / name, np.dstack([LESION, other_region, LESION & other_region]) * np.uint8(255), subsampling=0
    )
    assert np.array_equal(read_mask(path, study, ("#ff0000",))[0], LESION)
    assert np.array_equal(read_mask(path, study, ("green",))[0], other_region)
    assert np.array_equal(read_mask(path, study, ("ALL",))[0], LESION | other_region)
    with pytest.raises(InputError, match=r"colors #00ff00, #ff0000\. .*mask_label"):
        read_mask(path, study)


def test_read_mask_size_error_names_both_files_and_sizes(tmp_path, study):
    with pytest.raises(InputError, match=r"mask\.png is 24x32.*image\.png is 32x24"):
        read_mask(write_image(tmp_path / "mask.png", LESION.T), study)


def test_medgemma_window_has_one_range_per_channel(tmp_path):
    path = write_image(tmp_path / "a.tif", np.array([[-1024, -135, 20, 215, np.nan]], np.float32))
    expected = [[0, 0, 0], [111, 0, 0], [130, 113, 64], [154, 255, 255], [0, 0, 0]]
    assert np.asarray(read_study(path, "medgemma-1.5").image(0))[0].tolist() == expected


def test_normalize_window_returns_canonical_form():
    assert [normalize_window(text) for text in (" LUNG", "-1000:400.0", "-160.0 : +240")] == [
        "lung",
        "lung",
        "-160:240",
    ]


@pytest.mark.parametrize("text", ["", "bone", "400:-1000", "1:1", "0:inf", "nan:1", "1:2:3"])
def test_normalize_window_rejects_invalid_text(text):
    with pytest.raises(InputError, match="window"):
        normalize_window(text)


@settings(derandomize=True, max_examples=50, deadline=None, database=None)
@given(st.floats(-1e5, 1e5), st.floats(0.01, 1e5))
def test_normalize_window_is_idempotent(low, width):
    window = normalize_window(f"{low}:{low + width}")
    assert normalize_window(window) == window
