"""The lens's classes in the newest official vLLM, which `run` installs next to the CPU build."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from easylens.serving.config_checks import MAX_VLLM_RELEASE
from easylens.serving.families import FAMILIES
from servers import LOOPBACK_ENVIRONMENT, SINGLE_THREAD_ENVIRONMENT
from tiny_models import FAMILIES as TINY_FAMILIES

TEST_DIRECTORY = Path(__file__).parent


def run_with_newest_vllm(*arguments):
    python_path = os.pathsep.join([str(Path(sys.prefix) / "newest"), str(TEST_DIRECTORY.parent)])
    environment = os.environ | SINGLE_THREAD_ENVIRONMENT | LOOPBACK_ENVIRONMENT | {"PYTHONPATH": python_path}
    return subprocess.run([sys.executable, *arguments], env=environment, capture_output=True, text=True)


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine without a GPU")
def test_serve_command_reports_missing_gpu(tiny_bank):
    process = run_with_newest_vllm("-m", "easylens_cli", "serve", "--bank", tiny_bank())
    assert process.returncode == 1
    assert "finds no GPU" in process.stderr


def test_newest_vllm_matches_library_features_for_every_family(tiny_bank):
    process = run_with_newest_vllm(TEST_DIRECTORY / "newest.py", *map(tiny_bank, TINY_FAMILIES))
    assert process.returncode == 0, process.stderr[-8000:]
    checked_models = [
        json.loads(line.removeprefix("CHECKED")) for line in process.stdout.splitlines() if line.startswith("CHECKED")
    ]
    assert [name for _, name in checked_models] == [FAMILIES[family].lens_architecture for family in TINY_FAMILIES]
    assert all(release.startswith("{}.{}.".format(*MAX_VLLM_RELEASE)) for release, _ in checked_models)
