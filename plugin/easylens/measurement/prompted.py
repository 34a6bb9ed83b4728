"""Segmentation and measurement of a lesion at a given position, such as a reader's mark or a prior scan's finding."""

import math

import numpy as np
from numpy.typing import ArrayLike

from easylens.errors import InputError
from easylens.imaging import Study
from easylens.measurement.lesions import measure_lesion
from easylens.measurement.segmentation import SpherePrompt
from easylens.measurement.segmenter import Segmenter
from easylens.results.study_findings import StudyFinding
from easylens.retrieval.version import LoadedVersion


def measure_lesion_at(
    version: LoadedVersion | None,
    study: Study,
    center_index: ArrayLike,
    diameter_mm: float,
    *,
    name: str,
    score: float = math.nan,
    midline_mm: float | None = None,
) -> StudyFinding:
    """Segment and measure the lesion at a position. It is assumed to exist: the mask is never empty.

    Args:
        version: The bank version whose segmenter for `name` is used. If it is None or lacks `name`, the default is.
        study: The scan.
        center_index: The lesion's approximate center, as a fractional (slice, row, column).
        diameter_mm: Its approximate long axis, in pixels if the study has no spacing.
        name: The finding's name.
        score: The finding's score.
        midline_mm: From `estimate_midline`, for the finding's side.
    """
    center, shape = np.asarray(center_index, float), np.array([len(study), *study.size[::-1]])
    if center.shape != (3,) or not ((center >= -0.5) & (center <= shape - 0.5)).all():
        raise InputError(f"center_index must be a (slice, row, column) within {shape.tolist()}, got {center.tolist()}.")
    if not 0 < diameter_mm < math.inf:
        raise InputError(f"diameter_mm must be positive and finite, got {diameter_mm}.")
    segmenter = Segmenter()
    if version and name in version.description.findings:
        segmenter = Segmenter.from_groups(version.arrays, version.description.findings.index(name))
    mask = SpherePrompt(center, diameter_mm).segment_lesion(study, segmenter)
    return measure_lesion(study, mask, midline_mm, name=name, score=score)
