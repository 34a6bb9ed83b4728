"""Atomic writes of files that other users can't read. Every output file with patient data goes through here."""

import errno
import os
import stat
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from easylens.errors import InputError
from easylens.temporary_directories import create_temporary_directory

FILE_MODE = 0o640
DISK_FULL_ERRNOS = (errno.ENOSPC, errno.EDQUOT)


@contextmanager
def write_private_file(path: Path) -> Iterator[Path]:
    """Yield a temporary path with the same file name, and rename that file to `path` if the block doesn't raise.

    The file's mode is 0640, without any permission that the umask or the replaced file excludes.
    """
    try:
        if path.is_char_device() or path.is_fifo():  # such as /dev/stdout, which a rename would destroy
            yield path
            return
        target_path = path.resolve()
        with create_temporary_directory(target_path.parent) as temporary_directory:
            temporary_path = temporary_directory / path.name
            mode = _get_allowed_mode(temporary_path, target_path)
            yield temporary_path
            with temporary_path.open("rb") as file:
                os.fsync(file.fileno())
            temporary_path.chmod(mode)
            temporary_path.replace(target_path)
    except OSError as error:
        raise InputError(f"{path} can't be written: {describe_os_error(error)}.") from error


def describe_os_error(error: OSError) -> str:
    """Return the cause of a failed file operation, as a clause that can end a message."""
    if error.errno in DISK_FULL_ERRNOS:
        return "the disk is full"
    return error.strerror or str(error)


def _get_allowed_mode(probe_path: Path, target_path: Path) -> int:
    # A new file reveals the umask. `os.umask` can't read it without changing it for every thread.
    probe_path.touch(FILE_MODE)
    mode = stat.S_IMODE(probe_path.stat().st_mode)
    probe_path.unlink()
    return mode & target_path.stat().st_mode if target_path.exists() else mode
