"""The prior scans of a review, each registered with its study when the page first asks for it."""

from collections.abc import Mapping
from functools import lru_cache
from threading import Lock
from typing import TYPE_CHECKING

import numpy as np

from easylens.errors import InputError
from easylens.imaging import Study, read_study
from easylens_reports.multiplanar_views import SlicePoint, locate_position
from easylens_review.worklist import STUDY_CACHE_SIZE, Worklist

if TYPE_CHECKING:
    from easylens.comparison.registration import Registration


class PriorScans:
    """Finds the point of a prior scan that matches a point of a study.

    Args:
        worklist: The studies.
        sources: The path or URL of each prior scan, by its study's name.
        series: The series to read from a prior scan's DICOM directory.
        same_patient: As in `compare_studies`.
    """

    def __init__(
        self, worklist: Worklist, sources: Mapping[str, str], series: str | None = None, same_patient: bool = False
    ) -> None:
        self._worklist, self._sources, self._series, self._same_patient = worklist, sources, series, same_patient
        self._lock = Lock()
        self._get_registration = lru_cache(STUDY_CACHE_SIZE)(self._register_prior)

    def has_prior(self, study_index: int) -> bool:
        return self._worklist.entries[study_index].name in self._sources

    def locate_point(self, study_index: int, point: SlicePoint, diameter_mm: float) -> tuple[Study, SlicePoint]:
        """Return the prior scan, and its match of a lesion at `point`. Raise `InputError` if it has none."""
        from easylens.comparison.local_matching import match_position

        with self._lock:
            registration = self._get_registration(study_index)
        if isinstance(registration, str):
            raise InputError(registration)
        prior, current = registration.prior, registration.current
        position_mm = np.array(current.study.position_mm(*point))
        match = match_position(current, prior, registration.map_to_prior, position_mm, diameter_mm / 2)
        prior_point = locate_position(prior.study, tuple(match.position_mm.tolist()))
        if not (prior_point and prior.covers_positions(match.position_mm[None])[0]):
            raise InputError("The prior scan doesn't cover this position.")
        return prior.study, prior_point

    def _register_prior(self, study_index: int) -> Registration | str:
        """Return the registration, or the message of its error, which is then not attempted again."""
        from easylens.comparison.pairing import register_pair

        study = self._worklist.load_study(study_index)
        if not self.has_prior(study_index):
            return "This study has no prior scan."
        try:
            source = self._sources[self._worklist.entries[study_index].name]
            prior = read_study(source, self._worklist.scanner.window, series=self._series)
            return register_pair(prior, study, self._same_patient)
        except InputError as error:
            return str(error)
