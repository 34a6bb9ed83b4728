"""DICOM series in several orientations, and scan results for them that need no model."""

from dataclasses import replace

import numpy as np
from pydicom.uid import EnhancedCTImageStorage
from scipy.spatial.transform import Rotation

from easylens.measurement.lesions import measure_lesion
from easylens.results.study_scan import StudyScan
from imaging.scan_files import ORIGIN, SHAPE, make_dataset, stack_display_pixels, write_dicom

AXIAL = np.array([[1.0, 0, 0], [0, 1, 0]])
DIRECTIONS = {  # along a row, and down a column
    "axial": AXIAL,
    "flipped": AXIAL * [[-1], [1]],
    "upside down": -AXIAL,
    "transposed": AXIAL[::-1],
    "oblique": Rotation.from_euler("xyz", [20, -15, 170], degrees=True).apply(AXIAL).round(6),
    "sagittal": np.array([[0.0, 1, 0], [0, 0, -1]]),
}
PIXEL_SPACING = [0.9, 0.75]
LESIONS = np.zeros(SHAPE, np.uint8)  # as stored
LESIONS[1, 2:5, 3:7] = LESIONS[2, 3:5, 4:6] = 1
LESIONS[5, 8:11, 10:12] = 2
VALUES = np.array([-1000, 400, -300], np.int16)[LESIONS]


def write_scan(directory, direction="axial", frames=1, depths=range(6), values=VALUES, **attributes):
    """Write a series with `frames` frames per file. It contains only lesions, which any orientation can recover."""
    cosines = DIRECTIONS[direction]
    origins = [(ORIGIN + depth * np.cross(*cosines)).round(5).tolist() for depth in depths]
    orientation = {"ImageOrientationPatient": cosines.ravel().tolist()}
    measures = {"PixelSpacing": PIXEL_SPACING, "SliceThickness": 1}
    common = {"RescaleSlope": 1, "RescaleIntercept": 0} | attributes
    for first_index in range(0, len(values), frames):
        if frames == 1:
            plane_attributes = orientation | measures | {"ImagePositionPatient": origins[first_index]}
            write_dicom(
                directory / f"{first_index}.dcm",
                values[first_index],
                InstanceNumber=first_index + 11,
                **plane_attributes | common,
            )
            continue
        slice_indices = range(first_index, first_index + frames)[::-1]
        shared = make_dataset(
            PlaneOrientationSequence=[make_dataset(**orientation)], PixelMeasuresSequence=[make_dataset(**measures)]
        )
        per_frame = [
            make_dataset(PlanePositionSequence=[make_dataset(ImagePositionPatient=origins[index])])
            for index in slice_indices
        ]
        groups = {"SharedFunctionalGroupsSequence": [shared], "PerFrameFunctionalGroupsSequence": per_frame}
        write_dicom(
            directory / f"{first_index}.dcm",
            values[slice_indices],
            SOPClassUID=EnhancedCTImageStorage,
            **groups | common,
        )
    return directory


def extract_lesion_masks(study):
    """Return the masks of the two lesions, in display orientation."""
    pixels = stack_display_pixels(study)
    return [pixels == 255, (pixels > 0) & (pixels < 255)]


def make_result(study, regions, name="nodule", status="flagged"):
    """Return a scan with a finding for each of `regions`: [slices, rows, columns] of bool, in display orientation."""
    findings = []
    for rank, mask in enumerate(regions, 1):
        region = {index: plane for index, plane in enumerate(mask) if plane.any()}
        finding = measure_lesion(study, region, -99, name=name, score=3 / rank)
        findings.append(replace(finding, chance=0.01, false_findings=0.06))
    return StudyScan(study=study, bank_version=7, status=status, findings=findings, study_size=len(study))
