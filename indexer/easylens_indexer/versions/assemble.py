"""Assembly of a whole version from the frozen fit and the feature tables, with neither the model nor any image."""

import math
from collections.abc import Collection
from copy import replace
from typing import Any

import numpy as np

from easylens.bank.groups import filter_groups_by_role
from easylens.bank.schema import Content, Description, LesionSizes, Points, State
from easylens.results.image_scan import Grid
from easylens_indexer.detection.base import FrozenFit
from easylens_indexer.detection.fitters import create_fitters
from easylens_indexer.detection.lesion_prototypes import fit_lesion_prototypes
from easylens_indexer.detection.volume.format2 import replace_landmarks
from easylens_indexer.features.feature_tables import (
    FeatureTables,
    convert_from_groups,
    convert_to_groups,
    drop_cases,
    get_finding_tables,
)
from easylens_indexer.versions.withdrawals import find_listed_cases


def assemble_version(
    frozen: FrozenFit, tables: FeatureTables, fitted_case_count: int, presets: dict[str, dict[str, Any]]
) -> Content:
    """Fit every derived group and vector table, and return the version's content."""
    frozen = replace(frozen, groups=replace_landmarks(frozen.groups, frozen.options.seed))
    derived_parts = [
        fit_lesion_prototypes(frozen, tables),
        *(fitter.fit_derived_arrays(frozen, tables) for fitter in create_fitters(frozen.options)),
    ]
    groups = frozen.groups | convert_to_groups(tables)
    points: dict[str, Points] = {}
    skip_reasons: dict[str, str] = {}
    for derived in derived_parts:
        groups |= derived.groups
        points |= derived.tables
        skip_reasons |= dict(derived.missing_requirements)
    filter_groups_by_role(groups, "derived")  # raises on an undeclared group
    lesion_sizes = {
        name: sizes
        for index, name in enumerate(frozen.findings)
        if (sizes := _summarize_lesion_sizes(get_finding_tables(tables, index)))
    }
    description = Description(
        recipe=replace(frozen.recipe, grid_range=_find_grid_range(frozen, tables)),
        findings=frozen.findings,
        case_count=len(tables["ledger"]["case"]),
        image_count=len(tables["images"]["case"]),
        patient_count=len(set(tables["ledger"]["patient"].tolist())),
        fitted_case_count=fitted_case_count,
        presets=presets,
        lesion_sizes=lesion_sizes,
        volume_skip_reasons=skip_reasons,
    )
    return Content(description, groups, points)


def assemble_without_cases(content: Content, case_ids: Collection[int]) -> Content:
    """Return `content` refitted without the rows of `case_ids`."""
    description = content.description
    tables = drop_cases(convert_from_groups(content.arrays), case_ids)
    return assemble_version(FrozenFit.from_content(content), tables, description.fitted_case_count, description.presets)


def assemble_without_withdrawn(content: Content, state: State) -> Content:
    """Return an older version's content without the withdrawn cases, so that a rollback may publish it."""
    case_ids = find_listed_cases(content.arrays["ledger"], state.withdrawn_cases, state.withdrawn_patients)
    return assemble_without_cases(content, case_ids)


def _find_grid_range(frozen: FrozenFit, tables: FeatureTables) -> tuple[Grid, ...]:
    """Return the smallest grid and the largest. Cases indexed in format 1 are represented by the recipe's grid."""
    case_grids = tables["grids"]["grid"].tolist() if "grids" in tables else []
    grids = [frozen.recipe.grid, *map(tuple, case_grids)]
    return min(grids, key=math.prod), max(grids, key=math.prod)


def _summarize_lesion_sizes(finding_tables: FeatureTables) -> LesionSizes | None:
    """Return the range of a finding's diameters, or None unless every one of its cases was measured."""
    sizes, means = finding_tables.get("sizes"), finding_tables.get("means")
    if sizes is None or means is None or not np.isin(means["case"], sizes["case"]).all():
        return None
    return LesionSizes(mm=_compute_range(sizes["mm"], 1), of_width=_compute_range(sizes["share"], 4))


def _compute_range(values: np.ndarray, digits: int) -> tuple[float, float] | None:
    finite = values[np.isfinite(values)]
    return (round(float(finite.min()), digits), round(float(finite.max()), digits)) if len(finite) else None
