"""Masks with the quirks of drawing tools and converters: each is aligned correctly, or rejected with its cause."""

import nibabel
import numpy as np
import pytest
import SimpleITK
from PIL import Image
from pydicom import dcmread
from scipy import ndimage

from easylens.errors import InputError
from easylens.imaging import read_study
from easylens.imaging.masks import read_mask
from imaging.scan_files import (
    ORIGIN,
    RAS_AFFINE,
    SHAPE,
    SPACING,
    make_contour,
    make_ct_values,
    make_dataset,
    make_lesion_mask,
    to_dense_mask,
    write_ct_series,
    write_dicom,
    write_image,
    write_nifti,
    write_rtstruct,
    write_segmentation,
)

PIXELS = np.random.default_rng(0).integers(0, 256, (48, 64), np.uint8)
ROWS, COLUMNS = np.indices(PIXELS.shape)
LESION = np.hypot(ROWS - 14, COLUMNS - 41) < 9
ORGAN = (ROWS > 28) & (COLUMNS > 8) & (COLUMNS < 40)


def make_label_image(lesion, organ=0, background=0):
    return np.select([LESION, ORGAN], [lesion, organ or background], background).astype(np.uint8)


@pytest.fixture
def image_study(tmp_path):
    return read_study(write_image(tmp_path / "photo.png", PIXELS))


@pytest.fixture
def ct_study(tmp_path):
    return read_study(write_ct_series(tmp_path / "scan", make_ct_values()), "lung")


@pytest.mark.parametrize("value", [40, 76, 150, 255])
@pytest.mark.parametrize("resaved", [False, True])
def test_read_mask_thresholds_jpeg_at_half_peak(tmp_path, image_study, value, resaved):
    path = write_image(tmp_path / "m.jpg", make_label_image(value), quality=90)
    if resaved:
        with Image.open(path) as image:
            path = write_image(tmp_path / "m.png", np.asarray(image))
    assert (read_mask(path, image_study)[0] ^ LESION).sum() <= 0.03 * LESION.sum()


@pytest.mark.parametrize(("name", "peak"), [("m.png", np.uint8(255)), ("m.tif", np.float32(1))])
def test_read_mask_excludes_blur_of_resized_mask(tmp_path, image_study, name, peak):
    blurred = (ndimage.gaussian_filter(LESION * 1.0, 1.2) * peak).astype(peak.dtype)
    assert (read_mask(write_image(tmp_path / name, blurred), image_study)[0] ^ LESION).sum() <= 0.03 * LESION.sum()


