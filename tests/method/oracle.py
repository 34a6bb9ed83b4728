"""The paper's equations, transcribed literally and slowly, in float64. It shares no code with the product."""

import math
from itertools import product

import numpy as np


def compute_cosine(a, b):
    return float(a @ b / np.linalg.norm(a) / np.linalg.norm(b))


def select_top_indices(values, count):
    return sorted(range(len(values)), key=lambda index: -values[index])[:count]


def compute_occupancy(mask, grid):
    """Equation 13. Each pixel is cut into as many parts as the grid has cells, so that patches hold whole parts."""
    height, width = mask.shape
    upsampled = mask.repeat(grid[0], 0).repeat(grid[1], 1)
    return np.array(
        [
            [
                upsampled[row * height : (row + 1) * height, column * width : (column + 1) * width].mean()
                for column in range(grid[1])
            ]
            for row in range(grid[0])
        ]
    )


def build_supports_and_priors(images, prototypes, window):
    """Equations 15 and 19 to 21. An image is its tokens by (row, column) and the set of its lesion patches."""
    supports = [[] for _ in prototypes]
    priors = np.zeros((len(prototypes), window, window))
    for tokens, lesion in images:
        mean = np.mean([tokens[patch] for patch in lesion], 0)
        (k,) = select_top_indices([compute_cosine(mean, prototype) for prototype in prototypes], 1)
        for row, column in lesion:
            supports[k].append(tokens[row, column])
            for row_offset, column_offset in product(range(window), repeat=2):
                priors[k, row_offset, column_offset] += (
                    row + row_offset - window // 2,
                    column + column_offset - window // 2,
                ) in lesion
    return supports, priors / priors.max((1, 2), keepdims=True)


def enhance_tokens(tokens, grid, prototypes, normals, supports, priors, settings):
    """Equations 26 to 41: each patch's score, the enhanced tokens, and which were changed."""
    patches = range(len(tokens))

    def compute_offset(q, p):
        return q // grid[1] - p // grid[1], q % grid[1] - p % grid[1]

    def get_prior(k, q, p):
        row_offset, column_offset = compute_offset(q, p)
        if not settings.morphology:
            return float(q == p)
        radius = len(priors[k]) // 2
        return (
            priors[k][row_offset + radius, column_offset + radius]
            if max(abs(row_offset), abs(column_offset)) <= radius
            else 0.0
        )

    def compute_similarity(token, centers):  # 27, 28
        return np.mean(sorted((compute_cosine(token, center) for center in centers), reverse=True)[: settings.top_m])

    def scale_budget(count):
        return max(1, round(count * len(tokens) / 4096))

    margins = [compute_similarity(tokens[p], prototypes) - compute_similarity(tokens[p], normals[p]) for p in patches]
    a = [1 / (1 + math.exp(-margin / settings.temperature)) for margin in margins]  # 29
    neighborhoods = [
        [q for q in patches if max(map(abs, compute_offset(q, p))) <= settings.peak_kernel // 2] for p in patches
    ]
    seeds = [p for p in select_top_indices(a, len(a)) if all(a[p] >= a[q] for q in neighborhoods[p])][
        : scale_budget(settings.seeds)
    ]  # 30
    nearest_prototypes = [
        select_top_indices([compute_cosine(token, prototype) for prototype in prototypes], 1)[0] for token in tokens
    ]  # 31
    calibrated = [
        a[q] + settings.morphology_weight * max(a[p] * get_prior(nearest_prototypes[p], q, p) for p in seeds)
        for q in patches
    ]
    candidates = select_top_indices(calibrated, scale_budget(settings.token_budget))  # 33

    enhanced, changed = tokens.copy(), []
    for q in patches:
        influence = [calibrated[p] * get_prior(nearest_prototypes[p], q, p) for p in candidates]  # 37
        if max(influence) <= settings.min_support:
            continue  # 40
        candidate_supports = (
            np.concatenate(supports)
            if settings.all_supports
            else supports[nearest_prototypes[candidates[select_top_indices(influence, 1)[0]]]]
        )
        cosines = np.array([compute_cosine(tokens[q], support) for support in candidate_supports])
        nearest = select_top_indices(cosines, settings.supports)  # 38
        weights = np.exp(cosines[nearest] / settings.retrieval_temperature)
        reference = weights @ candidate_supports[nearest] / weights.sum()
        blended = tokens[q] + settings.strength * max(influence) * (reference - tokens[q])  # 39
        enhanced[q] = blended if settings.residual else reference
        changed.append(q)
    return np.array(a), enhanced, changed
