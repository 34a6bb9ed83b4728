"""The overhead of the default lens on a model's forward pass and generation."""

import os
import secrets
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from functools import wraps
from typing import Any
from unittest.mock import patch

import numpy as np
import torch

from benchmarks.model_configs import ModelConfig
from benchmarks.timing import ResultRow, format_medians, format_ratio, read_clock, time_interleaved
from easylens import Lens
from easylens.asking import prompt
from easylens.backbones.hooks import Forward
from easylens.injection.run import LensRun
from easylens.injection.vision_pass import VisionPass
from easylens_cli.phantoms import generate_phantom_slice
from easylens_indexer.versions.maintenance import copy


def _build_inputs(config: ModelConfig) -> Any:
    inputs = prompt(config.source.backbone.processor, [generate_phantom_slice(0).image], "Describe this scan.")
    return inputs.to(config.model.device, config.model.dtype)


class _LensTimer:
    """A workload that records its seconds inside the lens: installing and removing hooks, model checks, the step."""

    def __init__(self, lens: Lens, config: ModelConfig, workload: Callable[[], object]) -> None:
        self._lens, self._config, self._workload = lens, config, workload
        self.seconds: list[float] = []

    def __call__(self) -> None:
        self.seconds.append(0.0)
        encode = self._add_timing(LensRun._encode_images)

        def encode_excluding_model(run: LensRun, features: Forward, *arguments: Any) -> Any:
            return encode(run, self._add_timing(features, -1), *arguments)

        with (
            patch.object(LensRun, "_encode_images", encode_excluding_model),
            patch.object(VisionPass, "_score_and_rewrite", self._add_timing(VisionPass._score_and_rewrite)),
        ):
            self._add_timing(self._run_with_lens)()

    def _run_with_lens(self) -> None:
        with self._lens.apply(self._config.model, self._config.source.backbone.processor):
            self._add_timing(self._workload, -1)()

    def _add_timing(self, function: Forward, sign: int = 1) -> Forward:
        @wraps(function)
        def run_timed(*args: Any, **kwargs: Any) -> Any:
            start = read_clock()
            result = function(*args, **kwargs)
            self.seconds[-1] += sign * (read_clock() - start)
            return result

        return run_timed


def _compare_with_plain_model(
    config: ModelConfig, lenses: dict[str, Lens], workload: Callable[[], object], round_count: int
) -> dict[str, ResultRow]:
    """Time whole calls, interleaved, and also the time inside the lens, since noise hides a small difference."""
    timers = {name: _LensTimer(lens, config, workload) for name, lens in lenses.items()}
    for lens in lenses.values():
        lens.get_state()[0].get_step(config.model.device)
    with torch.no_grad():
        config.model(**_build_inputs(config), logits_to_keep=1)
        timings = time_interleaved({"plain": workload} | timers, round_count, warm_up=False)
    rows = {}
    for name in lenses:
        lens_seconds = np.median(timers[name].seconds)
        overhead_ratio = 1 + lens_seconds / np.median(timings["plain"])
        medians = format_medians(timings, name, "plain")
        detail = f"{medians}; in the lens {1e3 * lens_seconds:,.1f} ms, or {overhead_ratio:.3f}x"
        rows[name] = ResultRow(name, format_ratio(timings, name, "plain", 3), detail=detail)
    return rows


def benchmark_forward_pass(config: ModelConfig) -> Iterator[ResultRow]:
    bank, inputs = config.build_forced_bank(flagged=False), _build_inputs(config)
    with ExitStack() as stack:
        lenses = {"cached": Lens.open(bank, lookup="cached"), "database, embedded": Lens.open(bank)}
        if url := os.environ.get("QDRANT_URL"):
            copy(bank, remote := f"{url}/bench-{secrets.token_hex(4)}")
            lenses["database, server"] = Lens.open(remote)
        for lens in lenses.values():
            stack.enter_context(lens)
        rows = _compare_with_plain_model(
            config, lenses, lambda: config.model(**inputs, logits_to_keep=1), config.round_count
        )
    for name, row in rows.items():
        yield row._replace(name=f"Forward pass, unflagged, {name}", target="1.01x" if name == "cached" else "1.02x")
    if not url:
        yield ResultRow("Forward pass, unflagged, database, server", "not measured", "1.02x", "set QDRANT_URL")


def benchmark_report_generation(config: ModelConfig) -> Iterator[ResultRow]:
    bank = config.build_forced_bank(flagged=True)
    inputs = _build_inputs(config)

    def generate_report() -> None:
        config.model.generate(**inputs, min_new_tokens=160, max_new_tokens=160, do_sample=False)

    with Lens.open(bank, lookup="cached") as cached, Lens.open(bank) as database:
        rows = _compare_with_plain_model(
            config, {"cached": cached, "database": database}, generate_report, max(2, config.round_count // 6)
        )
    for name, row in rows.items():
        yield row._replace(name=f"160-token report, flagged, {name}", target="1.08x")
