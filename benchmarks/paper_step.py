"""The `paper` method's lens step, relative to a reference loop over locations and to its raw Qdrant queries."""

from collections.abc import Iterator
from functools import partial
from typing import Any
from unittest.mock import patch

import numpy as np
import qdrant_edge as edge
import torch
from torch import Tensor

from benchmarks.model_configs import ModelConfig
from benchmarks.stub_model import build_stub_model, generate_image
from benchmarks.timing import ResultRow, format_medians, format_ratio, time_interleaved
from easylens.backbones.encoder import Encoder
from easylens.bank.bank import Bank
from easylens.bank.filesystem.edge import EdgeIndex
from easylens.bank.schema import Content, Points
from easylens.detection.image.base import ImageTokens
from easylens.injection.step import StepCache
from easylens.numerics.tensors import compute_window_max, normalize_vectors, select_top_indices
from easylens.settings import Settings, scale_budget


class ReferenceLoop:
    """The same equations in torch, looping over locations wherever each has its own vectors. The bank is preloaded."""

    def __init__(self, content: Content) -> None:
        def split_by_group(points: Points, values: np.ndarray) -> tuple[Tensor, ...]:
            return torch.tensor(values).split(np.bincount(points.columns[points.filter_by or ""]).tolist())

        normals, supports = content.points["normals"], content.points["supports"]
        self.grid_size = content.description.recipe.grid[0]
        self.prototypes = torch.tensor(content.points["prototypes"].vectors)
        self.priors = torch.tensor(content.arrays["morphology"]["priors"])
        self.normals, self.keys = split_by_group(normals, normals.vectors), split_by_group(supports, supports.vectors)
        self.supports = split_by_group(supports, supports.vectors * supports.columns["length"][:, None])

    def __call__(self, tokens: Tensor, settings: Settings) -> Tensor:
        unit_tokens, patch_count = normalize_vectors(tokens), len(tokens)
        lesion_similarity, prototype_indices = (unit_tokens @ self.prototypes.T).max(1)
        normal_similarity = torch.stack(
            [
                (location_normals @ token).topk(settings.top_m).values.mean()
                for location_normals, token in zip(self.normals, unit_tokens, strict=True)
            ]
        )
        scores = ((lesion_similarity - normal_similarity) / settings.temperature).sigmoid()
        peaks = scores * (
            scores == compute_window_max(scores, (self.grid_size, self.grid_size), settings.peak_kernel // 2)
        )
        seeds = select_top_indices(peaks, scale_budget(settings.seeds, patch_count))
        scores = scores + settings.morphology_weight * self._spread_priors(seeds, scores, prototype_indices)[0]
        weights, patch_prototypes = self._spread_priors(
            select_top_indices(scores, scale_budget(settings.token_budget, patch_count)), scores, prototype_indices
        )
        result = tokens.float()
        for patch_index in weights.nonzero()[:, 0].tolist():
            prototype_index = int(patch_prototypes[patch_index])
            nearest = (self.keys[prototype_index] @ unit_tokens[patch_index]).topk(
                min(settings.supports, len(self.keys[prototype_index]))
            )
            reference = (nearest.values / settings.retrieval_temperature).softmax(0) @ self.supports[prototype_index][
                nearest.indices
            ]
            result[patch_index] += settings.strength * weights[patch_index] * (reference - result[patch_index])
        return result

    def _spread_priors(self, sources: Tensor, scores: Tensor, prototype_indices: Tensor) -> tuple[Tensor, Tensor]:
        weights = torch.zeros(self.grid_size + 4, self.grid_size + 4)
        patch_prototypes = weights.long()
        for source in sources.tolist():
            row, column = divmod(source, self.grid_size)
            window, prior_weights = (
                (slice(row, row + 5), slice(column, column + 5)),
                scores[source] * self.priors[prototype_indices[source]],
            )
            patch_prototypes[window] = patch_prototypes[window].where(
                weights[window] >= prior_weights, prototype_indices[source]
            )
            weights[window] = weights[window].maximum(prior_weights)
        return weights[2:-2, 2:-2].flatten(), patch_prototypes[2:-2, 2:-2].flatten()


def _run_raw_queries(index: EdgeIndex, queries: np.ndarray, limit: int, filter_values: np.ndarray | None) -> Any:
    filters = (
        [None] * len(queries) if filter_values is None else [index._filters[value] for value in filter_values.tolist()]
    )
    pairs = zip(queries.tolist(), filters, strict=True)
    requests = [
        edge.QueryRequest(limit, query=edge.Query.Nearest(query), filter=query_filter) for query, query_filter in pairs
    ]
    return index._shard.query_batch(edge.QueryBatchRequest(requests))


def benchmark_paper_step(config: ModelConfig) -> Iterator[ResultRow]:
    source, settings, cpu = (
        build_stub_model(config.grid_size, config.width, config.depth),
        Settings(),
        torch.device("cpu"),
    )
    tokens, grid = Encoder(source.load(), source.backbone).encode(
        source.backbone.prepare(generate_image(10**6)[0]), [1]
    )
    images, snapshot = [ImageTokens(tokens, grid, settings, 1)], Bank.open(config.build_bank("paper")).open_snapshot()
    cached, database = (
        partial(StepCache(snapshot, lookup).get_step(cpu).run, images) for lookup in ("cached", "database")
    )
    loop = partial(ReferenceLoop(snapshot.read_content()), tokens[1], settings)

    ((scan, rewritten),) = cached()
    if rewritten is None or not (loop()[list(scan.edited)] - rewritten).abs().median() < 1e-4:
        raise AssertionError("The reference loop and the lens step give different tokens.")
    timings = time_interleaved({"loop": loop, "cached": cached}, 60)
    target = "10x" if config.name == "smolvlm" else "5x"
    speed = format_ratio(timings, "loop", "cached", 1)
    yield ResultRow(
        "Paper step, cached, times faster than a loop", speed, target, format_medians(timings, "cached", "loop")
    )

    with patch.object(EdgeIndex, "find_nearest", autospec=True, side_effect=EdgeIndex.find_nearest) as query_spy:
        database()
    timings = time_interleaved(
        {"raw": lambda: [_run_raw_queries(*call.args) for call in query_spy.call_args_list], "database": database}, 8
    )
    cost = format_ratio(timings, "database", "raw")
    yield ResultRow(
        "Paper step, database, against its raw queries", cost, "1.3x", format_medians(timings, "database", "raw")
    )
