"""The Python API validates its input as the command line does."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from easylens import InputError, Lens
from easylens.bank.bank import Bank
from easylens.bank.groups import filter_groups_by_role
from easylens.imaging import Study
from easylens_indexer.building import index, rebuild
from easylens_indexer.cases import read_cases
from easylens_indexer.options import IndexOptions
from easylens_indexer.updating import add, remove
from spots import write_cases


def test_api_rejects_other_window_and_rebuild_inherits_options(source, tmp_path):
    cases = read_cases(write_cases(tmp_path, 3))
    index(tmp_path / "bank", cases, source, window="lung", options=IndexOptions(seed=3))
    study = Study(Path("ct"), np.zeros((1, 8, 8), np.int16), "-160:240")
    with Bank.open(tmp_path / "bank") as bank, Lens.open(tmp_path / "bank") as lens:
        other_window_cases = [replace(case, window="-160:240") for case in read_cases(write_cases(tmp_path, 1, seed=1))]
        for call in (
            lambda: add(bank, other_window_cases, source),
            lambda: lens.scan(study),
            lambda: remove(bank, case=study),
        ):
            with pytest.raises(InputError, match="window lung"):
                call()
        rebuild(bank, cases, source, options=IndexOptions(copies=False))
        recipe = bank.open_snapshot().description.recipe
    assert (recipe.window, recipe.indexing_options["seed"], recipe.indexing_options["copies"]) == ("lung", 3, False)


def test_held_lens_keeps_version_while_parent_refreshes(bank):
    with Lens.open(bank.location) as lens:
        held_lens = lens.held()
        remove(bank, patient="P0-3")
        lens.refresh()
        assert (held_lens.using(cue=False).version, lens.version) == (1, 2)


def test_filter_groups_by_role_rejects_undeclared_group():
    with pytest.raises(ValueError, match="novelty_0"):
        filter_groups_by_role({"projection_0": {}, "novelty_0": {}}, "frozen")
