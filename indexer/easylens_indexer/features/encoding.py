"""Encoding of cases' images: each image's tokens, with its masks on the same patch grid."""

from collections.abc import Collection, Iterable, Iterator, Mapping
from copy import replace
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from PIL import Image
from safetensors import safe_open
from safetensors.torch import save_file
from scipy import ndimage
from torch import Tensor

from easylens.backbones.encoder import Encoder, prefetch_items
from easylens.detection.out_of_distribution import compute_mean_colors
from easylens.errors import ModelError
from easylens.imaging import Study
from easylens.results.image_scan import Grid
from easylens_indexer.cases import LabeledImage
from easylens_indexer.cases.case_manifest import ManifestEntry
from easylens_indexer.cases.labels import Labels
from easylens_indexer.features.crops import pad_crop_to_field
from easylens_indexer.features.disk_cache import write_atomically
from easylens_indexer.features.occupancy import compute_occupancy


class CaseImage(NamedTuple):
    """One image of a case, before encoding."""

    entry: ManifestEntry
    ordinal: int  # among the case's images
    labeled: LabeledImage
    is_augmented: bool = False


@dataclass(frozen=True)
class EncodedImage:
    """One image of a case, with its tokens and its labels on the patch grid."""

    entry: ManifestEntry
    is_augmented: bool
    seed: tuple[int, ...]  # of every random choice about this image
    tokens: Mapping[int, Tensor]  # by layer: [patches, width]
    grid: Grid
    lesions: dict[str, np.ndarray]  # by finding name: each patch's occupancy, [rows, columns]
    ignored: np.ndarray  # [rows, columns] of bool
    colors: np.ndarray  # [patches, 3]: each patch's mean, from 0 to 1

    def is_annotated_for(self, finding_name: str) -> bool:
        return self.entry.case.is_read_for(finding_name)

    def compute_normal_mask(self, margin: int) -> np.ndarray:
        """Return the [patches] mask of those more than `margin` patches from every lesion and ignored pixel."""
        is_marked = np.any([self.ignored, *self.lesions.values()], 0)
        return ~ndimage.maximum_filter(is_marked, 2 * margin + 1, mode="constant").ravel()  # type: ignore[no-any-return]


class StoredTokens(Mapping[int, Tensor]):
    """An image's tokens by layer, read from a file on each access."""

    def __init__(self, path: Path) -> None:
        self.path = path
        with safe_open(path, "pt") as file:
            rows, columns = file.get_tensor("grid").tolist()
            self.grid: Grid = (rows, columns)
            self._layers = sorted(int(name) for name in file.offset_keys() if name != "grid")

    def __getitem__(self, layer: int) -> Tensor:
        with safe_open(self.path, "pt") as file:
            return file.get_tensor(str(layer))  # type: ignore[no-any-return]

    def __iter__(self) -> Iterator[int]:
        return iter(self._layers)

    def __len__(self) -> int:
        return len(self._layers)


class CaseEncoder:
    """Encodes images at the bank's field of view, `field_mm`, with a token cache in `directory`."""

    def __init__(self, encoder: Encoder, directory: Path, seed: int, field_mm: float | None = None) -> None:
        self.encoder, self.seed, self.field_mm = encoder, seed, field_mm
        self._directory = directory

    def encode_images(
        self, images: Iterable[CaseImage], layers: Collection[int], cache_tokens: bool = False
    ) -> Iterator[EncodedImage]:
        """Encode each image at `layers`, unless its tokens are cached. The next images are preprocessed meanwhile."""
        encoder = self.encoder
        padded_images = (image._replace(labeled=pad_crop_to_field(image.labeled, self.field_mm)) for image in images)

        def load_inputs(image: CaseImage) -> tuple[CaseImage, StoredTokens | dict[str, Tensor]]:
            path = self._get_cache_path(image)
            if path.exists() and set(layers) <= set(stored_tokens := StoredTokens(path)):
                return image, stored_tokens
            return image, encoder.backbone.prepare(image.labeled.image)

        for image, inputs in prefetch_items(padded_images, load_inputs, encoder.device):
            if isinstance(inputs, StoredTokens):
                yield self._attach_labels(image, inputs, inputs.grid)
                continue
            tokens, grid = encoder.encode(inputs, layers)
            if not tokens[max(layers)].sum(dtype=torch.float32).isfinite():
                raise ModelError(f"The vision encoder overflowed on {image.entry.case.source}. Try bfloat16.")
            yield self._attach_labels(image, self._store_tokens(image, tokens, grid) if cache_tokens else tokens, grid)

    def _attach_labels(self, image: CaseImage, tokens: Mapping[int, Tensor], grid: Grid) -> EncodedImage:
        labeled = image.labeled
        frame = self.encoder.backbone.frame(labeled.image.size)
        ignored_occupancy = np.zeros(grid) if labeled.ignore is None else compute_occupancy(labeled.ignore, grid, frame)
        return EncodedImage(
            entry=image.entry,
            is_augmented=image.is_augmented,
            seed=(self.seed, image.entry.case.id, image.ordinal, image.is_augmented),
            tokens=tokens,
            grid=grid,
            lesions={name: compute_occupancy(mask, grid, frame) for name, mask in labeled.masks.items()},
            ignored=ignored_occupancy > 0,
            colors=compute_mean_colors(labeled.image, grid, frame),
        )

    def _get_cache_path(self, image: CaseImage) -> Path:
        return self._directory / f"tokens-{image.labeled.id}-{image.is_augmented:d}.safetensors"

    def _store_tokens(self, image: CaseImage, tokens: Mapping[int, Tensor], grid: Grid) -> StoredTokens:
        path = self._get_cache_path(image)
        tensors = {str(layer): values.to("cpu", copy=True).contiguous() for layer, values in tokens.items()}
        with write_atomically(path) as temporary_path:
            save_file(tensors | {"grid": torch.tensor(grid)}, temporary_path)
        return StoredTokens(path)


def iterate_case_images(entry: ManifestEntry, loaded: tuple[Study, Labels] | None = None) -> Iterator[CaseImage]:
    """Return an iterator over the case's indexed slices. `loaded` is from `Case.load`."""
    return (CaseImage(entry, ordinal, labeled) for ordinal, labeled in enumerate(entry.case.slices(loaded)))


def augment_image(image: CaseImage, grid: Grid) -> CaseImage:
    """Return the image mirrored and shifted by half a patch, so that the grid divides each lesion in a second way."""
    labeled = image.labeled
    width, height = labeled.image.size
    rows = (np.arange(height) - round(height / grid[0] / 2)).clip(min=0)
    columns = (np.arange(width) - round(width / grid[1] / 2)).clip(min=0)[::-1]

    def transform_pixels(pixels: np.ndarray) -> np.ndarray:
        return pixels.take(rows, 0).take(columns, 1)

    augmented = replace(
        labeled,
        image=Image.fromarray(transform_pixels(np.asarray(labeled.image))),
        masks={name: transform_pixels(mask) for name, mask in labeled.masks.items()},
        ignore=None if labeled.ignore is None else transform_pixels(labeled.ignore),
    )
    return image._replace(labeled=augmented, is_augmented=True)
