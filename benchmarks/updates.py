"""`add` and `remove` of one case in a large bank: CPU time and new bytes, against the last release's.

Each version builds a bank with the stub model and gives it SmolVLM's fingerprint, so SmolVLM encodes the case.
"""

import json
import resource
import shutil
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from benchmarks.model_configs import SMOLVLM_NAME, ModelConfig
from benchmarks.released import build_current_environment, check_out_release
from benchmarks.stub_model import write_synthetic_cases
from benchmarks.timing import ResultRow, format_ratio

CASE_COUNT, ROUND_COUNT = 1200, 2
CURRENT_BUILD_SCRIPT = """
import sys
from pathlib import Path
import benchmarks.model_configs as model_configs
model_configs.BANK_CASE_COUNT = int(sys.argv[2])
model_configs.build_model_configs(Path(sys.argv[1]))["smolvlm"].build_forced_bank(flagged=False)
"""
# Runs inside the released checkout, and so uses that release's names.
RELEASED_BUILD_SCRIPT = """
import sys
from pathlib import Path
import benchmarks.subjects as subjects
subjects.BANK_CASES = int(sys.argv[2])
subjects.subjects(Path(sys.argv[1]))["smolvlm"].forced_bank(flagged=False)
"""
BUILD_SCRIPTS = {"released": RELEASED_BUILD_SCRIPT, "current": CURRENT_BUILD_SCRIPT}
# Runs under both versions, and so uses only the documented API.
UPDATE_SCRIPT = """
import json, sys, time
from easylens.bank.bank import Bank
from easylens.loading import ModelSource
from easylens_indexer.cases import read_cases
from easylens_indexer.updating import add, remove
location, cases_path, model, patient = sys.argv[1:]
times = [time.process_time()]
with Bank.open(location) as bank:
    assert add(bank, read_cases(cases_path), ModelSource(model, "cpu", "float32")).added == 1
times.append(time.process_time())
with Bank.open(location) as bank:
    assert remove(bank, patient=patient).removed == 1
print(json.dumps({"add": times[1] - times[0], "remove": time.process_time() - times[1]}))
"""


def benchmark_updates(config: ModelConfig) -> Iterator[ResultRow]:
    if config.name != "smolvlm":
        return
    cases_directory = config.directory / "updates" / "cases"
    write_synthetic_cases(cases_directory, CASE_COUNT + ROUND_COUNT)
    with check_out_release() as released_environment:
        environments = {"released": released_environment, "current": build_current_environment()}
        banks = {
            name: _build_bank(cases_directory.with_name(name), BUILD_SCRIPTS[name], environment)
            for name, environment in environments.items()
        }
        round_costs = [
            {
                name: _measure_costs(banks[name], cases_directory, round_index, environment)
                for name, environment in environments.items()
            }
            for round_index in range(ROUND_COUNT)
        ]
    for metric in round_costs[0]["current"]:
        costs = {
            name: np.array([costs_by_version[name][metric] for costs_by_version in round_costs])
            for name in environments
        }
        divisor, unit = (1e6, "MB") if "bytes" in metric else (1, "s")
        detail = " against ".join(f"{np.median(costs[name]) / divisor:.1f} {unit}" for name in ("current", "released"))
        yield ResultRow(
            f"One case in {CASE_COUNT:,}: {metric}", format_ratio(costs, "current", "released"), "1x", detail
        )


def _build_bank(directory: Path, build_script: str, environment: dict[str, str]) -> Path:
    if not (bank := directory / "smolvlm-contrast").exists():
        directory.mkdir(exist_ok=True)
        _run_python(environment, "-c", build_script, directory, CASE_COUNT)
    return bank


def _measure_costs(
    original_bank: Path, cases_directory: Path, round_index: int, environment: dict[str, str]
) -> dict[str, float]:
    """Return the costs of adding a new case to a copy of the bank, and of removing a case, by metric name."""
    seed, bank, cases_path = CASE_COUNT + round_index, original_bank.with_name("changed"), cases_directory / "one.csv"
    cases_path.write_text(f"image,mask,patient,finding\n{seed}.png,{seed}-mask.png,new,lung nodule\n")
    commands = {
        "add": ["add", cases_path, "--device", "cpu", "--dtype", "float32"],
        "remove": ["remove", "--case", cases_directory / f"{round_index}.png"],
    }
    costs: dict[str, float] = {}
    shutil.rmtree(bank, ignore_errors=True)
    shutil.copytree(original_bank, bank)
    for name, command in commands.items():
        byte_count, start = _count_bytes(bank), _get_child_cpu_seconds()
        _run_python(environment, "-m", "easylens_cli", *command, "--bank", bank)
        costs |= {
            f"`{name}`, the command": _get_child_cpu_seconds() - start,
            f"`{name}`, new bytes": _count_bytes(bank) - byte_count,
        }
    shutil.rmtree(bank)
    shutil.copytree(original_bank, bank)
    api_seconds = json.loads(_run_python(environment, "-c", UPDATE_SCRIPT, bank, cases_path, SMOLVLM_NAME, "new"))
    return costs | {f"`{name}`, in Python": seconds for name, seconds in api_seconds.items()}


def _run_python(environment: dict[str, str], *arguments: object) -> str:
    command = [sys.executable, *map(str, arguments)]
    process = subprocess.run(command, env=environment, capture_output=True, text=True)
    if process.returncode:
        raise RuntimeError(process.stderr)
    return process.stdout


def _get_child_cpu_seconds() -> float:
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def _count_bytes(bank: Path) -> int:
    return sum(path.stat().st_size for path in bank.rglob("*") if path.is_file())
