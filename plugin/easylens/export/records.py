"""A study's findings as the JSON values that `scan` and `ask` print."""

from typing import Any

from easylens.results.schema import build_finding_records
from easylens.results.study_scan import StudyScan


def ranked_records(result: StudyScan) -> dict[str, list[dict[str, Any]]]:
    """Return `study_findings` and `study_candidates`, each ranked from 1."""
    return {
        "study_findings": [record.model_dump() for record in build_finding_records(result.findings)],
        "study_candidates": [record.model_dump() for record in build_finding_records(result.candidates)],
    }
