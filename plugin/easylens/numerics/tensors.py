"""Small tensor operations that the scorers and the indexer share."""

from collections.abc import Callable, Sequence
from functools import lru_cache, partial

import torch
from torch import Tensor
from torch.nn import functional

from easylens.results.image_scan import Grid

MIN_ONEDNN_MULTIPLY_COUNT = 2**22
MIN_PREPACKED_ELEMENT_COUNT = 2**16


def get_dtype_name(dtype: torch.dtype) -> str:
    """Return the dtype's name without its module, such as "float32"."""
    return str(dtype).removeprefix("torch.")


def _can_use_onednn(values: Tensor) -> bool:
    # The two operators are private to torch, so a release or a build may lack them.
    has_operators = all(hasattr(torch.ops.mkldnn, name) for name in ("_linear_pointwise", "_reorder_linear_weight"))
    return values.is_cpu and values.dtype == torch.float32 and torch.backends.mkldnn.is_available() and has_operators


def _multiply_with_onednn(left: Tensor, right: Tensor) -> Tensor:
    return torch.ops.mkldnn._linear_pointwise(left.contiguous(), right, None, "none", [], "")  # type: ignore[no-any-return]


def compute_dot_products(left: Tensor, right: Tensor) -> Tensor:
    """Return `left @ right.T`. Large float32 products use oneDNN, which is twice as fast as MKL on AMD processors."""
    if len(left) * right.numel() > MIN_ONEDNN_MULTIPLY_COUNT and _can_use_onednn(left):
        return _multiply_with_onednn(left, right.contiguous())
    return left @ right.T


def prepare_dot_products(right: Tensor) -> Callable[[Tensor], Tensor]:
    """Return `compute_dot_products` with `right` prepacked. For a few rows, packing costs as much as the product."""
    if right.numel() > MIN_PREPACKED_ELEMENT_COUNT and _can_use_onednn(right):
        return partial(_multiply_with_onednn, right=torch.ops.mkldnn._reorder_linear_weight(right.contiguous(), 32))
    return partial(compute_dot_products, right=right)


def compute_norms(vectors: Tensor) -> Tensor:
    """Return the L2 norms of [..., width] vectors as [..., 1], clamped above 0."""
    return torch.linalg.vector_norm(vectors, dim=-1, keepdim=True).clamp_(min=1e-12)  # type: ignore[no-any-return]


def normalize_vectors(vectors: Tensor) -> Tensor:
    """Return [..., width] vectors as float32 unit vectors. A zero vector stays zero."""
    vectors = vectors.float()
    return vectors / compute_norms(vectors)


def select_top_indices(values: Tensor, count: int) -> Tensor:
    """Return the indices of the `count` largest values, in descending order. Ties go to the lower index."""
    return values.argsort(descending=True, stable=True)[:count]


def compute_window_max(values: Tensor, grid: Grid, radius: int) -> Tensor:
    """Return each patch's maximum over the patches within `radius` of it, as [patches]."""
    return functional.max_pool2d(values.view(1, *grid), 2 * radius + 1, 1, radius).flatten()


@lru_cache(maxsize=64)
def map_grid_cells(source: Grid, target: Grid, device: torch.device | None = None) -> Tensor:
    """Return, for each cell of `source`, the flat index of the cell of `target` at the same relative position."""
    rows, columns = (
        ((torch.arange(source_size) + 0.5) * target_size / source_size).long()
        for source_size, target_size in zip(source, target, strict=True)
    )
    return (rows[:, None] * target[1] + columns).flatten().to(device)


def resample_grid(values: Tensor, source: Grid, target: Grid) -> Tensor:
    """Interpolate [locations, ...] values from `source` to `target`, as models interpolate position embeddings."""
    if source == target:
        return values
    planes = values.float().reshape(1, *source, -1).permute(0, 3, 1, 2)
    planes = functional.interpolate(planes, target, mode="bilinear", align_corners=True)
    return planes.permute(0, 2, 3, 1).reshape(-1, *values.shape[1:])


def overwrite_rows(parts: Sequence[Tensor], rows: Sequence[int], values: Tensor) -> None:
    """Write `values` in place at `rows`, which index `parts` as if concatenated and flattened to [rows, width]."""
    row_indices = torch.tensor(rows)
    start = 0
    for part in parts:
        end = start + part.shape[:-1].numel()
        in_part = (row_indices >= start) & (row_indices < end)
        if in_part.any():
            part.data[torch.unravel_index(row_indices[in_part] - start, part.shape[:-1])] = values[in_part].to(part)
        start = end
