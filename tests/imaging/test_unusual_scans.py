"""Scans with the quirks of archives, anonymizers and converters."""

import shutil
import zipfile

import nibabel
import numpy as np
import pytest
import SimpleITK
from pydicom import dcmread
from pydicom.encaps import encapsulate
from pydicom.fileset import FileSet
from pydicom.uid import HTJ2KLossless

from easylens.errors import InputError
from easylens.imaging import read_study
from imaging.scan_files import (
    ORIGIN,
    RAS_AFFINE,
    apply_lung_window,
    make_ct_values,
    make_dataset,
    stack_display_pixels,
    write_ct_series,
    write_ct_slice,
    write_dicom,
    write_image,
    write_nifti,
)

VALUES = make_ct_values()
RAMP = np.arange(256, dtype=np.uint16).reshape(16, 16)
CORONAL = {"ImageOrientationPatient": [1, 0, 0, 0, 0, -1]}


@pytest.mark.parametrize(
    ("written_name", "read_name"),
    [("a.mhd", "a.mhd"), ("a.mha", "a.mha"), ("a.img", "a.hdr"), ("a.img.gz", "a.img.gz")],
)
def test_read_volume_supports_metaimage_and_nifti_pairs(tmp_path, written_name, read_name):
    SimpleITK.WriteImage(
        SimpleITK.ReadImage(write_nifti(tmp_path / "a.nii", VALUES, axes="RAI")), tmp_path / written_name
    )
    study = read_study(tmp_path / read_name, "lung")
    assert np.array_equal(stack_display_pixels(study), apply_lung_window(VALUES))
    assert study.position_mm(0, 0.5, 0.5) == pytest.approx(ORIGIN)


def test_read_volume_rejects_analyze_and_truncated_raw_file(tmp_path):
    nibabel.save(nibabel.AnalyzeImage(VALUES.T, RAS_AFFINE), tmp_path / "a.img")
    with pytest.raises(InputError, match="no orientation"):
        read_study(tmp_path / "a.hdr", "lung")
    SimpleITK.WriteImage(SimpleITK.GetImageFromArray(VALUES), tmp_path / "b.mhd")
    (tmp_path / "b.raw").write_bytes(VALUES.tobytes()[:-100])
    with pytest.raises(InputError, match=r"b\.mhd can't be read"):
        read_study(tmp_path / "b.mhd", "lung")


def test_read_volume_scales_unit_sform_by_voxel_size(tmp_path):
    header = nibabel.load(write_nifti(tmp_path / "a.nii", VALUES, np.diag([-0.7, -0.7, 3, 1]))).header
    header.set_sform(np.diag([-1, -1, 1, 1]), 1)
    nibabel.save(nibabel.Nifti1Image(VALUES.T, None, header), tmp_path / "b.nii")
    assert read_study(tmp_path / "b.nii", "lung").position_mm(2, 1.5, 0.5) == pytest.approx((0.7, 0, 6))


def test_read_dicom_reads_zip_like_directory(tmp_path, monkeypatch):
    write_ct_series(tmp_path / "study/a", VALUES, SeriesNumber=1)
    write_ct_series(tmp_path / "study/b", VALUES[:2], SeriesNumber=2, SeriesInstanceUID="1.9")
    (tmp_path / "study/LICENSE").write_text("CC BY")
    archive = shutil.make_archive(tmp_path / "study", "zip", tmp_path / "study")
    assert np.array_equal(stack_display_pixels(read_study(archive, "lung", series="1")), apply_lung_window(VALUES))
    with zipfile.ZipFile(archive, "a") as zip_file:
        zip_file.writestr("a/7.dcm", b"")
    with pytest.raises(InputError, match=r"study\.zip/a/7\.dcm is empty"):
        read_study(archive, "lung", series="1")
    monkeypatch.setattr("easylens.imaging.dicom.directories.MAX_ZIP_BYTES", 1000)
    with pytest.raises(InputError, match="Extract it"):
        read_study(archive, "lung")


