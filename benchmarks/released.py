"""Subprocess environments for the last release, extracted from git history, and for this checkout."""

import compileall
import io
import os
import subprocess
import tarfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

RELEASE_COMMIT = "23a76d9"
REPOSITORY_ROOT = Path(__file__).resolve().parents[1]


@contextmanager
def check_out_release() -> Iterator[dict[str, str]]:
    """Yield the environment variables of a Python that imports the release's packages, including its `benchmarks`."""
    archive = subprocess.run(
        ["git", "archive", RELEASE_COMMIT], cwd=REPOSITORY_ROOT, stdout=subprocess.PIPE, check=True
    ).stdout
    with TemporaryDirectory() as directory:
        with tarfile.open(fileobj=io.BytesIO(archive)) as files:
            files.extractall(directory)
        yield _build_environment(Path(directory))


def build_current_environment() -> dict[str, str]:
    """Return the environment variables of a Python that imports this checkout's packages."""
    return _build_environment(REPOSITORY_ROOT)


def _build_environment(root: Path) -> dict[str, str]:
    """Compile the packages under `root`, as an install does, and return an environment that imports them."""
    packages = sorted(marker.parent for marker in root.glob("*/easylens*/__init__.py"))
    for package in packages:
        compileall.compile_dir(package, quiet=1)
    search_paths = [root, *(package.parent for package in packages)]
    return os.environ | {"PYTHONPATH": os.pathsep.join(map(str, search_paths)), "PYTHONSAFEPATH": "1"}
