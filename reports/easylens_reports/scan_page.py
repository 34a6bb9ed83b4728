"""The HTML page that `scan`, `ask` and `demo` write. A section holds small images, never its study."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import NamedTuple

from easylens.asking import Reply
from easylens.backbones.encoder import Encoder
from easylens.imaging.alignment import Mask
from easylens.lens import Lens
from easylens.results.image_scan import Scan
from easylens.results.study_scan import StudyScan
from easylens_indexer.cases.lookup import CaseSource
from easylens_reports import overlays, replies, text
from easylens_reports.cards import Card, build_card, render_similar_thumbnails
from easylens_reports.formatting import Table, format_candidate_label
from easylens_reports.html import write_page

MIN_SLICE_COUNT = 4  # of a study, in a report
MAX_SLICE_COUNT = 20
MAX_CARD_COUNT = 100  # for a flagged study
MAX_UNFLAGGED_CARD_COUNT = 4
MAX_CANDIDATE_CARD_COUNT = 10


class SliceView(NamedTuple):
    """The three renderings of one slice, as data URIs."""

    title: str
    image_uri: str
    heat_map_uri: str
    outlines_uri: str


@dataclass
class Section:
    """The part of a report about one study, or about one question."""

    name: str
    summary: str
    tables: list[Table]
    views: list[SliceView]
    cards: list[Card]
    omitted_card_count: int  # findings after the last card
    candidate_cards: list[Card]
    question: str = ""
    answers: dict[str, str] = field(default_factory=dict)  # by label
    conflicting_labels: list[str] = field(default_factory=list)  # of the answers that conflict with the findings
    findings: list[str] = field(default_factory=list)  # from `replies.describe_findings`
    actions: list[str] = field(default_factory=list)  # from `replies.describe_actions`


def write_report(path: Path, title: str, introduction: str, sections: list[Section]) -> None:
    """Write `sections` as a self-contained page."""
    write_page(path, "report.html", title=title, introduction=introduction, sections=sections)


def build_study_section(
    name: str,
    result: StudyScan,
    mask: Mask,
    lens: Lens,
    encoder: Encoder,
    sources: Mapping[int, CaseSource] | None = None,
) -> Section:
    """Return the section of a scanned study.

    Args:
        name: The section's heading.
        result: The scan.
        mask: A reference mask to outline. It may be empty.
        lens: Rescans the flagged slices that are shown, to find the patches that it would rewrite.
        encoder: The vision encoder for that.
        sources: The files of similar cases, by case id, from which their thumbnails are rendered.
    """
    scans = _select_scans(result)
    flagged_indices = [index for index in scans if scans[index].findings]
    flagged_images = map(result.study.image, flagged_indices)
    tagged_scans = lens.scan(flagged_images, study_size=result.study_size, encoder=encoder, tag=True)
    for index, tagged_scan in zip(flagged_indices, tagged_scans, strict=True):
        scans[index] = replace(scans[index], edited=tagged_scan.edited)
    return _build_section(name, result, scans, mask, sources)


def build_stored_section(name: str, result: StudyScan) -> Section:
    """Return the section of a study without its bank or encoder, so without the patches that the lens would rewrite."""
    return _build_section(name, result, _select_scans(result), {})


def _select_scans(result: StudyScan) -> dict[int, Scan]:
    slice_indices = result.key_slices(min(max(len(result.findings), MIN_SLICE_COUNT), MAX_SLICE_COUNT))
    return {index: result.scans[index] for index in slice_indices}


def build_reply_section(name: str, reply: Reply, mask: Mask) -> Section:
    """Return the section of one question and its answers, with the slices that the model was shown."""
    scans = {index: reply.result.scans[index] for index in reply.shown}
    conflicts_by_label = {replies.PLAIN_ANSWER_LABEL: reply.plain_conflicts, replies.LENS_ANSWER_LABEL: reply.conflicts}
    answers = replies.collect_answers(reply)
    return replace(
        _build_section(name, reply.result, scans, mask),
        question=reply.question,
        answers=answers,
        conflicting_labels=[label for label in answers if conflicts_by_label[label]],
        findings=replies.describe_findings(reply.result),
        actions=replies.describe_actions(reply),
    )


def _build_section(
    name: str, result: StudyScan, scans: Mapping[int, Scan], mask: Mask, sources: Mapping[int, CaseSource] | None = None
) -> Section:
    """Return a section with a view of each of `scans`, which are by slice index."""
    card_findings = result.findings[: MAX_CARD_COUNT if result.status == "flagged" else MAX_UNFLAGGED_CARD_COUNT]
    card_candidates = result.candidates[:MAX_CANDIDATE_CARD_COUNT]
    thumbnails = render_similar_thumbnails(
        (similar for finding in card_findings for similar in finding.similar), sources or {}
    )
    case_names = text.build_case_names(sources or {})
    return Section(
        name=name,
        summary=text.format_summary(result),
        tables=text.build_tables(result, case_names),
        views=[_render_slice_view(result, index, scan, mask) for index, scan in scans.items()],
        cards=[
            build_card(result.study, str(rank), finding, thumbnails, case_names)
            for rank, finding in enumerate(card_findings, 1)
        ],
        candidate_cards=[
            build_card(result.study, format_candidate_label(rank), replace(candidate, similar=()), {}, {})
            for rank, candidate in enumerate(card_candidates, 1)
        ],
        omitted_card_count=len(result.findings) - len(card_findings),
    )


def _render_slice_view(result: StudyScan, slice_index: int, scan: Scan, mask: Mask) -> SliceView:
    image = result.study.image(slice_index)
    findings = [finding for finding in result.findings if slice_index in finding.region]
    return SliceView(
        title=f"Slice {slice_index}: {text.STATUS_NAMES[scan.status]}" if result.study.is_volume else "",
        image_uri=overlays.encode_data_uri(overlays.resize_for_report(image)),
        heat_map_uri=overlays.encode_data_uri(overlays.render_heat_map(image, scan, result.frame)),
        outlines_uri=overlays.encode_data_uri(
            overlays.render_outlines(
                image,
                scan,
                result.frame,
                mask.get(slice_index),
                [finding.region[slice_index] for finding in findings],
                [finding.long_axis for finding in findings if finding.slice == slice_index and finding.long_axis],
            )
        ),
    )
