"""Real files from scanners and treatment planning systems."""

import numpy as np
import pytest

from easylens.imaging import read_study
from easylens.imaging.masks import read_mask
from easylens_indexer.cases import read_cases
from imaging.scan_files import REAL_DATA_DIRECTORY, needs_real_files

pytestmark = needs_real_files
LIDC, IBSI = REAL_DATA_DIRECTORY / "formats" / "lidc-0001", REAL_DATA_DIRECTORY / "formats" / "ibsi-lung"


def count_voxels_and_slices(mask):
    return sum(plane.sum() for plane in mask.values()), len(mask)


def test_read_mask_reads_lidc_segmentations():
    study = read_study(LIDC, "lung")
    masks = [read_mask(LIDC / "seg" / f"reader{number}.dcm", study) for number in range(1, 5)]
    assert list(map(count_voxels_and_slices, masks)) == [(5905, 8), (4613, 7), (4955, 8), (5498, 9)]


def test_lidc_consensus_covers_soft_tissue(tmp_path):
    rows = [f"{LIDC / 'ct'},{seg},lung nodule,2" for seg in sorted((LIDC / "seg").iterdir())]
    (tmp_path / "cases.csv").write_text("\n".join(["image,mask,finding,votes", *rows]))
    (case,) = read_cases(tmp_path / "cases.csv", window="lung")
    assert (case.patient, case.lesion_image_count) == ("LIDC-IDRI-0001", 3)
    for image in (image for image in case.slices() if image.masks):
        assert np.median(np.asarray(image.image)[image.masks["lung nodule"]]) > 120  # lung is near 30
        assert image.ignore.any()


def test_ibsi_case_is_identical_as_dicom_and_nifti(tmp_path):
    cases = set()
    for image in (IBSI / "dicom", IBSI / "nifti/image/phantom.nii.gz"):
        study = read_study(image, "lung")
        assert (*study.size, len(study), study.slice_spacing_mm) == pytest.approx((204, 201, 60, 3))
        for mask in (IBSI / "dicom/mask/DCM_RS_00060.dcm", IBSI / "nifti/mask/mask.nii.gz"):
            assert count_voxels_and_slices(read_mask(mask, study)) == (125_256, 26)
            (tmp_path / "cases.csv").write_text(f"image,mask\n{image},{mask}")
            cases |= {
                (case.id, case.labels_hash, case.image_ids)
                for case in read_cases(tmp_path / "cases.csv", window="lung")
            }
    assert len(cases) == 1


def test_read_cases_reads_kvasir():
    cases = read_cases(REAL_DATA_DIRECTORY / "kvasir" / "test.csv")
    assert [case.findings for case in cases] == [("polyp",)] * 100
