"""The registry of adapter classes, by model type."""

from importlib.metadata import entry_points
from typing import Any

from easylens.backbones.base import Backbone
from easylens.backbones.gemma3 import Gemma3
from easylens.backbones.gemma4 import Gemma4
from easylens.backbones.hulu import HuluMed
from easylens.backbones.idefics3 import Idefics3
from easylens.backbones.llava import Llava
from easylens.backbones.qwen import Qwen3, Qwen25
from easylens.backbones.radfm import RadFM
from easylens.errors import ModelError

_adapter_classes: dict[str, type[Backbone]] = {
    model_type: adapter_class
    for adapter_class in (Idefics3, Gemma3, Gemma4, Llava, Qwen25, Qwen3, HuluMed, RadFM)
    for model_type in adapter_class.model_types
}


def register[Adapter: type[Backbone]](adapter: Adapter) -> Adapter:
    """Register the class `adapter` for its `model_types`, and return it. Can be used as a class decorator."""
    if not isinstance(getattr(adapter, "model_types", None), tuple) or not hasattr(adapter, "blocks_path"):
        raise ModelError(f"The adapter {adapter.__name__} must set `model_types`, a tuple, and `blocks_path`.")
    _adapter_classes.update(dict.fromkeys(adapter.model_types, adapter))
    return adapter


def get_adapter_class(config: Any) -> type[Backbone]:
    """Return the adapter class for the model type of `config`, from the registry or from an entry point."""
    model_type = getattr(config, "model_type", type(config).__name__)
    if model_type not in _adapter_classes:
        for entry_point in entry_points(group="easylens.backbones", name=model_type):
            register(entry_point.load())
    if model_type not in _adapter_classes:
        families = sorted({adapter_class.model_types[0] for adapter_class in _adapter_classes.values()})
        raise ModelError(
            f"Models of type {model_type!r} are not supported. Supported: {', '.join(families)}. "
            "docs/models.md shows how to add one."
        )
    return _adapter_classes[model_type]


def create_backbone(config: Any, processor: Any) -> Backbone:
    """Return an adapter for the model that `config` describes."""
    return get_adapter_class(config)(config, processor)


def create_model_backbone(model: Any, processor: Any) -> Backbone:
    """Return an adapter for `model`. A model without a config is its own config, and its class name is its type."""
    return create_backbone(getattr(model, "config", model), processor)
