"""Planning of the cue: a short text whose input embeddings replace the visual tokens at a finding."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import product
from math import prod
from typing import NamedTuple

from easylens.claims.wording import add_article, format_side, format_size
from easylens.injection.precomputed_findings import MeasuredFinding
from easylens.results.image_scan import Finding, Grid, Scan

# The cue appends "of the image" to a region's name, because "left" alone could mean the patient's left.
REGION_NAMES = (
    *("top left", "top center", "top right"),
    *("middle left", "center", "middle right"),
    *("bottom left", "bottom center", "bottom right"),
)
NAME_TEMPLATE = " {cue}"  # used for every cue after the first
# Ordered from the most effective on small models to the shortest.
FIRST_CUE_TEMPLATES = (" Yes, there is {cue_with_article}.", " {cue} present.", NAME_TEMPLATE)
# Limits on the fraction of an image's tokens that cues replace. The top finding's name alone has no limit.
MAX_TOKEN_FRACTION = 0.25
MAX_FIRST_CUE_TOKEN_FRACTION = 0.5

type TextEncoder = Callable[[str], Sequence[int]]


class CuePlan(NamedTuple):
    scan: Scan  # with `cue` set on each finding that has one
    token_ids: dict[int, int]  # the vocabulary id to write, by visual token index


def get_region_index(x: float, y: float) -> int:
    """Return the row-major index of the 3x3 grid cell that contains (`x`, `y`), given as fractions of the image."""
    return min(int(y * 3), 2) * 3 + min(int(x * 3), 2)


def plan_cue(scan: Scan, token_grid: Grid, encode_text: TextEncoder, include_region: bool) -> CuePlan:
    """Return the cues for the findings of `scan`, in the most informative wording that fits.

    Args:
        scan: The image's scan, with its findings sorted by descending score.
        token_grid: The rows and columns of the image's visual tokens.
        encode_text: Maps text to vocabulary ids.
        include_region: Whether each cue names its region of the image.
    """
    plans = [
        _build_plan(scan, token_grid, encode_text, include_region, include_measurements, first_template)
        for include_measurements, first_template in product((True, False), FIRST_CUE_TEMPLATES)
    ]
    # The comparison is lexicographic in score order, so a longer wording never displaces another finding's cue,
    # even if that would leave space for a lower-scoring finding. Ties go to the earlier wording.
    return max(plans, key=lambda plan: [bool(finding.cue) for finding in plan.scan.findings])


def _build_plan(
    scan: Scan,
    token_grid: Grid,
    encode_text: TextEncoder,
    include_region: bool,
    include_measurements: bool,
    first_template: str,
) -> CuePlan:
    """Assign tokens to the findings greedily, for one wording. A finding whose cue doesn't fit gets none."""
    token_count = prod(token_grid)
    is_name_only = first_template == NAME_TEMPLATE and not include_measurements
    first_cue_fraction = 1 if is_name_only else MAX_FIRST_CUE_TOKEN_FRACTION
    planned_ids: dict[int, int] = {}
    findings: list[Finding] = []
    for finding in scan.findings:
        template = NAME_TEMPLATE if planned_ids else first_template
        max_fraction = MAX_TOKEN_FRACTION if planned_ids else first_cue_fraction
        x, y = finding.centre
        cue = _format_measured_name(finding) if include_measurements else finding.name
        if include_region:
            cue += f" in the {REGION_NAMES[get_region_index(x, y)]} of the image"
        cue_ids = encode_text(template.format(cue=cue, cue_with_article=add_article(cue))) if finding.name else []

        center_index = int(y * token_grid[0]) * token_grid[1] + int(x * token_grid[1])
        start = min(center_index, token_count - len(cue_ids))
        positions = range(start, start + len(cue_ids))
        is_available = start >= 0 and planned_ids.keys().isdisjoint(positions)
        is_within_budget = len(planned_ids) + len(cue_ids) <= max_fraction * token_count
        if cue_ids and is_available and is_within_budget:
            planned_ids.update(zip(positions, cue_ids, strict=True))
            findings.append(replace(finding, cue=cue))
        else:
            findings.append(finding)
    return CuePlan(replace(scan, findings=tuple(findings)), planned_ids)


def _format_measured_name(finding: Finding) -> str:
    """Return the name with any known side and size, such as "left-sided lung nodule of 7 mm in the left lung".

    The side is stated twice, because a small model's prior overrides a single mention.
    """
    if not isinstance(finding, MeasuredFinding):
        return finding.name
    side, diameter_mm = finding.precomputed.side, finding.precomputed.diameter_mm
    phrases = (
        side and f"{side}-sided",
        finding.name,
        diameter_mm and f"of {format_size(diameter_mm)}",
        side and format_side(finding.name, side),
    )
    return " ".join(phrase for phrase in phrases if phrase)
