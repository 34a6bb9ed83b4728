"""The `ImageFitter` of the contrast method, which is the default."""

from collections.abc import Iterator, Sequence
from functools import cache

import torch

from easylens.bank.schema import Arrays
from easylens.detection.image.discriminant import Projection
from easylens.detection.image_arrays import ProjectionArrays
from easylens.detection.ood_descriptors import Descriptor, create_descriptor
from easylens.numerics.stored_arrays import format_group_name
from easylens.progress import Progress
from easylens_indexer.detection.base import CaseInputs, DerivedArrays, FrozenFit, Layers, Sample
from easylens_indexer.detection.image import model_selection
from easylens_indexer.detection.image.candidates import extract_candidate_rows
from easylens_indexer.detection.image.detectors import fit_detectors
from easylens_indexer.detection.lesion_prototypes import extract_prototype_rows
from easylens_indexer.detection.out_of_distribution import extract_ood_rows, fit_color_probe
from easylens_indexer.features.encoding import EncodedImage
from easylens_indexer.features.feature_tables import FeatureTables, index_group_names
from easylens_indexer.options import IndexOptions

DEFAULT_SAMPLE_SIZE = 256  # images
MAX_AUGMENTED_IMAGE_COUNT = 1000  # a larger bank fills its feature tables without augmentation


class ContrastFitter:
    """Fits a projection for each finding, and a calibrated kernel ridge on its keys."""

    fits_each_finding = True
    averages_every_case = False

    def __init__(self, options: IndexOptions, device: torch.device) -> None:
        self.sample_size = options.sample or DEFAULT_SAMPLE_SIZE
        self._options, self._device = options, device
        self._get_extractors = cache(self._load_extractors)

    def should_augment(self, image_count: int, is_volume_bank: bool) -> bool:
        if self._options.copies is None:
            return image_count <= MAX_AUGMENTED_IMAGE_COUNT and not is_volume_bank
        return self._options.copies

    def list_layer_choices(self, depth: int, lesion_image_count: int) -> list[Layers]:
        if requested_layers := self._options.score_layers:
            return [tuple(sorted(set(requested_layers)))]
        return model_selection.list_layer_choices(depth, lesion_image_count)

    def fit_frozen_arrays(
        self, sample: Sample, layer_choices: Sequence[Layers], progress: Progress
    ) -> tuple[Layers, dict[str, Arrays]]:
        cases = [entry.case for entry in sample.entries]
        image_counts = {
            name: sum(len(case.image_ids) for case in cases if name in case.read_for) for name in sample.findings
        }
        layers, models = model_selection.select_models(
            sample.images, image_counts, layer_choices, sample.grid, progress
        )
        color_probe = fit_color_probe(sample.images, self._options.rewrite_layer)
        groups = {}
        for name, finding_index in sample.findings.items():
            projection, weights = models[name]
            groups[format_group_name("projection", finding_index)] = ProjectionArrays(
                screen_weights=projection.screen_weights.numpy(),
                screen_offsets=projection.screen_offsets.numpy(),
                key_weights=projection.key_weights.numpy(),
                key_offsets=projection.key_offsets.numpy(),
                pooling_weight=weights.pooling,
                margin_weight=weights.margin,
                lesion_image_count=sum(case.lesion_image_count for case in cases if name in case.findings),
                color_probe=color_probe,
            ).to_arrays()
        return layers, groups

    def extract_rows(self, frozen: FrozenFit, case: CaseInputs) -> Iterator[FeatureTables]:
        return (self._extract_image_rows(frozen, image) for image in case.images)

    def reduce_batch(self, frozen: FrozenFit, batch: list[FeatureTables]) -> list[FeatureTables]:
        return batch

    def fit_derived_arrays(self, frozen: FrozenFit, tables: FeatureTables) -> DerivedArrays:
        return fit_detectors(frozen, tables)

    def _load_extractors(self, frozen: FrozenFit, finding_index: int) -> tuple[Projection, Descriptor]:
        arrays = frozen.groups[format_group_name("projection", finding_index)]
        descriptor = create_descriptor(ProjectionArrays.from_arrays(arrays).color_probe, torch.device("cpu"))
        return Projection.from_arrays(arrays, self._device), descriptor

    def _extract_image_rows(self, frozen: FrozenFit, image: EncodedImage) -> FeatureTables:
        recipe = frozen.recipe
        tables = {} if image.is_augmented else extract_prototype_rows(frozen, image)
        layer_tokens = [image.tokens[layer].to(self._device) for layer in recipe.score_layers]
        for index, name in enumerate(frozen.findings):
            projection, descriptor = self._get_extractors(frozen, index)
            is_annotated = image.is_annotated_for(name)
            if image.lesions or is_annotated:
                rows = extract_candidate_rows(image, name, projection, layer_tokens, recipe.grid)
                tables |= index_group_names(rows, index)
            if is_annotated and not image.is_augmented:
                tables |= index_group_names(extract_ood_rows(image, name, recipe.rewrite_layer, descriptor), index)
        return tables
