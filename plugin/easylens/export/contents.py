"""What a study's exported files share: their text, their fingerprint, and the assignment of findings to masks."""

import math
from collections.abc import Iterable
from dataclasses import replace
from hashlib import sha256
from importlib.metadata import version

import numpy as np

from easylens.imaging.study import Study
from easylens.results.study_findings import StudyFinding
from easylens.results.study_scan import StudyScan

RELEASE = version("easylens")
RESEARCH_NOTICE = "Research output, not for clinical use."

type Layer = dict[int, StudyFinding]  # non-overlapping findings, by their 1-based rank


def format_label(rank: int, finding: StudyFinding) -> str:
    """Return a label such as "1. lung nodule"."""
    return f"{rank}. {finding.name or 'lesion'}"


def get_score(finding: StudyFinding) -> float | None:
    """Return the detection score, or None for a lesion that a reader added."""
    return None if math.isnan(finding.score) else finding.score


def build_result_statement(result: StudyScan) -> str:
    """Return the text that states the export's limits. It never calls a study without findings normal."""
    sentences = [RESEARCH_NOTICE]
    if skipped_count := sum(scan.status == "foreign" for scan in result.scans):
        sentences.append(f"Not analyzed, as out of distribution: {skipped_count} of {len(result.scans)} images.")
    sentences += result.unexamined
    if result.status == "uncalibrated":
        sentences.append("The bank has no threshold, so its top detections may be normal tissue.")
    elif not result.findings and result.status != "foreign":
        sentences.append("No finding is listed.")
    return " ".join([*sentences, "This result does not rule out disease."])


def compute_result_fingerprint(result: StudyScan) -> str:
    """Return a digest of what is exported, which makes exporting idempotent.

    It excludes candidates, similar cases and cues, so options that only change those give the same UIDs.
    """
    study = result.study
    findings = [replace(finding, similar=(), cue=None) for finding in result.findings]
    identity = (RELEASE, study.patient, study.stored_instances, result.bank_version)
    digest = sha256(repr((*identity, result.status, build_result_statement(result), findings)).encode())
    digest.update("".join(f"{lesion.id}{lesion.change}" for lesion in result.changes or ()).encode())
    for finding in findings:
        for slice_index, mask in sorted(finding.region.items()):
            digest.update(repr(slice_index).encode() + np.packbits(mask).tobytes())
    return digest.hexdigest()


def split_into_layers(findings: Iterable[StudyFinding]) -> list[Layer]:
    """Assign each finding to the first layer in which it overlaps nothing, since a label map has one value a pixel."""
    layers: list[Layer] = []
    for rank, finding in enumerate(findings, 1):
        for layer in layers:
            if not any(_has_overlap(finding, other) for other in layer.values()):
                layer[rank] = finding
                break
        else:
            layers.append({rank: finding})
    return layers


def _has_overlap(first: StudyFinding, second: StudyFinding) -> bool:
    shared_slices = first.region.keys() & second.region.keys()
    return any((first.region[index] & second.region[index]).any() for index in shared_slices)


def build_label_map(study: Study, layer: Layer) -> np.ndarray:
    """Return [slices, rows, columns] labels in the study's stored orientation: each key of `layer`, and 0 elsewhere."""
    label_map = np.zeros((len(study), *study.size[::-1]), np.min_scalar_type(max(layer)))
    for label, finding in layer.items():
        for slice_index, mask in finding.region.items():
            label_map[slice_index][mask] = label
    return study.axis_transform.apply_inverse(label_map)
