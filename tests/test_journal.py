"""A withdrawal reaches every journal that may hold the patient's results, and no other."""

import sqlite3
from contextlib import closing, suppress
from types import SimpleNamespace

import numpy as np
import pytest

from easylens.bank.schema import FORMAT, State
from easylens.journal import APPLICATION_ID, clear_stale_journals, open_journal

STATE = State(format=FORMAT, salt="lung")
WITHDRAWN_STATE = State(format=FORMAT, salt="lung", withdrawn_patients=(7,))
RESULT = "lesion-mask"


@pytest.fixture(autouse=True)
def cache_directory(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))


@pytest.fixture(params=["cached", "named"])
def user_path(request, tmp_path):
    return tmp_path / "run.sqlite" if request.param == "named" else None


def store_result_and_interrupt(user_path, *states):
    with suppress(KeyboardInterrupt), open_journal("run", user_path, states) as journal:
        journal.update({"study": RESULT * 5000})
        raise KeyboardInterrupt


def has_result_bytes(directory):
    return any(RESULT.encode() in path.read_bytes() for path in directory.rglob("*") if path.is_file())


def test_clear_stale_journals_erases_results_from_before_withdrawal(tmp_path, user_path):
    store_result_and_interrupt(user_path, State(format=FORMAT, salt="brain"), STATE)
    clear_stale_journals(STATE)
    clear_stale_journals(State(format=FORMAT, salt="liver", withdrawn_patients=(7,)))
    assert has_result_bytes(tmp_path)
    clear_stale_journals(WITHDRAWN_STATE)
    assert not has_result_bytes(tmp_path)


def test_clear_stale_journals_keeps_results_from_after_withdrawal(user_path):
    store_result_and_interrupt(user_path, WITHDRAWN_STATE)
    clear_stale_journals(WITHDRAWN_STATE)
    with open_journal("run", user_path, [WITHDRAWN_STATE, STATE]) as journal:  # the second is an older backup
        assert "study" in journal


def test_open_journal_erases_results_after_withdrawal_on_another_machine(tmp_path, user_path):
    store_result_and_interrupt(user_path, STATE)
    with open_journal("run", user_path, [WITHDRAWN_STATE]) as journal:
        assert "study" not in journal
        assert not has_result_bytes(tmp_path)


def test_clear_stale_journals_reports_journal_in_use_and_clears_it_later(tmp_path, caplog):
    with open_journal("run", tmp_path / "run.sqlite", [STATE]) as journal:
        journal.update({"study": RESULT})
        clear_stale_journals(WITHDRAWN_STATE)
        assert journal["study"] == RESULT
    assert "run.sqlite may hold" in caplog.text and "a running command is using it" in caplog.text
    clear_stale_journals(WITHDRAWN_STATE)
    assert not has_result_bytes(tmp_path)


def test_clear_stale_journals_erases_journal_of_previous_release(tmp_path):
    (directory := tmp_path / "cache/easylens/evaluations").mkdir(parents=True)
    with closing(sqlite3.connect(directory / "old.sqlite")) as database:
        database.executescript(
            f"PRAGMA application_id = {APPLICATION_ID}; CREATE TABLE results (key TEXT PRIMARY KEY, value TEXT);"
            f"INSERT INTO results VALUES ('study', '{RESULT}');"
        )
    clear_stale_journals(WITHDRAWN_STATE)
    assert not has_result_bytes(tmp_path)


def test_clear_stale_journals_leaves_file_that_replaced_journal(tmp_path):
    store_result_and_interrupt(path := tmp_path / "run.sqlite", STATE)
    path.write_text("the user's notes")
    clear_stale_journals(WITHDRAWN_STATE)
    assert path.read_text() == "the user's notes"


def test_open_journal_works_without_writable_cache(tmp_path):
    (tmp_path / "cache").touch()
    store_result_and_interrupt(tmp_path / "run.sqlite", STATE)
    assert has_result_bytes(tmp_path)


def test_exclude_withdrawn_cases_filters_stored_result():
    from dataclasses import replace

    from easylens.bank.withdrawal_tracker import Withdrawals
    from easylens.results.study_findings import SimilarCase
    from easylens.retrieval.similar import exclude_withdrawn_cases
    from made_scans import make_study_scan

    similar_cases = tuple(SimilarCase("lesion", 0.9, 5.0, f"{case_id:016x}", None) for case_id in (26, 27))
    result = make_study_scan(("left", 7.0))
    findings = [replace(result.findings[0], similar=similar_cases)]
    withdrawals = Withdrawals()
    withdrawals.refresh = lambda: withdrawals.record_withdrawals(WITHDRAWN_STATE)
    columns = {"lesions_0": {"case": np.array([26, 27]), "patient": np.array([7, 8])}}
    result = exclude_withdrawn_cases(
        SimpleNamespace(withdrawals=withdrawals, columns=columns),
        replace(result, findings=findings, candidates=findings),
    )
    assert result.findings[0].similar == result.candidates[0].similar == similar_cases[1:]
