"""Assignment of visual tokens to cues."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from easylens import Finding, Scan
from easylens.injection.cue import plan_cue
from easylens.injection.precomputed_findings import build_precomputed_decision
from easylens.numerics.tensors import overwrite_rows
from easylens.results.image_scan import compute_patch_box
from easylens.results.precomputed_findings import PrecomputedFinding

GRID = (8, 8)


def plan_test_cues(*named_tokens, grid=GRID, include_region=False):
    """Return the cues and token ids for findings given as (name, token index). A word's token id is its length."""
    findings = tuple(
        Finding(name, 1.0, compute_patch_box([token_index], grid), compute_patch_box([token_index], grid), 0.01)
        for name, token_index in named_tokens
    )
    scan = Scan(1, "flagged", 1.0, findings[0].peak, findings, (), 1, False, np.zeros(grid))
    scan, token_ids = plan_cue(scan, grid, lambda text: [len(word) for word in text.split()], include_region)
    return [finding.cue for finding in scan.findings], token_ids


def test_plan_cue_starts_at_peak_and_stays_inside_grid():
    word_lengths = [len(word) for word in ("Yes,", "there", "is", "a", "lung", "nodule.")]
    assert plan_test_cues(("lung nodule", 10)) == (["lung nodule"], dict(enumerate(word_lengths, 10)))
    assert plan_test_cues(("lung nodule", 63)) == (["lung nodule"], dict(enumerate(word_lengths, 58)))


@pytest.mark.parametrize(
    ("name", "side", "size", "grid", "cue"),
    [
        ("lung nodule", "left", 7.2, GRID, "left-sided lung nodule of 7 mm in the left lung"),
        ("cyst", "right", None, GRID, "right-sided cyst on the patient's right side"),
        ("lung nodule", None, 0.3, GRID, "lung nodule of 1 mm"),
        ("lung nodule", None, None, GRID, "lung nodule"),
        ("lung nodule", "left", 7.2, (4, 4), "lung nodule"),
    ],
)
def test_plan_cue_includes_side_and_size_when_they_fit(name, side, size, grid, cue):
    finding = PrecomputedFinding(name=name, score=1, box=(0.1, 0.1, 0.2, 0.2), side=side, diameter_mm=size)
    unflagged_scan = Scan(1, "not_flagged", 1.0, finding.box, (), (), 1, False, np.zeros(grid))
    decision = build_precomputed_decision(unflagged_scan, (finding,), [])
    scan, _ = plan_cue(decision.scan, grid, str.split, False)
    assert (scan.status, [finding.cue for finding in scan.findings]) == ("flagged", [cue])


def test_plan_cue_shortens_first_cue_to_fit():
    assert plan_test_cues(("lung nodule", 10), ("cyst", 12)) == (["lung nodule", "cyst"], {10: 4, 11: 6, 12: 4})
    assert plan_test_cues(("lung nodule", 10), ("cyst", 13))[1] == {10: 4, 11: 6, 12: len("present."), 13: 4}
    assert plan_test_cues(("lung nodule", 0), grid=(1, 2)) == (["lung nodule"], {0: 4, 1: 6})


def test_plan_cue_prefers_higher_scoring_findings():
    cues, _ = plan_test_cues(("lung nodule", 10), ("renal cyst", 12), ("scar", 13))
    assert cues == ["lung nodule", "renal cyst", None]


def test_plan_cue_names_region_relative_to_image():
    assert plan_test_cues(("polyp", 56), include_region=True)[0] == ["polyp in the bottom left of the image"]


def test_plan_cue_skips_unnamed_or_oversized_finding():
    assert plan_test_cues(("", 3)) == ([None], {})
    assert plan_test_cues(("one two three", 0), grid=(1, 2)) == ([None], {})


@settings(max_examples=30)
@given(st.lists(st.integers(0, 63), min_size=1, max_size=20))
def test_plan_cue_avoids_overlap_and_respects_budget(token_indices):
    cues, token_ids = plan_test_cues(*(("lung nodule", token_index) for token_index in token_indices))
    assert cues[0]
    assert len(token_ids) <= 16
    cue_count = sum(map(bool, cues))
    assert len(token_ids) - 2 * cue_count in (0, 1, 4)  # only the first cue has words besides the name
    noun_ids = (len("nodule"), len("nodule."))
    assert sum(token_id in noun_ids for token_id in token_ids.values()) == cue_count


def test_overwrite_rows_indexes_across_tensors():
    parts = [torch.zeros(2, 1), torch.zeros(2, 3, 1)[:, 1:]]
    overwrite_rows(parts, [5, 1], torch.tensor([[7.0], [8.0]]))
    assert [part.flatten().tolist() for part in parts] == [[0, 8], [0, 0, 0, 7]]
