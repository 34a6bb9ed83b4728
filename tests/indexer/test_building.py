import os
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from sklearn.cluster import KMeans

from easylens import BankError, InputError, Lens
from easylens.bank.bank import Bank
from easylens.numerics.tensors import normalize_vectors
from easylens_indexer.building import index, rebuild
from easylens_indexer.cases import read_cases
from easylens_indexer.detection.clustering import cluster_vectors, fit_sketch_basis
from easylens_indexer.detection.image import model_selection
from easylens_indexer.features.feature_tables import merge_tables, select_rows
from easylens_indexer.options import IndexOptions
from easylens_indexer.versions import collect
from easylens_indexer.versions.maintenance import prune, verify
from spots import spot_image, write_cases


def assert_banks_equal(expected, actual):
    """Assert that two banks are equal except for the patient hashes, which each salts differently."""
    expected, actual = (Bank.open(location).open_snapshot().read_content() for location in (expected, actual))
    assert expected.description == actual.description
    assert expected.arrays.keys() == actual.arrays.keys()
    for group, arrays in expected.arrays.items():
        for name in (name for name in arrays if "patient" not in name):
            np.testing.assert_array_equal(arrays[name], actual.arrays[group][name], f"{group} {name}")
    for table, points in expected.points.items():
        np.testing.assert_array_equal(points.vectors, actual.points[table].vectors)


def list_job_directories():
    return list(Path(os.environ["XDG_CACHE_HOME"]).glob("easylens/work/*/*/"))


@pytest.mark.parametrize("method", ["contrast", "paper"])
@pytest.mark.parametrize("stage", ["Encoding the sample", "Encoding cases"])
def test_index_resumes_to_same_bank_after_interruption(source, tmp_path, encode_calls, monkeypatch, method, stage):
    monkeypatch.setattr(collect, "MIN_BATCH_BYTES", 50_000)
    cases, options = read_cases(write_cases(tmp_path, 12, healthy_count=2)), IndexOptions(method=method, sample=8)
    initial_jobs = list_job_directories()
    index(tmp_path / "whole", cases, source, options=options)
    full_encode_count = len(encode_calls)

    def interrupt_at_stage(current_stage, done_count, total_count):
        if current_stage == stage and done_count == 7:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        index(tmp_path / "resumed", cases, source, options=options, progress=interrupt_at_stage)
    index(tmp_path / "resumed", cases[::-1], source, options=options)
    assert (
        len(encode_calls) - full_encode_count <= full_encode_count + 1
    )  # the image after the last finished case may have been begun
    assert_banks_equal(tmp_path / "whole", tmp_path / "resumed")
    assert list_job_directories() == initial_jobs


def test_prune_deletes_interrupted_job(bank, source, tmp_path):
    initial_jobs = list_job_directories()
    with pytest.raises(ZeroDivisionError):
        rebuild(bank, read_cases(write_cases(tmp_path, 40)), source, window=None, progress=lambda *_: 1 / 0)
    (job_directory,) = set(list_job_directories()) - set(initial_jobs)
    assert job_directory.parent.stat().st_mode & 0o077 == 0
    prune(bank)
    assert not job_directory.exists()


def test_index_is_idempotent_and_never_overwrites(bank, source, tmp_path, encode_calls):
    cases = read_cases(write_cases(tmp_path, 40))
    assert index(bank.location, cases, source).version is None
    with pytest.raises(BankError, match="already"):
        index(bank.location, cases[:5], source)
    assert not encode_calls


def test_rebuild_drops_cases_only_with_drop_missing(bank, source, tmp_path):
    cases = read_cases(write_cases(tmp_path, 6))
    with pytest.raises(InputError, match="34 of its 40"):
        rebuild(bank, cases, source, window=None)
    change = rebuild(bank, cases, source, window=None, drop_missing=True)
    assert (change.version.case_count, change.removed) == (6, 34)


@pytest.mark.parametrize("count", [1, 5])
def test_index_warns_that_small_bank_is_uncalibrated(source, tmp_path, count):
    change = index(tmp_path / "bank", read_cases(write_cases(tmp_path, count)), source)
    assert "too few patients" in change.notes[0]
    image = spot_image([0, 0], spots=np.random.default_rng([0, 0, 1]).uniform(0.1, 0.9, (1, 2)))[0]
    with Lens.open(tmp_path / "bank") as lens:
        (scan,) = lens.scan([image], tag=True)
    assert (scan.status, scan.findings, scan.edited) == ("uncalibrated", (), ())


def test_index_rejects_cases_without_lesions(source, tmp_path):
    with pytest.raises(InputError, match="at least one case with a lesion"):
        index(tmp_path / "bank", read_cases(write_cases(tmp_path, 0, healthy_count=2)), source)
    assert not (tmp_path / "bank").exists()


def test_bank_stores_no_patient_id_or_path(bank):
    stored_bytes = b"".join(path.read_bytes() for path in Path(bank.location).rglob("*") if path.is_file())
    assert not any(secret in stored_bytes for secret in (b"P0-17", b"p0-17", b"0-17.png", b"cases-0"))
    assert verify(bank) == []


def test_capped_tables_still_detect_spots(source, tmp_path, monkeypatch):
    monkeypatch.setattr(model_selection, "MIN_LESION_IMAGE_COUNT", 20)  # so that layers are cross-validated too
    index(tmp_path / "bank", read_cases(write_cases(tmp_path, 70)), source, options=IndexOptions(capacity=64))
    snapshot = Bank.open(tmp_path / "bank").open_snapshot()
    assert [snapshot.get_row_count(table) for table in ("supports", "lesions", "look_alikes")] == [64] * 3
    assert len(set(snapshot.read_columns("supports")["case"])) == 64
    with Lens.open(tmp_path / "bank") as lens:
        (scan,) = lens.scan([spot_image(99, spots=[(0.28, 0.72)])[0]])
    assert scan.peak == (0.25, 0.6875, 0.3125, 0.75)


@given(st.integers(0, 999), st.integers(1, 60), st.integers(1, 5))
def test_merge_tables_is_independent_of_arrival_order(seed, count, part_count):
    generator = np.random.default_rng(seed)
    rows = {"case": np.arange(count), "patient": np.arange(count), "priority": generator.random(count)}
    tables = {}
    for part in np.array_split(generator.permutation(count), part_count):
        tables = merge_tables([tables, {"lesions_0": select_rows(rows, part)}], 20)
    assert tables["lesions_0"]["case"].tolist() == rows["priority"].argsort()[:20].tolist()


def test_cluster_vectors_matches_scikit_learn_inertia():
    generator = torch.Generator().manual_seed(0)
    modes = torch.randn(6, 5, 96, generator=generator)
    vectors = normalize_vectors(modes.repeat(1, 30, 1) + 0.5 * torch.randn(6, 150, 96, generator=generator))
    centers = cluster_vectors(vectors, torch.ones(6, 150, dtype=torch.bool), 5, fit_sketch_basis(vectors), 0)
    reference_centers = torch.stack(
        [
            normalize_vectors(torch.tensor(KMeans(5, random_state=0).fit(points.numpy()).cluster_centers_))
            for points in vectors
        ]
    )
    inertia, reference_inertia = (
        (1 - (vectors @ candidate.mT).amax(2)).sum() for candidate in (centers, reference_centers)
    )
    assert inertia <= 1.02 * reference_inertia
