"""The result of comparing two scans of a patient."""

from dataclasses import dataclass

from easylens.results.lesion_changes import LesionChange
from easylens.results.study_scan import StudyScan


@dataclass(frozen=True)
class StudyComparison:
    """Two scans whose findings are the compared lesions. A lesion has one `id` in both."""

    prior: StudyScan
    current: StudyScan  # has the `changes`, so a question about it includes them
    interval_days: int | None  # None unless both scans have dates

    @property
    def lesions(self) -> tuple[LesionChange, ...]:
        """New lesions first, and then the grown, shrunk, resolved, stable and not comparable ones."""
        return self.current.changes or ()

    @property
    def unexamined(self) -> list[str]:
        """Sentences on what either scan doesn't cover."""
        prior, current = self.prior.unexamined, self.current.unexamined
        return [
            *(sentence if sentence in prior else f"Current scan: {sentence}" for sentence in current),
            *(f"Prior scan: {sentence}" for sentence in prior if sentence not in current),
        ]
