"""The package that the Dockerfile installs, built from the Docker SDK's reading of .dockerignore. No daemon is used."""

import os
import shutil
import site
import subprocess
import sys
import tomllib
import zipfile
from importlib.metadata import PathDistribution
from pathlib import Path

import yaml
from docker.utils.build import exclude_paths

from qdrant_server import DOCKER_IMAGE

ROOT = Path(__file__).parents[1]


def list_build_context(directory):
    patterns = [line for line in (ROOT / ".dockerignore").read_text().splitlines() if line and not line.startswith("#")]
    return {name for name in exclude_paths(str(directory), patterns) if (directory / name).is_file()}


def run_python(*arguments, **options):
    process = subprocess.run([sys.executable, *arguments], capture_output=True, text=True, **options)
    assert process.returncode == 0, process.stderr
    return process.stdout


def test_wheel_from_build_context_is_complete_and_runs(tmp_path):
    context_directory, install_directory = tmp_path / "context", tmp_path / "installed"
    for name in list_build_context(ROOT):
        (context_directory / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(ROOT / name, context_directory / name)
    run_python("-m", "hatchling", "build", "--target", "wheel", "--directory", tmp_path, cwd=context_directory)
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        wheel.extractall(install_directory)

    project = tomllib.loads((ROOT / "pyproject.toml").read_text())
    missing_files = [
        path.relative_to(ROOT)
        for package in project["tool"]["hatch"]["build"]["targets"]["wheel"]["packages"]
        for path in (ROOT / package).rglob("[!.]*")
        if path.is_file()
        and "__pycache__" not in path.parts
        and not (install_directory / path.relative_to((ROOT / package).parent)).exists()
    ]
    assert not missing_files, "Add their top-level directories to .dockerignore."

    (script,) = PathDistribution(next(install_directory.glob("*.dist-info"))).entry_points.select(
        group="console_scripts", name="easylens"
    )
    command = "-S", "-c", f"from {script.module} import {script.attr}; {script.attr}()"
    # -S skips .pth files, through which an editable install would supply a missing package.
    environment = os.environ | {"PYTHONPATH": os.pathsep.join([str(install_directory), *site.getsitepackages()])}
    assert "--bank" in run_python(*command, "serve", "--help", cwd=tmp_path, env=environment | {"TERM": "dumb"})


def test_build_context_excludes_data_and_secrets(tmp_path):
    for name in (".env", "IM0001", "banks/lung/log/1.json", "easylens-review/cases.csv", "cli/easylens_cli/main.py"):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).touch()
    assert list_build_context(tmp_path) == {"cli/easylens_cli/main.py"}


def test_compose_uses_tested_qdrant_release_and_authenticates_peers():
    services = yaml.safe_load((ROOT / "docker-compose.yml").read_text())["services"]
    for name in ("qdrant", "node-1", "node-2", "node-3"):
        environment = services[name]["environment"]
        assert services[name]["image"] == DOCKER_IMAGE
        assert "QDRANT__SERVICE__API_KEY" in environment
        assert name == "qdrant" or environment["QDRANT__SERVICE__ENFORCE_INTERNAL_AUTH"] == "true"
