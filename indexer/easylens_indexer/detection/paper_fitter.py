"""The `ImageFitter` of the paper's method."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Annotated

import numpy as np
import torch
from torch import Tensor

from easylens.bank.schema import Arrays
from easylens.errors import InputError
from easylens.numerics.stored_arrays import StoredArrays, StoredKey
from easylens.progress import Progress
from easylens_indexer.detection import normal_prototypes
from easylens_indexer.detection.base import CaseInputs, DerivedArrays, FrozenFit, Layers, Sample
from easylens_indexer.detection.lesion_prototypes import extract_prototype_rows
from easylens_indexer.features.feature_tables import SUMS_TABLE, FeatureTables
from easylens_indexer.options import IndexOptions

DEFAULT_SAMPLE_SIZE = 1024  # images
CENTERS_GROUP = "centres"


@dataclass(frozen=True, eq=False)
class NormalCenters(StoredArrays):
    """The frozen group `centres`."""

    centers: Annotated[np.ndarray, StoredKey("centres")]  # [locations, prototypes, width], float16


class PaperFitter:
    """Fits normal prototypes for each location, which all the findings share."""

    fits_each_finding = False
    averages_every_case = True

    def __init__(self, options: IndexOptions, device: torch.device) -> None:
        self.sample_size = options.sample or DEFAULT_SAMPLE_SIZE
        self._options, self._device = options, device
        self._get_centers = cache(self._load_centers)

    def should_augment(self, image_count: int, is_volume_bank: bool) -> bool:
        return False

    def list_layer_choices(self, depth: int, lesion_image_count: int) -> list[Layers]:
        layers = (self._options.rewrite_layer,)
        if self._options.score_layers not in (None, layers):
            raise InputError(
                f"The paper's method scores at the block that it rewrites, {layers[0]}, but score_layers is "
                f"{self._options.score_layers}. Set rewrite_layer alone."
            )
        return [layers]

    def fit_frozen_arrays(
        self, sample: Sample, layer_choices: Sequence[Layers], progress: Progress
    ) -> tuple[Layers, dict[str, Arrays]]:
        centers = normal_prototypes.fit_normal_centers(sample.images, sample.grid, self._options, progress)
        return layer_choices[0], {CENTERS_GROUP: NormalCenters(centers).to_arrays()}

    def extract_rows(self, frozen: FrozenFit, case: CaseInputs) -> Iterator[FeatureTables]:
        centers = self._get_centers(frozen)
        for image in case.images:
            assignment = normal_prototypes.assign_tokens(image, centers, frozen.recipe.grid, self._options)
            yield extract_prototype_rows(frozen, image) | {"assigned": assignment}

    def reduce_batch(self, frozen: FrozenFit, batch: list[FeatureTables]) -> list[FeatureTables]:
        assignments = [case_tables.pop("assigned") for case_tables in batch]
        sums = normal_prototypes.sum_assigned_tokens(assignments, self._get_centers(frozen).shape)
        return [*batch, {SUMS_TABLE: sums}]

    def fit_derived_arrays(self, frozen: FrozenFit, tables: FeatureTables) -> DerivedArrays:
        return DerivedArrays({}, {"normals": normal_prototypes.build_normal_points(tables[SUMS_TABLE])})

    def _load_centers(self, frozen: FrozenFit) -> Tensor:
        return torch.tensor(
            NormalCenters.from_arrays(frozen.groups[CENTERS_GROUP]).centers, device=self._device
        ).float()
