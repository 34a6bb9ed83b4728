import csv
import json
from pathlib import Path

import nibabel
import numpy as np
import pytest
import SimpleITK
from pydicom import dcmread

from easylens.errors import InputError
from easylens.export.exporting import open_destination
from easylens.export.nifti import write_maps
from easylens.imaging import read_study
from easylens.imaging.masks import read_mask
from export.results import LESIONS, VALUES, extract_lesion_masks, make_result, write_scan
from imaging.scan_files import to_dense_mask, write_image, write_nifti

SCANNER_AFFINE = nibabel.affines.from_matvec(np.diag([0.8, 0.8, 2]), (-5, 7, 40))
SHIFTED_AFFINE = nibabel.affines.from_matvec(np.diag([0.8, 0.8, 2]), (7, -13, 70))
SHEARED_AFFINE = nibabel.affines.from_matvec(np.array([[0.8, 0, 0], [0, 0.752, 0], [0, -0.274, 2]]), (-5, 7, 40))


def export_study(path, target, finding_count=2, **options):
    study = read_study(path, "lung")
    return Path(
        open_destination(target).export(
            make_result(study, extract_lesion_masks(study)[:finding_count], **options), str(path)
        )
    )


def read_csv_rows(output_directory):
    return list(csv.DictReader((output_directory / "findings.csv").read_text("utf-8-sig").splitlines()))


@pytest.mark.parametrize("axes", ["LPS", "RAS", "SRA"])
def test_export_aligns_nifti_mask_and_markups_with_volume(tmp_path, axes):
    output_directory = export_study(write_nifti(tmp_path / "ct.nii.gz", VALUES, axes=axes), tmp_path / "out")
    scan, mask = nibabel.load(tmp_path / "ct.nii.gz"), nibabel.load(output_directory / "mask.nii.gz")
    is_second_lesion = np.asarray(scan.dataobj) == -300
    assert np.array_equal(mask.dataobj, (np.asarray(scan.dataobj) == 400) + 2 * is_second_lesion)
    assert np.allclose(mask.affine, scan.affine)
    center = nibabel.affines.apply_affine(scan.affine, np.mean(np.nonzero(is_second_lesion), 1)) * (-1, -1, 1)
    (markup,) = json.loads((output_directory / "findings.mrk.json").read_text())["markups"]
    assert (markup["type"], markup["coordinateSystem"]) == ("Fiducial", "LPS")
    assert markup["controlPoints"][1]["position"] == pytest.approx(center, abs=0.01)
    row = read_csv_rows(output_directory)[1]
    assert [float(row[f"{axis}_mm"]) for axis in ("left", "posterior", "superior")] == pytest.approx(center, abs=0.01)
    assert " ".join(row) == (
        "image status rank name score false_findings side diameter_mm slice instance left_mm posterior_mm superior_mm "
        "x y bank_version note short_axis_mm volume_mm3 mean_intensity intensity_unit"
    )
    assert (row["rank"], row["side"], row["bank_version"]) == ("2", "left", "7")
    voxel_sizes = np.array(scan.header.get_zooms())
    assert float(row["volume_mm3"]) == pytest.approx(6 * voxel_sizes.prod(), abs=0.06)
    assert 0 < float(row["short_axis_mm"]) < float(row["diameter_mm"])
    assert (float(row["mean_intensity"]), row["intensity_unit"]) == (-300, "HU")


