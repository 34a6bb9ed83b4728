"""The out-of-distribution test: whether an image, and the surroundings of a detection in it, resemble the bank's."""

from collections.abc import Callable

import numpy as np
import torch
from PIL import Image
from scipy import ndimage
from torch import Tensor

from easylens.bank.schema import Arrays
from easylens.detection.image_arrays import OodReference, ProjectionArrays
from easylens.detection.ood_descriptors import MAX_LESION_FRACTION, create_descriptor
from easylens.results.image_scan import Box, Grid

SURROUNDINGS_WIDTH = 2  # patches


def compute_mean_colors(image: Image.Image, grid: Grid, frame: Box) -> np.ndarray:
    """Return each patch's mean color from the pixels, as [patches, 3] from 0 to 1. The grid spans `frame`."""
    left, top, right, bottom = np.multiply(frame, image.size * 2).tolist()
    framed_image = image.convert("RGB").crop((left, top, right, bottom))
    return np.asarray(framed_image.resize(grid[::-1], Image.Resampling.BOX), np.float32).reshape(-1, 3) / 255


def compute_surroundings_mask(region: np.ndarray) -> Tensor:
    """Return the [patches] mask of the ring around a [rows, columns] region."""
    return torch.from_numpy(ndimage.maximum_filter(region, 2 * SURROUNDINGS_WIDTH + 1) & ~region).flatten()


class OodDetector:
    """One finding's nearest-neighbor test. Distances are squared, and scaled so that above 1 is out of distribution.

    In every method, `tokens` is [patches, width], from the rewrite layer, and `region` is a [rows, columns] mask.

    Args:
        arrays: The union of the finding's `projection_INDEX` and `detector_INDEX` groups.
        device: The model's device.
    """

    def __init__(self, arrays: Arrays, device: torch.device) -> None:
        def load_tensor(array: np.ndarray) -> Tensor:
            return torch.tensor(array, dtype=torch.float32, device=device)

        reference = OodReference.from_arrays(arrays)
        self._descriptor = create_descriptor(ProjectionArrays.from_arrays(arrays).color_probe, device)
        self._images = load_tensor(reference.image_descriptors)
        self._center, self._scale = load_tensor(reference.image_center), load_tensor(reference.image_scale)
        self._surroundings = None
        if reference.surroundings_descriptors is not None and reference.surroundings_scale is not None:
            self._surroundings = (
                load_tensor(reference.surroundings_descriptors),
                load_tensor(reference.surroundings_scale),
            )

    def compute_distance(self, tokens: Tensor) -> Tensor:
        """Return the distance to the nearest of the bank's images, without synchronizing the device."""
        return self._compute_image_distance(self._descriptor.describe_tokens(tokens))

    def is_typical(self, patch_colors: np.ndarray, encode_tokens: Callable[[], Tensor]) -> bool:
        """Return whether a slice counts in favor of its study, given the result of `compute_mean_colors`."""
        distance = self._compute_image_distance(self._descriptor.describe_image(patch_colors, encode_tokens))
        return bool(distance <= self._descriptor.max_typical_distance)

    def accepts_background(self, tokens: Tensor, region: np.ndarray, peak_index: int) -> bool:
        """Return whether the image is in distribution once a possibly large lesion at `region` is excluded."""
        for extent in self._descriptor.list_lesion_extents(tokens, region, peak_index):
            background = ~ndimage.maximum_filter(extent, 3)
            is_large_enough = background.mean() > 1 - MAX_LESION_FRACTION
            if is_large_enough and self.compute_distance(tokens[torch.from_numpy(background).flatten()]) <= 1:
                return True
        return False

    def accepts_surroundings(self, tokens: Tensor, region: np.ndarray, peak_index: int) -> bool:
        """Return whether the tissue around `region` resembles the tissue around some lesion of the bank."""
        if self._surroundings is None:
            return True
        references, scale = self._surroundings
        peak_mask = (np.arange(region.size) == peak_index).reshape(region.shape)
        extents = [*self._descriptor.list_lesion_extents(tokens, region, peak_index), peak_mask]
        rings = (ring for ring in map(compute_surroundings_mask, extents) if ring.any())
        descriptors = (self._descriptor.describe_tokens(tokens[ring]) / scale for ring in rings)
        return any(_compute_nearest_distance(descriptor, references) <= 1 for descriptor in descriptors)

    def _compute_image_distance(self, descriptor: Tensor) -> Tensor:
        return _compute_nearest_distance((descriptor - self._center) / self._scale, self._images)


def _compute_nearest_distance(descriptor: Tensor, references: Tensor) -> Tensor:
    return (references - descriptor).square_().sum(1).min()
