"""The user's cache directory, which holds the state of interrupted commands."""

import hashlib
import os
from pathlib import Path


def get_cache_directory() -> Path:
    """Return EasyLens's directory under `XDG_CACHE_HOME`. It may not exist yet."""
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "easylens"


def compute_cache_key(*parts: object) -> str:
    """Return a key for work that depends on `parts`, each of which must have the same `repr` in every run."""
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:24]
