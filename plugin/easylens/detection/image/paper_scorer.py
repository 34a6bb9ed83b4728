"""The paper's `Scorer`: lesion prototypes against the normal prototypes of the same location, with no threshold."""

import math

import torch
from torch import Tensor

from easylens.detection.image.base import Decision, ImageTokens, Seeds
from easylens.numerics.knn_margin import average_similarities
from easylens.numerics.nms import apply_grid_nms
from easylens.numerics.tensors import compute_norms, map_grid_cells, select_top_indices
from easylens.results.image_scan import Finding, Grid, Scan, compute_patch_box
from easylens.retrieval.version import LoadedVersion
from easylens.settings import Settings, scale_budget

MAX_HEAT_MARGIN = 0.1  # the margin of equation 28 at which the heat map saturates


def select_seeds(confidence: Tensor, grid: Grid, settings: Settings) -> Tensor:
    """Return the patch indices of equation 30, among local maxima. A patch of confidence 0 is never a seed."""
    local_maxima = apply_grid_nms(confidence, grid, settings.peak_kernel // 2)
    patch_indices = select_top_indices(local_maxima, scale_budget(settings.seeds, len(confidence)))
    return patch_indices[local_maxima[patch_indices] > 0]


class PaperScorer:
    """Equations 27 to 30. Every image gets seeds, so its status is always `uncalibrated`."""

    def __init__(self, version: LoadedVersion, device: torch.device) -> None:
        self._version_number, self._recipe = version.number, version.recipe
        self._prototype_names = [version.description.findings[index] for index in version.prototype_findings]
        self._lesion_prototypes = version.open_table("prototypes", device)
        self._normal_prototypes = version.open_table("normals", device)

    def score_patches(self, image: ImageTokens) -> Tensor:
        tokens, top_m = image.tokens[self._recipe.rewrite_layer].float(), image.settings.top_m
        locations = map_grid_cells(image.grid, self._recipe.grid, tokens.device)
        prototype_indices, lesion_similarities = self._lesion_prototypes.find_nearest(tokens, top_m)  # equation 27
        normal_similarity = self._normal_prototypes.compute_mean_similarity(tokens, top_m, locations)
        margins = average_similarities(lesion_similarities) - normal_similarity  # equation 28
        margins /= compute_norms(tokens)[:, 0]  # equivalent to normalizing the tokens first
        confidence = (margins / image.settings.temperature).sigmoid()  # equation 29
        return torch.cat([confidence, prototype_indices[:, 0].float()])

    def build_decision(self, image: ImageTokens, outputs: Tensor) -> Decision:
        confidence, prototype_indices = outputs.view(2, -1)
        seed_indices = select_seeds(confidence, image.grid, image.settings)
        findings = []
        for patch_index in seed_indices.tolist():
            name = self._prototype_names[int(prototype_indices[patch_index])]
            box = compute_patch_box([patch_index], image.grid)
            findings.append(Finding(name, float(confidence[patch_index]), box, box, None))
        scan = Scan(
            bank_version=self._version_number,
            status="uncalibrated",
            score=float(confidence.max()),
            peak=compute_patch_box([int(confidence.argmax())], image.grid),
            findings=tuple(findings),
            candidates=(),
            study_size=image.study_size,
            extrapolated=False,
            heat=confidence.view(image.grid).numpy().copy(),
            heat_range=(0.5, 1 / (1 + math.exp(-MAX_HEAT_MARGIN / image.settings.temperature))),
        )
        return Decision(scan, [Seeds(confidence, seed_indices, None, prototype_indices.long())] if findings else [])
