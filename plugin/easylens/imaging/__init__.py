"""Readers for scans and masks, shared by indexing, scanning and question answering."""

from easylens.imaging.reader import read_study
from easylens.imaging.study import Study
from easylens.imaging.windows import normalize_window

__all__ = ["Study", "normalize_window", "read_study"]
