"""`match_lesions`, against an exhaustive search."""

from itertools import product
from typing import NamedTuple

from hypothesis import given, settings
from hypothesis import strategies as st

from easylens.measurement.matching import match_lesions

MAX_DISTANCE = 3


class Lesion(NamedTuple):
    position: int
    name: str = "nodule"


LESION_LISTS = st.lists(st.builds(Lesion, st.integers(0, 9), st.sampled_from(["", "nodule", "cyst"])), max_size=4)
seeded = settings(max_examples=100, derandomize=True, deadline=None)


def compute_cost(predicted, reference):
    """Return the distance, shifted so that some costs are negative, or None beyond MAX_DISTANCE."""
    distance = abs(predicted.position - reference.position)
    return distance - 1 if distance <= MAX_DISTANCE else None


def is_eligible(predicted, reference):
    return len({predicted.name, reference.name} - {""}) < 2 and compute_cost(predicted, reference) is not None


def enumerate_matchings(predicted, reference):
    for columns in product([None, *range(len(reference))], repeat=len(predicted)):
        pairs = {row: column for row, column in enumerate(columns) if column is not None}
        is_one_to_one = len(set(pairs.values())) == len(pairs)
        if is_one_to_one and all(is_eligible(predicted[row], reference[column]) for row, column in pairs.items()):
            yield pairs


@seeded
@given(LESION_LISTS, LESION_LISTS)
def test_match_lesions_maximizes_pair_count_then_minimizes_cost(predicted, reference):
    def compute_objective(pairs):
        return -len(pairs), sum(compute_cost(predicted[row], reference[column]) for row, column in pairs.items())

    valid_matchings = list(enumerate_matchings(predicted, reference))
    pairs = match_lesions(predicted, reference, compute_cost).pairs
    assert pairs in valid_matchings
    assert compute_objective(pairs) == min(map(compute_objective, valid_matchings))


@seeded
@given(LESION_LISTS, LESION_LISTS, st.booleans())
def test_match_lesions_reports_eligible_pairs_and_spurious_predictions(predicted, reference, ranked):
    matching = match_lesions(predicted, reference, compute_cost, ranked=ranked)
    expected = [[is_eligible(prediction, lesion) for lesion in reference] for prediction in predicted]
    assert matching.eligible.tolist() == expected
    assert matching.spurious_indices == [index for index, row in enumerate(expected) if not any(row)]


@seeded
@given(LESION_LISTS, LESION_LISTS)
def test_match_lesions_ranked_gives_each_lesion_its_first_nearest_prediction(predicted, reference):
    first_rows = {}
    for row, prediction in enumerate(predicted):
        columns = [column for column, lesion in enumerate(reference) if is_eligible(prediction, lesion)]
        if columns:
            first_rows.setdefault(min(columns, key=lambda column: compute_cost(prediction, reference[column])), row)
    expected = {row: column for column, row in first_rows.items()}
    assert match_lesions(predicted, reference, compute_cost, ranked=True).pairs == expected


def test_match_lesions_pairs_both_where_nearest_first_pairs_one():
    assert match_lesions([Lesion(3), Lesion(0)], [Lesion(2), Lesion(6)], compute_cost).pairs == {0: 1, 1: 0}


def test_match_lesions_rejects_different_names_and_accepts_empty_name():
    assert match_lesions([Lesion(0, "cyst")], [Lesion(0)], compute_cost).pairs == {}
    assert match_lesions([Lesion(0, "")], [Lesion(0)], compute_cost).pairs == {0: 0}
