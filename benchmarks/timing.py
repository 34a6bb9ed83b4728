"""Interleaved timing of workloads, and its formatting."""

import time
from collections.abc import Callable, Mapping
from typing import NamedTuple

import numpy as np
import torch
from scipy import stats


class ResultRow(NamedTuple):
    """One row of the results table."""

    name: str
    measured: str
    target: str = ""
    detail: str = ""


def read_clock() -> float:
    """Return the time in seconds, after synchronizing any GPU."""
    if torch.cuda.is_available():
        torch.cuda.synchronize()
    return time.perf_counter()


def time_call(workload: Callable[[], object]) -> float:
    start = read_clock()
    workload()
    return read_clock() - start


def time_interleaved(
    workloads: Mapping[str, Callable[[], object]], round_count: int, warm_up: bool = True
) -> dict[str, np.ndarray]:
    """Return each workload's seconds per round. The order is shuffled, so drift in machine speed affects all alike."""
    names, rng = list(workloads), np.random.default_rng(0)
    for name in names if warm_up else ():
        workloads[name]()
    timings = {name: np.zeros(round_count) for name in names}
    for round_index in range(round_count):
        for name in rng.permutation(names):
            timings[name][round_index] = time_call(workloads[name])
    return timings


def format_ratio(timings: Mapping[str, np.ndarray], name: str, baseline: str, digits: int = 2) -> str:
    """Return the median per-round ratio with its 95% confidence interval, which under 6 rounds is the range."""
    ratios = np.sort(timings[name] / timings[baseline])
    tail_count = max(int(stats.binom.ppf(0.025, len(ratios), 0.5)) - 1, 0)
    median, low, high = (
        f"{value:.{digits}f}" for value in (np.median(ratios), ratios[tail_count], ratios[-1 - tail_count])
    )
    return f"{median}x ({low} to {high}, {len(ratios)} rounds)"


def format_medians(timings: Mapping[str, np.ndarray], name: str, baseline: str) -> str:
    return f"{1e3 * np.median(timings[name]):,.1f} ms against {1e3 * np.median(timings[baseline]):,.1f} ms"
