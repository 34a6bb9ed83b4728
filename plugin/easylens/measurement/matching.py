"""One-to-one matching of predicted lesions to reference lesions."""

from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol

import numpy as np
from scipy.optimize import linear_sum_assignment


class NamedLesion(Protocol):
    """Anything with a finding name. An empty name is compatible with every name."""

    @property
    def name(self) -> str: ...


class LesionMatching(NamedTuple):
    """The result of `match_lesions`."""

    pairs: dict[int, int]  # predicted index -> reference index, one to one, by ascending predicted index
    eligible: np.ndarray  # [predicted, reference] of bool: the names are compatible and the criterion accepts the pair

    @property
    def spurious_indices(self) -> list[int]:
        """The predictions that are eligible for no reference. A duplicate detection of a lesion is not among them."""
        return [int(index) for index in np.flatnonzero(~self.eligible.any(axis=1))]


def match_lesions[Predicted: NamedLesion, Reference: NamedLesion](
    predicted: Sequence[Predicted],
    reference: Sequence[Reference],
    criterion: Callable[[Predicted, Reference], float | None],
    *,
    ranked: bool = False,
) -> LesionMatching:
    """Return the matching with the most pairs and, among those, the lowest total cost.

    Lesions with different, non-empty names are never paired.

    Args:
        predicted: The lesions to look up, such as a study's findings.
        reference: The lesions to match against, such as annotations or a prior study's findings.
        criterion: Returns a pair's finite cost, such as its distance in millimeters, or None to reject the pair.
        ranked: Apply the FROC rule, for `predicted` sorted best first: a prediction counts only for its lowest-cost
            reference, and each reference takes the first such prediction. A duplicate detection of one lesion then
            never counts for the neighboring lesion, and truncating `predicted` never changes the remaining pairs.
    """
    costs = _build_cost_matrix(predicted, reference, criterion)
    eligible = np.isfinite(costs)
    if not eligible.any():
        return LesionMatching({}, eligible)
    return LesionMatching(_solve_assignment(_convert_to_rank_costs(costs) if ranked else costs), eligible)


def _build_cost_matrix[Predicted: NamedLesion, Reference: NamedLesion](
    predicted: Sequence[Predicted],
    reference: Sequence[Reference],
    criterion: Callable[[Predicted, Reference], float | None],
) -> np.ndarray:
    """Return [predicted, reference] costs, with infinity for each rejected pair."""
    costs = np.full((len(predicted), len(reference)), np.inf)
    for row, prediction in enumerate(predicted):
        for column, lesion in enumerate(reference):
            names_differ = prediction.name and lesion.name and prediction.name != lesion.name
            if not names_differ and (cost := criterion(prediction, lesion)) is not None:
                costs[row, column] = cost
    return costs


def _convert_to_rank_costs(costs: np.ndarray) -> np.ndarray:
    """Return costs in which each prediction keeps only its lowest-cost reference, at a cost of its own rank."""
    rows = np.flatnonzero(np.isfinite(costs).any(axis=1))
    rank_costs = np.full_like(costs, np.inf)
    rank_costs[rows, costs[rows].argmin(axis=1)] = rows
    return rank_costs


def _solve_assignment(costs: np.ndarray) -> dict[int, int]:
    """Return the row -> column pairs of the largest, then cheapest, assignment that uses only finite costs."""
    is_allowed = np.isfinite(costs)
    shifted_costs = costs - costs[is_allowed].min()
    # The solver assigns every row or every column. One rejected pair must cost more than any set of allowed pairs.
    rejection_cost = shifted_costs[is_allowed].max() * min(costs.shape) + 1
    rows, columns = linear_sum_assignment(np.where(is_allowed, shifted_costs, rejection_cost))
    return {row: column for row, column in zip(rows.tolist(), columns.tolist(), strict=True) if is_allowed[row, column]}
