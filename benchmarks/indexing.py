"""Indexing and scanning, relative to the vision blocks that they run; and clustering, relative to scikit-learn."""

from collections.abc import Callable, Iterator
from tempfile import TemporaryDirectory
from typing import Any

import torch
from sklearn.cluster import KMeans

from benchmarks.model_configs import ModelConfig
from benchmarks.timing import ResultRow, format_medians, format_ratio, time_interleaved
from easylens import Lens, read_study, scan_study
from easylens.backbones.encoder import Encoder
from easylens.bank.bank import Bank
from easylens.numerics.tensors import normalize_vectors
from easylens.progress import ignore_progress
from easylens_cli.phantoms import generate_phantom_slice, write_phantoms
from easylens_indexer.cases import read_cases
from easylens_indexer.cases.case_manifest import build_manifest_entries
from easylens_indexer.detection.base import FrozenFit
from easylens_indexer.detection.clustering import fit_sketch_basis
from easylens_indexer.detection.normal_prototypes import cluster_locations
from easylens_indexer.features.encoding import CaseEncoder
from easylens_indexer.options import IndexOptions
from easylens_indexer.versions.collect import FeatureCollector


def _build_encoder_workload(encoder: Encoder, layers: tuple[int, ...], image_count: int) -> Callable[[], None]:
    """Return a warmed-up workload that runs only the vision encoder, on preprocessed pixels."""
    inputs = encoder.backbone.prepare(generate_phantom_slice(0).image.convert("RGB"))
    encoder.encode(inputs, layers)

    def encode_images() -> None:
        for _ in range(image_count):
            encoder.encode(inputs, layers)

    return encode_images


def benchmark_incremental_indexing(config: ModelConfig) -> Iterator[ResultRow]:
    """Time what `index` does for each case after the sample: validate, hash, decode, encode, select and cache."""
    count, round_count = (4, 9) if config.name == "smolvlm" else (1, 3)
    path = write_phantoms(config.directory / "phantoms", range(count))
    frozen = FrozenFit.from_content(Bank.open(config.build_forced_bank(flagged=False)).open_snapshot().read_content())
    encoder = Encoder(config.model, config.source.backbone)

    def collect_features() -> None:
        with TemporaryDirectory(dir=config.directory) as name:
            directory, entries = config.directory / name, build_manifest_entries(read_cases(path), salt=name)
            FeatureCollector(frozen, CaseEncoder(encoder, directory, 0), directory).collect_tables(
                entries, 0, ignore_progress
            )

    workloads = {
        "index": collect_features,
        "blocks": _build_encoder_workload(encoder, frozen.recipe.score_layers, 2 * count),
    }
    timings = time_interleaved(workloads, round_count, warm_up=False)
    detail = f"{format_medians(timings, 'index', 'blocks')} for {count} cases"
    yield ResultRow("`index`, per further case", format_ratio(timings, "index", "blocks"), "1.25x", detail)


def benchmark_series_scan(config: ModelConfig) -> Iterator[ResultRow]:
    count, round_count = (12, 9) if config.name == "smolvlm" else (3, 3)
    path = config.write_series(count)
    encoder = Encoder(config.model, config.source.backbone)
    with Lens.open(config.build_forced_bank(flagged=False)) as lens:
        workloads = {
            "scan": lambda: scan_study(lens, read_study(path, "lung"), encoder).findings,
            "blocks": _build_encoder_workload(encoder, lens.description.recipe.score_layers, count),
        }
        timings = time_interleaved(workloads, round_count, warm_up=False)
    detail = f"{format_medians(timings, 'scan', 'blocks')} for {count} slices"
    yield ResultRow("`scan` of a series", format_ratio(timings, "scan", "blocks"), "1.15x", detail)


def benchmark_clustering(config: ModelConfig) -> Iterator[ResultRow]:
    """Time clustering on the layer-1 tokens of phantoms, at up to 256 patch locations."""
    encoder = Encoder(config.model, config.source.backbone)
    inputs = (encoder.backbone.prepare(generate_phantom_slice(seed).image.convert("RGB")) for seed in range(256))
    location_stride = config.grid_size**2 // 256 + 1
    tokens = torch.stack(
        [encoder.encode(image_inputs, [1])[0][1][::location_stride].to("cpu", copy=True) for image_inputs in inputs], 1
    )
    for images in (64, 256):
        yield compare_clustering(tokens[:, :images].contiguous(), len(tokens) / config.grid_size**2)


def compare_clustering(tokens: torch.Tensor, location_fraction: float) -> ResultRow:
    """Compare with k-means. A bank fits one basis for all locations, so `location_fraction` of its time is added."""
    present = torch.ones(tokens.shape[:2], dtype=torch.bool)
    workloads: dict[str, Callable[[], Any]] = {
        "basis": lambda: fit_sketch_basis(normalize_vectors(tokens[::4, :64])),
        "easylens": lambda: cluster_locations(tokens, present, basis, IndexOptions()),
        "sklearn": lambda: [
            KMeans(8, random_state=0).fit(normalize_vectors(location_tokens).numpy()).cluster_centers_
            for location_tokens in tokens
        ],
    }
    basis = workloads["basis"]()
    inertia, reference_inertia = (
        sum(
            float(
                (1 - (normalize_vectors(location_tokens) @ normalize_vectors(torch.as_tensor(centers)).T).amax(1)).sum()
            )
            for location_tokens, centers in zip(tokens, workloads[name](), strict=True)
        )
        for name in ("easylens", "sklearn")
    )
    timings = time_interleaved(workloads, 9, warm_up=False)
    timings["easylens"] += location_fraction * timings["basis"]
    measured = (
        f"{format_ratio(timings, 'sklearn', 'easylens', 1)} faster, inertia {inertia / reference_inertia - 1:+.1%}"
    )
    detail = f"{format_medians(timings, 'easylens', 'sklearn')} for {len(tokens)} locations"
    return ResultRow(f"Per-location clustering, {tokens.shape[1]} images", measured, "10x faster, +2%", detail)
