"""Export of a study's accepted lesions, each time as a revision of the previous export."""

from collections import Counter
from collections.abc import Callable
from copy import replace
from hashlib import sha256
from threading import Lock

from pydantic import TypeAdapter, ValidationError

from easylens.errors import InputError
from easylens.export.revisions import ReportReference, Revision
from easylens.imaging import Study
from easylens.results.image_scan import Status
from easylens.results.study_scan import StudyScan
from easylens_reports.formatting import format_count
from easylens_review.decisions import StudyRecord
from easylens_review.directory import write_private_text
from easylens_review.edits import build_items
from easylens_review.measuring import measure_item
from easylens_review.worklist import CachedScan, Worklist

type Exporter = Callable[[StudyScan, str, ReportReference | None], str]  # a destination's `export`

_REVISION_ADAPTER = TypeAdapter(Revision)


class ReviewExporter:
    """Exports accepted lesions, and stores each series' latest `Revision` in the review directory's `exports/`."""

    def __init__(self, worklist: Worklist, exporter: Exporter) -> None:
        self._worklist, self._exporter = worklist, exporter
        self._lock = Lock()

    def export_study(self, study_index: int) -> str:
        """Export one study, and return a message that names the destination."""
        worklist = self._worklist
        scan, study = worklist.get_scan(study_index), worklist.load_study(study_index)
        # Equal pixels under other UIDs are another series, whose reports this one doesn't supersede.
        series_uids = sorted({instance.series for instance in study.stored_instances})
        series_digest = sha256(repr((scan.case_id, series_uids)).encode()).hexdigest()[:16]
        path = worklist.directory.path / "exports" / f"{series_digest}.json"
        with self._lock:
            result = build_accepted_result(scan, worklist.get_record(scan), study)
            try:
                revision = _REVISION_ADAPTER.validate_json(path.read_bytes()).derive_successor(result)
            except FileNotFoundError:
                revision = Revision.from_result(result)
            except ValidationError:
                raise InputError(f"{path} is damaged. Restore it, or delete it to export a first revision.") from None
            destination = self._exporter(result, worklist.entries[study_index].name, revision.predecessor)
            path.parent.mkdir(0o750, exist_ok=True)
            write_private_text(path, _REVISION_ADAPTER.dump_json(revision).decode())
        revision_text = f", as revision {revision.number}," if revision.predecessor else ""
        return f"Exported {format_count(len(result.findings), 'accepted lesion')}{revision_text} to {destination}"


def build_accepted_result(scan: CachedScan, record: StudyRecord, study: Study) -> StudyScan:
    """Return the scan's result with the accepted lesions as its findings, and the status that they imply.

    Raises:
        InputError: If a finding is undecided, since omitting it would report that it is absent.
    """
    items = build_items(record, scan.proposals)
    finding_roles = Counter(item.role for item in items[: len(scan.result.findings)])
    if finding_roles[None] and scan.result.status == "flagged":
        raise InputError(f"Decide every finding before you export. This study has {finding_roles[None]} left.")
    findings = [measure_item(item, scan, study) for item in items if item.role == "lesion"]

    status: Status = scan.result.status
    if findings:
        status = "flagged"
    elif status == "flagged" and not finding_roles["ignore"]:
        status = "not_flagged"
    unexamined = scan.result.unexamined
    if unsure_count := sum(item.role == "ignore" for item in items):
        unexamined += (f"Not listed, as the reader was unsure: {format_count(unsure_count, 'location')}.",)
    return replace(scan.result, study=study, status=status, findings=findings, candidates=[], unexamined=unexamined)
