"""Weight fingerprints, and validation of a model against the one that a bank was built with."""

import warnings
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cache, partial
from math import isclose
from operator import attrgetter
from typing import Any

import torch
from accelerate.utils import align_module_device
from torch import Tensor, nn

from easylens.backbones.base import Backbone
from easylens.backbones.finetuning import has_adapter, merge_active_adapters, unwrap_model
from easylens.bank.schema import Recipe
from easylens.errors import ModelError
from easylens.numerics.tensors import get_dtype_name

SAMPLES_PER_WEIGHT = 8
RELATIVE_TOLERANCE = 2**-7  # exceeds the rounding error of bfloat16 and float16
# Relative to a weight's largest sample: the rounding error that remains where an adapter cancels a value.
CANCELLATION_TOLERANCE = 2**-10
REINDEX_ADVICE = "Index the cases with this model."


@cache
def _get_sample_indices(element_count: int, device: torch.device) -> Tensor:
    return torch.arange(SAMPLES_PER_WEIGHT, device=device) * (element_count - 1) // (SAMPLES_PER_WEIGHT - 1)


def sample_weight(weight: Tensor) -> Tensor:
    """Return `SAMPLES_PER_WEIGHT` evenly spaced elements of `weight`."""
    return weight.data.flatten().index_select(0, _get_sample_indices(weight.numel(), weight.device))


@torch.no_grad()
def compute_fingerprint(model: nn.Module, backbone: Backbone, last_block: int) -> dict[str, list[float]]:
    """Return samples of each weight in the stem and in the blocks up to `last_block`, by weight name.

    Samples can be compared with a tolerance, whereas a hash would change with the dtype.
    """
    modules = _get_fingerprinted_modules(model, backbone, last_block)
    samples = {name: sample for prefix, module in modules.items() for name, sample in _sample_module(module, prefix)}

    # Grouping needs one cast and one device synchronization per group, instead of one per weight.
    names_by_placement: dict[tuple[torch.device, torch.dtype], list[str]] = defaultdict(list)
    for name, sample in samples.items():
        names_by_placement[sample.device, sample.dtype].append(name)
    values: dict[str, list[float]] = {}
    for names in names_by_placement.values():
        stacked_samples = torch.stack([samples[name] for name in names])
        values |= zip(names, stacked_samples.float().tolist(), strict=True)
    return {name: values[name] for name in samples}


def _get_fingerprinted_modules(model: nn.Module, backbone: Backbone, last_block: int) -> dict[str, nn.Module]:
    modules = {str(index): block for index, block in enumerate(backbone.blocks(model)) if index <= last_block}
    if backbone.stem_path:
        modules["stem"] = attrgetter(backbone.stem_path)(model)
    return modules


def _sample_module(module: nn.Module, prefix: str) -> Iterator[tuple[str, Tensor]]:
    """Yield the name and the samples of each effective weight in `module` and its descendants."""
    module = merge_active_adapters(module)
    for name, weight in list(module.named_parameters(recurse=False, remove_duplicate=False)):
        if weight.is_meta:  # offloaded by `device_map`
            with align_module_device(module):
                weight = getattr(module, name)
        yield f"{prefix}.{name}", sample_weight(weight)
    for name, child in module._modules.items():  # `named_children` would skip a layer that is registered twice
        if child is not None:
            yield from _sample_module(child, f"{prefix}.{name}")


def check_model_matches_bank(model: nn.Module, backbone: Backbone, recipe: Recipe) -> None:
    """Raise `ModelError` if the vision encoder, with its currently active adapters, differs from the bank's."""
    model = unwrap_model(model)
    last_block = max(recipe.layers)
    device, dtype = backbone.placement(model)
    if torch.is_autocast_enabled(device.type):
        dtype = torch.get_autocast_dtype(device.type)
    fingerprint = compute_fingerprint(model, backbone, last_block)
    check_fingerprint(fingerprint, backbone, recipe, partial(_get_mismatch_advice, model, backbone, last_block))
    check_bank_dtype(dtype, backbone, recipe)


def check_fingerprint(
    fingerprint: Mapping[str, list[float]],
    backbone: Backbone,
    recipe: Recipe,
    get_advice: Callable[[], str] = lambda: REINDEX_ADVICE,
) -> None:
    """Raise `ModelError` if the family, the weight samples or the preprocessing differ from those in `recipe`.

    Args:
        fingerprint: The model's weight samples, as `compute_fingerprint` returns them.
        backbone: The model's adapter.
        recipe: The bank's recipe.
        get_advice: Returns the end of the error message for a weight mismatch.
    """
    model_name = getattr(backbone.config, "name_or_path", "") or "this model"
    prefix = f"The bank was built with {recipe.model}, and {model_name} doesn't match it"
    family = backbone.model_types[0]
    if family != recipe.family:
        raise ModelError(f"{prefix}: its family is {family}, not {recipe.family}.")
    for weight_name, expected_samples in recipe.fingerprint.items():
        if weight_name not in fingerprint or not _are_samples_close(fingerprint[weight_name], expected_samples):
            raise ModelError(f"{prefix}: its vision weights differ ({weight_name}). {get_advice()}")
    for setting, value in backbone.preprocessing().items():
        expected_value = recipe.preprocessing.get(setting, value)  # format 1 recorded fewer settings
        if value != expected_value:
            raise ModelError(f"{prefix}: its processor has {setting}={value}, and the bank's had {expected_value}.")


def check_bank_dtype(dtype: torch.dtype, backbone: Backbone, recipe: Recipe) -> None:
    """Raise `ModelError` if the family doesn't support `dtype`, and warn if the bank was built in another dtype.

    A model is loaded in the bank's dtype by default, so a difference is the caller's choice and not an error.
    """
    backbone.check_dtype(dtype)
    dtype_name = get_dtype_name(dtype)
    if recipe.dtype not in (None, dtype_name):
        warnings.warn(
            f"The bank was built in {recipe.dtype}, and this model's vision encoder runs in {dtype_name}. "
            f"Scores near the threshold may cross it. Load the model in {recipe.dtype}, or rebuild the bank with "
            f"--dtype {dtype_name}.",
            stacklevel=1,
        )


def _are_samples_close(actual: Sequence[float], expected: Sequence[float]) -> bool:
    absolute_tolerance = 1e-6 + CANCELLATION_TOLERANCE * max(map(abs, expected))
    is_close = partial(isclose, rel_tol=RELATIVE_TOLERANCE, abs_tol=absolute_tolerance)
    return all(map(is_close, actual, expected, strict=False))


def _get_mismatch_advice(model: nn.Module, backbone: Backbone, last_block: int) -> str:
    """Return the likely cause of a weight mismatch, and how to resolve it."""
    modules = nn.ModuleDict(_get_fingerprinted_modules(model, backbone, last_block))
    if any(weight.element_size() == 1 for weight in modules.parameters()):
        return (
            "Its vision encoder is quantised, which changes every score. Exclude the vision encoder: with "
            f"bitsandbytes, pass llm_int8_skip_modules={backbone.unquantised()} to BitsAndBytesConfig."
        )
    layers: list[Any] = [layer for layer in modules.modules() if has_adapter(layer) and not layer.disable_adapters]
    if adapter_names := sorted({name for layer in layers for name in layer.active_adapters}):
        return (
            f"The adapter {', '.join(map(repr, adapter_names))} modifies its vision encoder. Index the cases with "
            "that adapter (--model ADAPTER_DIRECTORY), or train one on the language model alone."
        )
    return REINDEX_ADVICE
