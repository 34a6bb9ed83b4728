"""Adapters for the supported model families, and the interface for adding another."""

from easylens.backbones.adapter_validation import check_adapter
from easylens.backbones.base import Backbone, View, packed_views, stacked_views
from easylens.backbones.registry import create_backbone, create_model_backbone, get_adapter_class, register

__all__ = [
    "Backbone",
    "View",
    "check_adapter",
    "create_backbone",
    "create_model_backbone",
    "get_adapter_class",
    "packed_views",
    "register",
    "stacked_views",
]
