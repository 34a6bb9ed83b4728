"""The immutable parts that store a version: their names, digests and encoding, and the manifest that lists them."""

import hashlib
import json
import operator
import re
from typing import Annotated, Any

import numpy as np
import safetensors.numpy
from pydantic import Field

from easylens.bank.schema import Arrays, Points, Record
from easylens.errors import BankError


class CorruptionError(BankError):
    """A part is missing or doesn't match the manifest."""

    def __init__(self, problem: str) -> None:
        super().__init__(problem)
        self.problem = problem

    def __str__(self) -> str:
        return f"{self.problem} The version was pruned or the bank is damaged; run `easylens verify`."


class TableSpec(Record):
    """The shape and digests of a table of points."""

    row_count: Annotated[int, Field(alias="rows")]
    width: int
    filter_by: str | None
    columns_digest: Annotated[str, Field(alias="columns")]
    # Also covers the fields above, since a server stores them with the points.
    vectors_digest: Annotated[str, Field(alias="vectors")]

    @classmethod
    def from_points(cls, points: Points) -> TableSpec:
        row_count, width = points.vectors.shape
        columns_digest = hash_arrays(points.columns)
        return cls(
            row_count=row_count,
            width=width,
            filter_by=points.filter_by,
            columns_digest=columns_digest,
            vectors_digest=_hash_vectors(points.vectors, columns_digest, points.filter_by),
        )

    def matches_vectors(self, vectors: np.ndarray) -> bool:
        return _hash_vectors(vectors, self.columns_digest, self.filter_by) == self.vectors_digest


class Manifest(Record):
    """The contents of a version, and the parts that store them."""

    description: dict[str, Any]  # unparsed, so that the digest doesn't depend on the release that reads it
    groups: dict[str, str]  # digests, by group name
    tables: dict[str, TableSpec]
    # The storage layout. It differs between copies of a bank, so `digest` excludes it.
    part_names: Annotated[dict[str, str], Field(alias="names")]  # by part digest
    # The chunks' digests, by the digest of the unsplit arrays.
    chunks: Annotated[dict[str, list[str]], Field(alias="pieces")] = Field(default={}, exclude_if=operator.not_)

    @property
    def digest(self) -> str:
        return hash_json(self.model_dump(exclude={"part_names", "chunks"}))

    def get_part_digests(self, digest: str) -> list[str]:
        """Return the digests of the parts that store a group, or a table's columns or vectors."""
        return self.chunks.get(digest) or [digest]

    def has_valid_part_names(self) -> bool:
        """Return whether `part_names` has a well-formed name for every part, and nothing else."""
        digests = set(self.groups.values())
        for table in self.tables.values():
            digests |= {table.columns_digest, table.vectors_digest}
        part_digests = {part for digest in digests for part in self.get_part_digests(digest)}
        if self.part_names.keys() != part_digests:
            return False
        return all(parse_entry_number(name) is not None for name in self.part_names.values())


def build_part_name(entry_number: int, token: str, suffix: str) -> str:
    """Return the name of a part that only log entry `entry_number` may add to the bank."""
    return f"{entry_number:08d}-{token[:16]}.{suffix}"


def parse_entry_number(name: str) -> int | None:
    """Return the number of the log entry that a part was written for, or None if `name` isn't a part name."""
    match = re.fullmatch(r"(\d{8})-[0-9a-f]{16}(\.\w+)+", name)
    return int(match[1]) if match else None


def hash_json(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()


def hash_arrays(arrays: Arrays) -> str:
    """Return a digest of the arrays' names, dtypes, shapes and values."""
    return hash_json(
        {
            name: [array.dtype.str, array.shape, hashlib.sha256(_view_as_bytes(array).data).hexdigest()]
            for name, array in arrays.items()
        }
    )


def encode_arrays(arrays: Arrays) -> bytes:
    """Serialize as safetensors. An array of an unsupported dtype is stored as bytes, under the key `name|dtype`."""
    tensors = {}
    for name, array in arrays.items():
        if array.dtype.kind in "biuf" and array.dtype.isnative and array.itemsize <= 8:
            tensors[name] = np.asarray(array, order="C")
        else:
            tensors[f"{name}|{array.dtype.str}"] = _view_as_bytes(array).reshape(*array.shape, array.itemsize)
    return safetensors.numpy.save(tensors)


def decode_arrays(data: bytes, source_label: str) -> Arrays:
    """Deserialize the output of `encode_arrays`. `source_label` identifies `data` in error messages."""
    arrays = {}
    try:
        for key, tensor in sorted(safetensors.numpy.load(data).items()):
            name, _, dtype = key.partition("|")
            arrays[name] = tensor.view(dtype)[..., 0] if dtype else tensor
    except (safetensors.SafetensorError, KeyError, TypeError, ValueError) as error:
        raise CorruptionError(f"{source_label} can't be parsed.") from error
    return arrays


def _hash_vectors(vectors: np.ndarray, columns_digest: str, filter_by: str | None) -> str:
    return hash_json([hash_arrays({"vectors": vectors}), columns_digest, filter_by])


def _view_as_bytes(array: np.ndarray) -> np.ndarray:
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8)
