"""Large arrays are stored in chunks, which versions share and which retain no data of a removed case."""

import json
from pathlib import Path

import numpy as np
import pytest

from bank.synthetic import assert_same_content, make_content, make_random_vectors, publish_content, search_brute_force
from easylens.bank.bank import Bank
from easylens.bank.draft import Draft
from easylens.bank.log import append_entry
from easylens.bank.schema import Points
from easylens.errors import BankError
from easylens_indexer.versions.maintenance import copy, prune, verify

CASE_IDS = np.random.default_rng(0).integers(2**63, size=400).tolist()


def make_case_keys(case):
    return make_random_vectors(16, 96, seed=case).astype(np.float16)


def make_large_content(cases):
    """Return content with a group in case order, and tables whose row order depends on the case count."""
    keys = np.concatenate([make_case_keys(case) for case in cases])
    case_ids = np.repeat(cases, 16)
    shuffled = np.random.default_rng(len(cases)).permutation(len(keys))
    vectors = keys[shuffled].astype(np.float32)
    columns = {"case": case_ids[shuffled]}
    tables = {"float16": Points(vectors, columns), "float32": Points(vectors / 3, columns)}
    return make_content({"normals_0": {"case": case_ids, "key": keys}}, tables)


def get_stored_byte_count(bank):
    return sum(path.stat().st_size for path in Path(bank.location, "parts").iterdir())


def test_chunks_round_trip_bit_for_bit_through_copy(bank, tmp_path):
    snapshot = publish_content(bank, written := make_large_content(CASE_IDS))
    assert len(snapshot.manifest.chunks) == (1 if "://" in bank.location else 3)
    copy(bank, tmp_path / "copy")
    queries = make_random_vectors(3, 96)
    for location in (bank.location, tmp_path / "copy"):
        with Bank.open(location) as reader:
            assert_same_content(reader.open_snapshot().read_content(), written)
            neighbors = reader.open_snapshot().open_index("float32").find_nearest(queries, 2)
            assert neighbors.rows.tolist() == search_brute_force(written.points["float32"], queries, 2).rows.tolist()
            assert reader.open_snapshot().digest == snapshot.digest
            assert verify(reader) == []


@pytest.mark.parametrize("new_cases", [CASE_IDS[1:], [7, *CASE_IDS]], ids=["remove", "add"])
def test_one_case_change_writes_small_fraction_of_bytes(directory_bank, new_cases):
    publish_content(directory_bank, make_large_content(CASE_IDS))
    before = get_stored_byte_count(directory_bank)
    assert_same_content(
        publish_content(directory_bank, make_large_content(new_cases)).read_content(), make_large_content(new_cases)
    )
    assert get_stored_byte_count(directory_bank) - before < before / 3


def test_prune_leaves_no_chunk_with_removed_case(directory_bank):
    def find_traces():
        files = b"".join(path.read_bytes() for path in Path(directory_bank.location, "parts").iterdir())
        row = make_case_keys(CASE_IDS[0])[0]
        return [value.tobytes() in files for value in (np.int64(CASE_IDS[0]), row, row.astype(np.float32) / 3)]

    publish_content(directory_bank, make_large_content(CASE_IDS))
    publish_content(directory_bank, make_large_content(CASE_IDS[1:]))
    assert all(find_traces())
    prune(directory_bank, keep=0)
    assert not any(find_traces())


@pytest.mark.parametrize("array_index", [0, -1], ids=["group", "table"])
def test_corrupt_chunk_is_reported_and_not_shared(directory_bank, array_index):
    manifest = publish_content(directory_bank, make_large_content(CASE_IDS)).manifest
    corrupted_name = manifest.part_names[list(manifest.chunks.values())[array_index][3]]
    directory_bank.store.put_blob(corrupted_name, b"")
    (problem,) = verify(directory_bank)
    assert corrupted_name in problem
    publish_content(directory_bank, make_large_content(CASE_IDS))
    assert prune(directory_bank, keep=0).parts == 2  # with the manifest
    assert verify(directory_bank) == []


@pytest.mark.parametrize("first", [0, 1], ids=["order", "chunk"])
def test_reordered_chunks_are_detected(directory_bank, first):
    snapshot = publish_content(directory_bank, make_large_content(CASE_IDS))
    fields = snapshot.manifest.model_dump()
    for digests in fields["pieces"].values():
        digests[first], digests[2] = digests[2], digests[first]
    directory_bank.store.put_blob(snapshot.version.manifest, json.dumps(fields).encode())
    assert len(verify(directory_bank)) == 3
    with pytest.raises(BankError, match="don't match their combined digest"):
        Bank.open(directory_bank.location).open_snapshot().read_points("float16")


def test_snapshot_reads_chunked_table_after_prune(directory_bank):
    old = publish_content(directory_bank, make_large_content(CASE_IDS))
    publish_content(directory_bank, make_large_content(CASE_IDS[200:]))
    prune(directory_bank, keep=0)
    np.testing.assert_array_equal(
        old.read_points("float32").vectors, make_large_content(CASE_IDS).points["float32"].vectors
    )


def test_copy_uses_newer_version_after_concurrent_prune(directory_bank, tmp_path, monkeypatch):
    publish_content(directory_bank, make_large_content(CASE_IDS))

    def write_after_concurrent_prune(*arguments):
        monkeypatch.undo()
        with Bank.open(directory_bank.location) as writer:
            publish_content(writer, make_large_content(CASE_IDS[200:]))
            prune(writer, keep=0)
        return Draft.write_version(*arguments)

    monkeypatch.setattr(Draft, "write_version", write_after_concurrent_prune)
    assert copy(directory_bank.location, tmp_path / "copy").current == 2
    assert verify(Bank.open(tmp_path / "copy")) == []


def test_copy_of_format_1_has_no_chunks(directory_bank, tmp_path):
    publish_content(directory_bank, make_large_content(CASE_IDS))
    entry, _ = directory_bank.store.get_latest_entry()
    append_entry(directory_bank.store, entry + 1, directory_bank.read_state().model_dump(mode="json") | {"format": 1})
    copy(directory_bank, tmp_path / "copy")
    with Bank.open(tmp_path / "copy") as backup:
        assert "pieces" not in json.loads(backup.store.get_blob(backup.read_state().get_version().manifest))
