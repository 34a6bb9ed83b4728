"""Writers for small synthetic scans and masks, using third-party libraries as other programs do."""

from pathlib import Path

import nibabel
import numpy as np
import pytest
from PIL import Image
from pydicom import Dataset, dcmread
from pydicom.dataset import FileMetaDataset
from pydicom.uid import CTImageStorage, ExplicitVRLittleEndian, RTStructureSetStorage, generate_uid

REAL_DATA_DIRECTORY = Path(__file__).parents[3] / "shared" / "data"
needs_real_files = pytest.mark.skipif(
    not (REAL_DATA_DIRECTORY / "formats").is_dir(), reason="the real scans aren't available"
)

SHAPE = (6, 12, 16)  # slices, rows, columns
ORIGIN = np.array([-10.0, -20.0, 30.0])
SPACING = np.array([0.75, 0.5, 1.0])  # along columns, rows and slices
RAS_AFFINE = np.diag([-1.0, -1.0, 1.0, 1.0]) @ nibabel.affines.from_matvec(np.diag(SPACING), ORIGIN)


def make_ct_values(shape=SHAPE, seed=0):
    return np.random.default_rng(seed).integers(-500, 200, shape, np.int16) * np.int16(2)


def apply_lung_window(values):
    return np.rint((np.clip(values, -1000, 400) + 1000.0) * 255 / 1400)


def make_lesion_mask():
    mask = np.zeros(SHAPE, np.uint8)
    mask[1, 2:5, 3:7] = mask[3, 3:5, 4:6] = 1
    return mask


def stack_display_pixels(study):
    return np.stack([np.asarray(study.image(index))[..., 0] for index in range(len(study))])


def to_dense_mask(mask, shape=SHAPE):
    return np.stack([mask.get(index, np.zeros(shape[1:], bool)) for index in range(shape[0])])


def write_image(path, pixels, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(pixels).save(path, **options)
    return path


def write_nifti(path, values, affine=RAS_AFFINE, axes="LPS"):
    image = nibabel.Nifti1Image(values.T, affine)
    orientation_transform = nibabel.orientations.ornt_transform(
        nibabel.io_orientation(affine), nibabel.orientations.axcodes2ornt(axes)
    )
    nibabel.save(image.as_reoriented(orientation_transform), path)
    return path


def make_dataset(**attributes):
    dataset = Dataset()
    dataset.update({keyword: value for keyword, value in attributes.items() if value is not None})
    return dataset


def write_dicom(path, pixels=None, photometric="MONOCHROME2", **attributes):
    defaults = {"SOPClassUID": CTImageStorage, "SOPInstanceUID": generate_uid(), "Modality": "CT"}
    defaults |= {"PatientID": "secret-id", "PatientName": "Secret^Name", "PatientBirthDate": "", "PatientSex": ""}
    defaults |= {"StudyInstanceUID": "1.2.1", "SeriesInstanceUID": "1.2.2", "FrameOfReferenceUID": "1.2.3"}
    defaults |= {"StudyID": "", "StudyDate": "", "StudyTime": "", "AccessionNumber": "", "SeriesDescription": "Secret"}
    dataset = make_dataset(**defaults | attributes)
    dataset.file_meta = FileMetaDataset()
    dataset.file_meta.TransferSyntaxUID = ExplicitVRLittleEndian
    if pixels is not None:
        bits = attributes.get("BitsStored", pixels.itemsize * 8)
        dataset.set_pixel_data(pixels, photometric, bits, generate_instance_uid=False)
    path.parent.mkdir(parents=True, exist_ok=True)
    dataset.save_as(path, enforce_file_format=True)
    return path


def write_ct_slice(path, pixels, depth, **attributes):
    defaults = {
        "ImagePositionPatient": list(ORIGIN + np.array([0, 0, depth])),
        "ImageOrientationPatient": [1, 0, 0, 0, 1, 0],
        "PixelSpacing": [SPACING[1], SPACING[0]],
        "SliceThickness": 1,
        "RescaleSlope": 1,
        "RescaleIntercept": 0,
    }
    return write_dicom(path, pixels, **defaults | attributes)


def write_ct_series(directory, values, depths=None, **attributes):
    for index, pixels in enumerate(values):
        write_ct_slice(directory / f"{index}.dcm", pixels, index if depths is None else depths[index], **attributes)
    return directory


def write_segmentation(path, source_directory, labels, names=("nodule",), kind="BINARY"):
    """Write a DICOM-SEG without empty frames. `labels` has segment numbers, in the source files' name order."""
    import highdicom
    from pydicom.sr.coding import Code

    code = Code("27925004", "SCT", "Nodule")
    segments = [
        highdicom.seg.SegmentDescription(number, name, code, code, "MANUAL") for number, name in enumerate(names, 1)
    ]
    images = [dcmread(file) for file in sorted(source_directory.iterdir())]
    equipment = ("maker", "model", "1", "1")
    highdicom.seg.Segmentation(
        images, labels, kind, segments, generate_uid(), 9, generate_uid(), 1, *equipment
    ).save_as(path)
    return path


def make_contour(depth, rows, columns):
    """Return a rectangular contour along the outer edges of the pixel ranges `rows` and `columns`."""
    corners = [(columns[x] - 0.5, rows[y] - 0.5, depth) for x, y in ((0, 0), (1, 0), (1, 1), (0, 1))]
    return make_dataset(ContourGeometricType="CLOSED_PLANAR", ContourData=(ORIGIN + corners * SPACING).ravel().tolist())


def write_rtstruct(path, contours_by_name, frame="1.2.3"):
    return write_dicom(
        path,
        Modality="RTSTRUCT",
        SOPClassUID=RTStructureSetStorage,
        StructureSetROISequence=[
            make_dataset(ROINumber=number, ROIName=name, ReferencedFrameOfReferenceUID=frame)
            for number, name in enumerate(contours_by_name, 1)
        ],
        ROIContourSequence=[
            make_dataset(ReferencedROINumber=number, ContourSequence=contours)
            for number, contours in enumerate(contours_by_name.values(), 1)
        ][::-1],
    )