def test_read_dicom_reads_directory_of_dicomdir(tmp_path):
    file_set, required_attributes = (
        FileSet(),
        {"StudyID": "1", "StudyDate": "20200101", "StudyTime": "12", "SeriesNumber": 1},
    )
    for file in write_ct_series(tmp_path / "loose", VALUES, InstanceNumber=1, **required_attributes).iterdir():
        file_set.add(file)
    file_set.write(tmp_path / "disc")
    assert np.array_equal(
        stack_display_pixels(read_study(tmp_path / "disc/DICOMDIR", "lung")), apply_lung_window(VALUES)
    )


def test_read_dicom_decodes_high_throughput_jpeg_2000(tmp_path):
    values = np.arange(16, dtype=np.uint16).reshape(4, 4) * 90
    stream = bytes.fromhex(  # those values, encoded losslessly by OpenJPH
        "ff4fff5100294000000000040000000400000000000000000000000400000004000000000000000000010f0101ff5000080002000000"
        "0aff52000c00020001000504044001ff5c00132088909090909090909090909090888888ff64001700014f70656e4a50482056657220"
        "302e33332e302eff90000a00000000003f0001ff93c0002609fc05077400000000c00012c0001300940187740052fe02877400c00026"
        "80004e32d901027400ce3afb00835400ffd9"
    )
    dataset = dcmread(write_ct_slice(tmp_path / "a.dcm", values, 0, RescaleIntercept=-1000))
    dataset.PixelData, dataset.file_meta.TransferSyntaxUID = encapsulate([stream]), HTJ2KLossless
    dataset.save_as(tmp_path / "a.dcm")
    assert np.array_equal(
        stack_display_pixels(read_study(tmp_path / "a.dcm", "lung"))[0], apply_lung_window(values - 1000.0)
    )


def test_select_series_removes_duplicates_and_reference_images(tmp_path):
    write_ct_series(tmp_path, VALUES)
    write_ct_slice(tmp_path / "again.dcm", (VALUES[2] + 1000).astype(np.uint16), 2, RescaleIntercept=-1000)
    write_ct_slice(tmp_path / "00.dcm", VALUES[:, 5].copy(), 5, **CORONAL)
    assert np.array_equal(stack_display_pixels(read_study(tmp_path, "lung")), apply_lung_window(VALUES))


def test_read_dicom_rejects_empty_slice_without_suffix(tmp_path):
    for index, pixels in enumerate(VALUES):
        write_ct_slice(tmp_path / f"IM{index}", pixels, index)
    (tmp_path / "LOCKFILE").touch()
    assert len(read_study(tmp_path, "lung")) == 6
    (tmp_path / "IM6").touch()
    with pytest.raises(InputError, match="IM6 is empty"):
        read_study(tmp_path, "lung")


@pytest.mark.parametrize(("shift", "acquisition_numbers"), [(0.5, (1, 2)), (0.3, (None, None))])
def test_sort_frames_rejects_interleaved_acquisitions(tmp_path, shift, acquisition_numbers):
    write_ct_series(tmp_path / "a", VALUES, AcquisitionNumber=acquisition_numbers[0])
    write_ct_series(tmp_path / "b", VALUES + 60, np.arange(6) + shift, AcquisitionNumber=acquisition_numbers[1])
    with pytest.raises(InputError, match="several acquisitions"):
        read_study(tmp_path, "lung")


