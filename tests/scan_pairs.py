"""Pairs of chest phantoms that show one patient at two dates."""

import nibabel
import numpy as np
from pydicom import Dataset
from pydicom.dataset import FileMetaDataset
from pydicom.uid import CTImageStorage, ExplicitVRLittleEndian, generate_uid
from scipy import ndimage

from easylens.imaging.geometry import LPS_TO_RAS
from easylens_cli import phantoms

SHIFT_MM = np.array([14.0, -9.0, 305.0])  # LPS, of the follow-up's table position
WARP_MM = 3.0  # the amplitude of its deformation
# By expected change: a nodule's diameter in the prior scan and in the current one.
DIAMETERS_MM = {"new": (0, 10), "grown": (9, 11), "shrunk": (12, 9.5), "resolved": (10, 0), "stable": (9, 9)}


def draw_pair(seed):
    """Return the voxels of both scans, and each nodule's LPS center in the prior one, by expected change."""
    centers = dict(
        zip(DIAMETERS_MM, (center for center, _ in phantoms.generate_phantom_study(seed, 5).nodules), strict=True)
    )
    scans = []
    for side in range(2):
        voxels = phantoms.generate_phantom_study(seed, 0).voxels.astype(np.float32)
        for change, center in centers.items():
            if diameter_mm := DIAMETERS_MM[change][side]:
                box, coverage = phantoms.rasterize_sphere((center - phantoms.ORIGIN_MM)[::-1], diameter_mm / 2)
                voxels[box] += (phantoms.TISSUE_LEVEL - voxels[box]).clip(min=0) * coverage
        scans.append(voxels)
    indices = np.indices(scans[1].shape, np.float32)
    indices[1] += compute_warp_mm(indices[2] * phantoms.VOXEL_MM[2] + phantoms.ORIGIN_MM[0]) / phantoms.VOXEL_MM[1]
    current = ndimage.map_coordinates(scans[1], indices, order=1, mode="nearest")
    current += np.random.default_rng(seed).normal(0, 4, current.shape)
    return scans[0].astype(np.uint8), current.clip(0, 255).astype(np.uint8), centers


def compute_warp_mm(left_mm):
    return WARP_MM * np.sin(left_mm / 45)


def map_to_current(position_mm):
    return np.array(position_mm) + SHIFT_MM - (0, compute_warp_mm(position_mm[0]), 0)


def write_nifti(path, voxels, shift_mm=0):
    affine = nibabel.affines.from_matvec(np.diag(phantoms.VOXEL_MM[::-1]), phantoms.ORIGIN_MM + shift_mm)
    nibabel.save(nibabel.Nifti1Image(voxels.T, LPS_TO_RAS @ affine), path)
    return path


def write_dicom(directory, voxels, shift_mm=0, **attributes):
    """Write an 8-bit series whose header displays `voxels` as they are."""
    directory.mkdir()
    uids = {name: generate_uid() for name in ("StudyInstanceUID", "SeriesInstanceUID", "FrameOfReferenceUID")}
    for index, plane in enumerate(voxels):
        dataset = Dataset()
        dataset.file_meta = FileMetaDataset()
        dataset.file_meta.TransferSyntaxUID = ExplicitVRLittleEndian
        position = phantoms.ORIGIN_MM + shift_mm + (0, 0, index * phantoms.VOXEL_MM[0])
        dataset.update(uids | {"PatientID": "P1", "SOPClassUID": CTImageStorage, "Modality": "OT"} | attributes)
        dataset.update({"ImageOrientationPatient": [1, 0, 0, 0, 1, 0], "PixelSpacing": phantoms.VOXEL_MM[1:].tolist()})
        dataset.update({"ImagePositionPatient": position.tolist(), "InstanceNumber": index + 1})
        dataset.set_pixel_data(plane, "MONOCHROME2", 8)
        dataset.save_as(directory / f"{index}.dcm", enforce_file_format=True)
    return directory
