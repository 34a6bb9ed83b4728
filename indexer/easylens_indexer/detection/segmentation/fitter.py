"""The `Fitter` of the segmenters."""

import math
from bisect import insort
from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import compress, product
from typing import NamedTuple

import numpy as np

from easylens.bank.groups import GROUPS, get_group_prefix
from easylens.bank.schema import Arrays
from easylens.imaging import Study
from easylens.measurement.components import LesionComponent, find_lesion_components
from easylens.measurement.drawn_shapes import find_outlined_lesions
from easylens.measurement.lesion_grid import has_depth
from easylens.measurement.segmenter import PROMPT_KINDS, PromptKind
from easylens.numerics.stored_arrays import format_group_name
from easylens.results.lesion_mask import LesionMask, Planes
from easylens_indexer.detection.base import CaseInputs, DerivedArrays, FrozenFit
from easylens_indexer.detection.segmentation.ridge import fit_mask_ridge
from easylens_indexer.detection.segmentation.samples import sample_voxels, simulate_prior
from easylens_indexer.features.feature_tables import FeatureTables

MAX_LESIONS_PER_CASE = 8
PROMPTS_PER_LESION = 3
MIN_PROMPT_COUNT = 15  # for a ridge; with fewer, the default segmenter is as good
EVICTION_Z_SCORE = 4


class Prompt(NamedTuple):
    lesion: LesionComponent
    priority: float
    seed: int


class SegmenterFitter:
    """Fits each finding's ridges to its outlined lesions. A row holds the sampled voxels of one simulated prompt."""

    def __init__(self) -> None:
        self._case_count = 0
        self._priorities: dict[str, list[float]] = defaultdict(list)  # by table: of all prompts so far, ascending

    def extract_rows(self, frozen: FrozenFit, case: CaseInputs) -> Iterator[FeatureTables]:
        self._case_count += 1
        study, labels = case.labeled_study
        ids = {"case": case.entry.case.id, "patient": case.entry.holdout_group}
        for name, mask in labels.lesions.items():
            seed = frozen.options.seed, case.entry.case.id % 2**63
            for kind, prompts in plan_prompts(study, mask, seed):
                table = format_group_name(f"{kind}_prompts", frozen.findings.index(name))
                max_priority = self._estimate_max_priority(table, frozen.options.capacity, case.pending_count)
                for prompt in prompts:
                    insort(self._priorities[table], prompt.priority)
                if prompts := [prompt for prompt in prompts if prompt.priority <= max_priority]:
                    id_columns = {key: np.full(len(prompts), value, np.int64) for key, value in ids.items()}
                    yield {table: id_columns | sample_prompts(study, mask, kind, prompts)}

    def _estimate_max_priority(self, table: str, capacity: int, pending_count: int) -> float:
        """Return the priority above which a row would be evicted by the end of the command, with a margin.

        Cases come in the order of their hashes, so those so far are a random sample of the rest.
        """
        max_row_count = capacity * (GROUPS[get_group_prefix(table)].max_row_factor or 1)
        expected_count = max_row_count * self._case_count / (self._case_count + pending_count)
        rank, priorities = int(expected_count + EVICTION_Z_SCORE * (expected_count**0.5 + 1)), self._priorities[table]
        return priorities[rank] if rank < len(priorities) else math.inf

    def fit_derived_arrays(self, frozen: FrozenFit, tables: FeatureTables) -> DerivedArrays:
        groups = {}
        for index, kind in product(range(len(frozen.findings)), PROMPT_KINDS):
            table = tables.get(format_group_name(f"{kind}_prompts", index))
            if table and len(table["case"]) >= MIN_PROMPT_COUNT:
                ridge = fit_mask_ridge(np.concatenate(table["features"]), table["labels"].ravel())
                groups[format_group_name(f"{kind}_segmenter", index)] = ridge.to_arrays()
        return DerivedArrays(groups, {})


def plan_prompts(study: Study, mask: Planes, seed: tuple[int, ...]) -> Iterator[tuple[PromptKind, list[Prompt]]]:
    """Yield the prompts of each kind to simulate for the outlined lesions of `mask`.

    A full table evicts further prompts of a lesion, and further lesions of a case, before any case's first.
    """
    components, generator = find_lesion_components(mask, study), np.random.default_rng(seed)
    outlined = list(compress(components, find_outlined_lesions([lesion.mask for lesion in components], study)))
    # A weighted shuffle: the few large lesions of a case matter more than its many small ones.
    order = np.argsort(generator.exponential(size=len(outlined)) / [lesion.diameter**2 for lesion in outlined])
    for kind in PROMPT_KINDS if has_depth(study) else ("disc",):
        prompts = [
            Prompt(outlined[index], rank / 2 + repeat + generator.random(), int(generator.integers(2**63)))
            for rank, index in enumerate(order[:MAX_LESIONS_PER_CASE])
            for repeat in range(PROMPTS_PER_LESION)
        ]
        yield kind, prompts


def sample_prompts(study: Study, mask: Planes, kind: PromptKind, prompts: Sequence[Prompt]) -> Arrays:
    """Return the `features`, `labels` and `priority` of `prompts`, which are for lesions of `mask`."""
    target, samples = LesionMask.from_planes(mask), []
    for lesion, _, seed in prompts:
        generator = np.random.default_rng(seed)
        prior = simulate_prior(study, _extract_key_section(lesion) if kind == "disc" else lesion.mask, kind, generator)
        samples.append(sample_voxels(prior, target, generator))
    features, labels = (np.array(column, np.float16) for column in zip(*samples, strict=True))
    return {"features": features, "labels": labels, "priority": np.array([prompt.priority for prompt in prompts])}


def _extract_key_section(lesion: LesionComponent) -> LesionMask:
    return LesionMask.from_planes({lesion.widest_slice: lesion.mask[lesion.widest_slice]})
