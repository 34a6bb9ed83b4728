"""Writing a version's parts, before the log entry that commits them."""

import json
import secrets
from collections.abc import Callable
from contextlib import suppress
from copy import replace
from functools import cache, cached_property, partial

from easylens.bank.chunking import UNCHUNKED_FORMAT, split_group, split_vectors
from easylens.bank.integrity import PartChecker
from easylens.bank.log import read_head
from easylens.bank.parts import (
    CorruptionError,
    Manifest,
    TableSpec,
    build_part_name,
    encode_arrays,
    hash_arrays,
    hash_json,
)
from easylens.bank.schema import Arrays, Points, State, Version
from easylens.bank.snapshot import Snapshot, read_arrays, read_manifest
from easylens.bank.store import Store
from easylens.errors import BankError

type PartCheck = Callable[[str], list[str]]  # from a part's name to its problems


class Draft:
    """The parts written during one attempt at one log entry. A stored part is reused only after it is verified.

    A resumable draft names parts by digest, so that a second run finds the parts of the first. Another writer may
    use the same names, so a resumable draft never deletes its parts.
    """

    def __init__(self, store: Store, entry_number: int, resumable: bool) -> None:
        self.entry_number = entry_number
        self.force_commit = False  # append the entry even if the state is unchanged
        self._store = store
        self._resumable = resumable
        self._checker = PartChecker(store)
        self._candidate_names: dict[str, dict[str, None]] = {}  # by digest: ordered set of unverified part names
        self._verified_names: dict[str, str] = {}  # by digest
        self._written_names: list[str] = []

    def share_parts(self, manifest: Manifest) -> None:
        """Make the intact parts of a stored version available for reuse."""
        for digest, name in manifest.part_names.items():
            self._candidate_names.setdefault(digest, {})[name] = None

    def write_version(
        self,
        manifest: Manifest,
        load_group: Callable[[str], Arrays],
        load_table: Callable[[str], Points],
        chunked: bool = True,
    ) -> str:
        """Store a version and return the name of its manifest part.

        Args:
            manifest: The version's description and digests.
            load_group: Returns a group by name. Called only for groups that the store doesn't have intact.
            load_table: The same for tables.
            chunked: Store large groups and tables in chunks.
        """
        if self.is_superseded():
            raise BankError(f"Another writer has changed the bank at {self._store.location}.")
        part_digests = {
            digest: self._write_group(digest, partial(load_group, group), chunked)
            for group, digest in manifest.groups.items()
        }
        chunk_vectors = chunked and not self._store.searches_parts
        for table_name, table in manifest.tables.items():
            part_digests |= self._write_table(table, partial(load_table, table_name), chunk_vectors)
        fields = replace(
            manifest,
            part_names={part: self._verified_names[part] for parts in part_digests.values() for part in parts},
            chunks={digest: parts for digest, parts in part_digests.items() if parts != [digest]},
        ).model_dump()
        manifest_name = self._allocate_name(hash_json(fields), "json")
        self._store.put_blob(manifest_name, json.dumps(fields).encode())
        return manifest_name

    def copy_version(self, version: Version, open_source: Callable[[], Snapshot], state: State) -> Version:
        """Copy `version` from another bank into this one, whose state is `state`.

        `open_source` is called only if this bank has no intact copy of the version.
        """
        for existing_version in state.versions:
            if existing_version.digest == version.digest and not self._checker.check_version(existing_version):
                return replace(version, manifest=existing_version.manifest)
        if not self._candidate_names:
            for existing_version in state.versions:
                with suppress(CorruptionError):
                    self.share_parts(read_manifest(self._store, existing_version))
        source = open_source()
        chunked = source.state.format > UNCHUNKED_FORMAT  # a copy keeps its format, so its release can still read it
        manifest_name = self.write_version(source.manifest, source.read_group, source.read_points, chunked)
        return replace(version, manifest=manifest_name)

    def is_superseded(self) -> bool:
        """Return whether another writer has already appended this draft's log entry."""
        return read_head(self._store).entry_number >= self.entry_number

    def discard(self) -> None:
        """Delete the written parts of a draft that is known to be uncommitted. `prune` deletes any that remain."""
        if self._written_names and not self._resumable:
            with suppress(BankError):
                self._store.delete_parts(self._written_names)

    def _write_group(self, digest: str, load: Callable[[], Arrays], chunked: bool) -> list[str]:
        """Store a group of arrays and return the digests of its parts."""
        check = partial(self._checker.check_arrays, digest=digest)
        if self._try_reuse(digest, check):
            return [digest]
        arrays = load()
        if chunked and (chunks := split_group(arrays)):
            return [self._write_chunk(chunk) for chunk in chunks]
        self._write_part(digest, "safetensors", check, lambda name: self._store.put_blob(name, encode_arrays(arrays)))
        return [digest]

    def _write_chunk(self, arrays: Arrays) -> str:
        return self._write_group(hash_arrays(arrays), lambda: arrays, chunked=False)[0]

    def _write_table(self, table: TableSpec, load: Callable[[], Points], chunked: bool) -> dict[str, list[str]]:
        """Store a table and return the digests of its parts, keyed by the digests of its columns and vectors."""
        load = cache(load)
        columns_digest, vectors_digest = table.columns_digest, table.vectors_digest
        part_digests = {columns_digest: self._write_group(columns_digest, lambda: load().columns, chunked=False)}
        load_columns = partial(read_arrays, self._store, self._verified_names[columns_digest], columns_digest)
        check = partial(self._checker.check_vectors, table=table, load_columns=load_columns)
        if not self._try_reuse(vectors_digest, check):
            if chunked and (chunks := split_vectors(load())):
                return part_digests | {vectors_digest: [self._write_chunk(chunk) for chunk in chunks]}
            self._write_part(
                vectors_digest, "vectors.safetensors", check, lambda name: self._store.put_points(name, load())
            )
        return part_digests | {vectors_digest: [vectors_digest]}

    def _try_reuse(self, digest: str, check: PartCheck) -> bool:
        """Return whether the bank or this draft has an intact part with `digest`, and record its name if so."""
        if digest in self._verified_names:
            return True
        for name in self._candidate_names.get(digest, ()):
            if not check(name):
                self._verified_names[digest] = name
                return True
        return False

    def _write_part(self, digest: str, suffix: str, check: PartCheck, put: Callable[[str], None]) -> None:
        """Write a part with `put`, unless an interrupted run has left an intact one."""
        name = self._allocate_name(digest, suffix)
        if name not in self._existing_names or check(name):
            put(name)
        self._verified_names[digest] = name

    def _allocate_name(self, digest: str, suffix: str) -> str:
        token = digest if self._resumable else secrets.token_hex(8)
        name = build_part_name(self.entry_number, token, suffix)
        self._written_names.append(name)
        return name

    @cached_property
    def _existing_names(self) -> set[str]:
        return self._store.list_parts() if self._resumable else set()
