"""`scan_study` and `easylens scan` on one CT study, against the last release, and MONAI's RetinaNet if installed.

Each runs in a process of its own, in alternating order. The last release gets its own bank, since it can't open a newer
format. MONAI 1.6 can't be imported with torch 2.16; it can with 2.13.
"""

import argparse
import os
import subprocess
import sys
import time
from collections import defaultdict
from importlib.util import find_spec
from statistics import median

from benchmarks.released import RELEASE_COMMIT, build_current_environment, check_out_release

# Uses only names that both releases have. It prints the wall-clock seconds of the scan alone.
SCAN_STUDY_SCRIPT = """
import sys, time
from easylens import Lens, read_study, scan_study
lens = Lens.open(sys.argv[2]).pin()
study, encoder = read_study(sys.argv[1], lens.description.recipe.window), lens.encoder()
start = time.perf_counter()
scan_study(lens, study, encoder)
print(time.perf_counter() - start)
"""


def measure_process(
    arguments: list[str], environment: dict[str, str], thread_count: int = 1
) -> tuple[float, float, bytes]:
    """Run Python with `arguments`, and return its wall-clock seconds, its peak memory in GiB and its output."""
    start, environment = time.perf_counter(), environment | {"OMP_NUM_THREADS": str(thread_count)}
    command = [sys.executable, *arguments]
    with subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as process:
        assert process.stdout
        output = process.stdout.read()
        _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise SystemExit(f"The command failed: python {' '.join(arguments)}")
    return time.perf_counter() - start, usage.ru_maxrss / 2**20, output


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.study_scan", description=__doc__)
    parser.add_argument("study")
    parser.add_argument("--bank", required=True, help="a bank with 3-D detection")
    parser.add_argument("--released-bank", required=True, help="a bank that the last release built")
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    study, current_environment = arguments.study, build_current_environment()
    values: dict[str, tuple[list[float], list[float]]] = defaultdict(
        lambda: ([], [])
    )  # this checkout's, the baseline's
    with check_out_release() as released_environment:
        sides = list(
            enumerate([(arguments.bank, current_environment), (arguments.released_bank, released_environment)])
        )
        for round_index in range(arguments.rounds):
            for side, (bank, environment) in sides[:: (-1) ** round_index]:
                _, peak_gib, output = measure_process(["-c", SCAN_STUDY_SCRIPT, study, bank], environment)
                values[f"`scan_study`, seconds, against {RELEASE_COMMIT}"][side].append(float(output))
                values["Its process's peak memory, GiB"][side].append(peak_gib)
                seconds, *_ = measure_process(
                    ["-m", "easylens_cli", "scan", study, "--json", "--bank", bank], environment
                )
                values["The `scan` command, seconds"][side].append(seconds)
            for side, thread_count in enumerate((2, 1)):
                script_arguments = ["-c", SCAN_STUDY_SCRIPT, study, arguments.bank]
                *_, output = measure_process(script_arguments, current_environment, thread_count)
                values["`scan_study` on two threads, against one"][side].append(float(output))
    if find_spec("monai"):
        seconds, *_ = measure_process(["-m", "benchmarks.retinanet", study], current_environment)
        values["The `scan` command, against RetinaNet"] = values["The `scan` command, seconds"][0], [seconds]
    print("| Median | This checkout | Baseline | Ratio |\n|---|---|---|---|")
    for name, samples in values.items():
        current, baseline = map(median, samples)
        print(f"| {name} | {current:.2f} | {baseline:.2f} | {current / baseline:.2f}x |")


if __name__ == "__main__":
    main()
