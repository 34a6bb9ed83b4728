"""Typed records of a bank's arrays, with explicit stored keys. This module doesn't import torch."""

from collections import defaultdict
from dataclasses import dataclass
from typing import Any, NamedTuple, Self, get_type_hints

import numpy as np

from easylens.bank.schema import Arrays


def format_group_name(prefix: str, finding_index: int) -> str:
    """Return PREFIX_INDEX, the stored name of an array group that each finding has."""
    return f"{prefix}_{finding_index}"


class StoredKey(NamedTuple):
    """The location of a field in an array group. It is part of the bank format, so it never changes."""

    name: str
    position: int | None = None  # for a scalar field: its index in the 1-D array `name`


@dataclass(frozen=True, eq=False)
class StoredArrays:
    """Base class of dataclasses whose fields are all `Annotated[type, StoredKey(...)]`.

    A field that defaults to None is optional. Several records may share one array group.
    """

    @classmethod
    def from_arrays(cls, arrays: Arrays) -> Self:
        """Read the record from an array group, without copying any array."""
        values: dict[str, Any] = {}
        for field_name, key in _get_stored_keys(cls).items():
            if (array := arrays.get(key.name)) is not None:
                values[field_name] = array if key.position is None else array[key.position].item()
        return cls(**values)

    @classmethod
    def is_stored_in(cls, arrays: Arrays) -> bool:
        """Return whether the array group has any of the record's keys."""
        return any(key.name in arrays for key in _get_stored_keys(cls).values())

    def to_arrays(self) -> Arrays:
        """Return the arrays by stored key. A scalar is stored as int64 or float64, according to its Python type."""
        arrays: Arrays = {}
        scalars: dict[str, dict[int, float]] = defaultdict(dict)
        for field_name, key in _get_stored_keys(type(self)).items():
            if (value := getattr(self, field_name)) is None:
                continue
            if key.position is None:
                arrays[key.name] = value
            else:
                scalars[key.name][key.position] = value
        for name, values in scalars.items():
            arrays[name] = np.array([values[position] for position in range(len(values))])
        return arrays


_STORED_KEYS: dict[type, dict[str, StoredKey]] = {}  # by record class


def _get_stored_keys(record_type: type) -> dict[str, StoredKey]:
    if record_type not in _STORED_KEYS:
        hints = get_type_hints(record_type, include_extras=True)
        _STORED_KEYS[record_type] = {field_name: hint.__metadata__[0] for field_name, hint in hints.items()}
    return _STORED_KEYS[record_type]
