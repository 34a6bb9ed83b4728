"""3-D lesion detection: blob and voxel-wise proposals, one scorer, and one false-positive calibration."""
