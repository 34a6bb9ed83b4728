"""Batch processing of studies: reading their list, isolating failures, and resuming after an interruption."""

import re
import secrets
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, Protocol

from easylens.errors import InputError
from easylens.imaging.dicom.directories import is_dicomdir
from easylens.imaging.files import translate_read_errors
from easylens.imaging.sources import check_source, is_url
from easylens.user_cache import compute_cache_key

MAX_LIST_BYTES = 200_000_000
MAX_LISTED_PROBLEMS = 20
# A detached header and its data file have the same stem, and either of them can be the source.
_DETACHED_SUFFIXES = (".hdr", ".img", ".mhd", ".nhdr", ".raw", ".zraw")


def read_study_list(path: Path) -> list[str]:
    """Read one path or DICOMweb URL per line, without duplicates. Paths are relative to the list's directory.

    Blank lines, lines that start with #, quotes around a line and the heading `image` are ignored.
    """
    sources: dict[str, None] = {}
    problems = []
    for line_number, line in enumerate(_read_lines(path), 1):
        entry = re.sub(r'^"(.*)"$', lambda quoted: quoted[1].replace('""', '"').strip(), line.strip())
        if not entry or line.lstrip().startswith("#"):
            continue
        source = entry if is_url(entry) else str(path.parent / entry)
        try:
            check_source(source)
        except InputError as error:
            if entry.lower() != "image":
                problems.append(f"Line {line_number}: {error}")
        else:
            sources[source] = None
    if problems:
        remainder = (
            [f"And {len(problems) - MAX_LISTED_PROBLEMS:,} more."] if len(problems) > MAX_LISTED_PROBLEMS else []
        )
        heading = f"{path} must have one study on each line: a URL, or a path relative to the list's directory."
        raise InputError("\n".join([heading, *problems[:MAX_LISTED_PROBLEMS], *remainder]))
    if not sources:
        raise InputError(f"{path} lists no studies.")
    return list(sources)


def _read_lines(path: Path) -> list[str]:
    check_source(path)
    with translate_read_errors(path), path.open("rb") as file:
        content = file.read(MAX_LIST_BYTES + 1)
    if len(content) > MAX_LIST_BYTES:
        raise InputError(f"{path} is too large for a list of studies: the limit is {MAX_LIST_BYTES:,} bytes.")
    try:
        text = content.decode("utf-8-sig")
    except UnicodeDecodeError:
        text = None
    if text is None or "\0" in text:
        raise InputError(f"{path} isn't UTF-8 text. Save it as such, with one study on each line.")
    return re.split(r"\r\n?|\n", text)


class ResultStore(Protocol):
    """JSON values by key, such as a journal's. A dictionary satisfies this protocol."""

    def __contains__(self, key: str, /) -> bool: ...
    def __getitem__(self, key: str, /) -> Any: ...
    def update(self, results: Mapping[str, Any], /) -> None: ...


class Outcome(NamedTuple):
    source: str
    value: Any = None  # the return value of the processing function
    error: InputError | None = None
    resumed: bool = False  # the value is from an earlier run


class ArchiveRun:
    """Processes many studies. A stored result is reused only for unchanged files, under the same conditions."""

    def __init__(
        self, sources: Sequence[str], store: ResultStore | None, bank_version: int, conditions: object
    ) -> None:
        """Prepare a run.

        Args:
            sources: Paths and DICOMweb URLs.
            store: Where results persist between runs. With None, none are stored.
            bank_version: The version that this run scans with.
            conditions: Everything else that determines the results. Its `repr` must be the same in every run.
        """
        self._sources, self._store, self._version = sources, store, bank_version
        self._conditions = compute_cache_key(bank_version, conditions)

    @property
    def superseded_version(self) -> int | None:
        """The bank version of the last stored result, if it differs from this run's. Its results won't be reused."""
        if self._store is None or "bank_version" not in self._store or self._store["bank_version"] == self._version:
            return None
        return int(self._store["bank_version"])

    def process_sources(self, work: Callable[[int, str], Any]) -> Iterator[Outcome]:
        """Call `work(index, source)`, which returns a JSON value, for each study that has no result yet."""
        for index, source in enumerate(self._sources):
            if self._store is None:
                yield attempt(source, partial(work, index, source))
                continue
            key = compute_cache_key(self._conditions, source, compute_source_signature(source))
            if key in self._store:
                yield Outcome(source, self._store[key], resumed=True)
                continue
            outcome = attempt(source, partial(work, index, source))
            if outcome.error is None:
                self._store.update({key: outcome.value, "bank_version": self._version})
            yield outcome


def attempt(source: str, work: Callable[[], Any]) -> Outcome:
    """Call `work`, and return an input error or an out-of-memory error as the outcome. Other errors propagate."""
    try:
        return Outcome(source, work())
    except InputError as error:
        return Outcome(source, error=InputError(str(error)))  # a copy, since the traceback references the volume
    except (MemoryError, RuntimeError) as error:
        # torch has no error class for running out of main memory.
        if isinstance(error, RuntimeError) and not re.search("out of memory|can't allocate memory", str(error)):
            raise
        return Outcome(source, error=InputError(f"{source} doesn't fit in this machine's free memory."))


def compute_source_signature(source: str | Path) -> object:
    """Return a value that changes with any file of the study, or with the instances of a series on a server."""
    try:
        if is_url(source):
            from easylens.imaging.dicom.web import query_series_signature
            from easylens.imaging.dicom.web_search import is_study_url, search_image_series

            if is_study_url(str(source)):
                return [query_series_signature(series.url) for series in search_image_series(str(source))]
            return query_series_signature(source)
        files = _list_source_files(Path(source).resolve())
        return [(str(file), (status := file.stat()).st_size, status.st_mtime_ns) for file in files if file.is_file()]
    except OSError, InputError:
        return secrets.token_hex()  # matches no stored result; reading the study reports the cause


def _list_source_files(path: Path) -> list[Path]:
    """Return the paths that reading `path` may open. Some may not exist."""
    if path.is_dir() or is_dicomdir(path):
        return sorted((path if path.is_dir() else path.parent).rglob("*"))
    uncompressed_path = path.with_name(path.name.removesuffix(".gz"))
    if uncompressed_path.suffix.lower() not in _DETACHED_SUFFIXES:
        return [path]
    return [
        path,
        *(uncompressed_path.with_suffix(suffix + ending) for suffix in _DETACHED_SUFFIXES for ending in ("", ".gz")),
    ]
