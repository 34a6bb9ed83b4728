import nibabel
import numpy as np
import pytest
from pydicom import dcmread
from pydicom.uid import ComputedRadiographyImageStorage

from easylens.errors import InputError
from easylens.imaging import read_study
from easylens.imaging.masks import read_mask
from imaging.scan_files import (
    RAS_AFFINE,
    SHAPE,
    make_contour,
    make_ct_values,
    make_lesion_mask,
    to_dense_mask,
    write_ct_series,
    write_dicom,
    write_image,
    write_nifti,
    write_rtstruct,
    write_segmentation,
)

ORGAN_AND_LESION = np.where(make_lesion_mask(), 2, np.arange(16) > 10).astype(np.uint8)


@pytest.fixture(scope="module")
def study(tmp_path_factory):
    return read_study(write_ct_series(tmp_path_factory.mktemp("scan"), make_ct_values()), "lung")


def make_affine(scale=1.0, shift=(0, 0, 0)):
    """Return the scan's affine with its voxels scaled by `scale`, and its corner moved by `shift` voxels."""
    return RAS_AFFINE @ nibabel.affines.from_matvec(np.eye(3) * scale, np.add(shift, (scale - 1) / 2))


def upsample_mask(values):
    return np.kron(values, np.ones((2, 2, 2), np.uint8))


def test_read_mask_aligns_other_grids_by_position(tmp_path, study):
    coarse = make_lesion_mask()[1::2, ::2, ::2]
    for values, affine, axes, expected in [
        (make_lesion_mask(), RAS_AFFINE, "RAI", make_lesion_mask()),
        (make_lesion_mask()[1:4, 2:6, 3:8], make_affine(shift=(3, 2, 1)), "LPS", make_lesion_mask()),
        (upsample_mask(make_lesion_mask()), make_affine(0.5), "PSR", make_lesion_mask()),
        (coarse, make_affine(2), "RAS", upsample_mask(coarse)),
    ]:
        assert np.array_equal(
            to_dense_mask(read_mask(write_nifti(tmp_path / "m.nii", values, affine, axes), study)), expected
        )


def test_resample_mask_preserves_single_fine_voxel(tmp_path, study):
    fine = np.zeros((18, 36, 48), np.uint8)
    fine[6, 9, 12] = 1
    assert np.argwhere(
        to_dense_mask(read_mask(write_nifti(tmp_path / "m.nii", fine, make_affine(1 / 3)), study))
    ).tolist() == [[2, 3, 4]]


def test_read_mask_rejects_incompatible_masks(tmp_path, study):
    nibabel.save(nibabel.Nifti1Image(make_lesion_mask().T, None), tmp_path / "unoriented.nii")
    for path, expected_message in [
        (write_nifti(tmp_path / "shifted_z.nii", make_lesion_mask()[:5], make_affine(shift=(0, 0, 50))), "outside"),
        (write_nifti(tmp_path / "shifted_x.nii", make_lesion_mask()[:5], make_affine(shift=(20, 0, 0))), "outside"),
        (write_nifti(tmp_path / "fractional.nii", ORGAN_AND_LESION * 0.7), "fractions"),
        (write_image(tmp_path / "flat.png", make_lesion_mask()[1]), "2-D mask"),
        (tmp_path / "unoriented.nii", "mask_align"),
        (study.path / "0.dcm", "binary mask"),
    ]:
        with pytest.raises(InputError, match=expected_message):
            read_mask(path, study)


def test_read_mask_lists_and_selects_labels(tmp_path, study):
    path = write_nifti(tmp_path / "m.nii", ORGAN_AND_LESION.astype(np.float32))
    with pytest.raises(InputError, match=r"labels: 1, 2\. .*mask_label"):
        read_mask(path, study)
    assert np.array_equal(to_dense_mask(read_mask(path, study, ("2",))), make_lesion_mask())
    assert np.array_equal(to_dense_mask(read_mask(path, study, ("all",))), ORGAN_AND_LESION > 0)


def test_read_mask_selects_last_axis_channel_or_aligns_by_voxel(tmp_path):
    scan = write_nifti(tmp_path / "scan.nii", make_ct_values(), axes="RAS")
    study = read_study(scan, "lung")
    channels = np.stack([make_lesion_mask() * 0, make_lesion_mask()])
    channel_last_path = write_nifti(tmp_path / "last.nii.gz", channels)
    assert np.array_equal(to_dense_mask(read_mask(channel_last_path, study, channel=1)), make_lesion_mask())
    for channel in (None, 2):
        with pytest.raises(InputError, match="channels 0 to 1"):
            read_mask(channel_last_path, study, channel=channel)
    channel_first_path = tmp_path / "first.nii.gz"
    nibabel.save(nibabel.Nifti1Image(channels[:, :, ::-1, ::-1].transpose(0, 3, 2, 1), np.eye(4)), channel_first_path)
    with pytest.raises(InputError, match="mask_align"):
        read_mask(channel_first_path, study, channel=1)
    assert np.array_equal(
        to_dense_mask(read_mask(channel_first_path, study, channel=1, by_voxel=True)), make_lesion_mask()
    )


