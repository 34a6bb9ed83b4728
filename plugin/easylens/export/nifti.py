"""Heat maps and label maps as NIfTI volumes in the study's coordinate system."""

from pathlib import Path
from typing import Any

import nibabel
import numpy as np

from easylens.errors import InputError
from easylens.export.contents import RESEARCH_NOTICE
from easylens.imaging.files import MAX_SLICES
from easylens.imaging.geometry import LPS_TO_RAS, Geometry
from easylens.imaging.study import Study
from easylens.imaging.volumes import MM_PER_UNIT
from easylens.private_files import write_private_file
from easylens.results.boxes import FULL_FRAME, resample_patch_grid
from easylens.results.study_scan import StudyScan

CROPPED_UPSAMPLING_FACTOR = 4  # a cropped frame's patches don't align with a grid over the whole slice


def write_heat_map(path: Path, result: StudyScan) -> None:
    """Write scores that overlay the study. Out-of-distribution slices and cropped margins get the minimum score."""
    min_score = min(float(scan.heat.min()) for scan in result.scans)
    upsampling_factor = 1 if result.frame == FULL_FRAME else CROPPED_UPSAMPLING_FACTOR
    shape = tuple(side * upsampling_factor for side in result.scans[0].heat.shape)
    maps = np.full((len(result.scans), *shape), min_score, np.float32)
    for slice_index, scan in enumerate(result.scans):
        if scan.status != "foreign":
            maps[slice_index] = resample_patch_grid(scan.heat, result.frame, shape, min_score)
    write_maps(path, maps, result.study)


def write_maps(path: Path, maps: np.ndarray, study: Study) -> None:
    """Write [slices, rows, columns] `maps` aligned with `study`. Any grid that spans a whole slice is accepted."""
    geometry = study.geometry
    if geometry is None:
        raise InputError(f"{study.path} has no position in the patient, so no heat map can be aligned with it.")
    if not path.name.endswith((".nii", ".nii.gz")):
        raise InputError(f"The heat map's name must end in .nii or .nii.gz, got {path}.")
    if maps.ndim != 3 or len(maps) != geometry.shape[0]:
        raise InputError(f"A heat map needs one grid for each of {geometry.shape[0]} slices, got shape {maps.shape}.")
    _save_image(path, _build_aligned_image(maps, geometry, study))


def write_labels(path: Path, labels: np.ndarray, study: Study) -> None:
    """Write [slices, rows, columns] `labels`, which are in the voxel order of the study's source file."""
    geometry = study.stored_geometry
    image = nibabel.Nifti1Image(labels.T, None) if geometry is None else _build_aligned_image(labels, geometry, study)
    image.header.set_intent("label")
    _save_image(path, image)


def _build_aligned_image(maps: np.ndarray, geometry: Geometry, study: Study) -> nibabel.Nifti1Image:
    """Return an image of [slices, rows, columns] `maps` whose affine covers the extent of `geometry`."""
    cell_size = np.array(geometry.shape) / maps.shape  # in study voxels
    steps = geometry.steps * cell_size[:, None]
    if len(maps) > 1:
        if not geometry.is_regular:  # NIfTI slices are evenly spaced, so repeat slices across the wider gaps
            depths = geometry.depths
            slice_count = min(MAX_SLICES, round(np.ptp(depths) / np.diff(depths).min()) + 1)
            maps = maps[geometry.find_nearest_slices(np.linspace(depths[0], depths[-1], slice_count))]
        steps[0] = (geometry.origins[-1] - geometry.origins[0]) / (len(maps) - 1)
    first_cell_center = geometry.voxel_to_position(*(cell_size - 1) / 2)
    affine = np.eye(4)
    affine[:3] = np.column_stack([*steps[::-1], first_cell_center])
    image = nibabel.Nifti1Image(maps.T, LPS_TO_RAS @ affine)
    image.set_sform(image.affine, code="scanner")
    image.set_qform(image.affine, code="scanner")
    if study.nifti_header is not None and study.stored_geometry is not None:
        _copy_transform_codes(image, study.nifti_header, study.stored_geometry)
    image.header.set_xyzt_units("mm")
    return image


def _copy_transform_codes(image: nibabel.Nifti1Image, source_header: Any, source_geometry: Geometry) -> None:
    """Give `image` the source's codes and its qform, converted to the image's grid.

    ITK and nibabel choose differently between a sform and a qform that disagree. With the source's pair, each of them
    makes the same choice for both files.
    """
    affine = np.asarray(image.affine)
    source_affine = np.eye(4)
    source_affine[:3] = np.column_stack([*source_geometry.steps[::-1], source_geometry.origins[0]])
    image_to_source_voxels = np.linalg.solve(LPS_TO_RAS @ source_affine, affine)
    try:
        qform, qform_code = source_header.get_qform(coded=True)
    except ValueError:  # an invalid quaternion, so the source was read by its sform
        qform, qform_code = None, 0
    if qform is None:  # only the voxel sizes are used
        qform = np.diag([*source_header["pixdim"][1:4], 1.0])
    qform[:3] *= MM_PER_UNIT.get(source_header.get_xyzt_units()[0], 1.0)
    image.set_sform(affine, code=int(source_header["sform_code"]))
    image.set_qform(qform @ image_to_source_voxels, code=qform_code)


def _save_image(path: Path, image: nibabel.Nifti1Image) -> None:
    image.header["descrip"] = RESEARCH_NOTICE
    with write_private_file(path) as temporary_path:
        nibabel.save(image, temporary_path)
