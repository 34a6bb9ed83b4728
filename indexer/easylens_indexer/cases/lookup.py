"""Finding the files of a bank's cases by their ids, while decoding as few scans as possible."""

from collections.abc import Collection, Iterable
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from easylens.bank.snapshot import Snapshot
from easylens.errors import InputError
from easylens.imaging import Study, read_study
from easylens_indexer.cases.case import compute_source_hint, hash_study
from easylens_indexer.cases.rows import list_rows


class CaseSource(NamedTuple):
    """The scan of a case, without its labels."""

    path: Path
    series: str | None
    window: str | None

    def read_study(self) -> Study:
        return read_study(self.path, self.window, series=self.series, quiet=True)


class CaseLookup:
    """The scans that some cases files list. A file that can't be read is left out. It is not thread-safe.

    Args:
        cases_paths: Tables or directories, as for `read_cases`.
        window: The bank's.
        snapshot: A version of the bank, which has a hint of the file of each case that format 3 indexed.
    """

    def __init__(self, cases_paths: Iterable[Path], window: str | None, snapshot: Snapshot) -> None:
        sources = dict.fromkeys(
            CaseSource(row.image, row.series, window) for path in cases_paths for row in list_rows(path, "").rows
        )
        self._unread_hints = {source: compute_source_hint(source.path) for source in sources}
        stored = snapshot.read_group("sources") if sources and "sources" in snapshot.groups else None
        self._hints = dict(zip(stored["case"].tolist(), stored["hint"].tolist(), strict=True)) if stored else {}
        self._sources: dict[int, CaseSource] = {}

    def find_sources(self, case_ids: Collection[int]) -> dict[int, CaseSource]:
        """Return the source of each of `case_ids` that is listed. Each is confirmed by its pixels."""
        missing_ids, known_hints = set(case_ids) - self._sources.keys(), set(self._hints.values())
        # Files that match a hint come first. Those of other cases are never read, but an unknown one may be a copy.
        for source, hint in sorted(self._unread_hints.items(), key=lambda item: item[1] not in known_hints):
            if any(self._hints.get(case_id) == hint or hint not in known_hints for case_id in missing_ids):
                del self._unread_hints[source]
                with suppress(InputError):
                    self._sources.setdefault(hash_study(source.read_study())[0], source)
                missing_ids -= self._sources.keys()
        return {case_id: self._sources[case_id] for case_id in case_ids if case_id in self._sources}
