"""Loading of a model by name, either in full or trimmed to its first vision blocks."""

import json
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from copy import copy, deepcopy
from functools import cached_property
from pathlib import Path
from threading import Lock
from typing import Any, Self

import torch
import transformers
from huggingface_hub.errors import GatedRepoError
from transformers.utils import cached_file, is_bitsandbytes_available, logging

from easylens.backbones import Backbone, create_model_backbone, get_adapter_class
from easylens.backbones.finetuning import unwrap_model
from easylens.bank.schema import Recipe
from easylens.devices import get_weight_memory_budget, has_bfloat16, resolve_device
from easylens.errors import EasyLensError, InputError, ModelError

DTYPES_BY_NAME = {"float32": torch.float32, "bfloat16": torch.bfloat16, "float16": torch.float16}
# transformers patches its own classes during a load. Concurrent loads can leave later models with untied weights.
_load_lock = Lock()


class ModelSource:
    """A model's name and loading options. Code in the model's repository runs only with `trust_remote_code`.

    Args:
        name: The Hugging Face name or the directory of a model, or of a PEFT adapter such as a LoRA.
        device: Such as "cpu" or "cuda:1". "auto" distributes the full model over the GPUs, and offloads to the CPU
            if they are too small. The default is one accelerator, if there is any.
        dtype: "float32", "bfloat16" or "float16". The default is the bank's dtype. For a new bank, it is bfloat16
            if the hardware supports it or if the model doesn't fit in float32.
        trust_remote_code: Whether to run the code in the model's repository.
        quantise: 4 or 8, to load the language model in that many bits. The vision encoder is never quantized.

    Attributes:
        base: The name of the base model if `name` is a PEFT adapter, and otherwise `name`.
        backbone: The model's adapter, with its config and processor.
        dtype: The dtype of the vision encoder.
    """

    def __init__(
        self,
        name: str | Path,
        device: str | None = None,
        dtype: str | None = None,
        trust_remote_code: bool = False,
        *,
        quantise: int | None = None,
    ) -> None:
        # A bank stores this name, so a path must not depend on the working directory.
        self.name = str(Path(name).resolve() if Path(name).is_dir() else name)
        self.quantise = quantise
        self._trust_remote_code = trust_remote_code
        self._uses_auto_device_map = device == "auto"
        self._has_explicit_dtype = dtype is not None
        self.device = resolve_device(None if self._uses_auto_device_map else device)
        if dtype is not None and dtype not in DTYPES_BY_NAME:
            raise InputError(f"dtype must be one of {', '.join(DTYPES_BY_NAME)}, got {dtype!r}.")
        if quantise not in (None, 4, 8):
            raise InputError(f"quantise must be 4 or 8 bits, got {quantise}.")
        if quantise and not is_bitsandbytes_available():
            raise ModelError(
                f"quantise={quantise} needs bitsandbytes. In the EasyLens checkout, run: pip install '.[quantised]'"
            )
        with _translate_load_errors(self.name):
            self.base = _resolve_base_model(self.name)
        with _translate_load_errors(self.base):
            self.backbone = self._load_backbone()
            self.dtype = DTYPES_BY_NAME[dtype] if dtype else self._select_default_dtype()
        self.backbone.check_dtype(self.dtype)

    def for_bank(self, recipe: Recipe) -> Self:
        """Return this source with the dtype in `recipe`, unless it was constructed with an explicit dtype."""
        if self._has_explicit_dtype or recipe.dtype is None:
            return self
        source = copy(self)
        source.dtype = DTYPES_BY_NAME[recipe.dtype]
        return source

    def load(self, blocks: int | None = None) -> Any:
        """Load the model in eval mode.

        Args:
            blocks: If given, the model is trimmed, and can only run this many vision blocks.
        """
        config = deepcopy(self.backbone.config)
        is_full_model = blocks is None
        if blocks is not None:
            self.backbone.trim(config, blocks)
        with _load_lock, _translate_load_errors(self.name):
            dtype = self._select_language_model_dtype() if is_full_model else self.dtype
            is_quantized = self.quantise and is_full_model
            quantization_options = {"quantization_config": self._build_quantization_config()} if is_quantized else {}
            model, loading_info = getattr(transformers, self.backbone.auto_class).from_pretrained(
                self.base,
                config=config,
                dtype=dtype,
                device_map="auto" if self._uses_auto_device_map and is_full_model else self.device,
                trust_remote_code=self._trust_remote_code,
                use_kernels=False,  # on a GPU, transformers would download compiled kernels and run them
                ignore_mismatched_sizes=not is_full_model,
                output_loading_info=True,
                **quantization_options,
            )
            self._check_weights_loaded(self.base, loading_info, is_full_model)
            if dtype != self.dtype:
                self.backbone.cast_vision(model, self.dtype)
            if self.base != self.name:
                self._load_peft_adapter(model, is_full_model)
        return model.eval()

    def _load_backbone(self) -> Backbone:
        """Load the config and the processor. A PEFT adapter's own processor takes precedence over the base model's."""
        config = transformers.AutoConfig.from_pretrained(self.base, trust_remote_code=self._trust_remote_code)
        adapter_class = get_adapter_class(config)
        checkpoint = self.name if self.base != self.name and _has_processor_config(self.name) else self.base
        processor = transformers.AutoProcessor.from_pretrained(checkpoint, trust_remote_code=self._trust_remote_code)
        return adapter_class(config, processor)

    def _select_default_dtype(self) -> torch.dtype:
        return torch.bfloat16 if has_bfloat16(self.device) or not self._fits_in_float32 else torch.float32

    def _select_language_model_dtype(self) -> torch.dtype:
        """Return `self.dtype`, or the checkpoint's 16-bit dtype if a float32 bank's model doesn't fit in float32."""
        if self._has_explicit_dtype or self.quantise or self.dtype != torch.float32 or self._fits_in_float32:
            return self.dtype
        checkpoint_dtype = self.backbone.config.dtype
        return checkpoint_dtype if checkpoint_dtype in self.backbone.dtypes else self.dtype

    @cached_property
    def _fits_in_float32(self) -> bool:
        budget_bytes = get_weight_memory_budget(self.device)
        if budget_bytes is None:
            return True
        with torch.device("meta"):
            auto_class = getattr(transformers, self.backbone.auto_class)
            model = auto_class.from_config(deepcopy(self.backbone.config), trust_remote_code=self._trust_remote_code)
        return bool(model.num_parameters() * torch.float32.itemsize <= budget_bytes)

    def _build_quantization_config(self) -> Any:
        return transformers.BitsAndBytesConfig(
            load_in_4bit=self.quantise == 4,
            load_in_8bit=self.quantise == 8,
            bnb_4bit_quant_type="nf4",
            bnb_4bit_compute_dtype=self.dtype,
            llm_int8_skip_modules=self.backbone.unquantised(),
        )

    def _load_peft_adapter(self, model: Any, is_full_model: bool) -> None:
        from peft import NoMatchingPeftModuleError  # takes seconds to import

        try:
            loading_info = model.load_adapter(self.name, ignore_mismatched_sizes=not is_full_model)
        except NoMatchingPeftModuleError:
            if is_full_model:  # a trimmed model may have none of the adapter's target modules
                raise
        else:
            self._check_weights_loaded(self.name, loading_info.to_dict(), is_full_model)

    def _check_weights_loaded(
        self, checkpoint: str, loading_info: dict[str, Iterable[Any]], is_full_model: bool
    ) -> None:
        """Raise `ModelError` if a required weight is missing, since transformers initializes such weights randomly."""
        missing_names = {*loading_info["missing_keys"], *(name for name, *_ in loading_info["mismatched_keys"])}
        if not is_full_model:
            vision_prefixes = tuple(filter(None, (self.backbone.blocks_path, self.backbone.stem_path)))
            missing_names = {name for name in missing_names if name.startswith(vision_prefixes)}
        if missing_names:
            raise ModelError(f"The checkpoint of {checkpoint} lacks weights, such as {min(missing_names)}.")


