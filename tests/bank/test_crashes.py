"""Concurrent processes, and processes that are killed."""

import itertools
import random
import time
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from functools import partial

import pytest

from bank.synthetic import add_cases, read_verified_cases
from bank.workers import (
    PROCESS_CONTEXT,
    add_cases_at,
    add_remaining_cases,
    copy_without_grace,
    poll_versions,
    prune_old_versions,
    run_and_kill_at_step,
)
from easylens.bank.bank import Bank
from easylens_indexer.versions.maintenance import prune, verify
from easylens_migrations import open_or_create_bank
from qdrant_server import Server, wait_until

pytestmark = pytest.mark.slow


def assert_no_orphans_after_prune(bank):
    prune(bank, keep=0, grace=0)
    snapshot = bank.open_snapshot()
    assert bank.store.list_parts() == {snapshot.version.manifest, *snapshot.manifest.part_names.values()}
    assert verify(bank) == []


def test_concurrent_readers_and_writers_lose_no_version(bank):
    add_cases(bank, 0)
    with ProcessPoolExecutor(10, PROCESS_CONTEXT) as pool:
        readers = [pool.submit(poll_versions, bank.location, 51) for _ in range(8)]
        writers = [pool.submit(add_cases_at, bank.location, *range(first, 51, 2)) for first in (1, 2)]
        try:
            for writer in writers:
                writer.result()
        finally:
            while bank.read_state().current < 51:  # a writer failed; let the readers end
                add_cases(bank, 100 + bank.read_state().current)
        observations = [reader.result() for reader in readers]
    assert_history_complete(bank, observations)


def test_random_server_and_writer_kills_lose_no_version(tmp_path):
    rng, kill_counts = random.Random(0), Counter()
    with Server(tmp_path) as server, open_or_create_bank(f"{server.url}/lung") as bank, PROCESS_CONTEXT.Pool(8) as pool:
        add_cases(bank, 0)
        observations = pool.starmap_async(poll_versions, [(bank.location, 51)] * 8, chunksize=1)
        jobs = [(bank.location, range(first, 51, 2), PROCESS_CONTEXT.RawValue("i")) for first in (1, 2)]

        def start_writer(job):
            writer = PROCESS_CONTEXT.Process(target=add_remaining_cases, args=job, daemon=True)
            writer.start()
            return writer

        def has_added(count):
            assert all(writer.exitcode in (None, 0) for writer in writers)
            return sum(completed_count.value for *_, completed_count in jobs) >= count

        writers = [start_writer(job) for job in jobs]
        for count in range(2, 50, 3):
            wait_until(partial(has_added, count), f"{count} cases")
            time.sleep(rng.uniform(0, 0.5))
            if (target_index := rng.randrange(3)) == 2:
                server.kill()
                server.start()
            else:
                writers[target_index].kill()
                writers[target_index].join()
                writers[target_index] = start_writer(jobs[target_index])
            kill_counts[target_index] += 1
        wait_until(partial(has_added, 50), "the last case")
        assert len(kill_counts) == 3
        assert_history_complete(bank, observations.get(180))


def assert_history_complete(bank, observations):
    history = {number: read_verified_cases(bank.open_snapshot(number)) for number in range(1, 52)}
    assert history[51] == list(range(51))
    assert all(set(history[number]) < set(history[number + 1]) for number in range(1, 51))
    assert all(len(observed) > 1 and observed.items() <= history.items() for observed in observations)
    assert_no_orphans_after_prune(bank)


def test_publish_version_is_atomic_when_killed_at_any_step(bank):
    add_cases(bank, 0)
    outcomes = set()
    for step in itertools.count():
        before = list(range(step + 1))
        if not run_and_kill_at_step(step, add_cases_at, bank.location, step + 1):
            break
        after = read_verified_cases(bank.open_snapshot())
        assert after in (before, [*before, step + 1])
        assert verify(bank) == []
        outcomes.add(after == before)
        add_cases(bank, step + 1)
        assert read_verified_cases(bank.open_snapshot()) == [*before, step + 1]
    assert step >= 5 and outcomes == {True, False}
    assert_no_orphans_after_prune(bank)


def test_prune_is_safe_when_killed_at_any_step(bank):
    add_cases(bank, 0)
    for step in itertools.count():
        add_cases(bank, step + 1)
        if not run_and_kill_at_step(step, prune_old_versions, bank.location):
            break
        assert verify(bank) == []
        assert_no_orphans_after_prune(bank)
    assert step >= 3


@pytest.mark.parametrize("is_copy", [False, True], ids=["index", "copy"])
def test_bank_creation_resumes_when_killed_at_any_step(location, directory_bank, is_copy):
    add_cases(directory_bank, 1)
    for step in itertools.count():
        target = f"{location}-{step}"
        function, *arguments = (
            (copy_without_grace, directory_bank.location, target) if is_copy else (add_cases_at, target, 1)
        )
        if not run_and_kill_at_step(step, function, *arguments):
            break
        function(*arguments)
        with Bank.open(target) as bank:
            assert bank.read_state().current == 1
            assert read_verified_cases(bank.open_snapshot()) == [1]
            assert_no_orphans_after_prune(bank)
    assert step >= 10
