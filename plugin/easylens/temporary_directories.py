"""Private temporary directories for patient data. One that a killed process left is deleted by the next process.

The owner holds a lock on a file in the directory, which the operating system releases when the owner exits.
"""

import fcntl
import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

# Directories with this prefix are deleted from the user's own directories, so it must not match a name of theirs.
DIRECTORY_PREFIX = ".easylens-incomplete-"


@contextmanager
def create_temporary_directory(parent: Path | None = None) -> Iterator[Path]:
    """Yield an empty directory below `parent`, by default TMPDIR, and delete it on exit."""
    remove_abandoned_directories(parent)
    while True:
        directory = Path(tempfile.mkdtemp(prefix=DIRECTORY_PREFIX, dir=parent)).absolute()
        with ExitStack() as stack:
            stack.callback(shutil.rmtree, directory, ignore_errors=True)
            try:
                stack.enter_context(_lock_directory(directory))
            except BlockingIOError, FileNotFoundError:
                continue  # another process took it for abandoned before it was locked
            except OSError:
                pass  # the filesystem has no locks, so no other process can acquire one and delete the directory
            content_directory = directory / "content"
            content_directory.mkdir()
            yield content_directory
            return


def remove_abandoned_directories(parent: Path | None = None) -> None:
    """Delete the temporary directories in `parent`, by default TMPDIR, that no process has locked."""
    for directory in Path(parent or tempfile.gettempdir()).glob(f"{DIRECTORY_PREFIX}*"):
        with suppress(OSError):
            if directory.is_dir(follow_symlinks=False):
                with _lock_directory(directory):
                    shutil.rmtree(directory, ignore_errors=True)
                directory.rmdir()  # NFS keeps the directory until the lock file is closed


@contextmanager
def _lock_directory(directory: Path) -> Iterator[None]:
    # A lock on a file is visible to other NFS clients, unlike a lock on the directory itself.
    lock_path = directory / "lock"
    descriptor = os.open(lock_path, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o600)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        lock_path.stat()  # it may have been deleted between the open and the lock
        yield
    finally:
        os.close(descriptor)
