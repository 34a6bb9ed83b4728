"""Selection of the scoring layers and score weights for each model, by patient-level cross-validation."""

from collections.abc import Mapping, Sequence
from functools import cache
from itertools import product

import numpy as np

from easylens.detection.image.discriminant import Projection
from easylens.progress import Progress
from easylens.results.image_scan import Grid
from easylens_indexer.detection.base import Layers
from easylens_indexer.detection.image.candidates import extract_candidate_rows
from easylens_indexer.detection.image.projection import Whitening, fit_projection, fit_whitening
from easylens_indexer.detection.image.ridge import PatchRidge, ScoreWeights
from easylens_indexer.features.encoding import EncodedImage
from easylens_indexer.features.feature_tables import merge_tables

LAYER_CHOICES_IN_TWELFTHS = ((2, 4, 6), (1, 2, 3), (4, 6, 8))  # of the encoder's depth; the first is the default
DEFAULT_WEIGHTS = ScoreWeights()
WEIGHT_CHOICES = (DEFAULT_WEIGHTS, *(ScoreWeights(*pair) for pair in product((0.0, 0.25, 0.5), (0.5, 1.0, 2.0))))
MIN_LESION_IMAGE_COUNT = 100  # with fewer, no difference between choices can be told from noise
# Patches that a projection was fitted to score lower than new ones, which would set the threshold too low. From this
# many images on, they are too few to matter.
LARGE_BANK_IMAGE_COUNT = 400
TRIAL_CAPACITY = 4096
MIN_GAIN_Z_SCORE = 2.5  # standard errors by which another choice must beat the default


def list_layer_choices(depth: int, lesion_image_count: int) -> list[Layers]:
    """Return the distinct sets of scoring layers to try, the default first."""
    choices = [
        tuple(sorted({min(round(depth * twelfth / 12), depth - 1) for twelfth in twelfths}))
        for twelfths in LAYER_CHOICES_IN_TWELFTHS
    ]
    return list(dict.fromkeys(choices if lesion_image_count >= MIN_LESION_IMAGE_COUNT else choices[:1]))


def select_models(
    images: Sequence[EncodedImage],
    image_counts: Mapping[str, int],
    layer_choices: Sequence[Layers],
    grid: Grid,
    progress: Progress,
) -> tuple[Layers, dict[str, tuple[Projection, ScoreWeights]]]:
    """Return the best of `layer_choices`, and each finding's projection and weights at those layers.

    Args:
        images: The sample.
        image_counts: By name of each finding to fit: how many of the bank's images are annotated for it.
        layer_choices: The default comes first.
        grid: The bank's patch grid.
        progress: Receives the count of layer choices tried.
    """
    annotated_indices = {
        name: tuple(index for index, image in enumerate(images) if image.is_annotated_for(name))
        for name in image_counts
    }
    validated_names = [
        name for name in image_counts if sum(name in image.lesions for image in images) >= MIN_LESION_IMAGE_COUNT / 2
    ]

    def get_annotated_images(name: str) -> list[EncodedImage]:
        return [images[index] for index in annotated_indices[name]]

    @cache
    def get_whitening(image_indices: tuple[int, ...], layer: int) -> Whitening:
        return fit_whitening([images[index] for index in image_indices], layer, grid)

    @cache
    def get_projection(name: str, layers: Layers, skip_candidates: bool) -> Projection:
        whitenings = {layer: get_whitening(annotated_indices[name], layer) for layer in layers}
        return fit_projection(get_annotated_images(name), name, whitenings, grid, skip_candidates)

    @cache
    def get_ridge(name: str, layers: Layers) -> PatchRidge:
        progress("Choosing blocks", layer_choices.index(layers), len(layer_choices))
        return _fit_trial_ridge(get_annotated_images(name), name, get_projection(name, layers, False), layers, grid)

    def evaluate_layers(layers: Layers) -> np.ndarray:
        return np.concatenate(
            [_compute_sensitivities(get_ridge(name, layers), DEFAULT_WEIGHTS) for name in validated_names]
        )

    best_layers = layer_choices[0]
    if validated_names:
        best_layers = _select_best_choice({layers: evaluate_layers(layers) for layers in layer_choices})
    models = {}
    for name, image_count in image_counts.items():
        weights = _select_weights(get_ridge(name, best_layers)) if name in validated_names else DEFAULT_WEIGHTS
        models[name] = get_projection(name, best_layers, image_count < LARGE_BANK_IMAGE_COUNT), weights
    progress("Choosing blocks", len(layer_choices), len(layer_choices))
    return best_layers, models


def _fit_trial_ridge(
    images: Sequence[EncodedImage], finding_name: str, projection: Projection, layers: Layers, grid: Grid
) -> PatchRidge:
    image_rows = [
        extract_candidate_rows(image, finding_name, projection, [image.tokens[layer] for layer in layers], grid)
        for image in images
    ]
    tables = merge_tables(image_rows, 16 * len(images) + 64)  # a capacity that drops no row
    return PatchRidge(tables["lesions"], tables["normals"], TRIAL_CAPACITY)


def _select_weights(ridge: PatchRidge) -> ScoreWeights:
    distinct_choices = dict.fromkeys(WEIGHT_CHOICES)
    return _select_best_choice({weights: _compute_sensitivities(ridge, weights) for weights in distinct_choices})


def _compute_sensitivities(ridge: PatchRidge, weights: ScoreWeights) -> np.ndarray:
    """Return, for each lesion image, its mean detection rate over false-positive rates from 1% to 25%."""
    normal_scores = ridge.score_normal_images(weights).scores
    finite_scores = np.concatenate([normal_scores[np.isfinite(normal_scores)], [0.0]])
    thresholds = np.quantile(finite_scores, np.linspace(0.75, 0.99, 25))
    return (ridge.score_lesion_images(weights).scores[:, None] > thresholds).mean(1)  # type: ignore[no-any-return]


def _select_best_choice[Choice](sensitivities: Mapping[Choice, np.ndarray]) -> Choice:
    """Return the first choice, unless another is significantly better on the same images."""
    default = next(iter(sensitivities))
    gains = {choice: values - sensitivities[default] for choice, values in sensitivities.items()}
    significant = [choice for choice, gain in gains.items() if gain.sum() > MIN_GAIN_Z_SCORE * np.sqrt((gain**2).sum())]
    return max(significant, key=lambda choice: gains[choice].sum(), default=default)
