"""The page's item list, and the edits that the page can request."""

from collections.abc import Sequence
from copy import replace
from typing import Annotated, Literal, NamedTuple

from pydantic import AfterValidator, Field

from easylens.errors import InputError
from easylens.imaging import Study
from easylens.names import normalize_finding_name
from easylens_reports.multiplanar_views import SlicePoint
from easylens_review.decisions import Annotation, Location, Reading, Record, Role, StudyRecord

MAX_ANNOTATION_COUNT = 500  # per study


def _validate_cell_text(text: str) -> str:
    """Return `text` with whitespace collapsed. Raise InputError if a spreadsheet could evaluate it as a formula."""
    text = " ".join(text.split())
    if text and not (text[0].isalnum() and text.isprintable()):
        raise InputError(f"{text!r} must start with a letter or a digit, and have only printable characters.")
    return text


def _validate_finding_name(name: str) -> str:
    return _validate_cell_text(normalize_finding_name(name)) if name.strip() else ""


FindingName = Annotated[str, AfterValidator(_validate_finding_name)]
PatientId = Annotated[str, Field(max_length=200), AfterValidator(_validate_cell_text)]
Diameter = Annotated[float, Field(ge=0.1, le=10_000)]


class ListItem(NamedTuple):
    """A row of the item list: a proposal (a finding or candidate of the scan), an annotation, or a matched pair."""

    proposal_index: int | None
    annotation_index: int | None
    location: Location
    role: Role | None  # None while undecided

    @property
    def id(self) -> str:
        if self.proposal_index is None:
            return f"annotation-{self.annotation_index}"
        return f"proposal-{self.proposal_index}"


class UpdateItem(Record):
    """Sets an item's role, name or diameter. Renaming or resizing an undecided item accepts it."""

    action: Literal["judge"]
    item_id: Annotated[str, Field(alias="item")]
    role: Role | None = None
    name: FindingName | None = None
    diameter: Diameter | None = None


class ClearDecision(Record):
    action: Literal["clear"]
    item_id: Annotated[str, Field(alias="item")]


class AddLesion(Record):
    action: Literal["add"]
    slice: int
    x: float
    y: float
    diameter: Diameter


class UpdateStudy(Record):
    action: Literal["describe"]
    is_complete: Annotated[bool | None, Field(alias="full")] = None
    patient_id: Annotated[PatientId | None, Field(alias="patient")] = None
    replaces_prior_reading: Annotated[bool | None, Field(alias="replace")] = None


class StepHistory(Record):
    action: Literal["undo", "redo"]


type Edit = Annotated[UpdateItem | ClearDecision | AddLesion | UpdateStudy | StepHistory, Field(discriminator="action")]


def build_items(record: StudyRecord, proposals: Sequence[Location]) -> list[ListItem]:
    """Return an item for each proposal, in order, followed by one for each unmatched annotation."""
    annotations = record.reading.annotations
    matches = record.match_annotations(proposals)
    items = [ListItem(index, None, location, None) for index, location in enumerate(proposals)]
    for proposal_index, annotation_index in matches.items():
        annotation = annotations[annotation_index]
        items[proposal_index] = ListItem(proposal_index, annotation_index, annotation.location, annotation.role)
    for annotation_index, annotation in enumerate(annotations):
        if annotation_index not in matches.values():
            items.append(ListItem(None, annotation_index, annotation.location, annotation.role))
    return items


def find_item(record: StudyRecord, proposals: Sequence[Location], item_id: str) -> ListItem:
    for item in build_items(record, proposals):
        if item.id == item_id:
            return item
    raise InputError(f"Item {item_id!r} is no longer in the list.")


def apply_edit(
    edit: Edit, record: StudyRecord, study: Study, proposals: Sequence[Location], conflicting_labels_hash: int | None
) -> StudyRecord:
    """Return `record` with `edit` applied.

    Args:
        edit: The page's request.
        record: The study's current record.
        study: The study, for its size and geometry.
        proposals: The locations of the scan's findings and candidates.
        conflicting_labels_hash: The `Case.labels_hash` of another reading of this study in the bank, if any.
    """
    annotations = list(record.reading.annotations)
    match edit:
        case StepHistory():
            return record.undo_edit() if edit.action == "undo" else record.redo_edit()
        case UpdateStudy():
            return record.push_reading(_update_reading(edit, record.reading, conflicting_labels_hash))
        case AddLesion():
            annotations.append(_create_annotation(edit, record, study))
        case ClearDecision():
            item = find_item(record, proposals, edit.item_id)
            if item.annotation_index is not None:
                del annotations[item.annotation_index]
        case UpdateItem():
            item = find_item(record, proposals, edit.item_id)
            annotation = _update_annotation(edit, item, record.finding_names)
            if item.annotation_index is None:
                annotations.append(annotation)
            else:
                annotations[item.annotation_index] = annotation
    if len(annotations) > MAX_ANNOTATION_COUNT:
        raise InputError(f"A study can have at most {MAX_ANNOTATION_COUNT} decisions.")
    return record.push_reading(replace(record.reading, annotations=tuple(annotations)))


def _update_reading(edit: UpdateStudy, reading: Reading, conflicting_labels_hash: int | None) -> Reading:
    changes = edit.model_dump(include={"is_complete", "patient_id"}, exclude_none=True, by_alias=False)
    if edit.replaces_prior_reading is not None:
        # 0 matches no labels. It records consent when the bank's reading has already been replaced.
        changes["replaced_labels_hash"] = (conflicting_labels_hash or 0) if edit.replaces_prior_reading else None
    return replace(reading, **changes)


def _create_annotation(edit: AddLesion, record: StudyRecord, study: Study) -> Annotation:
    """Return a lesion annotation that is named like the last accepted lesion, or like the bank's first finding."""
    width, height = study.size
    if not (0 <= edit.slice < len(study) and 0 <= edit.x <= width and 0 <= edit.y <= height):
        raise InputError(f"The point (slice {edit.slice}, x {edit.x:g}, y {edit.y:g}) is outside the scan.")
    lesions = [annotation for annotation in record.reading.annotations if annotation.role == "lesion"]
    name = lesions[-1].location.name if lesions else record.finding_names[0]
    location = Location.from_point(study, SlicePoint(edit.slice, edit.x, edit.y), edit.diameter, name)
    return Annotation(location=location, role="lesion")


def _update_annotation(edit: UpdateItem, item: ListItem, finding_names: tuple[str, ...]) -> Annotation:
    if edit.name == "" and "" not in finding_names:
        raise InputError("name must not be empty, because this bank's findings are named.")
    if edit.name and finding_names == ("",):
        raise InputError(
            f"name must be empty, got {edit.name!r}: this bank's lesions are unnamed. "
            "To name them, rebuild it with --finding."
        )
    location = replace(item.location, **edit.model_dump(include={"name", "diameter"}, exclude_none=True))
    return Annotation(location=location, role=edit.role or item.role or "lesion")
