"""Encoding of small image crops with the first blocks of a vision encoder."""

from math import ceil, isqrt, sqrt
from operator import attrgetter

import torch
from PIL import Image
from torch import Tensor
from torch.nn import functional

from easylens.backbones.encoder import Encoder
from easylens.backbones.hooks import get_hidden_states

CROP_GRID_SIZE = 5  # patches along each side of a crop
MOSAIC_PATCH_SIZE = 16  # pixels


@torch.no_grad()
def encode_crops(encoder: Encoder, crops: Tensor, block: int) -> Tensor:
    """Return the tokens of each crop, on a square grid of `CROP_GRID_SIZE` patches a side.

    Args:
        encoder: The vision encoder.
        crops: [candidates, views, rows, columns] of gray levels in [0, 1].
        block: The index of the block whose output is returned.

    Returns:
        [candidates, views, CROP_GRID_SIZE, CROP_GRID_SIZE, width], in float32 on the CPU.
    """
    if encode_separately := _CROP_ENCODERS.get(encoder.backbone.model_types[0]):
        tokens = encode_separately(encoder, crops.flatten(0, 1), block).unflatten(0, crops.shape[:2])
    else:
        tokens = torch.stack([_encode_as_mosaic(encoder, views, block) for views in crops])
    return tokens.float().cpu()


def _encode_with_siglip(encoder: Encoder, crops: Tensor, block: int) -> Tensor:
    """Encode each of [crops, rows, columns] as a small image that uses the central position embeddings."""
    model, backbone = encoder.model, encoder.backbone
    stem = attrgetter(str(backbone.stem_path))(model)
    image_processor = backbone.processor.image_processor
    device, dtype = backbone.placement(model)

    mean = torch.tensor(image_processor.image_mean, device=device).view(-1, 1, 1)
    std = torch.tensor(image_processor.image_std, device=device).view(-1, 1, 1)
    pixels = functional.interpolate(crops[:, None].to(device), CROP_GRID_SIZE * stem.patch_size, mode="bilinear")
    normalized_pixels = ((pixels - mean) / std).to(dtype)

    full_grid_size = stem.image_size // stem.patch_size
    first_index = (full_grid_size - CROP_GRID_SIZE) // 2
    central_indices = (torch.arange(CROP_GRID_SIZE, device=device) + first_index).clamp(0, full_grid_size - 1)
    position_ids = (central_indices[:, None] * full_grid_size + central_indices).flatten()

    hidden_states = stem.patch_embedding(normalized_pixels).flatten(2).mT  # [crops, patches, width]
    hidden_states = hidden_states + stem.position_embedding(position_ids)
    for layer in backbone.blocks(model)[: block + 1]:
        hidden_states = get_hidden_states(layer(hidden_states, None))
    return hidden_states.unflatten(1, (CROP_GRID_SIZE, CROP_GRID_SIZE))


def _encode_with_gemma4(encoder: Encoder, crops: Tensor, block: int) -> Tensor:
    """Encode each of [crops, rows, columns] without padding, at the central positions of a square image's grid."""
    vision_encoder = attrgetter("model.vision_tower")(encoder.model)
    image_processor = encoder.backbone.processor.image_processor
    device, dtype = encoder.backbone.placement(encoder.model)
    patch_size = image_processor.patch_size

    pixels = functional.interpolate(crops[:, None].to(device), CROP_GRID_SIZE * patch_size, mode="bilinear")
    gray_patches = functional.unfold(pixels, patch_size, stride=patch_size).mT  # [crops, patches, pixels]
    patches = gray_patches.repeat_interleave(3, -1).to(dtype)  # channels last; the stem normalizes them

    full_grid_size = isqrt(image_processor.max_soft_tokens) * image_processor.pooling_kernel_size
    central_indices = torch.arange(CROP_GRID_SIZE, device=device) + (full_grid_size - CROP_GRID_SIZE) // 2
    position_ids = torch.cartesian_prod(central_indices, central_indices).flip(-1)[None]  # [1, patches, (x, y)]

    hidden_states = vision_encoder.patch_embedder(patches, position_ids, position_ids[..., 0] < 0)
    position_embeddings = vision_encoder.encoder.rotary_emb(hidden_states, position_ids)
    for layer in encoder.backbone.blocks(encoder.model)[: block + 1]:
        hidden_states = layer(hidden_states, position_embeddings=position_embeddings, position_ids=position_ids)
    return get_hidden_states(hidden_states).unflatten(1, (CROP_GRID_SIZE, CROP_GRID_SIZE))


# By family. These vision encoders accept any number of patches, so a crop costs only its own.
_CROP_ENCODERS = {"idefics3": _encode_with_siglip, "gemma3": _encode_with_siglip, "gemma4": _encode_with_gemma4}


def _encode_as_mosaic(encoder: Encoder, views: Tensor, block: int) -> Tensor:
    """Encode one candidate's [views, rows, columns] as a single square image, which works with any processor."""
    tiles_per_side = ceil(sqrt(len(views)))
    blank_tile_count = tiles_per_side**2 - len(views)
    tiles = functional.interpolate(views[:, None], CROP_GRID_SIZE * MOSAIC_PATCH_SIZE, mode="bilinear")[:, 0]
    tiles = functional.pad(tiles, (0, 0, 0, 0, 0, blank_tile_count)).unflatten(0, (tiles_per_side, tiles_per_side))
    mosaic = tiles.transpose(1, 2).flatten(2).flatten(0, 1)  # [rows, columns]
    image = Image.fromarray(mosaic.mul(255).round().byte().cpu().numpy()).convert("RGB")

    tokens, grid = encoder.encode(encoder.backbone.prepare(image), [block])
    feature_map = tokens[block].float().T.unflatten(1, grid)  # [width, patch rows, patch columns]
    pooled = functional.adaptive_avg_pool2d(feature_map, tiles_per_side * CROP_GRID_SIZE)
    pooled = pooled.unflatten(1, (tiles_per_side, CROP_GRID_SIZE)).unflatten(3, (tiles_per_side, CROP_GRID_SIZE))
    return pooled.permute(1, 3, 2, 4, 0).flatten(0, 1)[: len(views)]