@pytest.mark.parametrize(
    ("sform", "sform_code", "qform_code"),
    [
        (SHIFTED_AFFINE, "aligned", "scanner"),
        (SHIFTED_AFFINE, "scanner", "scanner"),
        (SHIFTED_AFFINE, "mni", "unknown"),
        (SHIFTED_AFFINE, "unknown", "scanner"),
        (SHEARED_AFFINE, "aligned", "scanner"),
        (SHEARED_AFFINE, "scanner", "scanner"),
    ],
)
def test_nifti_outputs_overlay_scan_in_itk_and_nibabel(tmp_path, sform, sform_code, qform_code):
    image = nibabel.Nifti1Image(VALUES.T, None)
    image.set_qform(SCANNER_AFFINE, qform_code)
    image.set_sform(sform, sform_code)
    nibabel.save(image, path := tmp_path / "ct.nii")
    mask_path, heat_map_path = export_study(path, tmp_path / "out") / "mask.nii.gz", tmp_path / "heat.nii"
    assert np.allclose(nibabel.load(mask_path).affine, nibabel.load(path).affine, atol=1e-4)
    scan, mask = map(SimpleITK.ReadImage, (path, mask_path))
    for getter in ("GetSize", "GetOrigin", "GetSpacing", "GetDirection"):
        assert getattr(mask, getter)() == pytest.approx(getattr(scan, getter)(), abs=1e-3)

    write_maps(heat_map_path, np.zeros((len(VALUES), 2, 2), np.float32), read_study(path, "lung"))
    heat_map_center, scan_center = (
        volume.TransformContinuousIndexToPhysicalPoint([(size - 1) / 2 for size in volume.GetSize()])
        for volume in (SimpleITK.ReadImage(heat_map_path), scan)
    )
    assert heat_map_center == pytest.approx(scan_center, abs=1e-3)


def test_export_writes_png_mask_for_image(tmp_path):
    path = write_image(tmp_path / "a.png", np.array([0, 255, 99], np.uint8)[LESIONS[1] + LESIONS[5]])
    output_directory = export_study(path, tmp_path / "out")
    assert {file.name for file in output_directory.iterdir()} == {"mask.png", "findings.csv"}
    assert np.array_equal(read_mask(output_directory / "mask.png", read_study(path), ("2",))[0], LESIONS[5] > 0)


@pytest.mark.parametrize("header", [{"StudyInstanceUID": None}, {"SOPClassUID": "1.2.3.4"}])
def test_export_writes_nifti_mask_for_unreferenceable_dicom(tmp_path, header):
    output_directory = export_study(write_scan(tmp_path / "ct", "flipped", **header), tmp_path / "out")
    study = read_study(tmp_path / "ct", "lung")
    assert np.array_equal(
        to_dense_mask(read_mask(output_directory / "mask.nii.gz", study, ("1",))), extract_lesion_masks(study)[0]
    )


def test_export_writes_no_mask_without_findings(tmp_path):
    output_directory = export_study(
        write_nifti(tmp_path / "ct.nii", VALUES), tmp_path / "out", finding_count=0, status="not_flagged"
    )
    assert not list(output_directory.glob("mask*"))
    assert [(row["rank"], row["status"]) for row in read_csv_rows(output_directory)] == [("", "not_flagged")]


def test_export_never_overwrites_other_results(tmp_path):
    first_study, second_study = write_scan(tmp_path / "a" / "ct"), write_scan(tmp_path / "b" / "ct")
    first_directory = export_study(first_study, first_study)
    uid = dcmread(first_directory / "sr.dcm").SOPInstanceUID
    (first_directory / "findings.mrk.json").write_text("edited")
    (first_directory / "sr.dcm").unlink()
    output_directories = [
        export_study(first_study, first_study),
        export_study(second_study, first_study),
        export_study(first_study, first_study, finding_count=1),
    ]
    assert output_directories[0] == first_directory
    assert len(set(output_directories)) == 3
    assert (first_directory / "findings.mrk.json").read_text() == "edited"
    assert [dcmread(output_directory / "sr.dcm").SOPInstanceUID == uid for output_directory in output_directories] == [
        True,
        False,
        False,
    ]
    assert all(path.stat().st_mode & 0o027 == 0 for path in [first_directory, *output_directories[1].iterdir()])


def test_export_escapes_formulas_in_csv(tmp_path):
    output_directory = export_study(write_nifti(tmp_path / '=1+1,"a".nii', VALUES), tmp_path / "out", name="-2-3")
    assert (read_csv_rows(output_directory)[0]["image"], read_csv_rows(output_directory)[0]["name"]) == (
        str(tmp_path / '=1+1,"a".nii'),
        "'-2-3",
    )
    assert output_directory.name.startswith("1-1-a-")


@pytest.mark.parametrize(
    ("target", "cause"),
    [("file", "is a file"), ("file/a", "can't be created"), ("ftp://host", "https://"), ("", "empty")],
)
def test_open_destination_rejects_unusable_target(tmp_path, monkeypatch, target, cause):
    monkeypatch.chdir(tmp_path)
    Path("file").touch()
    with pytest.raises(InputError, match=cause):
        open_destination(target)
