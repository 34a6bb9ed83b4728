"""Registration of two scans of one patient with SimpleITK: a global search, a rigid fit, and then demons."""

import math
from typing import NamedTuple

import numpy as np
import SimpleITK as sitk
from scipy import ndimage

from easylens.comparison.scan_grid import ScanGrid
from easylens.imaging import Study

MAX_VOXEL_COUNT = 5e6  # of the smaller scan at octave 0, which sets the voxel size of both
MIN_VOXEL_MM = 1.0
SEARCH_OCTAVE, RIGID_OCTAVE = 3, 2
RIGID_SAMPLE_COUNT, RIGID_ITERATION_COUNT = 4000, 60
DEMONS_ITERATION_COUNTS = {3: 30, 2: 20, 1: 8}  # by octave
FIELD_SIGMA_VOXELS = 1.5
INVERSION_STEP_COUNT = 20
DETAIL_WIDTH = 5  # voxels: below the coarsest octave, the demons use only finer structure
FIELD_MARGIN_VOXELS = 6


class Registration(NamedTuple):
    """The mapping between the LPS positions of two scans."""

    prior: ScanGrid
    current: ScanGrid
    rigid: sitk.Euler3DTransform  # from the current scan to the prior one, after `displacements`
    displacements: sitk.Transform  # within the current scan

    @property
    def rotation(self) -> np.ndarray:
        """[3, 3]: an offset in the current scan, times this, is the rigidly registered offset in the prior one."""
        return np.reshape(self.rigid.GetMatrix(), (3, 3)).T

    def map_to_prior(self, position_mm: np.ndarray) -> np.ndarray:
        return np.array(self.rigid.TransformPoint(self.displacements.TransformPoint(position_mm.tolist())))

    def map_to_current(self, position_mm: np.ndarray) -> np.ndarray:
        """Invert `map_to_prior`, by fixed-point iteration."""
        target = np.array(self.rigid.GetInverse().TransformPoint(position_mm.tolist()))
        position = target.copy()
        for _ in range(INVERSION_STEP_COUNT):
            position += 0.6 * (target - self.displacements.TransformPoint(position.tolist()))
        return position


def register_studies(prior: Study, current: Study, min_overlap_fraction: float) -> Registration | None:
    """Register two volumes, which may differ in position, slice spacing, noise and field of view.

    The result is None if they can't overlap by `min_overlap_fraction` of the largest overlap that a shift allows.
    """
    volume_mm3 = min(math.prod(study.extent_mm or ()) for study in (prior, current))
    voxel_mm = max(math.cbrt(volume_mm3 / MAX_VOXEL_COUNT), MIN_VOXEL_MM)
    slice_mm = max(study.slice_spacing_mm or 0 for study in (prior, current))
    moving, fixed = (ScanGrid(study, voxel_mm, slice_mm) for study in (prior, current))
    try:
        rigid = _fit_rigid_transform(fixed, moving, _search_translation(fixed, moving, min_overlap_fraction))
        displacements = _fit_displacements(fixed, moving, rigid)
    except RuntimeError:  # how SimpleITK reports that no samples overlap
        return None
    return Registration(moving, fixed, rigid, displacements)


def _search_translation(fixed: ScanGrid, moving: ScanGrid, min_overlap_fraction: float) -> np.ndarray:
    """Return the shift from `fixed` to `moving` with the best correlation, among all with enough overlap."""
    origins, images = [], []
    for grid in (fixed, moving):
        image, coverage = grid.build_axis_aligned_images(SEARCH_OCTAVE)
        origins.append(np.array(image.GetOrigin()))
        for part in (image, coverage):
            part.SetOrigin((0, 0, 0))
        images.append((image, coverage))
    (fixed_image, fixed_coverage), (moving_image, moving_coverage) = images
    correlations = sitk.GetArrayFromImage(
        sitk.MaskedFFTNormalizedCorrelation(
            fixed_image, moving_image, fixed_coverage, moving_coverage, 0, min_overlap_fraction
        )
    ).T
    peak = np.array(np.unravel_index(correlations.argmax(), correlations.shape))
    shift_voxels = np.array(moving_image.GetSize()) - 1 - peak
    return np.asarray(origins[1] - origins[0] + shift_voxels * fixed_image.GetSpacing())


