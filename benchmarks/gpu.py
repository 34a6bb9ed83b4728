"""GPU latency of the lens step, and of a whole study with 2-D detection."""

import warnings
from collections.abc import Callable, Iterator
from functools import partial

import numpy as np
import torch

from benchmarks.model_configs import ModelConfig
from benchmarks.timing import ResultRow, time_interleaved
from easylens import Lens, read_study, scan_study
from easylens.backbones.encoder import Encoder
from easylens.detection.image.base import ImageTokens

SLICE_COUNT = 300


def benchmark_gpu(config: ModelConfig) -> Iterator[ResultRow]:
    if not torch.cuda.is_available():
        yield ResultRow("The lens step and a study on a GPU", "not measured", detail="there is no GPU")
        return
    encoder = Encoder(config.model, config.source.backbone)
    for flagged in (False, True):
        bank = config.build_forced_bank(flagged)
        for lookup in ("cached", "database"):
            with Lens.open(bank, lookup=lookup) as lens:
                condition = f"{'flagged' if flagged else 'unflagged'}, {lookup}"
                yield from _time_step(config, lens, encoder, condition)
                if not flagged:
                    yield _time_study(config, lens, encoder, condition)


def _time_step(config: ModelConfig, lens: Lens, encoder: Encoder, condition: str) -> Iterator[ResultRow]:
    step_cache, settings = lens.get_state()
    inputs = encoder.backbone.prepare(read_study(config.write_series(SLICE_COUNT), "lung").image(0))
    image = ImageTokens(*encoder.encode(inputs, step_cache.version.recipe.layers), settings, 1)
    for batch_size in (1, 8):
        step = partial(step_cache.run, [image] * batch_size)
        seconds_per_image = np.median(time_interleaved({"step": step}, 30)["step"]) / batch_size
        target = "2 ms" if condition == "unflagged, cached" else ""
        detail = f"batches of {batch_size}; GPU synchronizations per batch: {_count_synchronizations(step)}"
        yield ResultRow(
            f"Lens step on a GPU, {condition}", f"{1e3 * seconds_per_image:.2f} ms an image", target, detail
        )


def _count_synchronizations(workload: Callable[[], object]) -> int:
    torch.cuda.set_sync_debug_mode("warn")
    with warnings.catch_warnings(record=True, action="always") as sync_warnings:
        workload()
    torch.cuda.set_sync_debug_mode("default")
    return len(sync_warnings)


def _time_study(config: ModelConfig, lens: Lens, encoder: Encoder, condition: str) -> ResultRow:
    """Time a scan from the file to the findings, with the model already loaded."""
    path = config.write_series(SLICE_COUNT)
    timings = time_interleaved({"scan": lambda: scan_study(lens, read_study(path, "lung"), encoder)}, 3)["scan"]
    measured = f"{np.median(timings):.2f} s ({timings.min():.2f} to {timings.max():.2f}, {len(timings)} rounds)"
    return ResultRow(
        f"{SLICE_COUNT} slices one by one on a GPU, {condition}", measured, "3 s", torch.cuda.get_device_name()
    )
