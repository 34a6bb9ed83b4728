"""Job checkpoints: a corrupt file is recomputed, and no job outlives its bank."""

import shutil
from contextlib import suppress

import numpy as np
import pytest

from bank.synthetic import add_cases
from easylens_indexer.features.disk_cache import load_tables, open_job_directory, save_tables
from easylens_indexer.versions.maintenance import prune
from easylens_migrations import open_or_create_bank

TABLES = {"lesions_0": {"case": np.arange(50)}}


@pytest.fixture(autouse=True)
def isolated_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))


def create_interrupted_job(salt, location):
    with suppress(KeyboardInterrupt), open_job_directory(salt, "job", str(location)) as directory:
        (directory / "inner").mkdir(exist_ok=True)
        for name in ("one", "inner/two"):
            save_tables(directory / f"{name}.safetensors", TABLES)
        raise KeyboardInterrupt
    return directory


@pytest.mark.parametrize("corrupt_bytes", [lambda data: b"", lambda data: data[:-8], lambda data: data[:-8] + bytes(8)])
def test_open_job_directory_deletes_corrupt_files(directory_bank, corrupt_bytes):
    salt = directory_bank.read_state().salt
    corrupt_path = create_interrupted_job(salt, directory_bank.location) / "inner" / "two.safetensors"
    corrupt_path.write_bytes(corrupt_bytes(corrupt_path.read_bytes()))
    with open_job_directory(salt, "job", directory_bank.location) as directory:
        assert not corrupt_path.exists()
        assert load_tables(directory / "one.safetensors")["lesions_0"]["case"].tolist() == list(range(50))


@pytest.mark.parametrize("command", ["prune", "another job"])
def test_jobs_of_replaced_bank_are_deleted(bank, command):
    job_directory = create_interrupted_job("the salt of the bank that was here", bank.location)
    if command == "prune":
        assert prune(bank, grace=0).other_work == ()
    else:
        create_interrupted_job(bank.read_state().salt, bank.location)
    assert not job_directory.exists()


def test_prune_deletes_jobs_of_deleted_banks_and_lists_others(directory_bank, tmp_path, monkeypatch):
    add_cases(directory_bank, 1)
    monkeypatch.chdir(tmp_path)
    job_directories = {
        name: create_interrupted_job(open_or_create_bank(name).read_state().salt, name)
        for name in ("kept", "deleted", "of a past release")
    }
    job_directories["remote"] = create_interrupted_job("salt", "https://qdrant.invalid/lung")
    (job_directories["of a past release"] / "bank.txt").unlink()
    shutil.rmtree("deleted")
    monkeypatch.chdir(directory_bank.location)
    with open_job_directory("salt of a running job", "job", "gone") as running_directory:
        assert prune(directory_bank).other_work == (str(tmp_path / "kept"), "https://qdrant.invalid/lung")
        assert running_directory.exists()
    assert [name for name, directory in job_directories.items() if directory.exists()] == ["kept", "remote"]
