"""The decision for an image whose findings were precomputed by a scan of its whole study."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import torch

from easylens.detection.image.base import Decision, Seeds
from easylens.results.image_scan import Box, Finding, Grid, Scan, compute_patch_box
from easylens.results.precomputed_findings import PrecomputedFinding, PrecomputedFindings

MIN_PATCH_OVERLAP = 0.1  # of a patch's side; a smaller overlap with a box may be a rounding error


@dataclass(frozen=True)
class MeasuredFinding(Finding):
    """A finding whose side and size are available to the cue."""

    precomputed: PrecomputedFinding = field(kw_only=True, repr=False)


def build_precomputed_decision(
    scan: Scan, precomputed_findings: PrecomputedFindings, finding_names: Sequence[str]
) -> Decision:
    """Return a decision in which every patch in a precomputed finding's box is a seed.

    Args:
        scan: The image's own scan. Its findings and candidates are discarded.
        precomputed_findings: The study's findings on this image.
        finding_names: The names of the bank's findings, in index order.
    """
    grid = scan.heat.shape[0], scan.heat.shape[1]
    findings, seeds = [], []
    for precomputed in precomputed_findings:
        patches = _find_covered_patches(precomputed.box, grid)
        if not patches:
            continue
        name = precomputed.name
        x0, y0, x1, y1 = precomputed.box
        center_patch = int((y0 + y1) / 2 * grid[0]) * grid[1] + int((x0 + x1) / 2 * grid[1])
        box, peak = compute_patch_box(patches, grid), compute_patch_box([center_patch], grid)
        findings.append(
            MeasuredFinding(name, precomputed.score, box, peak, None, patches=patches, precomputed=precomputed)
        )

        patch_indices = torch.tensor(patches)
        confidence = torch.zeros(math.prod(grid)).index_fill_(0, patch_indices, 1)
        finding_index = finding_names.index(name) if name in finding_names else None
        seeds.append(Seeds(confidence, patch_indices, finding_index))

    status = scan.status
    if findings:
        status = "flagged"
    elif scan.flagged:
        status = "not_flagged"
    return Decision(replace(scan, status=status, findings=tuple(findings), candidates=()), seeds)


def _find_covered_patches(box: Box, grid: Grid) -> tuple[int, ...]:
    """Return the row-major indices of the patches in `box`. An empty box lies outside the model's frame."""
    x0, y0, x1, y1 = box
    if x1 <= x0 or y1 <= y0:
        return ()
    rows = _find_covered_range(y0, y1, grid[0])
    columns = _find_covered_range(x0, x1, grid[1])
    return tuple(row * grid[1] + column for row in rows for column in columns)


def _find_covered_range(low: float, high: float, patch_count: int) -> range:
    """Return the patches along one axis that the fractions [`low`, `high`] cover, always including the center."""
    center = int((low + high) / 2 * patch_count)
    start = int(low * patch_count + MIN_PATCH_OVERLAP)
    stop = math.ceil(high * patch_count - MIN_PATCH_OVERLAP)
    return range(min(start, center), max(stop, center + 1))
