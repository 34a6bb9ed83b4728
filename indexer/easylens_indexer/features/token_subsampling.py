"""Subsampling of a large image's tokens, so that the whole sample fits on disk."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, override

import numpy as np
import torch
from safetensors import safe_open
from safetensors.torch import save_file
from torch import Tensor

from easylens.numerics.tensors import map_grid_cells
from easylens_indexer.features.disk_cache import write_atomically
from easylens_indexer.features.encoding import EncodedImage

TILE_SIZE = 8  # patches per side of a tile that is retained whole, because a patch is scored with its neighbors


class SubsampledTokens(Mapping[int, Tensor]):
    """The retained tokens, with `filler`'s in the gaps, so that a lesion is still ranked among a full image's."""

    def __init__(self, path: Path, retained_mask: np.ndarray, filler: EncodedImage) -> None:
        self.path, self._retained_mask, self._filler = path, retained_mask, filler

    def __getitem__(self, layer: int) -> Tensor:
        tokens = self._filler.tokens[layer][map_grid_cells(self._retained_mask.shape, self._filler.grid)]
        with safe_open(self.path, "pt") as file:
            tokens[torch.from_numpy(self._retained_mask.ravel())] = file.get_tensor(str(layer))
        return tokens

    def __iter__(self) -> Iterator[int]:
        return iter(self._filler.tokens)

    def __len__(self) -> int:
        return len(self._filler.tokens)


@dataclass(frozen=True)
class SubsampledImage(EncodedImage):
    """An image whose dropped patches are neither lesion nor normal."""

    original: EncodedImage  # only its masks are used
    retained_mask: np.ndarray  # [rows, columns] of bool

    @override
    def compute_normal_mask(self, margin: int) -> np.ndarray:
        return self.original.compute_normal_mask(margin) & self.retained_mask.ravel()  # type: ignore[no-any-return]


def subsample_tokens(
    image: EncodedImage, patch_count: int, sample_index: int, filler: EncodedImage, path: Path
) -> SubsampledImage:
    """Write `patch_count` of the image's patches to a file: lesions, in up to half of them, and then whole tiles.

    Args:
        image: The image, with all of its tokens.
        patch_count: How many patches to retain.
        sample_index: Its index in the sample. Images take the tiles in rotation, so that locations are covered evenly.
        filler: An image of the sample that is not subsampled.
        path: Where to write the tokens.
    """
    tile_rows, tile_columns = np.indices(image.grid) // TILE_SIZE
    tile_indices = (tile_rows * (tile_columns.max() + 1) + tile_columns).ravel()
    tile_ranks = np.random.default_rng(0).permutation(tile_indices.max() + 1)[tile_indices]
    order = np.roll(np.argsort(tile_ranks, kind="stable"), -sample_index * patch_count)
    retained_mask = np.zeros(image.grid, bool)
    for occupancy in image.lesions.values():
        lesion_patches = order[occupancy.flat[order] > 0]
        retained_mask.flat[lesion_patches[: patch_count // 2 // len(image.lesions)]] = True
    remaining_patches = order[~retained_mask.flat[order]]
    retained_mask.flat[remaining_patches[: patch_count - retained_mask.sum()]] = True

    rows = torch.from_numpy(retained_mask.ravel())
    with write_atomically(path) as temporary_path:
        save_file({str(layer): tokens[rows] for layer, tokens in image.tokens.items()}, temporary_path)
    changes: dict[str, Any] = {
        "tokens": SubsampledTokens(path, retained_mask, filler),
        "lesions": {name: occupancy * retained_mask for name, occupancy in image.lesions.items()},
        "ignored": image.ignored | ~retained_mask,
    }
    return SubsampledImage(**vars(image) | changes, original=image, retained_mask=retained_mask)
