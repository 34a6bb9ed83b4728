"""The JSON responses that the review page renders."""

import base64
from collections import Counter
from collections.abc import Iterable
from typing import Any

import numpy as np

from easylens.imaging import Study
from easylens.imaging.windows import is_ct_window
from easylens.measurement.laterality import classify_side
from easylens.results.study_findings import SimilarCase, StudyFinding
from easylens_reports import cards, contours, multiplanar_views, text
from easylens_reports.formatting import format_candidate_label
from easylens_review.edits import ListItem, build_items, find_item
from easylens_review.measuring import get_unchanged_detection, preview_item
from easylens_review.session import ReviewSession
from easylens_review.worklist import CachedScan, Worklist, WorklistEntry

type Json = dict[str, Any]

CT_WINDOWS = {"Lung": (-1350, 150), "Soft tissue": (-160, 240), "Bone": (-500, 1300), "Brain": (0, 80)}  # in HU


def build_session_view(session: ReviewSession) -> Json:
    status = session.staging
    return {
        "studies": [_build_entry_view(session.worklist, entry) for entry in session.worklist.entries],
        "teaching": {
            "state": status.state,
            "message": status.message,
            "version": status.version,
            "notes": status.notes,
            "tables": status.tables,
            "edits": status.edit_count,
            "outdated": status.edit_count != session.edit_count,
        },
        "cases_file": str(session.worklist.directory.cases_path),
    }


def _build_entry_view(worklist: Worklist, entry: WorklistEntry) -> Json:
    view: Json = {"name": entry.name, "state": entry.state, "message": entry.message, "revision": entry.revision}
    if entry.scan:
        reading = worklist.get_record(entry.scan).reading
        view |= {"full": reading.is_complete, "roles": Counter(annotation.role for annotation in reading.annotations)}
    return view


def build_study_view(worklist: Worklist, study_index: int) -> Json:
    """Return the properties of a study that no edit changes. They don't depend on its scan."""
    study = worklist.load_study(study_index)
    geometry = study.geometry
    if geometry:
        row_spacing, column_spacing = np.linalg.norm(geometry.steps[1:], axis=1).tolist()
    else:
        row_spacing = column_spacing = study.pixel_mm or 1
    preset_windows = CT_WINDOWS if study.window and is_ct_window(study.window) else {}
    return {
        "size": study.size,
        "pixel": (column_spacing, row_spacing),
        "unit": multiplanar_views.get_length_unit(study),
        "depths": geometry.depths.tolist() if geometry and study.is_volume else None,
        "slices": [" · ".join(cards.describe_location(study, index)) for index in range(len(study))],
        "edges": multiplanar_views.get_edge_letters(study),
        "windows": {"Bank's": study.display_range} | preset_windows,
        "has_patient": bool(study.patient),
    }


def build_reading_view(worklist: Worklist, study_index: int) -> Json:
    """Return the editable state of a study, with its revision."""
    scan = worklist.get_scan(study_index)
    entry = worklist.entries[study_index]
    study = worklist.load_study(study_index)
    with worklist.save_lock:
        record, revision = worklist.get_record(scan), entry.revision
    replaced_hash = record.reading.replaced_labels_hash
    return {
        "revision": revision,
        "summary": text.format_summary(scan.result),
        "names": list(filter(None, record.finding_names)),
        "items": [
            _build_item_view(item, index, scan, study) for index, item in enumerate(build_items(record, scan.proposals))
        ],
        "full": record.reading.is_complete,
        "patient": record.reading.patient_id,
        "held": record.has_prior_reading or entry.conflicting_labels_hash is not None,
        "replace": replaced_hash is not None and entry.conflicting_labels_hash in (None, replaced_hash),
        "can_undo": bool(record.undo_stack),
        "can_redo": bool(record.redo_stack),
    }


