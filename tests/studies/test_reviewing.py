"""The report and the review page, on a bank with 3-D detection."""

import shutil
from contextlib import closing

import pytest

from easylens.studies import scan_study
from easylens_indexer.cases.lookup import CaseSource
from easylens_reports.scan_page import build_study_section
from review_client import InProcessReview


def test_build_study_section_draws_volume_findings_and_similar_cases(lens, encoder, held_out, study_cases):
    result = scan_study(lens, held_out[1], encoder, similar=2)
    sources = {case.id: CaseSource(case.source, None, None) for case in study_cases}
    section = build_study_section("phantom", result, {}, lens, encoder, sources)
    assert len(section.cards) == len(result.findings) > 0
    assert all(item.thumbnail for card in section.cards for group in card.similar.values() for item in group)
    assert [len(group) for group in section.cards[0].similar.values()] == [2, 2]
    assert {f"Slice {item.slice}: flagged" for item in result.findings} <= {view.title for view in section.views}


def test_review_stages_partly_read_study_into_volume_bank(study_bank, source, held_out, tmp_path):
    bank = shutil.copytree(study_bank, tmp_path / "bank")
    with closing(InProcessReview(bank, source, tmp_path / "out", [held_out[1].path], window=None)) as review:
        top_item, *_, last_item = review.get_reading()["items"]
        assert any(top_item["diameter"] == pytest.approx(diameter, abs=2) for _, diameter in held_out[0].nodules)
        review.post_edit("judge", item=top_item["id"], role="lesion")
        review.post_edit("judge", item=last_item["id"], role="rejected")
        staged = review.stage_version()
    assert staged["message"] == "Version 2 is staged, with 5 cases: 1 added."
    assert staged["tables"][0][1][0][1:4] == ["1", "1 → 1", "0 → 0"]
