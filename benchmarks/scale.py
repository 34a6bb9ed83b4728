"""Scaling to a 10x larger bank, and memory growth of a long-running lens. The stub model isolates our own costs."""

import multiprocessing
import resource
import shutil
import time
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path

import psutil
import torch

from benchmarks.model_configs import BANK_CASE_COUNT, ModelConfig
from benchmarks.stub_model import build_stub_model, generate_image, write_synthetic_cases
from benchmarks.timing import ResultRow, format_medians, format_ratio, time_interleaved
from easylens import Lens
from easylens.backbones.encoder import Encoder
from easylens.detection.image.base import ImageTokens
from easylens_indexer.building import index


def _index_cases(config: ModelConfig, case_count: int, location: Path) -> tuple[float, float]:
    cases, start = write_synthetic_cases(config.directory / "cases", case_count), time.process_time()
    index(location, cases, build_stub_model(config.grid_size, config.width, config.depth))
    return (time.process_time() - start) / case_count, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20


def _index_in_subprocess(config: ModelConfig, case_count: int) -> tuple[Path, float, float]:
    """Index in a fresh process, and return the bank, the CPU seconds per case and the peak memory in GiB."""
    location = config.directory / f"{config.name}-{case_count}"
    shutil.rmtree(location, ignore_errors=True)
    with ProcessPoolExecutor(1, multiprocessing.get_context("forkserver")) as executor:
        unloaded_config = ModelConfig(config.name, config.grid_size, config.width, config.depth, 0, config.directory)
        return location, *executor.submit(_index_cases, unloaded_config, case_count, location).result()


def benchmark_bank_scaling(config: ModelConfig) -> Iterator[ResultRow]:
    if config.name == "medgemma":
        _, seconds_per_case, peak_gib = _index_in_subprocess(config, 10_000)
        yield ResultRow(
            "Indexing 10,000 cases, peak memory",
            f"{peak_gib:.1f} GiB",
            "8 GB",
            f"{1e3 * seconds_per_case:.0f} ms a case",
        )
        return
    (default_bank, default_seconds, default_peak_gib), (large_bank, large_seconds, large_peak_gib) = (
        _index_in_subprocess(config, factor * BANK_CASE_COUNT) for factor in (1, 10)
    )
    detail = f"{1e3 * large_seconds:.0f} ms against {1e3 * default_seconds:.0f} ms"
    yield ResultRow("7,000 cases against 700, time per case", f"{large_seconds / default_seconds:.2f}x", "1x", detail)
    detail = f"{large_peak_gib:.2f} GiB against {default_peak_gib:.2f} GiB"
    yield ResultRow("7,000 cases against 700, peak memory", f"{large_peak_gib / default_peak_gib:.2f}x", "1.5x", detail)
    source = build_stub_model(config.grid_size, config.width, config.depth)
    inputs = source.backbone.prepare(generate_image(10**6)[0])
    tokens, grid = Encoder(source.load(), source.backbone).encode(inputs, range(config.depth))
    for lookup in ("cached", "database"):
        steps = {}
        for name, location in (("default", default_bank), ("large", large_bank)):
            cache, settings = Lens.open(location, lookup=lookup, rewrite=False).get_state()
            steps[name] = partial(cache.get_step(torch.device("cpu")).run, [ImageTokens(tokens, grid, settings, 1)])
        timings = time_interleaved(steps, 100)
        measured = format_ratio(timings, "large", "default")
        yield ResultRow(
            f"7,000 cases against 700, lookup, {lookup}", measured, "2x", format_medians(timings, "large", "default")
        )


def benchmark_memory_leak(config: ModelConfig) -> Iterator[ResultRow]:
    if config.name != "smolvlm":
        return
    source, resident_mib = build_stub_model(config.grid_size, config.width, config.depth), []
    encoder = Encoder(source.load(), source.backbone)
    with Lens.open(config.build_bank("contrast"), version=1) as lens:
        for batch in range(11):
            images = (generate_image(10**6 + 1000 * batch + seed)[0] for seed in range(1000))
            flagged_count = sum(scan.flagged for scan in lens.scan(images, study_size=1, encoder=encoder, tag=True))
            resident_mib.append(psutil.Process().memory_info().rss / 2**20)
    detail = f"from {resident_mib[0]:,.0f} MiB after 1,000 to warm up; {flagged_count / 1000:.0%} flagged"
    yield ResultRow(
        "10,000 images through one lens", f"{resident_mib[-1] - resident_mib[0]:+.0f} MiB", "no leak", detail
    )
