"""The stored records of a reader's decisions on one study.

A decision refers to a location in the study, not to a finding, so it stays valid across bank versions.

Each field's alias is its key in `decisions/*.json`. Those files are a stored format: fields may be renamed, but aliases
must not change.
"""

import math
from collections.abc import Sequence
from copy import replace
from typing import Annotated, Literal

from pydantic import BaseModel, ConfigDict, Field

from easylens.imaging.study import Point, Study
from easylens.measurement.matching import match_lesions
from easylens.results.study_findings import StudyFinding
from easylens_reports.multiplanar_views import SlicePoint, compute_center, compute_diameter

MAX_UNDO_STEPS = 100
MIN_MATCH_RADIUS = 2.0  # in the unit of `Location.diameter`

type Role = Literal["lesion", "rejected", "ignore"]  # the values of a cases file's `role` column


class Record(BaseModel):
    """An immutable model that is serialized by alias and rejects unknown keys."""

    model_config = ConfigDict(
        frozen=True, extra="forbid", allow_inf_nan=False, validate_by_name=True, serialize_by_alias=True
    )


class Location(Record):
    """A named sphere in a study."""

    slice: Annotated[float, Field(alias="slice")]  # a fractional slice index
    x: Annotated[float, Field(alias="x")]  # in pixels, as in `SlicePoint`
    y: Annotated[float, Field(alias="y")]
    position_mm: Annotated[Point | None, Field(alias="position_mm")]  # LPS; None if the study has no geometry
    diameter: Annotated[float, Field(alias="diameter")]  # in millimeters, or in pixels if the study has no spacing
    name: Annotated[str, Field(alias="name")]

    @classmethod
    def from_point(cls, study: Study, point: SlicePoint, diameter: float, name: str) -> Location:
        slice_index, x, y = point
        position_mm = study.position_mm(slice_index, x, y)
        return cls(slice=slice_index, x=x, y=y, position_mm=position_mm, diameter=diameter, name=name)

    @classmethod
    def from_finding(cls, study: Study, finding: StudyFinding) -> Location:
        return cls.from_point(study, compute_center(study, finding), compute_diameter(study, finding), finding.name)

    @property
    def point(self) -> SlicePoint:
        return SlicePoint(self.slice, self.x, self.y)

    def compute_distance(self, other: Location, pixel_mm: float | None) -> float:
        """Return the distance between centers. Without patient coordinates, it is infinite across slices."""
        if self.position_mm and other.position_mm:
            return math.dist(self.position_mm, other.position_mm)
        if round(self.slice) != round(other.slice):
            return math.inf
        return math.hypot(self.x - other.x, self.y - other.y) * (pixel_mm or 1)


class Annotation(Record):
    """The reader's decision on one location."""

    location: Annotated[Location, Field(alias="place")]
    role: Annotated[Role, Field(alias="role")]

    def update_position(self, study: Study) -> Annotation:
        """Return a copy whose `position_mm` is recomputed from the geometry of `study`."""
        location = self.location
        return replace(self, location=Location.from_point(study, location.point, location.diameter, location.name))


class Reading(Record):
    """The editable state of a study, which is what one undo step restores."""

    annotations: Annotated[tuple[Annotation, ...], Field(alias="marks")] = ()
    is_complete: Annotated[bool, Field(alias="full")] = False  # if so, unannotated tissue is labeled normal
    patient_id: Annotated[str, Field(alias="patient")] = ""  # overrides the DICOM header's
    # The `Case.labels_hash` of another reading in the bank, which the reader has agreed to replace.
    replaced_labels_hash: Annotated[int | None, Field(alias="replaces")] = None

    @property
    def has_labels(self) -> bool:
        return self.is_complete or any(annotation.role != "ignore" for annotation in self.annotations)

    def update_positions(self, study: Study) -> Reading:
        return replace(self, annotations=tuple(annotation.update_position(study) for annotation in self.annotations))


class StudyRecord(Record):
    """Everything that a review directory stores about one study."""

    case_id: Annotated[int, Field(alias="case")]
    image_path: Annotated[str, Field(alias="image")]  # absolute; empty once that path has different pixels
    series: Annotated[str | None, Field(alias="series")]
    pixel_mm: Annotated[float | None, Field(alias="pixel_mm")]
    finding_names: Annotated[tuple[str, ...], Field(alias="read_for")]  # of the bank
    findings: Annotated[tuple[Location, ...], Field(alias="findings")]  # of the latest scan
    has_prior_reading: Annotated[bool, Field(alias="inherited")]  # the bank had another reading before this one began
    staged_labels_hashes: Annotated[tuple[int, ...], Field(alias="staged")] = ()  # of the readings staged from here
    reading: Annotated[Reading, Field(alias="reading")] = Reading()
    undo_stack: Annotated[tuple[Reading, ...], Field(alias="undo")] = ()
    redo_stack: Annotated[tuple[Reading, ...], Field(alias="redo")] = ()

    @property
    def is_case(self) -> bool:
        """Whether the study belongs in the cases file, where it replaces any reading that the bank has of it."""
        may_overwrite = not self.has_prior_reading or self.reading.replaced_labels_hash is not None
        return bool(self.image_path) and self.reading.has_labels and may_overwrite

    def push_reading(self, reading: Reading) -> StudyRecord:
        """Return a copy with `reading` current, and the previous reading on the undo stack."""
        if reading == self.reading:
            return self
        undo_stack = (*self.undo_stack, self.reading)[-MAX_UNDO_STEPS:]
        return replace(self, reading=reading, undo_stack=undo_stack, redo_stack=())

    def undo_edit(self) -> StudyRecord:
        if not self.undo_stack:
            return self
        redo_stack = (*self.redo_stack, self.reading)
        return replace(self, reading=self.undo_stack[-1], undo_stack=self.undo_stack[:-1], redo_stack=redo_stack)

    def redo_edit(self) -> StudyRecord:
        if not self.redo_stack:
            return self
        undo_stack = (*self.undo_stack, self.reading)
        return replace(self, reading=self.redo_stack[-1], undo_stack=undo_stack, redo_stack=self.redo_stack[:-1])

    def update_positions(self, study: Study) -> StudyRecord:
        """Return a copy in the patient coordinates of `study`, since the same pixels can come with another header."""
        return replace(
            self,
            reading=self.reading.update_positions(study),
            undo_stack=tuple(reading.update_positions(study) for reading in self.undo_stack),
            redo_stack=tuple(reading.update_positions(study) for reading in self.redo_stack),
        )

    def can_replace_labels(self, labels_hash: int) -> bool:
        """Return whether staging may overwrite the bank's labels that have `labels_hash`."""
        return labels_hash in self.staged_labels_hashes or labels_hash == self.reading.replaced_labels_hash

    def match_annotations(self, proposals: Sequence[Location]) -> dict[int, int]:
        """Return the annotation index for each proposal index that has a decision."""
        proposal_points = {proposal.point for proposal in proposals}

        def compute_cost(proposal: Location, annotated: Location) -> float | None:
            if annotated.point in proposal_points and annotated.point != proposal.point:
                return None  # a decision made on one proposal must not move to a neighboring one
            distance = proposal.compute_distance(annotated, self.pixel_mm)
            max_distance = max(MIN_MATCH_RADIUS, min(proposal.diameter, annotated.diameter) / 2)
            return distance if distance <= max_distance else None

        # Names are cleared because a decision can rename its proposal.
        locations = [replace(annotation.location, name="") for annotation in self.reading.annotations]
        return match_lesions(proposals, locations, compute_cost).pairs