@pytest.mark.parametrize(
    ("pixels", "expected_message", "label"),
    [
        (make_label_image(1, 255), "values 1, 255", "1"),
        (make_label_image(2, 1), "values 1, 2", "2.0"),
        (np.where(ORGAN, COLUMNS // 3, make_label_image(255)).astype(np.uint8), "values 3, 4", "255"),
        (make_label_image(0, background=255), "background isn't zero", "0"),
        (np.where(LESION[..., None], [250, 230, 30], [70, 0, 90]).astype(np.uint8), "#46005a, #fae61e", "#FAE61E"),
    ],
    ids=["void", "organ", "many labels", "black on white", "color map"],
)
def test_read_mask_requires_label_for_multi_valued_image(tmp_path, image_study, pixels, expected_message, label):
    path = write_image(tmp_path / "m.png", pixels)
    with pytest.raises(InputError, match=expected_message):
        read_mask(path, image_study)
    assert np.array_equal(read_mask(path, image_study, [label])[0], LESION)


@pytest.mark.parametrize(
    ("name", "pixels"),
    [("m.png", PIXELS), ("m.jpg", PIXELS), ("m.jpg", make_label_image(255, 100)), ("m.jpg", make_label_image(3))],
    ids=["noise", "JPEG noise", "two levels", "low peak"],
)
def test_read_mask_rejects_image_that_is_not_a_mask(tmp_path, image_study, name, pixels):
    with pytest.raises(InputError, match=f"{name}.*values"):
        read_mask(write_image(tmp_path / name, pixels), image_study)


def test_read_mask_supports_gif_dicom_and_reversed_palette(tmp_path, image_study):
    reversed_palette = Image.fromarray(make_label_image(0, background=1))
    reversed_palette.putpalette([255, 0, 0, 0, 0, 0])
    reversed_palette.save(tmp_path / "m.png")
    for path in (
        tmp_path / "m.png",
        write_image(tmp_path / "m.gif", LESION),
        write_dicom(tmp_path / "m.dcm", make_label_image(1), Modality="OT"),
    ):
        assert np.array_equal(read_mask(path, image_study)[0], LESION), path


def test_read_mask_aligns_one_slice_volume_with_image_by_voxel(tmp_path, image_study):
    path = write_nifti(tmp_path / "m.nii", make_label_image(1)[None])
    with pytest.raises(InputError, match="mask_align"):
        read_mask(path, image_study)
    assert np.array_equal(read_mask(path, image_study, by_voxel=True)[0], LESION)


def test_read_mask_applies_image_exif_orientation_unless_ambiguous(tmp_path):
    def read_with_orientation(orientation):
        exif = Image.Exif()
        exif[0x0112] = orientation
        return read_study(write_image(tmp_path / "a.jpg", PIXELS, exif=exif))

    path = write_image(tmp_path / "m.png", LESION)
    assert np.array_equal(read_mask(path, read_with_orientation(8))[0], np.rot90(LESION))
    with pytest.raises(InputError, match=r"EXIF.*mask_align"):
        read_mask(path, read_with_orientation(3))
    assert np.array_equal(read_mask(path, read_with_orientation(3), by_voxel=True)[0], np.rot90(LESION, 2))
    assert np.array_equal(read_mask(path, read_with_orientation(3), by_voxel=False)[0], LESION)


@pytest.mark.parametrize(
    ("depths", "header_transform"),
    [
        (None, nibabel.affines.from_matvec(np.eye(3), [2, 0, 0])),
        (None, np.diag([1.2, 1.2, 1, 1])),
        (None, np.array([[1, 0, 0, 0], [0, 1, 0.3, 0], [0, 0, 1, 0], [0, 0, 0, 1]])),
        ([0, 0.5, 1, 1.5, 3, 5], np.eye(4)),
    ],
    ids=["origin", "spacing", "shear", "uneven slices"],
)
def test_read_mask_rejects_matching_shape_with_different_grid(tmp_path, depths, header_transform):
    study = read_study(write_ct_series(tmp_path / "scan", make_ct_values(), depths), "lung")
    path = write_nifti(tmp_path / "m.nii", make_lesion_mask(), RAS_AFFINE @ header_transform)
    with pytest.raises(InputError, match="header defines a different grid"):
        read_mask(path, study)
    assert np.array_equal(to_dense_mask(read_mask(path, study, by_voxel=True)), make_lesion_mask())
    assert not np.array_equal(to_dense_mask(read_mask(path, study, by_voxel=False)), make_lesion_mask())


@pytest.mark.parametrize(
    ("stored", "scaling", "labels"),
    [
        (np.where(make_lesion_mask(), 1, np.nan).astype(np.float32), (1, 0), []),
        (make_lesion_mask() * np.float32(0.3), (1, 0), ["1"]),
        (make_lesion_mask().astype(np.int16), (1, -1024), []),
        (np.where(make_lesion_mask(), 2, np.arange(16) == 9).astype(np.int16), (3.7, 0), ["2"]),
        (np.where(make_lesion_mask(), 36, 255 * (np.arange(16) == 9)).astype(np.uint8), (7 / 255, 0), ["1"]),
    ],
    ids=["NaN", "one fractional value", "the scan's intercept", "the scan's slope", "rounded to 8 bits"],
)
def test_read_mask_decodes_scaled_labels(tmp_path, ct_study, stored, scaling, labels):
    image = nibabel.Nifti1Image(stored.T, RAS_AFFINE)
    image.header.set_slope_inter(*scaling)
    nibabel.save(image, tmp_path / "m.nii")
    assert np.array_equal(to_dense_mask(read_mask(tmp_path / "m.nii", ct_study, labels)), make_lesion_mask())


def test_read_mask_rejects_inverted_label_volume(tmp_path, ct_study):
    with pytest.raises(InputError, match="background isn't zero"):
        read_mask(write_nifti(tmp_path / "m.nii", 1 - make_lesion_mask()), ct_study)


@pytest.mark.parametrize("layered", [False, True])
def test_read_mask_selects_slicer_segments_by_name(tmp_path, ct_study, layered):
    organ = np.broadcast_to(np.arange(16) == 9, SHAPE).astype(np.uint8)
    image = SimpleITK.GetImageFromArray(
        np.stack([organ, make_lesion_mask()], -1) if layered else organ + 5 * make_lesion_mask(), layered
    )
    image.SetOrigin(ORIGIN)
    image.SetSpacing(SPACING)
    for number, segment in enumerate([("Liver", 0, 1), ("Läsion A", 1, 1) if layered else ("Läsion A", 0, 5)]):
        for key, value in zip(("Name", "Layer", "LabelValue"), segment, strict=True):
            image.SetMetaData(f"Segment{number}_{key}", str(value))
    SimpleITK.WriteImage(image, path := tmp_path / "m.seg.nrrd")
    assert np.array_equal(to_dense_mask(read_mask(path, ct_study, ["läsion a"])), make_lesion_mask())
    with pytest.raises(InputError, match=r"segments: 1 Liver, . Läsion A"):
        read_mask(path, ct_study, ["tumour"])


def test_rtstruct_contour_through_pixel_centers_includes_boundary(tmp_path, ct_study):
    ring = [make_contour(1, (2.5, 9.5), (3.5, 10.5)), make_contour(1, (4.5, 6.5), (5.5, 7.5))]
    expected = np.zeros(SHAPE, bool)
    expected[1, 2:10, 3:11] = True
    expected[1, 5, 6] = False
    path = write_rtstruct(tmp_path / "rt.dcm", {"Lung": [make_contour(0, (1, 5), (1, 5))], "GTV-1": ring})
    assert np.array_equal(to_dense_mask(read_mask(path, ct_study, [" GTV-1 "])), expected)


def test_image_references_override_mismatched_frame_of_reference(tmp_path, ct_study):
    contour = make_contour(1, (2, 5), (3, 7))
    contour.ContourImageSequence = [make_dataset(ReferencedSOPInstanceUID=ct_study.instances[1].uid)]
    assert np.array_equal(
        read_mask(write_rtstruct(tmp_path / "rt.dcm", {"GTV": [contour]}, "1.9"), ct_study)[1], make_lesion_mask()[1]
    )
    seg = dcmread(write_segmentation(path := tmp_path / "seg.dcm", ct_study.path, make_lesion_mask()))
    seg.FrameOfReferenceUID = "1.9"
    seg.save_as(path)
    assert np.array_equal(to_dense_mask(read_mask(path, ct_study)), make_lesion_mask())


def test_seg_binary_frames_decode_with_or_without_padding(tmp_path):
    foreground = np.tile(make_lesion_mask()[1, :9, :9], (6, 1, 1))
    study = read_study(write_ct_series(tmp_path / "scan", make_ct_values(foreground.shape)), "lung")
    seg = dcmread(write_segmentation(path := tmp_path / "seg.dcm", study.path, foreground))
    for axis in (None, 1):
        seg.PixelData = np.packbits(foreground.reshape(6, -1), axis, bitorder="little").tobytes()
        seg.save_as(path)
        assert np.array_equal(to_dense_mask(read_mask(path, study), foreground.shape), foreground)
    seg.PixelData = seg.PixelData[:-10]
    seg.save_as(path)
    with pytest.raises(InputError, match="length"):
        read_mask(path, study)


def test_seg_rejects_fractions_below_half_maximum(tmp_path, ct_study):
    seg = dcmread(
        write_segmentation(path := tmp_path / "seg.dcm", ct_study.path, make_lesion_mask(), kind="FRACTIONAL")
    )
    foreground = np.frombuffer(seg.PixelData, np.uint8) > 0
    seg.PixelData = foreground.tobytes()
    seg.save_as(path)
    assert np.array_equal(to_dense_mask(read_mask(path, ct_study)), make_lesion_mask())
    seg.PixelData = (foreground * np.uint8(100)).tobytes()
    seg.save_as(path)
    with pytest.raises(InputError, match="none above half"):
        read_mask(path, ct_study)