class LoadedModel(ModelSource):
    """A model that is already in memory, such as one that transformers can't load. The bank records `name`."""

    def __init__(self, name: str, model: Any, processor: Any) -> None:
        self.name = self.base = name
        self.quantise = None
        self._has_explicit_dtype = True
        self._model = unwrap_model(model)
        self.backbone = create_model_backbone(self._model, processor)
        self.device, self.dtype = self.backbone.placement(self._model)
        self.backbone.check_dtype(self.dtype)

    def load(self, blocks: int | None = None) -> Any:
        """Return the full model in eval mode. `blocks` is ignored."""
        return self._model.eval()


def _find_checkpoint_file(checkpoint: str, filename: str) -> str | None:
    """Return the local path of `filename`, downloading it if necessary, or None if it is unavailable."""
    return cached_file(  # type: ignore[no-any-return]
        checkpoint, filename, _raise_exceptions_for_missing_entries=False, _raise_exceptions_for_connection_errors=False
    )


def _resolve_base_model(checkpoint: str) -> str:
    """Return the name of the base model if `checkpoint` is a PEFT adapter, and otherwise `checkpoint`."""
    if _find_checkpoint_file(checkpoint, "config.json"):
        return checkpoint
    config_path = _find_checkpoint_file(checkpoint, "adapter_config.json")
    if not config_path:
        return checkpoint
    base_name = json.loads(Path(config_path).read_text()).get("base_model_name_or_path")
    if not base_name:
        raise ModelError(f"{config_path} doesn't name the adapter's base model. Set base_model_name_or_path in it.")
    return str(base_name)


def _has_processor_config(checkpoint: str) -> bool:
    filenames = ("processor_config.json", "preprocessor_config.json")
    return any(_find_checkpoint_file(checkpoint, filename) for filename in filenames)


@contextmanager
def _translate_load_errors(name: str) -> Iterator[None]:
    """Re-raise errors from loading the model `name` as `ModelError`, and silence transformers within the context.

    transformers would otherwise report the weights that trimming omits. Download progress is still shown.
    """
    previous_verbosity = logging.get_verbosity()
    logging.set_verbosity_error()
    previous_hook = logging.set_tqdm_hook(lambda factory, args, kwargs: factory(*args, **kwargs | {"disable": True}))
    try:
        yield
    except EasyLensError:
        raise
    except torch.OutOfMemoryError:
        raise ModelError(f"{name} doesn't fit on the device. Try --quantise 4, or --device auto.") from None
    except Exception as error:  # a corrupt file or a model's remote code can raise any exception
        if isinstance(error, GatedRepoError) or isinstance(error.__cause__, GatedRepoError):
            raise ModelError(
                f"{name} is gated. Accept its terms at https://huggingface.co/{name}, then run `hf auth login` "
                "or set HF_TOKEN."
            ) from None
        if "trust_remote_code=True" in str(error):
            raise ModelError(
                f"{name} requires custom code, which was not run. If you trust it, pass --trust-remote-code "
                "(in Python, trust_remote_code=True)."
            ) from None
        raise ModelError(f"Can't load the model {name}: {error}") from error
    finally:
        logging.set_tqdm_hook(previous_hook)
        logging.set_verbosity(previous_verbosity)
