"""Synthetic bank content. Each part encodes the ids of the cases that it was built from."""

from collections.abc import Iterable

import numpy as np

from easylens.bank.bank import Bank
from easylens.bank.index import Neighbors
from easylens.bank.schema import Content, Description, Points, Recipe, State, Version
from easylens.bank.snapshot import Snapshot
from easylens_indexer.versions.publish import publish_version

RECIPE = Recipe(
    method="contrast",
    model="synthetic",
    family="none",
    fingerprint={"weight": [0.1, -2.5]},
    preprocessing={"size": 64},
    window=None,
    grid=(4, 4),
    width=8,
    rewrite_layer=1,
    score_layers=(2,),
    indexing_options={},
)


def get_patient_hash(case: int) -> int:
    return -(2**62) - case


def make_random_vectors(rows: int, width: int, seed: int = 0) -> np.ndarray:
    return np.random.default_rng(seed).standard_normal((rows, width), np.float32)


def make_content(arrays: dict | None = None, points: dict | None = None, cases: int = 0) -> Content:
    description = Description(
        recipe=RECIPE, findings=("",), case_count=cases, image_count=cases, patient_count=cases, fitted_case_count=0
    )
    return Content(description, arrays or {}, points or {})


def make_case_content(cases: Iterable[int], traces: Iterable[int] = ()) -> Content:
    """Return content with one `support` point per case, whose first coordinate is the id. `normal` is constant."""
    case = np.array(sorted(cases), np.int64)
    trace_ids = np.union1d(case, np.array(list(traces), np.int64))
    case_manifest = {
        "case": case,
        "patient": get_patient_hash(case),
        "trace_case": trace_ids,
        "trace_patient": get_patient_hash(trace_ids),
    }
    vectors = np.ones((len(case), 8), np.float32)
    vectors[:, 0] = case
    columns = {"prototype": case % 3, "patient": get_patient_hash(case), "weight": (case / 7).astype(np.float32)}
    tables = {
        "support": Points(vectors, columns, "prototype"),
        "normal": Points(make_random_vectors(64, 12), {"patch": np.arange(64) % 16}, "patch"),
    }
    return make_content(
        {"ledger": case_manifest, "whitening": {"matrix": make_random_vectors(8, 8)}}, tables, len(case)
    )


def read_case_ids(snapshot: Snapshot | None, array: str = "case") -> list[int]:
    return snapshot.read_group("ledger")[array].tolist() if snapshot else []


def add_cases(bank: Bank, *cases: int, stage: bool = False) -> Version | None:
    def build_content(base: Snapshot | None, state: State) -> Content | None:
        existing_ids = set(read_case_ids(base))
        if existing_ids.issuperset(cases):
            return None
        return make_case_content(existing_ids.union(cases), read_case_ids(base, "trace_case"))

    return publish_version(bank, "add", build_content, stage=stage)


def remove_withdrawn_cases(previous: Content, state: State) -> Content:
    case_manifest = previous.arrays["ledger"]
    is_withdrawn = np.isin(case_manifest["patient"], state.withdrawn_patients)
    is_withdrawn |= np.isin(case_manifest["case"], state.withdrawn_cases)
    return make_case_content(case_manifest["case"][~is_withdrawn], case_manifest["trace_case"])


def withdraw_case(bank: Bank, case: int) -> Version | None:
    def build_content(base: Snapshot | None, state: State) -> Content | None:
        return remove_withdrawn_cases(base.read_content(), state) if case in read_case_ids(base) else None

    return publish_version(bank, "remove", build_content, withdraw_patients=[get_patient_hash(case)])


def rebuild_bank(bank: Bank, *cases: int) -> Version | None:
    return publish_version(bank, "rebuild", lambda base, state: make_case_content(cases))


def publish_content(bank: Bank, content: Content) -> Snapshot:
    return bank.open_snapshot(publish_version(bank, "index", lambda base, state: content).number)


def read_verified_cases(snapshot: Snapshot) -> list[int]:
    """Return the version's case ids, after asserting that its description, arrays, columns and index agree on them."""
    cases = read_case_ids(snapshot)
    index = snapshot.open_index("support")
    neighbors = index.find_nearest(-np.eye(1, 8, dtype=np.float32), len(cases) + 2)
    assert (-neighbors.similarity[0]).tolist() == [*cases, np.inf, np.inf]
    assert index.get_vectors(neighbors.rows[0, :-2])[:, 0].tolist() == cases
    assert snapshot.read_columns("support")["patient"].tolist() == [get_patient_hash(case) for case in cases]
    assert snapshot.description.case_count == len(cases)
    return cases


def search_brute_force(
    points: Points, queries: np.ndarray, limit: int, filter_values: np.ndarray | None = None
) -> Neighbors:
    rows = np.full((len(queries), limit), -1)
    similarity = np.full((len(queries), limit), -np.inf, np.float32)
    for query_index, query in enumerate(queries):
        matching_rows = (
            np.arange(len(points))
            if filter_values is None
            else np.flatnonzero(points.columns[points.filter_by] == filter_values[query_index])
        )
        scores = points.vectors[matching_rows] @ query
        top_indices = np.argsort(-scores, kind="stable")[:limit]
        rows[query_index, : len(top_indices)] = matching_rows[top_indices]
        similarity[query_index, : len(top_indices)] = scores[top_indices]
    return Neighbors(rows, similarity)


def assert_same_arrays(actual: dict, expected: dict) -> None:
    assert actual.keys() == expected.keys()
    for name, array in expected.items():
        np.testing.assert_array_equal(actual[name], array, strict=True)


def assert_same_content(actual: Content, expected: Content) -> None:
    assert actual.description == expected.description
    assert actual.arrays.keys() == expected.arrays.keys()
    assert actual.points.keys() == expected.points.keys()
    for group, arrays in expected.arrays.items():
        assert_same_arrays(actual.arrays[group], arrays)
    for table, points in expected.points.items():
        np.testing.assert_array_equal(actual.points[table].vectors, points.vectors, strict=True)
        assert_same_arrays(actual.points[table].columns, points.columns)
        assert actual.points[table].filter_by == points.filter_by
