"""Atomic writes of private files."""

import errno
import os
import stat
import subprocess
import sys
from pathlib import Path

import pytest

from easylens.errors import InputError
from easylens.private_files import write_private_file


def write_text(path, text="new"):
    with write_private_file(path) as temporary_path:
        assert temporary_path.name == path.name
        temporary_path.write_text(text)


@pytest.mark.parametrize(("umask", "mode"), [(0o000, 0o640), (0o022, 0o640), (0o077, 0o600)])
def test_write_private_file_excludes_other_users(tmp_path, umask, mode):
    previous_umask = os.umask(umask)
    try:
        write_text(tmp_path / "map.nii.gz")
    finally:
        os.umask(previous_umask)
    assert [(path.name, stat.S_IMODE(path.stat().st_mode)) for path in tmp_path.iterdir()] == [("map.nii.gz", mode)]


@pytest.mark.parametrize(("old", "new"), [(0o600, 0o600), (0o666, 0o640)])
def test_write_private_file_never_widens_existing_mode(tmp_path, old, new):
    path = tmp_path / "report.html"
    path.touch()
    path.chmod(old)
    write_text(path)
    assert stat.S_IMODE(path.stat().st_mode) | new == new


def test_write_private_file_reports_full_disk_and_keeps_old_file(tmp_path):
    path = tmp_path / "report.html"
    write_text(path, "old")
    with (
        pytest.raises(InputError, match=r"report\.html can't be written: the disk is full"),
        write_private_file(path) as temporary_path,
    ):
        temporary_path.write_text("half")
        raise OSError(errno.ENOSPC, "No space left on device")
    assert list(tmp_path.iterdir()) == [path]
    assert path.read_text() == "old"


@pytest.mark.parametrize("name", ["missing/report.html", "directory"])
def test_write_private_file_names_unwritable_path(tmp_path, name):
    (tmp_path / "directory").mkdir()
    with pytest.raises(InputError, match=f"{name} can't be written"):
        write_text(tmp_path / name)
    assert [path.name for path in tmp_path.rglob("*")] == ["directory"]


def test_write_private_file_writes_through_symlinks_and_pipes(tmp_path):
    (tmp_path / "link").symlink_to(tmp_path / "target")
    write_text(tmp_path / "link")
    assert (tmp_path / "target").read_text() == "new"
    read_descriptor, write_descriptor = os.pipe()
    write_text(Path(f"/dev/fd/{write_descriptor}"))
    os.close(write_descriptor)
    with os.fdopen(read_descriptor) as pipe:
        assert pipe.read() == "new"


def test_write_private_file_deletes_only_what_killed_process_left(tmp_path):
    code = """
import os, pathlib, sys
from easylens.private_files import write_private_file
with write_private_file(pathlib.Path(sys.argv[1])) as path:
    path.write_text("mask")
    os.kill(os.getpid(), 9)
"""
    (tmp_path / ".easylens-archives").mkdir()
    with write_private_file(tmp_path / "running.nii") as running_path:
        running_path.write_text("in progress")
        assert subprocess.run([sys.executable, "-c", code, tmp_path / "killed.nii"]).returncode == -9
        assert list(tmp_path.rglob("killed.nii"))
        write_text(tmp_path / "next.nii")
    assert {path.name for path in tmp_path.rglob("*")} == {".easylens-archives", "running.nii", "next.nii"}