def test_sort_frames_accepts_interleaved_mr_and_consecutive_acquisitions(tmp_path):
    for index, pixels in enumerate(VALUES):
        write_ct_slice(tmp_path / f"mr/{index}.dcm", pixels, index, Modality="MR", AcquisitionNumber=index % 2)
        write_ct_slice(tmp_path / f"ct/{index}.dcm", pixels, index, AcquisitionNumber=index // 2)
    assert [len(read_study(tmp_path / name, "-900:300")) for name in ("mr", "ct")] == [6, 6]


def test_select_series_rejects_mixed_patients_without_naming_them(tmp_path):
    write_ct_slice(write_ct_series(tmp_path, VALUES) / "9.dcm", VALUES[0], 6, PatientID="secret-too")
    with pytest.raises(InputError, match="2 different patient ids") as error:
        read_study(tmp_path, "lung")
    assert "secret" not in str(error.value)


@pytest.mark.parametrize(
    ("stored_id", "character_set", "expected_id"),
    [("Müller  7", "ISO_IR 192", "Müller  7"), ("Иванов", "ISO_IR 144", "Иванов"), ("ANONYMIZED", None, None)],
)
def test_read_dicom_preserves_patient_id(tmp_path, stored_id, character_set, expected_id):
    path = write_ct_slice(tmp_path / "a.dcm", VALUES[0], 0, PatientID=stored_id, SpecificCharacterSet=character_set)
    assert read_study(path, "lung").patient == expected_id


def test_read_study_logs_gaps_and_non_square_pixels(tmp_path, caplog):
    study = read_study(write_ct_series(tmp_path / "a", VALUES, [0, 2, 4, 44, 46, 48]), "lung")
    assert (study.gaps, study.spacing_mm, study.extent_mm) == ([(2, 40)], (0.5, 0.75), (50, 6, 12))
    assert "gap of 40 mm after slice 2" in caplog.text
    assert "0.75 mm wide and 0.5 mm tall" in caplog.text
    assert read_study(write_ct_series(tmp_path / "b", VALUES, PixelSpacing=[1, 1]), "lung").notes == []


def test_reorient_preserves_plane_of_thin_slab(tmp_path):
    values = make_ct_values((5, 16, 16))
    for index, pixels in enumerate(values):
        write_ct_slice(
            tmp_path / f"{index}.dcm", pixels, 0, ImagePositionPatient=[0, index, 0], PixelSpacing=[1, 1], **CORONAL
        )
    assert np.array_equal(stack_display_pixels(read_study(tmp_path, "lung")), apply_lung_window(values))


@pytest.mark.parametrize("step", [2, -2])
def test_read_dicom_positions_spect_by_detector(tmp_path, step):
    frames = np.stack([RAMP, RAMP.T, RAMP[::-1]])
    detector = make_dataset(ImagePositionPatient=[0, 0, -step], ImageOrientationPatient=[1, 0, 0, 0, 1, 0])
    header = {"ImageType": ["ORIGINAL", "PRIMARY", "RECON TOMO"], "DetectorInformationSequence": [detector]}
    path = write_dicom(tmp_path / "a", frames, Modality="NM", PixelSpacing=[1, 1], SpacingBetweenSlices=step, **header)
    study = read_study(path, "0:255")
    assert np.array_equal(stack_display_pixels(study), frames[:: np.sign(step)])
    assert study.position_mm(0, 0.5, 0.5) == (0, 0, -2)


def test_read_dicom_accepts_decimal_commas(tmp_path):
    path = write_ct_slice(tmp_path / "a.dcm", VALUES[0] * np.int16(4), 0, RescaleSlope="0.25")
    path.write_bytes(path.read_bytes().replace(b"0.25", b"0,25").replace(b"0.5\\0.75", b"0,5\\0,75"))
    study = read_study(path, "lung")
    assert np.array_equal(stack_display_pixels(study)[0], apply_lung_window(VALUES[0]))
    assert study.spacing_mm == (0.5, 0.75)


@pytest.mark.parametrize("modality", ["MR", "PT", "DX"])
def test_requested_window_overrides_header_window(tmp_path, modality):
    path = write_dicom(
        tmp_path / "a",
        RAMP * 8,
        Modality=modality,
        RescaleSlope=0.5,
        RescaleIntercept=0,
        WindowCenter=50,
        WindowWidth=100,
    )
    study = read_study(path, "0:1020")
    assert np.array_equal(stack_display_pixels(study)[0], RAMP)
    assert (study.get_values(0, 0, 3), study.display_range) == (12, (0, 1020))
    assert (stack_display_pixels(read_study(path))[0][RAMP > 25] == 255).all()


def test_read_study_rejects_window_that_saturates_every_pixel(tmp_path):
    offset = write_image(tmp_path / "a.png", np.where(RAMP > 9, RAMP + 32768, 0).astype(np.uint16))
    normalized = write_nifti(tmp_path / "b.nii", abs(VALUES) / 1000)
    for path in (offset, normalized, write_ct_series(tmp_path / "ct", VALUES)):
        with pytest.raises(InputError, match="500:4095 saturates every pixel"):
            read_study(path, "500:4095")
    with pytest.raises(InputError, match="isn't in Hounsfield units"):
        read_study(write_dicom(tmp_path / "mr", RAMP, Modality="MR", WindowCenter=50, WindowWidth=100), "lung")
    assert not stack_display_pixels(read_study(write_image(tmp_path / "blank.png", RAMP * 0), "500:4095")).any()


def test_read_dicom_infers_lut_bit_depth_from_entries(tmp_path):
    lut = make_dataset(LUTDescriptor=[256, 0, 16])
    lut.add_new("LUTData", "OW", np.rint(RAMP.ravel() / 255 * 1023).astype("<u2").tobytes())
    assert np.array_equal(
        stack_display_pixels(read_study(write_dicom(tmp_path / "a", RAMP, Modality="DX", VOILUTSequence=[lut])))[0],
        RAMP,
    )


def test_read_study_inverts_16_bit_white_is_zero_tiff(tmp_path):
    path = write_image(tmp_path / "a.tif", RAMP, tiffinfo={262: 0})
    assert np.array_equal(stack_display_pixels(read_study(path, "0:255"))[0], 255 - RAMP)


def test_read_study_rejects_intercept_applied_twice(tmp_path):
    for path in (
        write_ct_series(tmp_path / "ct", VALUES, RescaleIntercept=-1024),
        write_nifti(tmp_path / "a.nii", VALUES - 1024),
    ):
        with pytest.raises(InputError, match="applied twice"):
            read_study(path, "lung")
    assert len(read_study(write_nifti(tmp_path / "padded.nii", np.where(VALUES < 0, -2048, VALUES)), "lung")) == 6


@pytest.mark.parametrize(
    ("padding", "expected_pixel"), [(65000, 0), (1000, apply_lung_window(0))], ids=["white", "a value of tissue"]
)
def test_read_dicom_replaces_only_bright_padding(tmp_path, padding, expected_pixel):
    stored = (VALUES[0] + 1000).astype(np.uint16)
    stored[0] = padding
    dataset = dcmread(write_ct_slice(tmp_path / "a.dcm", stored, 0, RescaleIntercept=-1000))
    dataset.add_new("PixelPaddingValue", "US", padding)
    dataset.save_as(tmp_path / "a.dcm")
    pixels = stack_display_pixels(read_study(tmp_path / "a.dcm", "lung"))[0]
    assert (pixels[0] == expected_pixel).all()
    assert np.array_equal(pixels[1:], apply_lung_window(VALUES[0, 1:]))


def test_read_study_explains_ct_window_on_mri(tmp_path):
    advice = r"values range from 0 to 255.*MRI and other modalities need a bank of their own.*If the scan is CT"
    with pytest.raises(InputError, match=f"CT window lung needs: its {advice}"):
        read_study(write_nifti(tmp_path / "t1.nii", np.stack([RAMP] * 3)), "lung")
    with pytest.raises(InputError, match=f"its modality is MR, and its {advice}"):
        read_study(write_dicom(tmp_path / "t1.dcm", RAMP, Modality="MR"), "lung")
