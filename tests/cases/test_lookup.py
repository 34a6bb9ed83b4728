"""Finding the files of a bank's cases by their ids."""

import shutil
from unittest.mock import Mock

import pytest
from PIL import Image

from easylens.bank.bank import Bank
from easylens_indexer.cases import lookup, read_cases
from easylens_indexer.cases.lookup import CaseLookup
from spots import write_cases


@pytest.fixture
def cases_path(tmp_path):
    """A copy of the tiny bank's cases, at another path."""
    return write_cases(tmp_path, 40)


def find_paths(bank_directory, cases_path, case_ids, monkeypatch):
    """Return the path of each case that is found, and how many scans were decoded."""
    monkeypatch.setattr(lookup, "read_study", Mock(wraps=lookup.read_study))
    with Bank.open(bank_directory) as bank:
        sources = CaseLookup([cases_path], None, bank.open_snapshot()).find_sources(case_ids)
    return {case_id: source.path for case_id, source in sources.items()}, lookup.read_study.call_count


def test_find_sources_decodes_only_requested_cases(tiny_bank, cases_path, monkeypatch):
    expected = {case.id: case.source for case in read_cases(cases_path)[-3:]}
    assert find_paths(tiny_bank(), cases_path, [*expected, 12345], monkeypatch) == (expected, 3)


def test_find_sources_identifies_resaved_and_swapped_files_by_pixels(tiny_bank, cases_path, monkeypatch):
    resaved, replaced, other = read_cases(cases_path)[:3]
    Image.open(resaved.source).copy().save(resaved.source, compress_level=0)
    shutil.copy(other.source, replaced.source)
    paths, _ = find_paths(tiny_bank(), cases_path, [resaved.id, replaced.id], monkeypatch)
    assert paths == {resaved.id: resaved.source}
