"""The outcome for each series of a DICOM study. Any other input counts as a study with one series."""

from collections.abc import Sequence
from dataclasses import dataclass

from easylens.results.study_scan import StudyScan

_STATUS_ORDER = ("flagged", "uncalibrated", "not_flagged", "foreign")


@dataclass(frozen=True, kw_only=True)
class SeriesResult:
    """A series, with its scan or the reason why it was skipped. One that is out of distribution may have both."""

    source: str  # with `window` and `selector`, the arguments of `read_study`
    window: str | None = None
    selector: str | None = None
    number: int | None = None  # None unless the source lists its series
    modality: str = ""
    series_uid: str | None = None
    study_uid: str | None = None
    study_date: str | None = None  # YYYY-MM-DD
    scan: StudyScan | None = None
    skip_reason: str | None = None

    @property
    def name(self) -> str:
        return f"{self.source}, series {self.selector}" if self.selector else self.source

    @property
    def label(self) -> str:
        return f"Series {self.series_uid if self.number is None else self.number}"


def select_primary_series(results: Sequence[SeriesResult]) -> SeriesResult:
    """Return the scanned series that decides the study's status: of the flagged ones, the one with most slices."""
    scanned = [(result, result.scan) for result in results if result.scan]
    return min(scanned, key=lambda pair: (_STATUS_ORDER.index(pair[1].status), -len(pair[1].study)))[0]
