"""How each lesion has changed between two scans of a patient."""

import math
from dataclasses import dataclass
from typing import Literal

from easylens.imaging.study import Point
from easylens.results.study_findings import StudyFinding

type Change = Literal["new", "grown", "shrunk", "resolved", "stable", "not_comparable"]
CHANGES: tuple[Change, ...] = ("new", "grown", "shrunk", "resolved", "stable", "not_comparable")  # in listing order


@dataclass(frozen=True, kw_only=True)
class LesionChange:
    """One lesion that was flagged in either scan. `prior` or `current` is None where it wasn't found."""

    id: str  # also the `id` of both findings
    change: Change
    prior: StudyFinding | None
    current: StudyFinding | None
    prior_position_mm: Point | None  # where it lies, or was looked for; None outside the scan
    current_position_mm: Point | None
    repeatability_percent: float | None = None  # what a change in volume of this sign must exceed to count
    interval_days: int | None = None
    reason: str | None = None  # one sentence on why it is not comparable

    @property
    def finding(self) -> StudyFinding:
        """The lesion's latest measurements."""
        finding = self.current or self.prior
        assert finding
        return finding

    @property
    def name(self) -> str:
        return self.finding.name

    @property
    def volume_change_mm3(self) -> float | None:
        volumes = self._get_volumes()
        return volumes and round(volumes[1] - volumes[0], 1)

    @property
    def volume_change_percent(self) -> float | None:
        volumes = self._get_volumes()
        return volumes and round(100 * (volumes[1] / volumes[0] - 1), 1)

    @property
    def doubling_time_days(self) -> float | None:
        """Under exponential growth, and negative for a halving time. None unless the lesion has grown or shrunk."""
        volumes = self._get_volumes()
        if not (volumes and self.interval_days and self.change in ("grown", "shrunk")):
            return None
        return round(self.interval_days / math.log2(volumes[1] / volumes[0]), 1)

    def _get_volumes(self) -> tuple[float, float] | None:
        prior, current = (finding and finding.volume_mm3 for finding in (self.prior, self.current))
        return (prior, current) if prior and current and self.change != "not_comparable" else None
