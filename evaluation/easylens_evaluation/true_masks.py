"""The `true-masks` ablation: an oracle that selects patches from the reference masks, as an upper bound."""

from dataclasses import replace

import numpy as np
import torch

from easylens.detection.image.base import Decision, Seeds
from easylens.results.image_scan import Box, Finding, Grid, Scan, compute_patch_box
from easylens_evaluation.arms import Arm
from easylens_evaluation.images import find_overlapping_patches, iterate_lesion_masks
from easylens_indexer.cases import LabeledImage
from easylens_indexer.features.occupancy import compute_occupancy


def build_oracle_decision(arm: Arm, scan: Scan, labeled: LabeledImage, frame: Box) -> Decision:
    """Return a decision with a finding for each lesion, and a seed of confidence 1 at each patch that overlaps one."""
    grid = scan.heat.shape
    bank_names = arm.snapshot.description.findings
    default_name = bank_names[0] if len(bank_names) == 1 else ""

    findings = []
    for name, lesion_mask in iterate_lesion_masks(labeled):
        occupancy = np.asarray(compute_occupancy(lesion_mask, grid, frame)).ravel()
        if occupancy.any():
            box = compute_patch_box(np.flatnonzero(occupancy), grid)
            peak_box = compute_patch_box([_find_peak_patch(occupancy, grid)], grid)
            findings.append(Finding(name or default_name, float(occupancy.sum()), box, peak_box, None))
    findings.sort(key=lambda finding: -finding.score)

    seeds = []
    for name, mask in labeled.masks.items():
        confidence = torch.from_numpy(find_overlapping_patches(mask, grid, frame)).float()
        if confidence.any():
            finding_index = bank_names.index(name) if arm.is_thresholded and name in bank_names else None
            seeds.append(Seeds(confidence, confidence.nonzero()[:, 0], finding_index))

    scan = replace(scan, findings=tuple(findings), candidates=(), edited=())
    if arm.is_thresholded:
        scan = replace(scan, status="flagged" if findings else "not_flagged")
    return Decision(scan, seeds)


def _find_peak_patch(occupancy: np.ndarray, grid: Grid) -> int:
    """Return the most central of the patches with the highest [patches] `occupancy`."""
    patch_indices = np.flatnonzero(occupancy == occupancy.max())
    coordinates = np.column_stack(np.divmod(patch_indices, grid[1]))
    return int(patch_indices[np.linalg.norm(coordinates - coordinates.mean(0), axis=1).argmin()])
