"""A bank's feature tables: size-capped rows of its cases, from which every version is derived afresh.

Each row has its case and patient, so it can be removed. Each has a seeded priority, and a full table keeps the lowest
values, so the result doesn't depend on the order in which cases arrive.
"""

from collections.abc import Collection, Mapping, Sequence

import numpy as np

from easylens.bank.groups import GROUPS, filter_groups_by_role, get_group_prefix, select_finding_groups
from easylens.bank.schema import Arrays
from easylens.numerics.stored_arrays import format_group_name

FeatureTables = dict[str, Arrays]  # by table name: its columns
SUMS_TABLE = "sums"  # running totals instead of rows, from which a case can't be subtracted
TRACES_TABLE = "traces"  # the cases that contributed to those totals, or to the frozen fit
# A calibration counts patients, so the many slices of a few studies must not evict other patients from these.
_PATIENT_COVERING_TABLES = ("normals", "lesions", "means", "supports")


def select_rows(table: Arrays, selection: np.ndarray | slice) -> Arrays:
    """Index every column of `table` with `selection`."""
    return {name: column[selection] for name, column in table.items()}


def concatenate_rows(tables: Sequence[Arrays]) -> Arrays:
    """Concatenate the columns that the first of `tables` has."""
    return {name: np.concatenate([table[name] for table in tables]) for name in tables[0]}


def index_group_names(tables: FeatureTables, finding_index: int) -> FeatureTables:
    """Return one finding's tables under their stored names, PREFIX_INDEX."""
    return {format_group_name(prefix, finding_index): table for prefix, table in tables.items()}


def get_finding_tables(tables: FeatureTables, finding_index: int) -> FeatureTables:
    """Return one finding's tables by prefix: the inverse of `index_group_names`."""
    return select_finding_groups(tables, finding_index)


def merge_tables(table_sets: Sequence[FeatureTables], capacity: int) -> FeatureTables:
    """Concatenate the tables of each name, sort their rows by priority, and cap them in proportion to `capacity`."""
    merged = {}
    for name in sorted({name for tables in table_sets for name in tables}):
        parts = [tables[name] for tables in table_sets if name in tables]
        if name == SUMS_TABLE:
            merged[name] = {key: np.sum([part[key] for part in parts], 0) for key in parts[0]}
            continue
        rows = concatenate_rows(parts)
        order = np.argsort(rows.get("priority", rows["case"]), kind="stable")
        group = GROUPS.get(get_group_prefix(name))
        if group and group.max_row_factor:
            max_row_count = int(group.max_row_factor * capacity)
            if len(order) > max_row_count and get_group_prefix(name) in _PATIENT_COVERING_TABLES:
                order = order[_select_covering_patients(rows["priority"][order], rows["patient"][order], max_row_count)]
            order = order[:max_row_count]
        merged[name] = select_rows(rows, order)
    return merged


def _select_covering_patients(priorities: np.ndarray, patients: np.ndarray, row_count: int) -> np.ndarray:
    """Return the ascending indices of the rows to keep, of rows sorted by priority.

    Among rows of one rank, which is the priority's integer part, each patient's first image precedes all further ones.
    """
    _, first_rows, patient_indices = np.unique(patients, return_index=True, return_inverse=True)
    is_further_image = priorities != priorities[first_rows][patient_indices]
    return np.sort(np.lexsort((is_further_image, priorities.astype(int)))[:row_count])


def drop_cases(tables: FeatureTables, case_ids: Collection[int]) -> FeatureTables:
    """Return `tables` without the rows of `case_ids`. The sums and the traces are unchanged."""
    if not case_ids:
        return tables
    return {
        name: rows if name in (SUMS_TABLE, TRACES_TABLE) else select_rows(rows, ~np.isin(rows["case"], list(case_ids)))
        for name, rows in tables.items()
    }


def get_case_ids(tables: FeatureTables) -> set[int]:
    """Return the ids in the case manifest, which is stored as `ledger`."""
    return set(tables["ledger"]["case"].tolist()) if tables else set()


def count_bytes(tables: FeatureTables) -> int:
    """Return the total size of all the columns."""
    return sum(column.nbytes for rows in tables.values() for column in rows.values())


def convert_to_groups(tables: FeatureTables) -> dict[str, Arrays]:
    """Return the array groups that a version stores. The traces join the case manifest, which withdrawals check."""
    groups = {name: rows for name, rows in tables.items() if name != TRACES_TABLE}
    groups["ledger"] = groups["ledger"] | {f"trace_{name}": column for name, column in tables[TRACES_TABLE].items()}
    return groups


def convert_from_groups(groups: Mapping[str, Arrays]) -> FeatureTables:
    """Return the feature tables among a version's array groups: the inverse of `convert_to_groups`."""
    tables = filter_groups_by_role(groups, "memory")
    tables["ledger"] = {name: groups["ledger"][name] for name in ("case", "patient", "labels")}
    tables[TRACES_TABLE] = {name: groups["ledger"][f"trace_{name}"] for name in ("case", "patient")}
    return tables
