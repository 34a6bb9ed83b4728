"""The descriptors by which sets of patches are compared in the out-of-distribution test."""

from collections.abc import Callable
from typing import Protocol

import numpy as np
import torch
from scipy import ndimage
from torch import Tensor
from torch.nn import functional

HISTOGRAM_BIN_COUNT = 8  # per color channel
MAX_LESION_FRACTION = 0.4  # of an image
BRIGHTNESS_TOLERANCE = 0.12  # between a lesion's peak and another patch of the same tissue


class Descriptor(Protocol):
    """A mapping from a set of patches to a vector, with the rules that depend on it."""

    describes_surroundings: bool  # whether the tissue around a lesion is stored and tested
    max_typical_distance: float  # the scaled squared distance up to which a slice counts in favor of its study

    def describe_tokens(self, tokens: Tensor) -> Tensor:
        """Return the [features] descriptor of [patches, width] tokens from the rewrite layer."""

    def describe_image(self, patch_colors: np.ndarray, encode_tokens: Callable[[], Tensor]) -> Tensor:
        """Return a whole image's descriptor: from its [patches, 3] colors if they suffice, else from its tokens."""

    def list_lesion_extents(self, tokens: Tensor, region: np.ndarray, peak_index: int) -> list[np.ndarray]:
        """Return the [rows, columns] masks that a lesion detected as `region` may occupy, `region` first."""

    def fit_scaling(self, descriptors: np.ndarray, owners: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the [features] center and scale under which the distance limit for the bank's images is 1."""


def create_descriptor(color_probe: np.ndarray | None, device: torch.device) -> Descriptor:
    """Return the descriptor of a finding with this stored probe. A finding fitted in format 1 has none."""
    return Format1Descriptor() if color_probe is None else ColorDescriptor(torch.tensor(color_probe, device=device))


def compute_held_out_distances(descriptors: np.ndarray, owners: np.ndarray) -> np.ndarray:
    """Return each row's distance to the nearest row of another owner, such as a patient; inf if there is none."""
    distances = torch.cdist(torch.from_numpy(descriptors), torch.from_numpy(descriptors)).numpy()
    return np.where(owners[:, None] == owners, np.inf, distances).min(1)  # type: ignore[no-any-return]


class ColorDescriptor:
    """The square root of a soft histogram of the patches' mean colors, as [3 * HISTOGRAM_BIN_COUNT].

    Noise and the reconstruction kernel average out of a patch's mean color, while another window or body part
    changes the histogram.

    Args:
        probe: [width + 1, 3], a linear map from a token to its patch's mean color. The last row is the bias.
    """

    describes_surroundings = True
    max_typical_distance = 0.8**2  # stricter than for a lone image, since the best of a study's many slices count

    LIMIT_FACTOR_RANGE = 1.6, 3.0  # the limit, over the distance of the bank's own unusual images
    LIMIT_RANGE = 0.06, 0.6  # the minimum serves a bank whose images hardly differ

    def __init__(self, probe: Tensor) -> None:
        self._probe = probe.float()

    def describe_tokens(self, tokens: Tensor) -> Tensor:
        return self._compute_histogram(self._predict_colors(tokens))

    def describe_image(self, patch_colors: np.ndarray, encode_tokens: Callable[[], Tensor]) -> Tensor:
        return self._compute_histogram(torch.tensor(patch_colors).to(self._probe.device))

    def list_lesion_extents(self, tokens: Tensor, region: np.ndarray, peak_index: int) -> list[np.ndarray]:
        """Add the connected patches of the peak's brightness, since a large lesion may be detected only in part."""
        brightness = self._predict_colors(tokens).mean(1).view(region.shape).cpu().numpy()
        near_peak = np.zeros(region.shape, bool)
        near_peak.flat[peak_index] = True
        near_peak = ndimage.maximum_filter(near_peak, 3)
        extents = [region]
        for level in (brightness[near_peak].max(), brightness[near_peak].min()):  # the peak may be on the boundary
            components, _ = ndimage.label(abs(brightness - level) < BRIGHTNESS_TOLERANCE)
            extent = region | np.isin(components, components[near_peak & (components > 0)])
            if extent.mean() < MAX_LESION_FRACTION:
                extents.append(extent)
        return extents

    def fit_scaling(self, descriptors: np.ndarray, owners: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        owner_count, feature_count = len(set(owners)), descriptors.shape[1]
        limit = np.inf
        if owner_count > 1:  # the factor is larger where there are too few patients to show a tail
            factor = min(self.LIMIT_FACTOR_RANGE[0] + 25 / owner_count, self.LIMIT_FACTOR_RANGE[1])
            limit = np.quantile(compute_held_out_distances(descriptors, owners), 0.95) * factor
        return np.zeros(feature_count), np.full(feature_count, float(np.clip(limit, *self.LIMIT_RANGE)))

    def _predict_colors(self, tokens: Tensor) -> Tensor:
        """Return [patches, 3], from 0 to 1."""
        weights = self._probe[:-1].T.contiguous()  # on a CPU, the product is faster with one row per channel
        return functional.linear(tokens.float(), weights, self._probe[-1]).clamp_(0, 1)

    @staticmethod
    def _compute_histogram(patch_colors: Tensor) -> Tensor:
        bin_centers = torch.arange(HISTOGRAM_BIN_COUNT, device=patch_colors.device)
        distances = patch_colors[..., None] * (HISTOGRAM_BIN_COUNT - 1) - bin_centers
        return (-distances.square()).softmax(-1).mean(0).div(3).sqrt().flatten()


class Format1Descriptor:
    """The tokens' means and standard deviations, as [2 * width], for a finding that was fitted in bank format 1."""

    describes_surroundings = False
    max_typical_distance = 1.0

    LIMIT_FACTOR_RANGE = 1.4, 2.4
    MIN_RELATIVE_SPREAD = 0.01  # of a feature's typical magnitude

    def describe_tokens(self, tokens: Tensor) -> Tensor:
        deviations, means = torch.std_mean(tokens.float(), 0, correction=0)
        return torch.cat([means, deviations])

    def describe_image(self, patch_colors: np.ndarray, encode_tokens: Callable[[], Tensor]) -> Tensor:
        return self.describe_tokens(encode_tokens())

    def list_lesion_extents(self, tokens: Tensor, region: np.ndarray, peak_index: int) -> list[np.ndarray]:
        return [region]

    def fit_scaling(self, descriptors: np.ndarray, owners: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        center, variances = descriptors.mean(0), descriptors.var(0)
        scale = np.sqrt(variances + 0.1 * variances.mean() + self.MIN_RELATIVE_SPREAD**2 * (center**2).mean())
        distances, owner_count = compute_held_out_distances((descriptors - center) / scale, owners), len(set(owners))
        min_factor, max_factor = self.LIMIT_FACTOR_RANGE
        limit = max_factor * np.sqrt(len(center))
        if owner_count > 1 and np.median(distances) > 0:
            tail_distance = np.quantile(distances, 0.95)
            factor = max(1.1 * distances.max() / tail_distance, min_factor + 25 / owner_count)
            limit = tail_distance * min(factor, max_factor)
        return center, scale * limit
