"""Functions that the tests run in child processes."""

import itertools
import multiprocessing
import os
import random
import signal
import time
from collections.abc import Callable
from functools import partial

from bank.synthetic import add_cases, read_verified_cases
from easylens.bank.bank import Bank
from easylens.bank.server.connection import Connection
from easylens.errors import BankUnavailableError
from easylens_indexer.versions.maintenance import copy, prune
from easylens_migrations import open_or_create_bank

PROCESS_CONTEXT = multiprocessing.get_context("forkserver")
PROCESS_CONTEXT.set_forkserver_preload(["qdrant_client", "qdrant_edge", "numpy", "pytest"])


def run_and_kill_at_step(step: int, function: Callable, *arguments: object) -> bool:
    """Run `function` in a process, kill it at fsync, unlink or server write `step`, and return whether it died."""
    process = PROCESS_CONTEXT.Process(target=_run_until_step, args=(step, function, arguments))
    process.start()
    process.join()
    assert process.exitcode in (0, -signal.SIGKILL)
    return process.exitcode != 0


def _run_until_step(step: int, function: Callable, arguments: tuple) -> None:
    step_counter = itertools.count()

    def kill_at_step(operation: Callable) -> Callable:
        def call(*args, **kwargs):
            if next(step_counter) == step:
                os.kill(os.getpid(), signal.SIGKILL)
            return operation(*args, **kwargs)

        return call

    os.fsync = kill_at_step(os.fsync)
    os.unlink = kill_at_step(os.unlink)
    Connection.check_write_completed = kill_at_step(Connection.check_write_completed)
    function(*arguments)


def add_cases_at(location: str, *cases: int) -> None:
    with open_or_create_bank(location) as bank:
        for case in cases:
            add_cases(bank, case)


def retry_while_unavailable(function: Callable):
    while True:
        try:
            return function()
        except BankUnavailableError:
            time.sleep(0.2)


def add_remaining_cases(location: str, cases: range, completed_count) -> None:
    """Add `cases` except the `completed_count` acknowledged ones, so that the loss of one of those is detected."""
    with retry_while_unavailable(lambda: Bank.open(location)) as bank:
        for case in cases[completed_count.value :]:
            retry_while_unavailable(partial(add_cases, bank, case))
            completed_count.value += 1


def prune_old_versions(location: str) -> None:
    with Bank.open(location) as bank:
        prune(bank, keep=0, grace=0)


def copy_without_grace(source: str, target: str) -> None:
    copy(source, target, grace=0)


def poll_versions(location: str, last_version: int) -> dict[int, list[int]]:
    """Poll until `last_version` is current, and return the case ids of each version seen."""
    cases_by_version: dict[int, list[int]] = {}
    with retry_while_unavailable(lambda: Bank.open(location)) as bank:
        while last_version not in cases_by_version:
            snapshot = retry_while_unavailable(bank.open_snapshot)
            assert snapshot.number >= max(cases_by_version, default=0)
            cases = retry_while_unavailable(partial(read_verified_cases, snapshot))
            if snapshot.number in cases_by_version:  # spinning readers would starve the writers on a small machine
                time.sleep(random.uniform(0, 0.5))
            assert cases_by_version.setdefault(snapshot.number, cases) == cases
    return cases_by_version
