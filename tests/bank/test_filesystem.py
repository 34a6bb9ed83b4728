"""Behaviour specific to the filesystem store and Qdrant Edge."""

import errno
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

from bank.synthetic import add_cases, read_verified_cases
from easylens.bank.bank import Bank
from easylens.errors import BankError
from easylens.temporary_directories import create_temporary_directory
from easylens_indexer.versions.maintenance import prune, verify
from easylens_migrations import open_or_create_bank


@pytest.fixture
def bank(directory_bank):
    add_cases(directory_bank, 1, 2)
    return directory_bank


def run_python(code: str, *arguments: object) -> subprocess.CompletedProcess:
    return subprocess.run([sys.executable, "-c", code, *map(str, arguments)], capture_output=True, text=True)


def test_read_content_imports_no_heavy_modules(bank):
    code = """
import sys, easylens_indexer.versions.maintenance
from easylens.bank.bank import Bank
Bank.open(sys.argv[1]).open_snapshot().read_content()
print([name for name in ("torch", "qdrant_client", "qdrant_edge") if name in sys.modules])
"""
    assert run_python(code, bank.location).stdout == "[]\n"


def test_readers_write_nothing_to_directory(bank):
    def get_modification_times():
        return {path: path.stat().st_mtime_ns for path in (bank.store.root, *bank.store.root.rglob("*"))}

    before = get_modification_times()
    assert [read_verified_cases(Bank.open(bank.location).open_snapshot()) for _ in range(2)] == [[1, 2]] * 2
    assert get_modification_times() == before


@pytest.mark.parametrize(("umask", "modes"), [(0o022, {0o750, 0o640}), (0o002, {0o770, 0o660})])
def test_file_modes_follow_umask_and_exclude_others(tmp_path, umask, modes):
    previous_umask = os.umask(umask)
    try:
        add_cases(open_or_create_bank(tmp_path / "bank"), 1)
    finally:
        os.umask(previous_umask)
    assert {path.stat().st_mode & 0o777 for path in tmp_path.rglob("*")} == modes


def test_open_index_leaves_no_shard_directory(bank, tmp_path, monkeypatch):
    temporary_directory = tmp_path / "scratch"
    temporary_directory.mkdir()
    monkeypatch.setenv("TMPDIR", str(temporary_directory))
    monkeypatch.setattr(tempfile, "tempdir", str(temporary_directory))
    index = bank.open_snapshot().open_index("support")
    assert list(temporary_directory.iterdir()) == []
    assert index.find_nearest(index.get_vectors([0]), 1).rows.tolist() == [[1]]

    code = """
import os, shutil, sys
from easylens.bank.bank import Bank
shutil.rmtree = lambda *_, **__: os.kill(os.getpid(), 9)
Bank.open(sys.argv[1]).open_snapshot().open_index("support")
"""
    with create_temporary_directory() as in_use:
        assert run_python(code, bank.location).returncode == -9
        assert len(list(temporary_directory.iterdir())) == 2
        prune(bank)
        assert list(temporary_directory.iterdir()) == [in_use.parent]


def test_append_entry_works_without_hard_links(bank, monkeypatch):
    def raise_not_permitted(*paths):
        raise OSError(errno.EPERM, "Operation not permitted")

    monkeypatch.setattr(Path, "hardlink_to", raise_not_permitted)
    assert add_cases(bank, 3).number == 2
    assert not bank.store.append_entry(3, b"{}")


@pytest.mark.parametrize("corrupt", [None, lambda data: data[:-9], lambda data: data[:-9] + b"\x01" + data[-8:]])
def test_verify_detects_every_corrupt_file(bank, corrupt):
    for path in (bank.store.root / "parts").iterdir():
        original_data = path.read_bytes()
        if corrupt:
            path.write_bytes(corrupt(original_data))
        else:
            path.unlink()
        [problem] = verify(bank)
        assert problem.startswith("Version 1") and path.name in problem
        with pytest.raises(BankError, match="easylens verify"):
            Bank.open(bank.location).open_snapshot().read_content()
        path.write_bytes(original_data)
    assert verify(bank) == []


def test_verify_reports_unknown_file_and_prune_keeps_it(bank):
    (bank.store.root / "parts" / "notes.txt").touch()
    prune(bank)
    assert verify(bank) == ["Extra: notes.txt is no part of a bank."]


def test_prune_deletes_nothing_when_manifest_is_missing(bank):
    bank.store.delete_parts([bank.read_state().get_version().manifest])
    parts = bank.store.list_parts()
    with pytest.raises(BankError, match="missing"):
        prune(bank)
    assert bank.store.list_parts() == parts


@pytest.mark.skipif(sys.platform != "linux", reason="Reads /proc.")
def test_open_index_reports_address_space_limit(bank):
    code = """
import resource, sys
from pathlib import Path
from easylens.bank.bank import Bank
snapshot = Bank.open(sys.argv[1]).open_snapshot()
snapshot.open_index("normal")
used_bytes = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
resource.setrlimit(resource.RLIMIT_AS, (used_bytes + 2**24, resource.getrlimit(resource.RLIMIT_AS)[1]))
snapshot.open_index("support")
"""
    stderr = run_python(code, bank.location).stderr
    assert "BankError: Can't build a search index: out of memory or address space" in stderr
    assert "TMPDIR" not in stderr
