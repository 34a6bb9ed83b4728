"""The options of `easylens scan` and its output for one study. Both cross to and from a worker process."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

from easylens.scan_options import ScanOptions
from easylens.settings import Lookup

if TYPE_CHECKING:
    from easylens.export.exporting import Destination
    from easylens_reports.scan_page import Section

JsonFormat = Literal["slice", "study"]


@dataclass(frozen=True, kw_only=True)
class ScanJob(ScanOptions):
    """What to scan, and what to write."""

    bank: str
    sources: list[str]
    query: tuple[str, ...]  # the DICOMweb server and filters that found `sources`, if any
    masks: list[Path]  # none, or one for each source
    mask_labels: list[str] | None
    json_format: JsonFormat | None
    report: Path | None
    cases: Path | None
    heat_map: Path | None
    destination: Destination | None


@dataclass(frozen=True, kw_only=True)
class LensOptions:
    """How to open the bank and load its model."""

    version: int | None
    preset: str
    lookup: Lookup
    settings: dict[str, Any]
    model: str | None
    device: str | None
    dtype: str | None
    trust_remote_code: bool


class RunDescription(NamedTuple):
    bank_version: int
    conditions: tuple[object, ...]  # the version's digest and the resolved settings
    introduction: str  # of a report


@dataclass
class StudyOutput:
    series_records: list[Any] = field(default_factory=list)  # from `dump_series_result`
    sections: list[Section] = field(default_factory=list)
    notices: list[str] = field(default_factory=list)
    case_names: dict[str, str] = field(default_factory=dict)  # from `text.build_case_names`
    write_error: str | None = None  # the study was scanned, but its files couldn't be written