def _build_item_view(item: ListItem, item_index: int, scan: CachedScan, study: Study) -> Json:
    location = item.location
    unchanged_detection = get_unchanged_detection(item, scan)
    center = (
        multiplanar_views.compute_view_center(study, unchanged_detection) if unchanged_detection else location.point
    )
    view = location.model_dump(exclude={"position_mm"}) | {
        "id": item.id,
        "mark": item.annotation_index,
        "role": item.role,
        "view_center": center._asdict(),
        "span": multiplanar_views.compute_view_span(location.diameter),
        "where": cards.describe_location(study, round(center.slice)),
    }
    if item.proposal_index is None:
        side = classify_side(location.position_mm, scan.midline_mm)
        label = f"A{item_index - len(scan.proposals) + 1}"
        return view | {"kind": "mark", "label": label, "side": side, "evidence": []}
    detection = scan.detections[item.proposal_index]
    candidate_rank = item.proposal_index - len(scan.result.findings) + 1
    return view | {
        "kind": "candidate" if candidate_rank > 0 else "finding",
        "label": format_candidate_label(candidate_rank) if candidate_rank > 0 else str(item.proposal_index + 1),
        "side": detection.side,
        "evidence": cards.describe_evidence(detection),
    }


def preview_finding(worklist: Worklist, study_index: int, item_id: str) -> StudyFinding | None:
    """Return an item as it would be exported. Return None if an edit has removed it, or it is too large to preview."""
    scan = worklist.get_scan(study_index)
    item = next((item for item in build_items(worklist.get_record(scan), scan.proposals) if item.id == item_id), None)
    return item and preview_item(item, scan, worklist.load_study(study_index))


def build_measurements_view(worklist: Worklist, study_index: int, item_id: str) -> Json:
    """Return an item's measurements as text, and its outlines and long axis in source pixels."""
    if (finding := preview_finding(worklist, study_index, item_id)) is None:
        return {"measurements": [], "outlines": {}, "key_slice": None, "long_axis": []}
    return {
        "measurements": cards.describe_measurements(worklist.load_study(study_index), finding),
        "outlines": contours.trace_slice_outlines(finding),
        "key_slice": finding.slice,
        "long_axis": finding.long_axis,
    }


def build_planes_view(planes: Iterable[multiplanar_views.Plane], finding: StudyFinding | None) -> Json:
    """Return multiplanar views, each with its values as base64 of little-endian float32, and `finding`'s overlay."""
    plane_views = [
        {
            "name": plane.name,
            "edges": plane.edges,
            "values": base64.b64encode(plane.values.astype("<f4").tobytes()).decode(),
            "overlay": finding and contours.build_plane_overlay(plane, finding)._asdict(),
        }
        for plane in planes
    ]
    return {"side": multiplanar_views.PLANE_SIZE, "planes": plane_views}


def build_similar_cases_view(session: ReviewSession, study_index: int, item_id: str) -> Json:
    """Return an item's similar cases. Withdrawals are read on every call, since they can follow the scan."""
    worklist = session.worklist
    scan = worklist.get_scan(study_index)
    item = find_item(worklist.get_record(scan), scan.proposals, item_id)
    similar_cases = () if item.proposal_index is None else scan.detections[item.proposal_index].similar
    if not similar_cases:
        return {"groups": {}, "pending": False, "note": ""}
    withdrawn_ids = set(worklist.scanner.bank.read_state().withdrawn_cases)
    remaining_cases = [similar for similar in similar_cases if int(similar.case, 16) not in withdrawn_ids]

    future = session.request_thumbnails(study_index)
    thumbnails: dict[SimilarCase, cards.CloseUp] = {}
    is_pending = session.has_cases and not future.done()
    if is_pending:
        note = "Loading thumbnails from the cases file…"
    elif not session.has_cases:
        note = "To show file names and thumbnails, start the review with --cases and the bank's cases file."
    elif error := future.exception():
        note = f"Thumbnails are unavailable. {error}"
    else:
        note, thumbnails = "", future.result()
    groups = {
        heading: [_build_neighbor_view(neighbor) for neighbor in neighbors]
        for heading, neighbors in cards.group_neighbors(remaining_cases, thumbnails, session.get_case_names()).items()
    }
    return {"groups": groups, "pending": is_pending, "note": note}


def _build_neighbor_view(neighbor: cards.Neighbor) -> Json:
    caption, case_name, thumbnail = neighbor
    view: Json = {"caption": caption, "case": case_name, "picture": None}
    if thumbnail:
        name, uri, edge_letters, marker_size, span, _ = thumbnail
        view["picture"] = {"name": name, "uri": uri, "edges": edge_letters, "ring": marker_size, "span": span}
    return view
