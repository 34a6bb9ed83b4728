"""One detection in a study, in source pixels and millimeters."""

from dataclasses import dataclass, field
from typing import Literal

from easylens.imaging.study import Point, Study
from easylens.results.boxes import PixelBox, convert_to_source_box
from easylens.results.image_scan import Box, Finding
from easylens.results.lesion_mask import SerializableMask

type Side = Literal["left", "right"]
type SimilarCaseKind = Literal["lesion", "look_alike"]  # `look_alike` is a hard negative


@dataclass(frozen=True)
class SimilarCase:
    """A lesion or hard negative of the bank that is a nearest neighbor of a finding."""

    kind: SimilarCaseKind
    similarity: float  # cosine similarity
    diameter_mm: float | None
    case: str  # the case's id, as 16 hexadecimal digits
    position_mm: Point | None  # in that case's scan


@dataclass(frozen=True)
class StudyFinding:
    """One detection in a study. `box`, `peak`, `outline`, the axes and `instance` refer to its key slice, `slice`."""

    name: str
    score: float  # comparable across the studies that one bank version scans
    chance: float | None  # the p-value for one lesion-free slice; None if uncalibrated, or detected in 3-D
    slice: int
    slices: tuple[int, ...]  # every slice that it lies on
    box: PixelBox
    peak: PixelBox
    position_mm: Point | None  # LPS, of the lesion's center
    cue: str | None
    diameter_mm: float | None = None
    side: Side | None = None  # the patient's
    instance: int | None = None  # DICOM's InstanceNumber
    outline: tuple[tuple[float, float], ...] = ()  # a closed polygon of (x, y) in source pixels
    false_findings: float | None = None  # the expected false positives per study at this score or above
    similar: tuple[SimilarCase, ...] = ()
    short_axis_mm: float | None = None  # the longest chord perpendicular to `long_axis`
    volume_mm3: float | None = None  # None for a single image
    mean_intensity: float | None = None  # of the scan's values in the mask: Hounsfield units for CT
    long_axis: tuple[tuple[float, float], ...] = ()  # the two end points of `diameter_mm`, as (x, y) in source pixels
    id: str | None = field(default=None, compare=False)  # the same in every scan of the study, and after a comparison
    region: SerializableMask = field(default_factory=dict, repr=False, compare=False)  # its mask, by slice

    @classmethod
    def from_image_finding(cls, finding: Finding, study: Study, slice_index: int, frame: Box) -> StudyFinding:
        """Convert a finding on one slice, of which the model's input shows `frame`, to source coordinates."""
        box = convert_to_source_box(finding.box, frame, study.size)
        center_mm = study.position_mm(slice_index, (box[0] + box[2]) / 2, (box[1] + box[3]) / 2)
        return cls(
            name=finding.name,
            score=finding.score,
            chance=finding.chance,
            slice=slice_index,
            slices=(slice_index,),
            box=box,
            peak=convert_to_source_box(finding.peak, frame, study.size),
            position_mm=round_position(center_mm),
            cue=finding.cue,
            false_findings=finding.chance and finding.chance * len(study),
        )


def round_position(position_mm: Point | None) -> Point | None:
    """Round to 0.01 mm, below which the DICOM and NIfTI headers of one scan differ."""
    return position_mm and (round(position_mm[0], 2), round(position_mm[1], 2), round(position_mm[2], 2))
