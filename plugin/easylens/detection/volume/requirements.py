"""What 3-D detection needs, and whether a version has it. This module doesn't import torch, so `info` stays quick."""

from collections.abc import Collection

from easylens.numerics.stored_arrays import format_group_name

MIN_LESION_COUNT = 10
MIN_PATIENT_COUNT = 3  # with a whole study, for the calibration
MIN_STUDY_WIDTH_MM = 100.0  # a narrower volume is a crop: it shows no body outline
FORMAT_1_NOTE = "The bank was built in format 1: a rebuild adds 3-D detection from the volumes among its cases."
FORMAT_2_GAINS = (
    "a rebuild adds voxel-wise detection of large and irregular lesions, anatomical context, and exact updates"
)


def has_volume_model(group_names: Collection[str], finding_index: int) -> bool:
    """Return whether a version with these array groups detects the finding in 3-D."""
    return any(format_group_name(prefix, finding_index) in group_names for prefix in ("scorer", "verifier"))
