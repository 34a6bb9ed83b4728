"""A finding's card: its description, its close-ups, and its nearest neighbors in the bank."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from contextlib import suppress
from typing import NamedTuple

from easylens.errors import InputError
from easylens.imaging import Study
from easylens.results.study_findings import SimilarCase, StudyFinding
from easylens_indexer.cases.lookup import CaseLookup, CaseSource
from easylens_reports import multiplanar_views, text
from easylens_reports.contours import PlaneOverlay, build_plane_overlay
from easylens_reports.formatting import format_false_positive_rate
from easylens_reports.multiplanar_views import SlicePoint
from easylens_reports.overlays import encode_data_uri

NEIGHBOR_HEADINGS = {"lesion": "Nearest lesions in the bank", "look_alike": "Nearest hard negatives (not lesions)"}


class CloseUp(NamedTuple):
    """One rendered plane through a lesion."""

    name: str
    uri: str
    edges: str  # as from `multiplanar_views.get_edge_letters`
    ring: float  # the lesion's diameter, as a fraction of the image's width
    span: str  # that width, with its unit
    overlay: PlaneOverlay | None = None  # drawn in place of the ring


class Neighbor(NamedTuple):
    """A similar case, formatted for display."""

    caption: str
    case: str  # from `text.format_case_name`
    thumbnail: CloseUp | None


class Card(NamedTuple):
    """Everything that a report shows about one finding."""

    title: str
    measurements: list[str]
    facts: list[str]
    planes: list[CloseUp]
    similar: dict[str, list[Neighbor]]  # by heading


def build_card(
    study: Study,
    label: str,
    finding: StudyFinding,
    thumbnails: Mapping[SimilarCase, CloseUp],
    case_names: Mapping[str, str],
) -> Card:
    """Return the card of `finding`.

    Args:
        study: The scan.
        label: The finding's rank, or a candidate's label.
        finding: A finding or a candidate.
        thumbnails: From `render_similar_thumbnails`.
        case_names: From `text.build_case_names`.
    """
    diameter = multiplanar_views.compute_diameter(study, finding)
    title_parts = [finding.name or "lesion", finding.side, f"{diameter:g} {multiplanar_views.get_length_unit(study)}"]
    return Card(
        title=f"{label}. {', '.join(filter(None, title_parts))}",
        measurements=describe_measurements(study, finding),
        facts=[*describe_location(study, finding.slice), *describe_evidence(finding)],
        planes=render_close_ups(study, multiplanar_views.compute_view_center(study, finding), diameter, finding),
        similar=group_neighbors(finding.similar, thumbnails, case_names),
    )


def describe_measurements(study: Study, finding: StudyFinding) -> list[str]:
    """Return phrases such as "volume 210 mm³"."""
    measurements = text.format_measurements(finding, study)
    return [f"{heading.lower()} {value}" for heading, value in measurements.items() if value]


def describe_location(study: Study, slice_index: int) -> list[str]:
    """Return the slice index and the DICOM instance number, where the study has them."""
    facts = [f"slice {slice_index}"] if study.is_volume else []
    if study.instances and (instance_number := study.instances[slice_index].number) is not None:
        facts.append(f"instance {instance_number}")
    return facts


def describe_evidence(finding: StudyFinding) -> list[str]:
    """Return the finding's score and, if the bank is calibrated, the false-positive rate at that score."""
    facts = [f"score {finding.score:.2f}"]
    if finding.false_findings is not None:
        facts.append(
            f"expected false positives per study at this score: {format_false_positive_rate(finding.false_findings)}"
        )
    return facts


def group_neighbors(
    similar_cases: Iterable[SimilarCase], thumbnails: Mapping[SimilarCase, CloseUp], case_names: Mapping[str, str]
) -> dict[str, list[Neighbor]]:
    """Return the similar cases by heading: lesions, then hard negatives. Empty groups are omitted."""
    groups: dict[str, list[Neighbor]] = {heading: [] for heading in NEIGHBOR_HEADINGS.values()}
    for similar in similar_cases:
        size = f", {similar.diameter_mm:.1f} mm" if similar.diameter_mm else ""
        caption = f"Similarity {similar.similarity:.2f}{size}"
        case_name = text.format_case_name(similar, case_names)
        groups[NEIGHBOR_HEADINGS[similar.kind]].append(Neighbor(caption, case_name, thumbnails.get(similar)))
    return {heading: neighbors for heading, neighbors in groups.items() if neighbors}


def find_similar_sources(similar_cases: Iterable[SimilarCase], lookup: CaseLookup | None) -> dict[int, CaseSource]:
    """Return the files of those similar cases that `lookup` lists, by case id."""
    return lookup.find_sources({int(similar.case, 16) for similar in similar_cases}) if lookup else {}


def render_similar_thumbnails(
    similar_cases: Iterable[SimilarCase], sources: Mapping[int, CaseSource]
) -> dict[SimilarCase, CloseUp]:
    """Return a thumbnail of each similar case that is among `sources`. A bank stores no pixels."""
    similar_by_case_id: dict[int, list[SimilarCase]] = defaultdict(list)
    for similar in similar_cases:
        similar_by_case_id[int(similar.case, 16)].append(similar)
    thumbnails: dict[SimilarCase, CloseUp] = {}
    for case_id in similar_by_case_id.keys() & sources.keys():
        with suppress(InputError):  # a file that was deleted meanwhile loses only its thumbnails
            thumbnails |= _render_thumbnails(sources[case_id].read_study(), similar_by_case_id[case_id])
    return thumbnails


def _render_thumbnails(study: Study, similar_cases: Iterable[SimilarCase]) -> dict[SimilarCase, CloseUp]:
    return {
        similar: render_close_ups(study, center, similar.diameter_mm)[0]
        for similar in similar_cases
        if similar.position_mm and (center := multiplanar_views.locate_position(study, similar.position_mm))
    }


def render_close_ups(
    study: Study, center: SlicePoint, diameter: float | None, finding: StudyFinding | None = None
) -> list[CloseUp]:
    """Return the planes through `center`, at the scale of a lesion of `diameter`, with `finding`'s outline."""
    span = multiplanar_views.compute_view_span(diameter)
    ring_fraction = (diameter or 0) / span
    span_text = f"{span:.0f} {multiplanar_views.get_length_unit(study)}"
    return [
        CloseUp(
            plane.name,
            encode_data_uri(plane.render_image(study)),
            plane.edges,
            ring_fraction,
            span_text,
            build_plane_overlay(plane, finding) if finding and finding.region else None,
        )
        for plane in multiplanar_views.sample_planes(study, center, span)
    ]