def test_read_mask_reorients_2d_mask_with_dicom_slice(tmp_path):
    write_ct_series(tmp_path, make_ct_values()[:1], ImageOrientationPatient=[-1, 0, 0, 0, -1, 0])
    mask = read_mask(write_image(tmp_path / "m.png", make_lesion_mask()[1]), read_study(tmp_path / "0.dcm", "lung"))
    assert np.array_equal(mask[0], make_lesion_mask()[1, ::-1, ::-1])


@pytest.mark.parametrize("kind", ["BINARY", "FRACTIONAL", "LABELMAP"])
def test_seg_frames_are_aligned_by_position(tmp_path, study, kind):
    path = write_segmentation(tmp_path / "seg.dcm", study.path, make_lesion_mask(), kind=kind)
    seg = dcmread(path)
    assert seg.NumberOfFrames == 2
    assert np.array_equal(to_dense_mask(read_mask(path, study)), make_lesion_mask())
    seg.PixelData = b"".join(reversed([half.tobytes() for half in np.frombuffer(seg.PixelData, "u1").reshape(2, -1)]))
    seg.PerFrameFunctionalGroupsSequence.reverse()
    seg.save_as(path)
    assert np.array_equal(to_dense_mask(read_mask(path, study)), make_lesion_mask())


def test_seg_lists_and_selects_segments(tmp_path, study):
    path = write_segmentation(tmp_path / "seg.dcm", study.path, ORGAN_AND_LESION, ("Liver", "Mass"))
    for labels in ((), ("tumour",), ("3",)):
        with pytest.raises(InputError, match="segments: 1 Liver, 2 Mass"):
            read_mask(path, study, labels)
    for labels in (("mass",), ("2",)):
        assert np.array_equal(to_dense_mask(read_mask(path, study, labels)), make_lesion_mask())


def test_seg_on_radiograph_is_aligned_with_source_image(tmp_path):
    source_directory, other = (tmp_path / name for name in "ab")
    for directory in (source_directory, other):
        attributes = {"Modality": "CR", "SOPClassUID": ComputedRadiographyImageStorage, "FrameOfReferenceUID": None}
        write_dicom(directory / "view.dcm", make_lesion_mask()[3], PatientOrientation=["L", "F"], **attributes)
    path = write_segmentation(tmp_path / "seg.dcm", source_directory, make_lesion_mask()[1])
    assert np.array_equal(read_mask(path, read_study(source_directory))[0], make_lesion_mask()[1])
    with pytest.raises(InputError, match="can't be aligned"):
        read_mask(path, read_study(other))


@pytest.mark.parametrize(
    ("scan_attributes", "expected_message"),
    [
        ({"FrameOfReferenceUID": "1.9"}, "another scan than"),
        ({"SeriesInstanceUID": "1.9"}, "another scan than"),
        ({"depths": range(50, 56)}, "outside"),
        ({"depths": [0, 2, 3, 4, 5, 6]}, "outside"),
    ],
)
def test_seg_of_another_scan_is_rejected(tmp_path, study, scan_attributes, expected_message):
    other = read_study(write_ct_series(tmp_path / "other", make_ct_values(), **scan_attributes), "lung")
    with pytest.raises(InputError, match=expected_message):
        read_mask(write_segmentation(tmp_path / "seg.dcm", study.path, make_lesion_mask()), other)


def test_rtstruct_lists_and_selects_structures_and_preserves_holes(tmp_path, study):
    tumor_contours = [
        make_contour(1, (2, 9), (3, 10)),
        make_contour(1, (4, 6), (5, 7)),
        make_contour(2, (3.3, 3.4), (4.3, 4.4)),
    ]
    path = write_rtstruct(
        tmp_path / "rt.dcm", {"Lung": [make_contour(0, (0, 12), (0, 16))], "GTV": tumor_contours, "Empty": []}
    )
    expected = np.zeros(SHAPE, bool)
    expected[1, 2:9, 3:10] = expected[2, 3, 4] = True
    expected[1, 4:6, 5:7] = False
    assert np.array_equal(to_dense_mask(read_mask(path, study, ("gtv",))), expected)
    with pytest.raises(InputError, match="structures: 1 Lung, 2 GTV"):
        read_mask(path, study)
    with pytest.raises(InputError, match="no closed contour"):
        read_mask(path, study, ("empty",))


@pytest.mark.parametrize(
    ("depth", "frame", "expected_message"), [(40, "1.2.3", "outside"), (1, "1.9", "another scan than")]
)
def test_rtstruct_of_another_scan_is_rejected(tmp_path, study, depth, frame, expected_message):
    with pytest.raises(InputError, match=expected_message):
        read_mask(write_rtstruct(tmp_path / "rt.dcm", {"GTV": [make_contour(depth, (2, 5), (3, 7))]}, frame), study)
