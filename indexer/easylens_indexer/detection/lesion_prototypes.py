"""Lesion prototypes, their support tokens and their morphology priors: equations 15 to 21. Both methods use them."""

from typing import NamedTuple

import numpy as np
import torch
from numpy.lib.stride_tricks import sliding_window_view

from easylens.bank.schema import Arrays, Points
from easylens.numerics.tensors import normalize_vectors
from easylens_indexer.detection.base import DerivedArrays, FrozenFit
from easylens_indexer.detection.clustering import cluster_vectors, fit_sketch_basis
from easylens_indexer.features.encoding import EncodedImage
from easylens_indexer.features.feature_tables import (
    FeatureTables,
    concatenate_rows,
    get_finding_tables,
    index_group_names,
    select_rows,
)
from easylens_indexer.features.provenance import build_image_rows
from easylens_indexer.options import IndexOptions

MAX_SUPPORTS_PER_IMAGE = 64


class _Clusters(NamedTuple):
    centers: np.ndarray  # [prototypes, width]
    assignments: np.ndarray  # [images], indices into `centers`


def extract_prototype_rows(frozen: FrozenFit, image: EncodedImage) -> FeatureTables:
    """Return the image's `means` and `supports` rows for each of its findings."""
    tables: FeatureTables = {}
    for name in image.lesions:
        tables |= index_group_names(_extract_finding_rows(image, name, frozen.options), frozen.findings.index(name))
    return tables


def _extract_finding_rows(image: EncodedImage, finding_name: str, options: IndexOptions) -> FeatureTables:
    """Return the image's mean lesion token and its support tokens.

    A support's priority starts with its rank in its image. So a full table keeps some of every image, small lesions
    lose nothing to large ones, and every mean that is kept has a support.
    """
    is_lesion = image.lesions[finding_name] > options.occupancy
    if not is_lesion.any():
        return {}
    tokens = image.tokens[options.rewrite_layer][torch.from_numpy(is_lesion.ravel())].float().cpu()
    mean_token = normalize_vectors(tokens.mean(0))  # equations 15 and 16
    window = options.morphology_window
    neighborhoods = sliding_window_view(np.pad(is_lesion, window // 2), (window, window))
    neighbor_counts = neighborhoods[is_lesion].sum(0)  # equation 21
    support_indices = np.random.default_rng(image.seed).permutation(len(tokens))[:MAX_SUPPORTS_PER_IMAGE].tolist()
    return {
        "means": build_image_rows(image, np.zeros(1), vector=mean_token[None].numpy(), around=neighbor_counts[None]),
        "supports": build_image_rows(image, np.arange(len(support_indices)), vector=tokens[support_indices].numpy()),
    }


def fit_lesion_prototypes(frozen: FrozenFit, tables: FeatureTables) -> DerivedArrays:
    """Return the tables `prototypes` and `supports`, and the group `morphology`, for all the findings."""
    window = frozen.options.morphology_window
    no_ids, no_vectors = np.zeros(0, np.int64), np.zeros((0, frozen.recipe.width), np.float32)
    prototype_parts: list[Arrays] = [
        {"vector": no_vectors, "finding": no_ids, "count": no_ids, "prior": np.zeros((0, window, window))}
    ]
    support_parts: list[Arrays] = [{"vector": no_vectors, "prototype": no_ids, "case": no_ids, "patient": no_ids}]
    prototype_count = 0
    for finding_index in range(len(frozen.findings)):
        finding_tables = get_finding_tables(tables, finding_index)
        means = finding_tables.get("means")
        if means is None or not len(means["case"]):
            continue
        centers, assignments = _cluster_means(torch.from_numpy(means["vector"]), frozen.options)
        neighbor_counts = np.stack([means["around"][assignments == index].sum(0) for index in range(len(centers))])
        prototype_parts.append(
            {
                "vector": centers,
                "finding": np.full(len(centers), finding_index),
                "count": np.bincount(assignments),
                "prior": neighbor_counts / neighbor_counts.max((1, 2), keepdims=True),
            }
        )
        support_parts.append(_assign_supports(finding_tables["supports"], means["view"], assignments + prototype_count))
        prototype_count += len(centers)

    prototypes, supports = concatenate_rows(prototype_parts), concatenate_rows(support_parts)
    supports = select_rows(supports, np.argsort(supports["prototype"], kind="stable"))
    priors = prototypes.pop("prior").astype(np.float32)
    support_tokens = torch.from_numpy(supports.pop("vector"))
    supports["length"] = support_tokens.norm(dim=1).numpy()
    points = {
        "prototypes": Points(prototypes.pop("vector"), prototypes, "finding"),
        "supports": Points(normalize_vectors(support_tokens).numpy(), supports, "prototype"),
    }
    return DerivedArrays({"morphology": {"priors": priors}}, points)


def _cluster_means(means: torch.Tensor, options: IndexOptions) -> _Clusters:
    """Return the non-empty clusters' centers (equation 17), and each image's nearest center (equation 19)."""
    problem, is_present = means[None], torch.ones(1, len(means), dtype=torch.bool)
    (centers,) = cluster_vectors(
        problem, is_present, options.lesion_prototypes, fit_sketch_basis(problem), options.seed
    )
    centers = centers[centers.any(1)]
    used_indices, assignments = (centers @ means.T).argmax(0).unique(return_inverse=True)
    return _Clusters(centers[used_indices].numpy(), assignments.numpy())


def _assign_supports(supports: Arrays, image_ids: np.ndarray, prototype_indices: np.ndarray) -> Arrays:
    """Return the supports of the images in `image_ids`, each with its image's prototype index."""
    prototype_by_image = dict(zip(image_ids.tolist(), prototype_indices, strict=True))
    supports = select_rows(supports, np.isin(supports["view"], image_ids))
    prototypes = np.array([prototype_by_image[image_id] for image_id in supports["view"].tolist()], np.int64)
    return supports | {"prototype": prototypes}
