"""Behaviour on a full disk: a small tmpfs, mounted in the private namespace of a child process."""

import gc
import shutil
import subprocess
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

import pytest

from bank.synthetic import (
    add_cases,
    make_content,
    make_random_vectors,
    publish_content,
    read_verified_cases,
    rebuild_bank,
)
from easylens.bank.schema import Points
from easylens.errors import BankError
from easylens_indexer.versions.maintenance import prune, verify
from easylens_migrations import open_or_create_bank
from qdrant_server import Server


def build_tmpfs_command_prefix(directory: Path, size: str = "400m") -> list[str]:
    """Return a command prefix that mounts a tmpfs of `size` at `directory`."""
    directory.mkdir()
    prefix = ["unshare", "-Urm", "sh", "-c", f'mount -t tmpfs -o size={size} none "$0" && exec "$@"', str(directory)]
    if not shutil.which("unshare") or subprocess.run([*prefix, "true"], capture_output=True).returncode:
        pytest.skip("This system doesn't allow private mounts.")
    return prefix


@contextmanager
def mount_tmpfs(directory: Path, size: str = "400m") -> Iterator[Path]:
    command = [*build_tmpfs_command_prefix(directory, size), "sh", "-c", "echo; cat"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        process.stdout.readline()
        yield Path(f"/proc/{process.pid}/root{directory}")


@pytest.mark.slow
@pytest.mark.parametrize("store", ["directory", "server"])
def test_publish_version_reports_full_disk_and_keeps_bank_intact(tmp_path, store):
    large = make_content(points={"large": Points(make_random_vectors(6000, 1024), {})})
    with ExitStack() as stack:
        if store == "server":
            server = stack.enter_context(Server(tmp_path, prefix=build_tmpfs_command_prefix(tmp_path / "storage")))
            disk = Path(f"/proc/{server.process.pid}/root{tmp_path}/storage")
        else:
            disk = stack.enter_context(mount_tmpfs(tmp_path / "storage"))
        bank = stack.enter_context(open_or_create_bank(f"{server.url}/lung" if store == "server" else disk / "lung"))
        add_cases(bank, 1)

        fill_disk(disk, free_bytes=2**20)
        with pytest.raises(BankError, match="disk is full"):
            publish_content(bank, large)
        assert read_verified_cases(bank.open_snapshot()) == [1]
        assert verify(bank) == []

        (disk / "filler").unlink()
        assert publish_content(bank, large).number == 2
        prune(bank, keep=0, grace=0)
        assert verify(bank) == []


def fill_disk(disk: Path, free_bytes: int = 0) -> None:
    (disk / "filler").write_bytes(bytes(shutil.disk_usage(disk).free - free_bytes))


def test_prune_frees_completely_full_disk(tmp_path):
    with mount_tmpfs(tmp_path / "storage", "8m") as disk, open_or_create_bank(disk / "lung") as bank:
        for attempt in range(3):
            publish_content(bank, make_content(points={"large": Points(make_random_vectors(200, 1024), {})}))
            newest = rebuild_bank(bank, attempt)
            fill_disk(disk)
            with pytest.raises(BankError, match="disk is full"):
                add_cases(bank, 9)
            assert prune(bank, keep=0).kept == (newest.number,)
            assert shutil.disk_usage(disk).free > 700_000
            assert read_verified_cases(bank.open_snapshot()) == [attempt]
            assert verify(bank) == []
            (disk / "filler").unlink()


@pytest.mark.parametrize("free_bytes", [2**12, 2**17, 2**20, 5 * 2**20])
def test_open_index_reports_full_temporary_directory(tmp_path, directory_bank, monkeypatch, free_bytes):
    publish_content(directory_bank, make_content(points={"large": Points(make_random_vectors(2000, 1024), {})}))
    with mount_tmpfs(tmp_path / "scratch", "32m") as disk:
        monkeypatch.setattr(tempfile, "tempdir", str(disk))
        assert directory_bank.open_snapshot().open_index("large").find_nearest(
            make_random_vectors(1, 1024), 1
        ).rows.tolist() == [[0]]
        gc.collect()
        fill_disk(disk, free_bytes)
        with pytest.raises(BankError, match=r"it needs 22 MB.*Set TMPDIR"):
            directory_bank.open_snapshot().open_index("large")
