"""The `Backbone` interface, which describes a model family's modules and token layout."""

import json
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from functools import cached_property
from itertools import compress, takewhile
from math import prod
from operator import attrgetter
from typing import Any, ClassVar

import torch
from PIL import Image
from torch import Tensor, nn

from easylens.backbones.hooks import BlockObserver, observe_blocks
from easylens.errors import ModelError
from easylens.numerics.tensors import get_dtype_name
from easylens.results.image_scan import Box, Grid

RESAMPLING_SETTINGS = ("do_resize", "resample", "do_rescale", "rescale_factor")  # common to every image processor


@dataclass(frozen=True)
class View:
    """The location of one image, or of one tile of an image, in a forward pass of the vision encoder.

    Attributes:
        grid: The rows and columns of patches.
        patches: The view's rows in a block's output, flattened to [rows, width], in row-major order.
        token_grid: The rows and columns of projected tokens. (0, 0) if they form no grid, which disables the cue.
        tokens: The view's rows in the projected tokens, in row-major order.
        prompt: The batch index of the view's prompt, for a model that has no image token to derive it from.
    """

    grid: Grid
    patches: slice | Tensor
    token_grid: Grid = (0, 0)
    tokens: slice = field(default_factory=lambda: slice(0, 0))
    prompt: int | None = None


def stacked_views(count: int, grid: Grid, token_grid: Grid, skip: int = 0, skip_tokens: int = 0) -> list[View]:
    """Return the views of equally sized images that are stacked along a batch axis.

    Args:
        count: The number of images.
        grid: The rows and columns of patches in each image.
        token_grid: The rows and columns of projected tokens in each image.
        skip: The number of class tokens before each image's patches.
        skip_tokens: The number of class tokens before each image's projected tokens.
    """
    patch_stride = skip + prod(grid)
    token_stride = skip_tokens + prod(token_grid)
    return [
        View(
            grid,
            slice(index * patch_stride + skip, (index + 1) * patch_stride),
            token_grid,
            slice(index * token_stride + skip_tokens, (index + 1) * token_stride),
        )
        for index in range(count)
    ]


