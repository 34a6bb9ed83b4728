"""Retrieval of the bank's lesions and hard negatives that are most similar to a detection."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np
import torch

from easylens.bank.schema import Arrays
from easylens.results.study_findings import SimilarCase, StudyFinding
from easylens.results.study_scan import StudyScan
from easylens.retrieval.tables import VectorTable
from easylens.retrieval.version import LoadedVersion

MAX_SIMILAR_COUNT = 100
OVERFETCH_FACTOR = 8  # points fetched for each case listed, since one case has several points


def find_similar_cases(
    version: LoadedVersion, tables: Mapping[str, VectorTable], key: np.ndarray, finding_index: int, count: int
) -> tuple[SimilarCase, ...]:
    """Return the `count` nearest lesions, then as many hard negatives, excluding everyone withdrawn up to now.

    Args:
        version: The loaded bank.
        tables: Its table of lesions and then its table of hard negatives, by name.
        key: The detection's unit vector, [key width].
        finding_index: Only this finding's points are searched.
        count: The number of cases of each kind.
    """
    version.withdrawals.refresh()
    query = torch.tensor(key)[None]
    similar_cases: list[SimilarCase] = []
    for kind, (table_name, table) in zip(("lesion", "look_alike"), tables.items(), strict=True):
        columns = version.columns[table_name]
        is_withdrawn = version.withdrawals.get_withdrawn_mask(columns)
        limit = OVERFETCH_FACTOR * count + int(is_withdrawn.sum())
        rows, similarities = table.find_nearest(query, limit, finding_index)
        distinct_cases: dict[object, SimilarCase] = {}
        for row, similarity in zip(rows[0].tolist(), similarities[0].tolist(), strict=True):
            if row >= 0 and not is_withdrawn[row]:
                case = _build_similar_case(kind, similarity, columns, row)
                distinct_cases.setdefault((case.case, case.position_mm), case)
        similar_cases += list(distinct_cases.values())[:count]
    return tuple(similar_cases)


def exclude_withdrawn_cases(version: LoadedVersion, result: StudyScan) -> StudyScan:
    """Return a stored result of `version` without the similar cases of anyone withdrawn up to now."""
    if not any(finding.similar for finding in (*result.findings, *result.candidates)):
        return result
    version.withdrawals.refresh()
    withdrawn_ids = {
        case_id
        for columns in version.columns.values()
        for case_id in columns["case"][version.withdrawals.get_withdrawn_mask(columns)].tolist()
    }

    def filter_findings(findings: list[StudyFinding]) -> list[StudyFinding]:
        return [
            replace(finding, similar=tuple(case for case in finding.similar if int(case.case, 16) not in withdrawn_ids))
            for finding in findings
        ]

    return replace(result, findings=filter_findings(result.findings), candidates=filter_findings(result.candidates))


def _build_similar_case(kind: str, similarity: float, columns: Arrays, row: int) -> SimilarCase:
    point = {name: column[row].item() for name, column in columns.items()}
    position_mm = tuple(round(point[f"{axis}_mm"], 1) for axis in "xyz") if "x_mm" in point else None
    diameter_mm = round(point["diameter_mm"], 1) if "diameter_mm" in point else None
    return SimilarCase(kind, round(similarity, 4), diameter_mm, f"{point['case']:016x}", position_mm)  # type: ignore[arg-type]
