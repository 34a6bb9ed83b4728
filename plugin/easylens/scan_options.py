"""The options of a scan. This module doesn't import torch, so a worker's parent process can use it."""

from dataclasses import dataclass

from easylens.settings import DEFAULT_CANDIDATE_COUNT


@dataclass(frozen=True, kw_only=True)
class ScanOptions:
    """The arguments of `read_study` and `scan_study` that all studies of a run share."""

    window: str | None = None  # for a bank that has none
    series: str | None = None
    study_size: int | None = None
    candidates: int = DEFAULT_CANDIDATE_COUNT
    similar: int = 0