def packed_views(grids: Sequence[Grid], merges: Sequence[int], orders: Sequence[Tensor] | None = None) -> list[View]:
    """Return the views of images of any size that are packed into one sequence.

    Each square group of patches is contiguous in the sequence, and is projected to one token.

    Args:
        grids: For each image, the rows and columns of patches.
        merges: For each image, the side of a group, in patches.
        orders: For each image, [groups]: the sequence position of each group. The default is row-major order.
    """
    views = []
    patch_offset = token_offset = 0
    for index, ((row_count, column_count), merge_size) in enumerate(zip(grids, merges, strict=True)):
        token_grid = (row_count // merge_size, column_count // merge_size)
        token_count = prod(token_grid)
        group_positions = torch.arange(token_count) if orders is None else orders[index]
        group_starts = (patch_offset + group_positions * merge_size**2).view(token_grid[0], 1, token_grid[1], 1)
        offsets_in_group = torch.arange(merge_size**2).view(1, merge_size, 1, merge_size)
        patch_rows = (group_starts + offsets_in_group).flatten()
        token_rows = slice(token_offset, token_offset + token_count)
        views.append(View((row_count, column_count), patch_rows, token_grid, token_rows))
        patch_offset += row_count * column_count
        token_offset += token_count
    return views


class Backbone:
    """The adapter for one model family. A subclass sets the module paths and implements `views`."""

    model_types: ClassVar[tuple[str, ...]]  # values of `config.model_type`; the first is the family's name
    blocks_path: ClassVar[str]  # the list of vision blocks
    stem_path: ClassVar[str | None] = None  # the patch embedding; if set, it is included in the fingerprint
    features_path: ClassVar[str] = "model.get_image_features"  # the method that maps pixels to projected tokens
    pixel_settings: ClassVar[tuple[str, ...]] = ("image_mean", "image_std", "do_normalize", "size")
    auto_class: ClassVar[str] = "AutoModelForImageTextToText"  # the transformers class that loads the model by name
    dtypes: ClassVar[tuple[torch.dtype, ...]] = (torch.float32, torch.bfloat16, torch.float16)  # supported dtypes
    joinable: ClassVar[bool] = False  # whether outputs of `prepare` can be concatenated on axis 0 into a batch

    def __init__(self, config: Any, processor: Any) -> None:
        self.config = config
        self.processor = processor

    def views(self, inputs: Mapping[str, Any]) -> list[View]:
        """Return a view for each image or tile in a call of the features method, given its arguments by name."""
        raise NotImplementedError

    def is_whole(self, texts: Sequence[Sequence[int]]) -> bool:
        """Return whether a view is a whole image rather than a tile.

        Args:
            texts: The token ids before each view of the prompt, up to and including this view.
        """
        return True

    def holds_reply(self, ids: Sequence[int]) -> bool:
        """Return whether the token ids between two images contain a model reply, which starts a new turn."""
        marker = "".join(self.reply_mark.split())
        return bool(marker) and marker in "".join(self.processor.tokenizer.decode(ids).split())

    @cached_property
    def reply_mark(self) -> str:
        """The text that accompanies each model reply in a chat. If empty, a prompt is a single turn."""
        return ""

    def prepare(self, image: Image.Image) -> dict[str, Tensor]:
        """Return the arguments of the features method for one whole image."""
        return {"pixel_values": self.processor.image_processor(images=[image], return_tensors="pt")["pixel_values"]}

    def frame(self, size: tuple[int, int]) -> Box:
        """Return the region that the model receives, as fractions of an image of `size` (width, height).

        With padding, the region extends outside [0, 1].
        """
        return (0.0, 0.0, 1.0, 1.0)

    def unseen(self, size: tuple[int, int] | None) -> float | None:
        """Return the fraction of an image of `size` (width, height) that the processor crops away.

        The result is None if `size` is None and the processor crops.
        """
        if size is None:
            crops_wide_image = bool(self.unseen((200, 100)))
            return None if crops_wide_image else 0.0
        x0, y0, x1, y1 = self.frame(size)
        visible_fraction = (min(x1, 1) - max(x0, 0)) * (min(y1, 1) - max(y0, 0))
        return round(1 - visible_fraction, 6)

    def projected(self, output: Any) -> list[Tensor]:
        """Return the projected tokens in the features method's `output`, in order. The cue edits them in place."""
        tokens = getattr(output, "pooler_output", output)
        return [tokens] if isinstance(tokens, Tensor) else list(tokens)

    def side_inputs(self, output: Any) -> list[list[Tensor]]:
        """Return any other features that the language model adds to each projected token. The cue zeroes them."""
        return []

    @property
    def image_token_id(self) -> int:
        return int(self.config.image_token_id)

    def encode(self, text: str) -> list[int]:
        """Return the token ids of `text`, without special tokens."""
        # `tokenizer.encode` resets the tokenizer's padding state, which another thread may be using.
        encoding = self.processor.tokenizer.backend_tokenizer.encode(text, add_special_tokens=False)
        return list(compress(encoding.ids, encoding.attention_mask))

    def embed(self, model: Any, ids: Tensor) -> Tensor:
        """Return the language model's input embeddings of `ids`, as [ids, width]."""
        embedding = model.get_input_embeddings()
        if not embedding.weight.is_meta:
            ids = ids.to(embedding.weight.device)
        return embedding(ids)  # type: ignore[no-any-return]

    def blocks(self, model: nn.Module) -> Sequence[nn.Module]:
        """Return the vision blocks of `model`."""
        try:
            return attrgetter(self.blocks_path)(model)  # type: ignore[no-any-return]
        except AttributeError:
            raise ModelError(
                f"This {type(model).__name__} has no {self.blocks_path}. Load the model with {self.auto_class}."
            ) from None

    def placement(self, model: nn.Module) -> tuple[torch.device, torch.dtype]:
        """Return the device and dtype of the vision encoder's input.

        For a block that `device_map` has offloaded, the device is the CPU, from which accelerate moves the input.
        """
        weight = next(weight for weight in self.blocks(model)[0].parameters() if weight.is_floating_point())
        device = torch.device("cpu") if weight.is_meta else weight.device
        return device, weight.dtype

    def check_dtype(self, dtype: torch.dtype) -> None:
        """Raise `ModelError` if the family doesn't support `dtype`."""
        if dtype not in self.dtypes:
            supported_names = " or ".join(map(get_dtype_name, self.dtypes))
            raise ModelError(
                f"{self.model_types[0]} models don't support dtype {get_dtype_name(dtype)}. Use {supported_names}."
            )

    def cast_vision(self, model: Any, dtype: torch.dtype) -> None:
        """Cast the vision encoder and the projector to `dtype` in place, leaving the language model unchanged."""
        language_model = model.get_decoder()
        if language_model is model.base_model:
            raise ModelError(
                f"{self.model_types[0]} models run in a single dtype, and this one doesn't fit on the device in "
                f"{get_dtype_name(dtype)}. Pass --dtype."
            )
        for module in model.base_model.children():
            if module is not language_model:
                module.to(dtype)

    def unquantised(self) -> list[str]:
        """Return the modules to exclude from quantization: the vision encoder and, by convention, the LM head."""
        stem_path = self.stem_path or self.blocks_path
        name_pairs = zip(self.blocks_path.split("."), stem_path.split("."), strict=False)
        common_prefix = [name for name, _ in takewhile(lambda pair: pair[0] == pair[1], name_pairs)]
        return [".".join(common_prefix) or self.blocks_path, "lm_head"]

    def features(self, model: nn.Module, inputs: Mapping[str, Tensor]) -> Any:
        """Call the features method on `inputs`, an output of `prepare`."""
        device, dtype = self.placement(model)
        device_inputs = {
            name: value.to(device, dtype if value.is_floating_point() else None) for name, value in inputs.items()
        }
        return attrgetter(self.features_path)(model)(**device_inputs)

    def watched(self, model: nn.Module, watcher: BlockObserver) -> AbstractContextManager[None]:
        """Return a context in which `watcher` is called after each vision block."""
        return observe_blocks(self.blocks(model), watcher)

    def depth(self) -> int:
        """Return the number of vision blocks whose output reaches the language model."""
        return int(self.config.vision_config.num_hidden_layers)

    def trim(self, config: Any, blocks: int) -> None:
        """Edit `config`, which is a copy, so that only the first `blocks` vision blocks are loaded."""

    def preprocessing(self) -> dict[str, Any]:
        """Return the processor settings that affect the vision encoder's input, as JSON values."""
        settings = self.processor.image_processor.to_dict()
        values = {name: settings.get(name) for name in (*self.pixel_settings, *RESAMPLING_SETTINGS)}
        return json.loads(json.dumps(values))  # type: ignore[no-any-return]


class TransformersBackbone(Backbone):
    """The base adapter for families built into transformers, which have a standard config and processor."""

    joinable = True

    def __init__(self, config: Any, processor: Any) -> None:
        if not hasattr(processor, "image_processor") or not hasattr(processor, "tokenizer"):
            raise ModelError(f"processor must be the model's full AutoProcessor, got {type(processor).__name__}.")
        super().__init__(config, processor)

    @cached_property
    def reply_mark(self) -> str:
        """The chat template's text between a question and its answer, or the EOS token if there is no template."""
        if not self.processor.chat_template:
            return str(self.processor.tokenizer.eos_token or "")
        turns = ("user", "(question)"), ("assistant", "(answer)"), ("user", "(more)")
        messages = [{"role": role, "content": [{"type": "text", "text": text}]} for role, text in turns]
        rendered_chat = self.processor.apply_chat_template(messages, tokenize=False)
        text_after_question = rendered_chat.partition("(question)")[2]
        return str(text_after_question.partition("(answer)")[0])

    def trim(self, config: Any, blocks: int) -> None:
        config.vision_config.num_hidden_layers = blocks
        text_config = config.text_config
        text_config.num_hidden_layers = 0
        text_config.vocab_size = 1
        text_config.pad_token_id = None
        if getattr(text_config, "layer_types", None):
            text_config.layer_types = []
