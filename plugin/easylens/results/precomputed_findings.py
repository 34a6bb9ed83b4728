"""A study's findings on the slices of a prompt. They replace thresholding on each slice."""

from collections.abc import Sequence
from typing import Annotated

from pydantic import AfterValidator, BaseModel, ConfigDict, Field

from easylens.errors import InputError
from easylens.names import normalize_finding_name
from easylens.results.boxes import compute_bounding_box, convert_to_model_box
from easylens.results.study_findings import Side, StudyFinding
from easylens.results.study_scan import StudyScan

MAX_FINDINGS_PER_IMAGE = 256  # the top-ranked are kept
Fraction = Annotated[float, Field(ge=0, le=1)]


class PrecomputedFinding(BaseModel):
    """A study's finding on one image. It can come from a server's client, so every field is validated."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    name: Annotated[str, AfterValidator(lambda name: name and normalize_finding_name(name))]
    score: float
    box: tuple[Fraction, Fraction, Fraction, Fraction]  # x0, y0, x1, y1, as fractions of the model's input
    side: Side | None = None  # the patient's
    diameter_mm: float | None = Field(None, gt=0, lt=10_000)


PrecomputedFindings = tuple[PrecomputedFinding, ...]  # all of one image's, by rank


def extract_precomputed_findings(scan: StudyScan, slices: Sequence[int] | None = None) -> list[PrecomputedFindings]:
    """Return the findings on each of `slices`, which may be None for a single image."""
    slice_count = len(scan.study)
    if slices is None and slice_count > 1:
        raise InputError("Give `slices`: the slice of the scanned study that each image of the prompt shows.")
    slices = [0] if slices is None else slices
    if not len(slices) or not all(0 <= index < slice_count for index in slices):
        raise InputError(
            f"{scan.study.path} has slices 0 to {slice_count - 1}. Choose one or more of those, not {list(slices)}."
        )
    findings = scan.findings if scan.status == "flagged" else []
    return [
        tuple(_project_finding(finding, index, scan) for finding in findings if index in finding.slices)[
            :MAX_FINDINGS_PER_IMAGE
        ]
        for index in slices
    ]


def check_image_count(findings: Sequence[PrecomputedFindings] | None, image_count: int) -> None:
    """Raise an `InputError` unless there is one entry per image of the prompt, as they are paired by order."""
    if findings is not None and len(findings) != image_count:
        raise InputError(f"The findings are for {len(findings)} images, but the prompt has {image_count}.")


def _project_finding(finding: StudyFinding, index: int, scan: StudyScan) -> PrecomputedFinding:
    plane = finding.region.get(index) if index != finding.slice else None
    pixel_box = compute_bounding_box(plane) if plane is not None and plane.any() else finding.box
    x0, y0, x1, y1 = (min(max(edge, 0.0), 1.0) for edge in convert_to_model_box(pixel_box, scan.frame, scan.study.size))
    box = x0, y0, x1, y1
    return PrecomputedFinding(
        name=finding.name, score=finding.score, box=box, side=finding.side, diameter_mm=finding.diameter_mm or None
    )
