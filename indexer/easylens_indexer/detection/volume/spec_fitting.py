"""The only frozen part of a finding's 3-D detector: how volumes are resampled, and a random sketch of the tokens.

None of it depends on the lesions, so it can be set from the first volume that a finding gets.
"""

import math
from collections.abc import Sequence

import numpy as np
import torch

from easylens.bank.schema import TYPICAL_FIELD_MM, Arrays
from easylens.detection.volume.requirements import MIN_STUDY_WIDTH_MM
from easylens.detection.volume.volume import INTENSITY_RANGE, VolumeSpec, read_intensities
from easylens_indexer.cases import Case

SURVEYED_CASE_COUNT, SURVEYED_VOXEL_COUNT = 24, 10**8  # the survey ends at whichever comes first
PIXEL_TOLERANCE = 0.9  # voxels may be this much finer than the scans' pixels
MAX_WIDTH_VOXELS = 560  # across a typical study
MAX_CONTEXT_WIDTH_VOXELS = 144
CLIPPED_FRACTION = 0.25  # if this many of the scans have one maximum, their source clips its values
SKETCH_WIDTH = 96


def fit_volume_spec(cases: Sequence[Case], token_width: int, encoder_block: int, seed: int) -> Arrays:
    """Return the frozen group for these volumes."""
    pixel_sizes, maxima, voxel_count = [], [], 0
    for index in np.random.default_rng(seed).permutation(len(cases))[:SURVEYED_CASE_COUNT].tolist():
        study, _ = cases[index].load()
        pixel_sizes.append(min(study.spacing_mm or [1.0]))
        maxima.append(max(float(read_intensities(study, slice_index).max()) for slice_index in range(len(study))))
        voxel_count += len(study) * math.prod(study.size)
        if voxel_count > SURVEYED_VOXEL_COUNT:
            break
    widths = [max(case.extent_mm[1:]) for case in cases if case.extent_mm]
    field_mm = float(np.median([width for width in widths if width >= MIN_STUDY_WIDTH_MM] or [TYPICAL_FIELD_MM]))
    min_voxel_mm = max(PIXEL_TOLERANCE * float(np.median(pixel_sizes)), float(np.median(widths)) / MAX_WIDTH_VOXELS)
    voxel_mm = 2.0 ** math.ceil(math.log2(min_voxel_mm))
    context_octave = max(math.ceil(math.log2(field_mm / MAX_CONTEXT_WIDTH_VOXELS / voxel_mm)), 0)
    values, counts = np.unique_counts(maxima)
    is_clipped = counts.max() >= max(2, CLIPPED_FRACTION * len(maxima)) and values[counts.argmax()] > 0
    spec = VolumeSpec(voxel_mm, float(values[counts.argmax()]) if is_clipped else INTENSITY_RANGE[1], context_octave)
    gaussian = torch.randn(token_width, min(SKETCH_WIDTH, token_width), generator=torch.Generator().manual_seed(seed))
    sketch = torch.linalg.qr(gaussian).Q.contiguous().numpy()
    return spec.to_arrays() | {"block": np.array([encoder_block]), "token_sketch": sketch}
