"""Terminal output: results on stdout, progress and notices on stderr. Text is never interpreted as markup."""

import json
import re
import sys
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing, contextmanager
from itertools import chain, repeat
from threading import Event, Thread
from typing import TYPE_CHECKING, Any

from rich import progress as rich_progress
from rich.console import Console
from rich.table import Table
from rich.text import Text

from easylens.progress import Progress

if TYPE_CHECKING:
    from easylens.results.study_scan import StudyScan

# Between progress lines when stderr is not a terminal. The first intervals are short.
SHORT_LOG_INTERVAL_SECONDS, SHORT_LOG_INTERVAL_COUNT, LOG_INTERVAL_SECONDS = 2, 45, 10
_UNPRINTABLE = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]")

console = Console(markup=False, emoji=False, highlight=False, width=None if sys.stdout.isatty() else 1000)
error_console = Console(markup=False, emoji=False, highlight=False, stderr=True)


def sanitize_text(value: object) -> str:
    """Return `value` as text, with terminal control characters and unpaired surrogates replaced."""
    return _UNPRINTABLE.sub("\ufffd", str(value))


def print_text(text: str = "", style: str | None = None) -> None:
    console.print(sanitize_text(text), style=style, soft_wrap=True)


def print_notice(text: str, style: str | None = "yellow") -> None:
    error_console.print(sanitize_text(text), style=style, soft_wrap=True)


def print_json(value: Any) -> None:
    """Print `value` as one line of JSON."""
    print(json.dumps(value, allow_nan=False), flush=True)


def print_table(headings: Sequence[str], rows: Iterable[Sequence[object]], title: str | None = None) -> None:
    table = Table(box=None, show_header=any(headings), pad_edge=False)
    for heading in headings:
        table.add_column(sanitize_text(heading), overflow="fold")
    for row in rows:
        table.add_row(*map(sanitize_text, row))
    if title:
        print_text(title, "bold")
    console.print(table)


@contextmanager
def show_progress() -> Iterator[Progress]:
    """Yield a progress callback that draws a bar on a terminal, and prints lines at intervals otherwise."""
    if not error_console.is_terminal:
        with closing(_ProgressLogger("")) as logger:
            yield logger
        return
    columns = (
        rich_progress.SpinnerColumn(),
        rich_progress.TextColumn("{task.description}", markup=False),
        rich_progress.BarColumn(),
        rich_progress.MofNCompleteColumn(),
        rich_progress.TimeRemainingColumn(),
    )
    bar = rich_progress.Progress(*columns, console=error_console, transient=True, redirect_stdout=False)
    task = bar.add_task("")

    def report_progress(stage: str, completed: int, total: int) -> None:
        if stage != bar.tasks[0].description or completed < bar.tasks[0].completed:
            bar.reset(task, description=stage)
        bar.update(task, completed=completed, total=total)
        if completed < total:
            bar.start()
        else:
            bar.stop()  # lets results be printed between stages

    try:
        yield report_progress
    finally:
        bar.stop()


class _ProgressLogger:
    """Prints each stage when it first starts, and the latest status at intervals, also during a long step."""

    def __init__(self, initial_status: str) -> None:
        self._status, self._stages, self._closed = initial_status, set[str](), Event()
        if initial_status:
            print_notice(initial_status, None)
        self._thread = Thread(target=self._repeat_status, daemon=True)
        self._thread.start()

    def __call__(self, stage: str, completed: int, total: int) -> None:
        self._status = f"{stage}: {completed:,} of {total:,}"
        if stage not in self._stages:
            self._stages.add(stage)
            print_notice(self._status, None)

    def close(self) -> None:
        self._closed.set()
        self._thread.join()

    def _repeat_status(self) -> None:
        intervals = chain(repeat(SHORT_LOG_INTERVAL_SECONDS, SHORT_LOG_INTERVAL_COUNT), repeat(LOG_INTERVAL_SECONDS))
        while not self._closed.wait(next(intervals)):
            if self._status:
                print_notice(self._status, None)


@contextmanager
def show_spinner(text: str) -> Iterator[None]:
    """Show `text` during a task whose progress can't be measured."""
    with error_console.status(Text(text)) if error_console.is_terminal else closing(_ProgressLogger(text)):
        yield


def print_result(name: str, result: StudyScan) -> None:
    from easylens_reports import text

    print_text(f"{name}: {text.format_summary(result)}", "bold")
    for table in text.build_tables(result):
        print_table(*table)
