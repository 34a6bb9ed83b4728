import shutil
import subprocess
import sys

import numpy as np
import pytest
from pydicom import dcmread
from pydicom.data import get_testdata_file
from pydicom.pixels import apply_modality_lut, convert_color_space
from pydicom.uid import BasicTextSRStorage, DeflatedExplicitVRLittleEndian, ImplicitVRLittleEndian

from easylens.errors import InputError
from easylens.imaging import read_study
from imaging.scan_files import (
    ORIGIN,
    apply_lung_window,
    make_ct_values,
    make_dataset,
    stack_display_pixels,
    write_ct_series,
    write_ct_slice,
    write_dicom,
    write_nifti,
)

VALUES = make_ct_values()
RAMP = np.arange(256, dtype=np.uint16).reshape(16, 16)


def test_read_dicom_inverts_monochrome1_once_after_rescale_and_window(tmp_path):
    voi = {"RescaleSlope": 2, "RescaleIntercept": 100, "WindowCenter": [355.5, 9], "WindowWidth": [511, 9]}
    path = write_dicom(tmp_path / "xray", RAMP, "MONOCHROME1", Modality="DX", PresentationLUTShape="INVERSE", **voi)
    assert np.array_equal(stack_display_pixels(read_study(path, "lung"))[0], 255 - RAMP)
    path = write_ct_slice(tmp_path / "ct", VALUES[0], 0, photometric="MONOCHROME1")
    assert np.array_equal(stack_display_pixels(read_study(path, "lung"))[0], 255 - apply_lung_window(VALUES[0]))


def test_read_dicom_renders_radiograph_by_lut_or_bit_depth(tmp_path):
    lut = make_dataset(LUTDescriptor=[256, 0, 16])
    lut.add_new("LUTData", "OW", (RAMP.ravel()[::-1] * 257).tobytes())
    study = read_study(
        write_dicom(tmp_path / "a", RAMP, Modality="DX", VOILUTSequence=[lut], ImagerPixelSpacing=[0.2, 0.2])
    )
    assert np.array_equal(stack_display_pixels(study)[0], 255 - RAMP)
    assert study.pixel_mm == 0.2
    study = read_study(write_dicom(tmp_path / "b", RAMP * 16, Modality="CR", BitsStored=12))
    assert np.abs(stack_display_pixels(study)[0] - RAMP.astype(int)).max() <= 1
    with pytest.raises(InputError, match="needs a window"):
        read_study(write_dicom(tmp_path / "c", RAMP, Modality="MR"))


def test_read_dicom_rescales_unsigned_pixels_per_slice(tmp_path):
    for index, (slope, intercept) in enumerate([(1, -1024), (2, -1000), (0.5, -2000)] * 2):
        stored = ((VALUES[index] - intercept) / slope).astype(np.uint16)
        write_ct_slice(tmp_path / f"{9 - index}", stored, index, RescaleSlope=slope, RescaleIntercept=intercept)
    assert np.array_equal(stack_display_pixels(read_study(tmp_path, "lung")), apply_lung_window(VALUES))


def test_read_dicom_uses_enhanced_functional_groups(tmp_path):
    order = [3, 0, 5, 1, 4, 2]
    frames = [
        make_dataset(
            PlanePositionSequence=[make_dataset(ImagePositionPatient=[0, 0, 2 * index])],
            PixelValueTransformationSequence=[make_dataset(RescaleSlope=1, RescaleIntercept=-1000 - index)],
        )
        for index in order
    ]
    shared_group = make_dataset(
        PlaneOrientationSequence=[make_dataset(ImageOrientationPatient=[1, 0, 0, 0, 1, 0])],
        PixelMeasuresSequence=[make_dataset(PixelSpacing=[1, 1])],
    )
    stored = np.stack([VALUES[index] + 1000 + index for index in order]).astype(np.uint16)
    groups = {"PerFrameFunctionalGroupsSequence": frames, "SharedFunctionalGroupsSequence": [shared_group]}
    study = read_study(write_dicom(tmp_path / "a.dcm", stored, **groups), "lung")
    assert np.array_equal(stack_display_pixels(study), apply_lung_window(VALUES))
    assert study.slice_spacing_mm == 2


def test_read_dicom_sorts_and_spaces_slices_by_position(tmp_path):
    depths = [0, 2, 4, 8, 10, 12]
    for name, index in enumerate([4, 1, 5, 0, 3, 2]):
        write_ct_slice(tmp_path / f"{name}.dcm", VALUES[index], depths[index], InstanceNumber=name, SliceThickness=7)
    shutil.copy(tmp_path / "0.dcm", tmp_path / "0 copy.dcm")
    study = read_study(tmp_path, "lung")
    assert np.array_equal(stack_display_pixels(study), apply_lung_window(VALUES))
    assert study.slice_spacing_mm == 2
    assert study.position_mm(2.5, 0.5, 2.5) == pytest.approx(ORIGIN + np.array([0, 1, 6]))
    assert study.patient == "secret-id"
    assert "secret" not in repr(study)


