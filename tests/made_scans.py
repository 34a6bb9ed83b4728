"""Study scans with given findings, built without a model."""

from dataclasses import replace
from pathlib import Path

import numpy as np

from easylens.imaging import Study
from easylens.results.lesion_changes import LesionChange
from easylens.results.study_findings import StudyFinding
from easylens.results.study_scan import StudyScan


def make_study_scan(*sides_and_sizes, name="lung nodule"):
    """Return a scan with one (side, diameter_mm) finding per slice. The patient's left is the image's right."""
    boxes = {"left": (70, 40, 76, 46), "right": (20, 40, 26, 46), None: (70, 40, 76, 46)}
    findings = [
        StudyFinding(
            name, 1.0, None, slice_index, (slice_index,), boxes[side], boxes[side], None, None, diameter_mm, side
        )
        for slice_index, (side, diameter_mm) in enumerate(sides_and_sizes)
    ]
    study = Study(Path("ct"), np.zeros((8, 100, 100), np.uint8))
    return StudyScan(
        study=study, bank_version=1, status="flagged" if sides_and_sizes else "not_flagged", findings=findings
    )


def attach_changes(scan, *changes):
    """Return `scan` as if it was compared with a prior scan, with one of `changes` for each finding."""
    lesions = []
    for index, (finding, change) in enumerate(zip(scan.findings, changes, strict=True)):
        current = replace(finding, id=str(index), volume_mm3=150.0)
        prior = replace(current, volume_mm3={"grown": 100.0, "shrunk": 300.0}.get(change, 150.0))
        lesions.append(
            LesionChange(
                id=current.id,
                change=change,
                prior=None if change == "new" else prior,
                current=None if change == "resolved" else current,
                prior_position_mm=None,
                current_position_mm=None,
            )
        )
    findings = [lesion.current for lesion in lesions if lesion.current]
    return replace(scan, findings=findings, status="flagged" if findings else "not_flagged", changes=tuple(lesions))
