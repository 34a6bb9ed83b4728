"""The out-of-distribution test for a whole volume, by a vote of some of its slices."""

from functools import partial

import numpy as np
from PIL import Image
from torch import Tensor

from easylens.backbones.encoder import Encoder
from easylens.bank.schema import is_cropped_volume
from easylens.detection.out_of_distribution import OodDetector, compute_mean_colors
from easylens.imaging import Study
from easylens.numerics.stored_arrays import format_group_name
from easylens.retrieval.version import LoadedVersion

VOTING_SLICE_COUNT = 16  # evenly spaced through the study
MIN_TYPICAL_FRACTION = 0.2  # of the voting slices; a chest is about this much of a whole-body scan


def select_in_distribution_findings(version: LoadedVersion, study: Study, encoder: Encoder) -> frozenset[int] | None:
    """Return the indices of the findings for which `study` is in distribution. A crop shows too little to be refused.

    The result is None for a single image, which the scorer tests itself, and for the paper's method, which has no test.
    """
    recipe, backbone = version.recipe, encoder.backbone
    if not (study.is_volume and recipe.is_thresholded):
        return None
    finding_indices = [
        index
        for index in range(len(version.description.findings))
        if format_group_name("detector", index) in version.arrays
    ]
    if study.extent_mm and is_cropped_volume(max(study.extent_mm[1:]), recipe.field_mm):
        return frozenset(finding_indices)
    slice_indices = np.unique((np.arange(VOTING_SLICE_COUNT) + 0.5) * len(study) // VOTING_SLICE_COUNT).astype(int)
    images = [study.image(slice_index) for slice_index in slice_indices.tolist()]
    patch_colors = [compute_mean_colors(image, recipe.grid, backbone.frame(study.size)) for image in images]

    def encode_image(image: Image.Image) -> Tensor:
        tokens, _ = encoder.encode(backbone.prepare(image), [recipe.rewrite_layer])
        return tokens[recipe.rewrite_layer]

    def is_in_distribution(index: int) -> bool:
        detector = OodDetector(
            version.arrays[format_group_name("projection", index)]
            | version.arrays[format_group_name("detector", index)],
            encoder.device,
        )
        votes = [
            detector.is_typical(colors, partial(encode_image, image))
            for colors, image in zip(patch_colors, images, strict=True)
        ]
        return sum(votes) >= MIN_TYPICAL_FRACTION * len(votes)

    return frozenset(filter(is_in_distribution, finding_indices))
