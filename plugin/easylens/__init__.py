"""Make a frozen medical vision-language model notice small lesions. Research software, not a medical device."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from easylens.errors import BankError, BankUnavailableError, EasyLensError, InputError, ModelError

if TYPE_CHECKING:
    from easylens.comparing import compare_studies
    from easylens.imaging import read_study
    from easylens.lens import Lens
    from easylens.results.image_scan import Finding, Scan
    from easylens.settings import Settings
    from easylens.studies import scan_study

__all__ = [
    "BankError",
    "BankUnavailableError",
    "EasyLensError",
    "Finding",
    "InputError",
    "Lens",
    "ModelError",
    "Scan",
    "Settings",
    "compare_studies",
    "read_study",
    "scan_study",
]
_LAZY_MODULES = {
    "Lens": "lens",
    "Finding": "results.image_scan",
    "Scan": "results.image_scan",
    "Settings": "settings",
    "compare_studies": "comparing",
    "read_study": "imaging",
    "scan_study": "studies",
}


def __getattr__(name: str) -> Any:
    """Import on first use, so that bank maintenance doesn't import torch."""
    if name not in _LAZY_MODULES:
        raise AttributeError(f"module 'easylens' has no attribute {name!r}")
    return getattr(import_module(f"easylens.{_LAZY_MODULES[name]}"), name)