def test_read_dicom_reorients_prone_scan_like_nifti(tmp_path):
    for index, pixels in enumerate(VALUES[:, ::-1, ::-1]):
        corner = list(ORIGIN + np.array([15 * 0.75, 11 * 0.5, index]))
        prone_attributes = {"ImagePositionPatient": corner, "ImageOrientationPatient": [-1, 0, 0, 0, -1, 0]}
        write_ct_slice(tmp_path / f"{index}.dcm", pixels, index, **prone_attributes)
    study, nifti_study = (
        read_study(tmp_path, "lung"),
        read_study(write_nifti(tmp_path / "a.nii", VALUES, axes="RAS"), "lung"),
    )
    assert np.array_equal(stack_display_pixels(study), stack_display_pixels(nifti_study))
    assert study.position_mm(1, 2, 3) == pytest.approx(nifti_study.position_mm(1, 2, 3))
    assert read_study(tmp_path / "2.dcm", "lung").image(0) == study.image(2)


def test_select_series_skips_non_image_files_and_selects_by_number(tmp_path):
    write_ct_series(tmp_path / "a", VALUES, SeriesNumber=4)
    write_dicom(tmp_path / "report", Modality="SR", SOPClassUID=BasicTextSRStorage, SeriesInstanceUID="1.5")
    write_dicom(tmp_path / "dose", RAMP, Modality="RTDOSE", SeriesInstanceUID="1.6")
    write_dicom(tmp_path / "screenshot", RAMP, SeriesInstanceUID="1.7", SeriesNumber=999)
    write_ct_slice(tmp_path / "scout", RAMP, 0, ImageType=["ORIGINAL", "PRIMARY", "LOCALIZER"], SeriesNumber=4)
    (tmp_path / "notes.txt").write_text("notes")
    (tmp_path / "._0.dcm").write_text("resource fork")
    assert len(read_study(tmp_path, "lung")) == 6
    write_ct_series(tmp_path / "b", VALUES[:3], SeriesNumber=7, SeriesInstanceUID="1.8")
    for series_number in (None, "5"):
        with pytest.raises(InputError, match=r"4 \(CT, 16x12x6\); 7 \(CT, 16x12x3\).*--series") as error:
            read_study(tmp_path, "lung", series=series_number)
        assert "secret" not in str(error.value).lower()
    assert len(read_study(tmp_path, "lung", series="7")) == 3


def test_select_series_assigns_ordinals_without_series_numbers(tmp_path):
    write_ct_series(tmp_path / "a", VALUES)
    write_ct_series(tmp_path / "b", VALUES[:3], SeriesInstanceUID="1.8")
    assert [len(read_study(tmp_path, "lung", series=number)) for number in "12"] == [6, 3]


def test_read_dicom_does_not_log_malformed_identifiers(tmp_path, caplog, recwarn):
    path = write_ct_slice(tmp_path / "a.dcm", VALUES[0], 0, SeriesInstanceUID="1.2.345678")
    path.write_bytes(path.read_bytes().replace(b"1.2.345678", b"1.2.secret"))
    read_study(path, "lung")
    assert "secret" not in caplog.text + "".join(str(warning.message) for warning in recwarn)


def test_read_dicom_decodes_compressed_files_without_optional_plugins(tmp_path):
    import gdcm

    paths = []
    for syntax in ("JPEGLosslessProcess14_1", "JPEG2000Lossless", "JPEGLSLossless", "RLELossless"):
        paths.append(str(write_ct_slice(tmp_path / f"{syntax}.dcm", make_ct_values((64, 64)), 0)))
        reader, transcoder, writer = gdcm.ImageReader(), gdcm.ImageChangeTransferSyntax(), gdcm.ImageWriter()
        reader.SetFileName(paths[-1])
        assert reader.Read()
        transcoder.SetTransferSyntax(gdcm.TransferSyntax(getattr(gdcm.TransferSyntax, syntax)))
        transcoder.SetInput(reader.GetImage())
        assert transcoder.Change()
        writer.SetFileName(paths[-1])
        writer.SetFile(reader.GetFile())
        writer.SetImage(transcoder.GetOutput())
        assert writer.Write()
        assert dcmread(paths[-1]).file_meta.TransferSyntaxUID.is_compressed
    code = (
        "import sys; sys.modules.update(pylibjpeg=None, jpeg_ls=None); from easylens.imaging import read_study\n"
        "for path in sys.argv[1:]: read_study(path, 'lung').image(0).save(path + '.png')"
    )
    subprocess.run([sys.executable, "-c", code, *paths], check=True)
    for path in paths:
        assert np.array_equal(
            stack_display_pixels(read_study(f"{path}.png"))[0], apply_lung_window(make_ct_values((64, 64)))
        )


