"""Segmenting one lesion in two scans in the same way, so that the difference of its volumes is its change."""

import math
from dataclasses import replace

import numpy as np

from easylens.comparison.counterparts import Sphere
from easylens.comparison.volume_change import copy_evidence
from easylens.imaging import Study
from easylens.measurement.prompted import measure_lesion_at
from easylens.results.lesion_mask import LesionMask
from easylens.results.study_findings import StudyFinding
from easylens.retrieval.version import LoadedVersion

MAX_SHARED_PROMPT_RATIO = 1.5  # of two long axes; sizes that differ more get their own prompts
MIN_DICE = 0.6  # with a detection's own mask. Below it, a sphere doesn't describe the lesion.


def measure_pair(
    version: LoadedVersion,
    studies: tuple[Study, Study],
    finding: StudyFinding,
    target: StudyFinding | Sphere,
    midlines: tuple[float | None, float | None],
) -> tuple[StudyFinding, StudyFinding] | None:
    """Return the lesion in both `studies`, or None if it can't be segmented alike in them.

    Args:
        version: The bank version whose segmenter is used.
        studies: That of `finding`, and the other.
        finding: A detection.
        target: The lesion in the other study: a detection, or its position and size.
        midlines: From `estimate_midline`, for each study.
    """
    detections = finding, target if isinstance(target, StudyFinding) else None
    spheres = [Sphere.from_finding(item) if isinstance(item, StudyFinding) else item for item in (finding, target)]
    smaller, larger = sorted(sphere.diameter_mm for sphere in spheres)
    if larger <= MAX_SHARED_PROMPT_RATIO * smaller:
        spheres = [sphere._replace(diameter_mm=math.sqrt(smaller * larger)) for sphere in spheres]
    measured = []
    for study, sphere, detection, midline_mm in zip(studies, spheres, detections, midlines, strict=True):
        assert study.geometry
        index = study.geometry.positions_to_voxels(sphere.center_mm).clip(0, np.array(study.geometry.shape) - 1)
        lesion = measure_lesion_at(version, study, index, sphere.diameter_mm, name=finding.name, midline_mm=midline_mm)
        if detection is None:
            measured.append(replace(lesion, id=None, score=finding.score))
        elif LesionMask.from_planes(lesion.region).compute_dice(LesionMask.from_planes(detection.region)) >= MIN_DICE:
            measured.append(copy_evidence(detection, lesion))
        else:
            return (finding, target) if isinstance(target, StudyFinding) else None
    return measured[0], measured[1]
