"""The behaviour that a bank must have with either store: a directory or a server."""

import gc
import json
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from bank.synthetic import (
    add_cases,
    assert_same_content,
    make_case_content,
    make_content,
    make_random_vectors,
    publish_content,
    read_case_ids,
    read_verified_cases,
    search_brute_force,
)
from easylens.bank.bank import Bank
from easylens.bank.log import read_head
from easylens.bank.mirror import write_mirror
from easylens.bank.schema import FORMAT, Points
from easylens.errors import BankError, InputError
from easylens_indexer.versions.maintenance import copy, prune, verify
from easylens_indexer.versions.publish import publish_version
from easylens_migrations import migrate, open_or_create_bank


def test_open_or_create_bank_creates_once_and_rejects_newer_format(location):
    assert migrate(location, dry_run=True)[0].startswith("1: Create")
    with pytest.raises(BankError, match="no bank at"):
        Bank.open(location)
    with ThreadPoolExecutor(3) as pool:
        banks = list(pool.map(open_or_create_bank, [location] * 3))
    assert len({bank.read_state().salt for bank in banks}) == 1
    assert migrate(location) == []
    with pytest.raises(BankError, match="no current version"):
        banks[0].open_snapshot()

    assert not banks[0].store.append_entry(1, b"{}")
    assert banks[0].store.append_entry(FORMAT + 1, json.dumps({"format": 99, "unknown_key": 1}).encode())
    for open_bank in (Bank.open, open_or_create_bank, migrate):
        with pytest.raises(BankError, match="format 99, from a newer release"):
            open_bank(location)
    for bank in banks:
        bank.close()


def test_read_content_round_trips_bit_for_bit(bank):
    arrays = {
        "half": np.array([1.5, np.nan], np.float16),
        "flags": np.array([[True, False]]),
        "nothing": np.zeros((0, 3), np.int32),
        "scalar": np.array(2.5),
        "strided": np.arange(12).reshape(3, 4).T,
        "text": np.array(["lung", "é"]),
        "large": make_random_vectors(1200, 1000),
    }
    columns = {"case": np.array([-(2**63), 2**63 - 1, 0]), "size": np.array([0.1, np.nan, 3], np.float32)}
    vectors = np.asfortranarray(make_random_vectors(3, 5) * np.array([1e-30, 1, 1e30, 0, -0.0], np.float32))
    tables = {
        "odd": Points(vectors, columns, "case"),
        "empty": Points(np.zeros((0, 7), np.float32), {"patch": np.zeros(0, np.int64)}, "patch"),
    }
    written = make_content({"mixed": arrays, "none": {}}, tables)
    publish_content(bank, written)
    with Bank.open(bank.location) as reader:
        snapshot = reader.open_snapshot()
        assert_same_content(snapshot.read_content(), written)
        assert snapshot.get_row_count("odd") == 3
        assert snapshot.read_points("odd").filter_by == "case"
        assert snapshot.tables == ("odd", "empty")
        assert snapshot.open_index("odd").find_nearest(np.ones((1, 5)), 1, np.array([2**63 - 1])).rows.tolist() == [[1]]
        assert snapshot.open_index("empty").find_nearest(np.ones((1, 7)), 2, np.array([0])).rows.tolist() == [[-1, -1]]
    assert verify(bank) == []


def test_find_nearest_is_exact_and_breaks_ties_by_row(bank):
    rng = np.random.default_rng(0)
    vectors = rng.integers(-1, 2, (600, 4)).astype(np.float32)  # sums are exact, and ties are everywhere
    points = Points(vectors, {"patch": rng.integers(0, 20, 600)}, "patch")
    distractor = Points(vectors * 9, points.columns, "patch")
    index = publish_content(bank, make_content(points={"points": points, "distractor": distractor})).open_index(
        "points"
    )
    queries = rng.integers(-2, 3, (24, 4)).astype(np.float32)
    filter_values = rng.integers(0, 23, 24)
    queries[0] = 0
    searches = [(1, None), (8, None), (1, filter_values), (5, filter_values), (64, filter_values), (0, filter_values)]
    with ThreadPoolExecutor(3) as pool:
        results = pool.map(lambda search: index.find_nearest(queries, *search), searches)
    for search, neighbors in zip(searches, results, strict=True):
        for actual, expected in zip(neighbors, search_brute_force(points, queries, *search), strict=True):
            np.testing.assert_array_equal(actual, expected, strict=True)

    np.testing.assert_array_equal(index.get_vectors(np.array([599, 0, 599])), vectors[[599, 0, 599]])
    assert index.get_vectors(np.zeros(0, np.int64)).shape == (0, 4)
    assert index.find_nearest(queries[:0], 3).rows.shape == (0, 3)
    with pytest.raises(IndexError):
        index.get_vectors(np.array([-1]))
    for invalid_queries in (np.ones((1, 5)), np.full((1, 4), np.nan)):
        with pytest.raises(InputError, match=r"finite and have shape \(n, 4\)"):
            index.find_nearest(invalid_queries, 1)


