"""Verifying stored parts against their digests, bypassing the readers' caches."""

from collections.abc import Callable, Iterator

from easylens.bank.parts import CorruptionError, Manifest, TableSpec
from easylens.bank.schema import Arrays, Version
from easylens.bank.snapshot import read_arrays, read_group, read_manifest, read_vectors
from easylens.bank.store import Store


class PartChecker:
    """Each method returns the problems that it finds. A group or table that several versions share is read once."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._problems_by_key: dict[str, list[str]] = {}

    def check_arrays(self, name: str, digest: str) -> list[str]:
        return self._collect_problems(name, lambda: read_arrays(self._store, name, digest))

    def check_vectors(self, name: str, table: TableSpec, load_columns: Callable[[], Arrays]) -> list[str]:
        return self._collect_problems(
            name,
            lambda: self._store.get_vectors(name, table),
            lambda: self._store.check_payloads(name, table, load_columns()),
        )

    def check_version(self, version: Version) -> list[str]:
        try:
            manifest = read_manifest(self._store, version)
        except CorruptionError as error:
            return [f"manifest: {error.problem}"]
        return list(self._check_listed_parts(manifest))

    def _check_listed_parts(self, manifest: Manifest) -> Iterator[str]:
        for group, digest in manifest.groups.items():
            yield from (f"arrays {group!r}: {problem}" for problem in self._check_group(manifest, digest))
        for table_name, table in manifest.tables.items():
            problems = self._check_group(manifest, table.columns_digest) or self._check_table(manifest, table)
            yield from (f"table {table_name!r}: {problem}" for problem in problems)

    def _check_group(self, manifest: Manifest, digest: str) -> list[str]:
        cache_key = _join_part_names(manifest, digest)
        return self._collect_problems(cache_key, lambda: read_group(self._store, manifest, digest, {}))

    def _check_table(self, manifest: Manifest, table: TableSpec) -> list[str]:
        names = _join_part_names(manifest, table.vectors_digest)  # a single name unless the table is chunked
        if table.vectors_digest in manifest.chunks:
            return self._collect_problems(names, lambda: read_vectors(self._store, manifest, table))
        return self.check_vectors(names, table, lambda: read_group(self._store, manifest, table.columns_digest, {}))

    def _collect_problems(self, cache_key: str, *read_operations: Callable[[], object]) -> list[str]:
        if cache_key not in self._problems_by_key:
            problems = []
            for read in read_operations:
                try:
                    read()
                except CorruptionError as error:
                    problems.append(error.problem)
            self._problems_by_key[cache_key] = problems
        return self._problems_by_key[cache_key]


def _join_part_names(manifest: Manifest, digest: str) -> str:
    return " ".join(manifest.part_names[part] for part in manifest.get_part_digests(digest))
