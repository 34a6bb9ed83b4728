"""Access to the models and layers inside PEFT and `torch.compile` wrappers."""

from contextlib import ExitStack
from copy import deepcopy
from typing import Any

from accelerate.utils import align_module_device
from torch import nn


def unwrap_model(model: Any) -> Any:
    """Return `model` without its wrappers. PEFT replaces layers in place, so the result still has the adapters."""
    model = getattr(model, "_orig_mod", model)
    return model.get_base_model() if hasattr(model, "get_base_model") else model


def has_adapter(module: nn.Module) -> bool:
    """Return whether `module` is a PEFT wrapper around a layer."""
    return hasattr(module, "base_layer") or hasattr(module, "modules_to_save")


def merge_active_adapters(module: Any) -> nn.Module:
    """Return a plain module with the effective weights of `module`, which is not modified."""
    module = getattr(module, "_orig_mod", module)
    if not has_adapter(module):
        return module  # type: ignore[no-any-return]
    adapter_names = [] if module.disable_adapters else module.active_adapters
    if hasattr(module, "modules_to_save"):
        trained_modules = [module.modules_to_save[name] for name in adapter_names if name in module.modules_to_save]
        return merge_active_adapters(trained_modules[0] if trained_modules else module.original_module)
    layer = _copy_layer(module)
    if not layer.merged:  # a merged layer ignores its other adapters
        layer.merge(adapter_names=adapter_names)
    elif layer.disable_adapters:
        layer.unmerge()
    return layer.get_base_layer()  # type: ignore[no-any-return]


def _copy_layer(layer: nn.Module) -> Any:
    """Return a deep copy of `layer` with any offloaded weights loaded.

    The copy omits accelerate's hooks, which reference all of the model's other offloaded weights.
    """
    deepcopy_memo = {id(module._hf_hook): None for module in layer.modules() if hasattr(module, "_hf_hook")}
    with ExitStack() as stack:
        for module in layer.modules():
            stack.enter_context(align_module_device(module))
        return deepcopy(layer, deepcopy_memo)