def test_read_dicom_corrects_jpeg_2000_sign_mismatch():
    path = get_testdata_file("J2K_pixelrep_mismatch.dcm", download=False)
    dataset = dcmread(path)
    assert np.array_equal(
        stack_display_pixels(read_study(path, "lung"))[0],
        apply_lung_window(apply_modality_lut(dataset.pixel_array, dataset)),
    )


def test_read_dicom_supports_deflated_and_headerless_files(tmp_path):
    frames = np.stack([RAMP, RAMP.T]).astype(np.uint8)
    dataset = dcmread(write_dicom(tmp_path / "a.dcm", frames, Modality="US"))
    dataset.file_meta.TransferSyntaxUID = DeflatedExplicitVRLittleEndian
    dataset.save_as(tmp_path / "a.dcm")
    dataset.file_meta.TransferSyntaxUID = ImplicitVRLittleEndian
    del dataset.file_meta
    dataset.preamble = None
    dataset.save_as(tmp_path / "b.dcm", implicit_vr=True)
    for name in ("a.dcm", "b.dcm"):
        assert np.array_equal(stack_display_pixels(read_study(tmp_path / name)), frames)


def test_read_dicom_converts_ybr_once(tmp_path):
    colors = np.random.default_rng(0).integers(0, 256, (8, 8, 3), np.uint8)
    path = write_dicom(tmp_path / "a.dcm", convert_color_space(colors, "RGB", "YBR_FULL"), "YBR_FULL", Modality="ES")
    assert np.abs(np.asarray(read_study(path).image(0), int) - colors).max() <= 2


def test_read_dicom_requires_window_and_hounsfield_units_for_ct(tmp_path):
    with pytest.raises(InputError, match="--window"):
        read_study(write_ct_series(tmp_path / "a", VALUES))
    unscaled_series = write_ct_series(
        tmp_path / "b", (VALUES + 1024).astype(np.uint16), RescaleSlope=None, RescaleIntercept=None
    )
    for directory in (unscaled_series, write_ct_series(tmp_path / "c", VALUES, RescaleType="MGML")):
        with pytest.raises(InputError, match="isn't in Hounsfield units"):
            read_study(directory, "lung")


@pytest.mark.parametrize("truncation_offset", [0, 140, 400, -50])
def test_read_dicom_rejects_truncated_slice(tmp_path, truncation_offset):
    path = write_ct_series(tmp_path, VALUES) / "3.dcm"
    path.write_bytes(path.read_bytes()[:truncation_offset])
    with pytest.raises(InputError, match=r"3\.dcm"):
        read_study(tmp_path, "lung")


def test_read_dicom_rejects_slices_that_form_no_volume(tmp_path):
    with pytest.raises(InputError, match="no DICOM scan"):
        read_study(tmp_path)
    with pytest.raises(InputError, match="several slices at one position"):
        read_study(write_ct_series(tmp_path / "phases", VALUES, [0, 0, 1, 1, 2, 2]), "lung")
    with pytest.raises(InputError, match="no positions"):
        read_study(write_ct_series(tmp_path / "views", VALUES, Modality="DX", ImagePositionPatient=None))
    write_ct_slice(write_ct_series(tmp_path / "mixed", VALUES) / "9.dcm", VALUES[0], 9, PixelSpacing=[1, 1])
    with pytest.raises(InputError, match="differ in size or orientation"):
        read_study(tmp_path / "mixed", "lung")


@pytest.mark.parametrize(
    ("attributes", "expected_mm"),
    [
        ({"EstimatedRadiographicMagnificationFactor": 2}, 0.1),
        ({"EstimatedRadiographicMagnificationFactor": 2, "PixelSpacing": [0.2, 0.2]}, 0.1),
        ({"DistanceSourceToDetector": 1000, "DistanceSourceToPatient": 800}, 0.16),
        ({"EstimatedRadiographicMagnificationFactor": 2, "PixelSpacing": [0.15, 0.15]}, 0.15),
        ({"EstimatedRadiographicMagnificationFactor": 0, "DistanceSourceToDetector": 1000}, 0.2),
    ],
    ids=["factor", "uncalibrated pixel spacing", "distances", "calibrated pixel spacing", "unknown"],
)
def test_read_dicom_corrects_spacing_for_magnification(tmp_path, attributes, expected_mm):
    path = write_dicom(tmp_path / "a", RAMP, Modality="MG", ImagerPixelSpacing=[0.2, 0.2], **attributes)
    assert read_study(path).pixel_mm == pytest.approx(expected_mm)
