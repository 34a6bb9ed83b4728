"""The cached table against a plain sort, and scoring without device synchronization."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from easylens.bank.bank import Bank
from easylens.bank.schema import Points
from easylens.detection.image.base import ImageTokens
from easylens.detection.image.contrast_scorer import ContrastScorer
from easylens.retrieval.tables import MAX_UNBATCHED_GROUP_COUNT, CachedTable
from easylens.retrieval.version import LoadedVersion
from easylens.settings import Settings


@given(
    st.integers(0, 999),
    st.sampled_from([0, 1, 30, 900]),
    st.sampled_from([1, 3, 2 * MAX_UNBATCHED_GROUP_COUNT]),
    st.sampled_from([1, 4, 40]),
    st.sampled_from(["all", "one group", "a group each", "in order"]),
)
def test_cached_table_search_is_exact_and_breaks_ties_by_row(seed, count, group_count, limit, kind):
    generator = np.random.default_rng(seed)
    vectors, queries = (generator.integers(-1, 2, (rows, 96)).astype(np.float32) for rows in (count, 9))  # many ties
    column, query_groups = (
        np.sort(generator.integers(group_count, size=count)),
        torch.tensor(generator.integers(group_count + 2, size=9)),
    )
    filter_values = {
        "all": None,
        "one group": int(query_groups[0]),
        "a group each": query_groups,
        "in order": torch.arange(9),
    }[kind]
    table = CachedTable(Points(vectors, {"group": column}, "group"), torch.device("cpu"))
    rows, similarity = table.find_nearest(torch.tensor(queries), limit, filter_values)
    mean_similarity = table.compute_mean_similarity(torch.tensor(queries), limit, filter_values)
    for index, query in enumerate(queries):
        eligible_rows = (
            np.arange(count)
            if filter_values is None
            else np.flatnonzero(column == np.broadcast_to(filter_values, 9)[index])
        )
        expected_rows = eligible_rows[np.argsort(-(vectors[eligible_rows] @ query), kind="stable")][:limit]
        missing_count, products = limit - len(expected_rows), (vectors[expected_rows] @ query).tolist()
        assert rows[index].tolist() == expected_rows.tolist() + [-1] * missing_count
        assert similarity[index].tolist() == products + [-np.inf] * missing_count
        assert mean_similarity[index] == pytest.approx(np.mean(products or 0))


def test_score_patches_never_synchronizes_device(tiny_bank):
    """A meta tensor has no values, so any step that would make the host wait for a GPU fails on it."""
    version, device = LoadedVersion(Bank.open(tiny_bank()).open_snapshot(), "cached"), torch.device("meta")
    recipe = version.recipe
    patches = recipe.grid[0] * recipe.grid[1]
    tokens = {layer: torch.empty(patches, recipe.width, dtype=torch.bfloat16, device=device) for layer in recipe.layers}
    assert ContrastScorer(version, device).score_patches(ImageTokens(tokens, recipe.grid, Settings(), 1)).shape == (
        patches + 1,
    )
