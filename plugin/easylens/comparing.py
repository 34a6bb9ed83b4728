"""Comparing two scans of a patient: which lesions are new, and which have grown, shrunk or resolved."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from easylens.backbones.encoder import Encoder
from easylens.comparison.pairing import check_pair, register_pair
from easylens.comparison.tracking import LesionTracker
from easylens.imaging import Study
from easylens.lens import Lens
from easylens.measurement.lesions import drop_duplicate_findings
from easylens.progress import Progress, ignore_progress
from easylens.results.lesion_changes import CHANGES
from easylens.results.study_comparison import StudyComparison
from easylens.results.study_findings import StudyFinding
from easylens.results.study_scan import StudyScan
from easylens.studies import scan_study


def compare_studies(
    lens: Lens,
    prior: Study | StudyScan,
    current: Study | StudyScan,
    encoder: Encoder | None = None,
    *,
    same_patient: bool = False,
    progress: Progress = ignore_progress,
) -> StudyComparison:
    """Register two volumes, look for each scan's findings in the other, and measure how they have changed.

    Args:
        lens: The bank and its settings.
        prior: From `read_study`, with the bank's window. A `StudyScan` of the lens's version isn't scanned again.
        current: Likewise, the later scan.
        encoder: As in `scan_study`.
        same_patient: Skip the checks of the patient ids and of the anatomy.
        progress: Called with each stage's name, completed count and total.

    Raises:
        InputError: If the scans aren't volumes of one patient, in the order of their dates.
    """
    lens = lens.held()
    prior_study, current_study = (item.study if isinstance(item, StudyScan) else item for item in (prior, current))
    for study in (prior_study, current_study):
        lens.description.recipe.resolve_window(study.window)
    interval_days = check_pair(prior_study, current_study, same_patient)
    if not lens.description.recipe.window:
        prior_study, current_study = prior_study.native_study, current_study.native_study
    progress("Registering", 0, 1)
    registration = register_pair(prior_study, current_study, same_patient)
    progress("Registering", 1, 1)

    def get_scan(item: Study | StudyScan, study: Study, name: str) -> StudyScan:
        nonlocal encoder
        if isinstance(item, StudyScan) and item.bank_version == lens.version and item.changes is None:
            return item
        encoder = encoder or lens.encoder()
        return scan_study(lens, study, encoder, progress=partial(progress, f"Scanning the {name} study"))

    scans = get_scan(prior, prior_study, "prior"), get_scan(current, current_study, "current")
    steps, _ = lens.get_state()
    models = {lens.description.findings[index]: model for index, model in steps.volume_detector.models.items()}
    progress("Matching lesions", 0, 1)
    changes = LesionTracker(steps.version, models, scans, registration, interval_days).track_lesions()
    progress("Matching lesions", 1, 1)
    changes.sort(key=lambda lesion: (CHANGES.index(lesion.change), -(lesion.finding.volume_mm3 or 0)))
    current_scan = _replace_findings(scans[1], [lesion.current for lesion in changes if lesion.current])
    return StudyComparison(
        _replace_findings(scans[0], [lesion.prior for lesion in changes if lesion.prior]),
        replace(current_scan, changes=tuple(changes)),
        interval_days,
    )


def _replace_findings(scan: StudyScan, findings: Sequence[StudyFinding]) -> StudyScan:
    """Return `scan` with the compared lesions as its findings, which may include some that only the other flagged."""
    if not findings:
        return scan
    distinct = {id(finding) for finding in drop_duplicate_findings([*findings, *scan.candidates])}
    candidates = [candidate for candidate in scan.candidates if id(candidate) in distinct]
    return replace(scan, status="flagged", findings=list(findings), candidates=candidates)
