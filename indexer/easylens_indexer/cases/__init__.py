"""Cases: scans with their lesion annotations, from a table, a directory or in-memory records."""

from easylens_indexer.cases.case import Case, LabeledImage
from easylens_indexer.cases.validation import build_cases, read_cases

__all__ = ["Case", "LabeledImage", "build_cases", "read_cases"]