def test_versions_are_immutable_and_share_unchanged_parts(bank):
    add_cases(bank, 1)
    first = bank.open_snapshot()
    parts = bank.store.list_parts()
    index = first.open_index("normal")
    first.read_group("whitening")["matrix"][:] = 0
    add_cases(bank, 2)
    second = bank.open_snapshot()
    assert (
        len(bank.store.list_parts() - parts) == 4
    )  # the manifest, the case manifest, and the columns and vectors of `support`
    assert read_verified_cases(first) == [1]
    assert read_verified_cases(second) == [1, 2]
    assert_same_content(second.read_content(), make_case_content([1, 2]))
    assert second.open_index("normal") is index

    index_reference = weakref.ref(index)
    del index
    gc.collect()
    assert index_reference() is None


def test_open_index_survives_prune_of_identical_table(bank):
    indexes = [publish_content(bank, make_case_content(cases)).open_index("support") for cases in ([1], [2], [1])]
    prune(bank, keep=0, grace=0)
    assert indexes[2].find_nearest(np.ones((1, 8)), 1).rows.tolist() == [[0]]


def test_publish_version_retries_after_conflict(bank):
    bases = []

    def build_content(base, state):
        bases.append(read_case_ids(base))
        if len(bases) == 1:
            add_cases(bank, 1)
        return make_case_content([*bases[-1], 2])

    assert publish_version(bank, "add", build_content).number == 2
    assert bases == [[], [1]]
    assert read_verified_cases(bank.open_snapshot()) == [1, 2]


@pytest.mark.parametrize(
    "concurrent_write", [lambda bank: add_cases(bank, 3), lambda bank: prune(bank, grace=0)], ids=["add", "prune"]
)
def test_publish_version_discards_parts_after_append_conflict(bank, monkeypatch, concurrent_write):
    add_cases(bank, 1)

    def append_after_conflict(entry_number, data):
        monkeypatch.undo()
        concurrent_write(bank)
        return bank.store.append_entry(entry_number, data)

    monkeypatch.setattr(bank.store, "append_entry", append_after_conflict)
    add_cases(bank, 2)
    assert read_verified_cases(bank.open_snapshot())[:2] == [1, 2]
    assert verify(bank) == []
    assert prune(bank, keep=9, grace=0).parts == 0


def test_prune_deletes_old_versions_and_orphans_but_keeps_later_parts(bank):
    for case in (1, 2, 3):
        add_cases(bank, case)
    entry = read_head(bank.store).entry_number
    orphan, later_part = (f"{number:08d}-{'0' * 16}.vectors.safetensors" for number in (entry + 1, entry + 2))
    for name in (orphan, later_part):
        bank.store.put_points(name, Points(make_random_vectors(40, 8), {}))

    result = prune(bank, grace=0)
    assert result.removed == (1,)
    assert result.kept == (2, 3)
    assert result.parts == 5
    assert {orphan, later_part} & bank.store.list_parts() == {later_part}
    assert verify(bank) == []
    with pytest.raises(BankError, match="Version 1 was pruned"):
        bank.open_snapshot(1)
    assert add_cases(bank, 4).number == 4


def test_prune_keeps_open_snapshot_readable(bank, monkeypatch):
    add_cases(bank, 1)
    old = bank.open_snapshot()
    add_cases(bank, 2)
    grace_observations = []

    def sleep(seconds):
        if seconds:
            grace_observations.append(
                (seconds, [version.number for version in bank.read_state().versions], read_verified_cases(old))
            )

    monkeypatch.setattr("easylens.bank.commit.time.sleep", sleep)
    prune(bank, keep=0)
    prune(bank, keep=0)
    if "://" in bank.location:
        assert grace_observations == [(30, [2], [1])]
        with pytest.raises(BankError, match="pruned"):
            read_verified_cases(old)
    else:
        assert grace_observations == []
        assert read_verified_cases(old) == [1]


def test_copy_and_write_mirror_preserve_content_between_stores(location, directory_bank, tmp_path):
    add_cases(directory_bank, 1)
    add_cases(directory_bank, 2, stage=True)
    copy(directory_bank, location)
    copy(location, tmp_path / "back")
    with Bank.open(location) as target, Bank.open(tmp_path / "back") as round_trip:
        for bank in (target, round_trip):
            assert bank.read_state().salt == directory_bank.read_state().salt
            assert bank.read_state().current == 1
            for number in (1, 2):
                assert bank.open_snapshot(number).digest == directory_bank.open_snapshot(number).digest
                assert_same_content(
                    bank.open_snapshot(number).read_content(), directory_bank.open_snapshot(number).read_content()
                )
        write_mirror(target.open_snapshot(2), tmp_path / "restart")
    assert read_verified_cases(Bank.open(tmp_path / "restart").open_snapshot()) == [1, 2]