def _fit_rigid_transform(fixed: ScanGrid, moving: ScanGrid, translation: np.ndarray) -> sitk.Euler3DTransform:
    (fixed_image, fixed_coverage), (moving_image, moving_coverage) = (
        grid.build_images(RIGID_OCTAVE) for grid in (fixed, moving)
    )
    center = fixed_image.TransformContinuousIndexToPhysicalPoint([size / 2 for size in fixed_image.GetSize()])
    transform = sitk.Euler3DTransform(center, 0, 0, 0, translation.tolist())
    method, voxel_mm = sitk.ImageRegistrationMethod(), min(fixed_image.GetSpacing())
    method.SetMetricAsCorrelation()
    method.SetMetricFixedMask(fixed_coverage)
    method.SetMetricMovingMask(moving_coverage)
    method.SetMetricSamplingStrategy(method.RANDOM)
    method.SetMetricSamplingPercentage(min(RIGID_SAMPLE_COUNT / fixed_image.GetNumberOfPixels(), 1), seed=1)
    method.SetMetricUseFixedImageGradientFilter(False)
    method.SetInterpolator(sitk.sitkLinear)
    method.SetOptimizerAsRegularStepGradientDescent(
        voxel_mm / 2, voxel_mm / 40, RIGID_ITERATION_COUNT, 0.7, gradientMagnitudeTolerance=1e-9
    )
    method.SetOptimizerScalesFromPhysicalShift()
    method.SetInitialTransform(transform)
    method.SetNumberOfWorkUnits(1)  # a parallel sum would make the result depend on the machine
    method.Execute(fixed_image, moving_image)
    return transform


def _fit_displacements(fixed: ScanGrid, moving: ScanGrid, rigid: sitk.Transform) -> sitk.Transform:
    field: sitk.Image | None = None
    for octave, iteration_count in DEMONS_ITERATION_COUNTS.items():
        fixed_image, moving_image = _resample_overlap(fixed, moving, rigid, octave)
        demons = sitk.FastSymmetricForcesDemonsRegistrationFilter()
        demons.SetNumberOfIterations(iteration_count)
        demons.SetStandardDeviations(FIELD_SIGMA_VOXELS)
        demons.SetMaximumRMSError(0)
        demons.SetMaximumUpdateStepLength(1)
        demons.SetUseGradientType(demons.Fixed)
        initial = [] if field is None else [sitk.Resample(field, fixed_image, useNearestNeighborExtrapolator=True)]
        field = demons.Execute(fixed_image, moving_image, *initial)
    # Beyond the overlap, the nearest displacement continues.
    padding = [(FIELD_MARGIN_VOXELS, FIELD_MARGIN_VOXELS)] * 3 + [(0, 0)]
    padded = sitk.GetImageFromArray(np.pad(sitk.GetArrayViewFromImage(field), padding, "edge"), isVector=True)
    padded.SetOrigin(fixed_image.TransformIndexToPhysicalPoint([-FIELD_MARGIN_VOXELS] * 3))
    padded.SetSpacing(fixed_image.GetSpacing())
    padded.SetDirection(fixed_image.GetDirection())
    return sitk.DisplacementFieldTransform(padded)


def _resample_overlap(
    fixed: ScanGrid, moving: ScanGrid, rigid: sitk.Transform, octave: int
) -> tuple[sitk.Image, sitk.Image]:
    """Return both scans within the bounding box of the body that they share.

    Where only one scan has data, both images get its values, so that the edge of a field of view exerts no force.
    """
    (fixed_image, fixed_coverage), moving_images = fixed.build_images(octave), moving.build_images(octave)
    moving_image = sitk.Resample(moving_images[0], fixed_image, rigid)
    moving_coverage = sitk.Resample(moving_images[1], fixed_image, rigid, sitk.sitkNearestNeighbor)
    fixed_values, moving_values = map(sitk.GetArrayFromImage, (fixed_image, moving_image))
    in_fixed, in_moving = (sitk.GetArrayFromImage(coverage) > 0 for coverage in (fixed_coverage, moving_coverage))
    is_shared = in_fixed & in_moving & fixed.get_body_mask(octave)
    if not is_shared.any():
        raise RuntimeError("The registered scans share no voxel of the body.")
    (box,) = ndimage.find_objects(ndimage.maximum_filter(is_shared, 5).astype(np.uint8))
    images = []
    for values in (np.where(in_fixed, fixed_values, moving_values), np.where(in_moving, moving_values, fixed_values)):
        # Breath and contrast agent change a tissue's level, but not its pattern.
        image = sitk.GetImageFromArray(
            values if octave == SEARCH_OCTAVE else values - ndimage.uniform_filter(values, DETAIL_WIDTH, mode="nearest")
        )
        image.CopyInformation(fixed_image)
        images.append(image[box[::-1]])
    return images[0], images[1]
