"""Reading one version of a bank."""

import json
from collections.abc import Iterable
from functools import partial
from weakref import WeakValueDictionary

import numpy as np

from easylens.bank.chunking import join_chunks
from easylens.bank.index import Index
from easylens.bank.parts import CorruptionError, Manifest, TableSpec, decode_arrays, hash_arrays
from easylens.bank.schema import Arrays, Content, Description, Points, State, Version
from easylens.bank.store import Store
from easylens.errors import BankError


class PartCache:
    """Caches the array parts of the most recently opened version, and vectors and indexes while they are in use."""

    def __init__(self) -> None:
        self.arrays: dict[str, Arrays] = {}
        self.vectors: WeakValueDictionary[str, np.ndarray] = WeakValueDictionary()
        self.indexes: WeakValueDictionary[str, Index] = WeakValueDictionary()

    def retain_arrays(self, digests: Iterable[str]) -> dict[str, Arrays]:
        """Replace the array cache with a new dict of only the parts in `digests`, and return that dict."""
        previous = self.arrays
        retained = {digest: previous[digest] for digest in digests if digest in previous}
        self.arrays = retained
        return retained


class Snapshot:
    """One immutable version. Parts are read lazily and verified against their digests."""

    def __init__(self, store: Store, state: State, number: int | None, cache: PartCache | None = None) -> None:
        self.state = state  # at the time the version was opened
        self.version = state.get_version(number)
        self.number = self.version.number
        self.created = self.version.created
        self.digest = self.version.digest
        self.manifest = manifest = read_manifest(store, self.version)
        self.description = Description.model_validate(manifest.description)
        self.groups = tuple(manifest.groups)
        self.tables = tuple(manifest.tables)
        # Only writers read chunked groups, and their chunks are too many to keep open.
        unpinned_digests = {chunk for digest in manifest.groups.values() for chunk in manifest.chunks.get(digest, ())}
        self._store = store.pin_parts(
            name for digest, name in manifest.part_names.items() if digest not in unpinned_digests
        )
        self._cache = cache or PartCache()
        self._cached_arrays = self._cache.retain_arrays(manifest.part_names)

    def get_row_count(self, table: str) -> int:
        return self._get_table_spec(table).row_count

    def read_group(self, group: str) -> Arrays:
        """Return a mutable copy of a group's arrays."""
        if group not in self.groups:
            raise BankError(f"Version {self.number} has no arrays named {group!r}.")
        return self._read_by_digest(self.manifest.groups[group])

    def read_columns(self, table: str) -> Arrays:
        """Return a mutable copy of a table's payload columns."""
        return self._read_by_digest(self._get_table_spec(table).columns_digest)

    def read_points(self, table: str) -> Points:
        """Return a table. Its vectors are shared with other readers, so don't modify them in place."""
        spec = self._get_table_spec(table)
        vectors = self._cache.vectors.get(spec.vectors_digest)
        if vectors is None:
            vectors = read_vectors(self._store, self.manifest, spec)
            self._cache.vectors[spec.vectors_digest] = vectors
        return Points(vectors, self.read_columns(table), spec.filter_by)

    def open_index(self, table: str) -> Index:
        spec = self._get_table_spec(table)
        # Keyed by part name, not digest: a server index on another part with equal content fails once that is pruned.
        part_name = self.manifest.part_names.get(spec.vectors_digest, spec.vectors_digest)
        index = self._cache.indexes.get(part_name)
        if index is None:
            load_vectors = partial(read_vectors, self._store, self.manifest, spec)
            index = self._store.open_index(part_name, spec, self.read_columns(table), load_vectors)
            self._cache.indexes[part_name] = index
        return index

    def read_content(self) -> Content:
        """Read every group and table into memory."""
        arrays = {group: self.read_group(group) for group in self.groups}
        return Content(self.description, arrays, {table: self.read_points(table) for table in self.tables})

    def _get_table_spec(self, table: str) -> TableSpec:
        if table not in self.tables:
            raise BankError(f"Version {self.number} has no table named {table!r}.")
        return self.manifest.tables[table]

    def _read_by_digest(self, digest: str) -> Arrays:
        return read_group(self._store, self.manifest, digest, self._cached_arrays)


def read_manifest(store: Store, version: Version) -> Manifest:
    label = f"Manifest {version.manifest} of {store.location}"
    try:
        manifest = Manifest.model_validate(json.loads(store.get_blob(version.manifest)))
    except ValueError as error:
        raise CorruptionError(f"{label} can't be parsed.") from error
    if manifest.digest != version.digest or not manifest.has_valid_part_names():
        raise CorruptionError(f"{label} doesn't match its digest.")
    return manifest


def read_arrays(store: Store, name: str, digest: str) -> Arrays:
    """Read the part `name` and verify it against `digest`."""
    label = f"Part {name} of {store.location}"
    arrays = decode_arrays(store.get_blob(name), label)
    if hash_arrays(arrays) != digest:
        raise CorruptionError(f"{label} doesn't match its digest.")
    return arrays


def read_group(store: Store, manifest: Manifest, digest: str, cached_parts: dict[str, Arrays]) -> Arrays:
    """Return a mutable copy of the arrays with `digest`. Parts that are read are added to `cached_parts`."""
    part_digests = manifest.get_part_digests(digest)
    for part_digest in part_digests:
        if part_digest not in cached_parts:
            cached_parts[part_digest] = read_arrays(store, manifest.part_names[part_digest], part_digest)
    if digest not in manifest.chunks:
        return {name: array.copy() for name, array in cached_parts[digest].items()}
    arrays = join_chunks([cached_parts[part_digest] for part_digest in part_digests])
    if hash_arrays(arrays) != digest:
        raise _build_chunk_mismatch_error(store)
    return arrays


def read_vectors(store: Store, manifest: Manifest, table: TableSpec) -> np.ndarray:
    """Return a table's verified vectors, [rows, width] float32."""
    if table.vectors_digest not in manifest.chunks:
        return store.get_vectors(manifest.part_names[table.vectors_digest], table)
    part_digests = manifest.get_part_digests(table.vectors_digest)
    parts = [read_arrays(store, manifest.part_names[digest], digest) for digest in part_digests]
    vectors = join_chunks(parts).get("vectors", np.zeros(0)).astype(np.float32, copy=False)
    if not table.matches_vectors(vectors):
        raise _build_chunk_mismatch_error(store)
    return vectors


def _build_chunk_mismatch_error(store: Store) -> CorruptionError:
    return CorruptionError(f"A manifest of {store.location} lists chunks that don't match their combined digest.")
