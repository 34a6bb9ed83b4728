"""Fitting a finding's out-of-distribution test. Its distance limits come from held-out patients."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch
from scipy import ndimage

from easylens.bank.schema import Arrays
from easylens.detection.image_arrays import OodReference
from easylens.detection.ood_descriptors import Descriptor, compute_held_out_distances, create_descriptor
from easylens.detection.out_of_distribution import compute_surroundings_mask
from easylens.numerics.tensors import compute_dot_products
from easylens_indexer.features.encoding import EncodedImage
from easylens_indexer.features.feature_tables import FeatureTables
from easylens_indexer.features.provenance import build_image_rows

MAX_PROBE_TOKEN_COUNT = 2**16
PROBE_REGULARIZATION = 0.02  # times the tokens' mean variance
MAX_LESIONS_PER_IMAGE = 4
SURROUNDINGS_LIMIT_RANGE = 0.25, 2  # the minimum serves a bank whose images hardly differ


def fit_color_probe(images: Sequence[EncodedImage], layer: int) -> np.ndarray:
    """Return a [width + 1, 3] ridge from a layer's tokens to their patches' mean colors. The last row is the bias."""
    stride = 1 + sum(len(image.colors) for image in images) // MAX_PROBE_TOKEN_COUNT
    token_parts, color_parts = [], []
    for image in images:
        is_lesion = np.any([np.zeros(image.grid), *image.lesions.values()], 0).ravel()
        patch_indices = torch.from_numpy(image.compute_normal_mask(0) | is_lesion).nonzero()[::stride, 0]
        token_parts.append(image.tokens[layer].cpu()[patch_indices].float())
        color_parts.append(torch.from_numpy(image.colors)[patch_indices])
    tokens, colors = torch.cat(token_parts), torch.cat(color_parts)
    del token_parts
    mean_token = tokens.mean(0)
    columns = tokens.sub_(mean_token).T.contiguous()
    gram = compute_dot_products(columns, columns).double()
    gram.diagonal().add_(PROBE_REGULARIZATION * gram.diagonal().mean() + 1e-9)
    weights = torch.linalg.solve(gram, (columns @ colors).double()).float()
    bias = colors.mean(0) - mean_token @ weights
    return torch.cat([weights, bias[None]]).numpy()


def extract_ood_rows(image: EncodedImage, finding_name: str, layer: int, descriptor: Descriptor) -> FeatureTables:
    """Return the image's `summaries` rows, and a `surroundings` row for each of its first lesions.

    The image is described whole and also without its lesions, so that a lesion-free image is in distribution.
    """
    tokens, is_normal = image.tokens[layer].cpu(), image.compute_normal_mask(0)
    token_sets = {"summaries": [tokens]}
    if 0.5 < is_normal.mean() < 1:
        token_sets["summaries"].append(tokens[torch.from_numpy(is_normal)])
    if descriptor.describes_surroundings and finding_name in image.lesions:
        components, component_count = ndimage.label(image.lesions[finding_name], np.ones((3, 3)))
        labels = range(1, min(component_count, MAX_LESIONS_PER_IMAGE) + 1)
        rings = [compute_surroundings_mask(components == label) for label in labels]
        token_sets["surroundings"] = [tokens[ring] for ring in rings if ring.any()]
    tables = {}
    for table_name, parts in token_sets.items():
        if parts:
            vectors = torch.stack([descriptor.describe_tokens(part) for part in parts])
            tables[table_name] = build_image_rows(image, np.arange(len(parts)), vector=vectors.numpy())
    return tables


def fit_ood_reference(summaries: Arrays, surroundings: Arrays | None, color_probe: np.ndarray | None) -> OodReference:
    """Return the rows' descriptors, scaled so that anything over 1 from all of them is out of distribution."""
    descriptors = summaries["vector"].astype(np.float64)
    center, scale = create_descriptor(color_probe, torch.device("cpu")).fit_scaling(descriptors, _get_owners(summaries))
    reference = OodReference(
        image_descriptors=((descriptors - center) / scale).astype(np.float16),
        image_center=center.astype(np.float32),
        image_scale=scale.astype(np.float32),
    )
    if surroundings is None or not len(surroundings["case"]):
        return reference
    owners = _get_owners(surroundings)
    max_distance = compute_held_out_distances(surroundings["vector"], owners).max()
    limit = float(np.clip(max_distance * (1 + 10 / len(set(owners))), *SURROUNDINGS_LIMIT_RANGE))
    return replace(
        reference,
        surroundings_descriptors=(surroundings["vector"] / limit).astype(np.float16),
        surroundings_scale=np.array([limit]),
    )


def _get_owners(rows: Arrays) -> np.ndarray:
    """Return the unit by which rows are held out: their patients, or their images if there is only one patient."""
    return rows["patient" if len(set(rows["patient"])) > 1 else "view"]
