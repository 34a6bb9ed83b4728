"""Polling of a bank for new versions, which are loaded in a background thread and swapped in atomically."""

import logging
import os
import time
import weakref
from pathlib import Path
from threading import Event, Lock, Thread

from easylens.bank.bank import Bank
from easylens.bank.mirror import write_mirror
from easylens.bank.schema import State
from easylens.bank.snapshot import Snapshot
from easylens.bank.withdrawal_tracker import WithdrawalTracker
from easylens.errors import BankError, BankUnavailableError
from easylens.injection.step import StepCache
from easylens.settings import Lookup

POLL_INTERVAL_SECONDS = 1.0
logger = logging.getLogger("easylens")


class VersionPoller:
    """Keeps `step_cache` on the current version of a bank.

    Args:
        location: The bank's directory or URL.
        version: A version number to pin, or None to follow the current version.
        lookup: "cached" to hold the bank's vectors in memory, or "database" to query them.
        restart_from: A directory that mirrors the loaded version, and is used if the bank is unavailable at startup.
    """

    def __init__(
        self, location: str | Path, version: int | None, lookup: Lookup, restart_from: str | Path | None
    ) -> None:
        self._tracker = WithdrawalTracker(location)
        self._pinned_version = version
        self._lookup = lookup
        self._mirror_directory = restart_from
        self._closed = Event()
        self._last_warning = ""
        self._last_mirrored: tuple[str, State] | None = None  # the version's manifest, and the bank's state
        self.checked_at = 0.0  # the Unix time of the bank's last response
        try:
            self._snapshot = self._tracker.bank.open_snapshot(version)
            self._step_cache = StepCache(self._snapshot, lookup, self._tracker)
            self.checked_at = time.time()
        except BankUnavailableError as error:
            if restart_from is None or lookup != "cached" or not Path(restart_from).exists():
                raise
            self._snapshot = Bank.open(restart_from).open_snapshot(version)
            self._step_cache = StepCache(self._snapshot, lookup, self._tracker)
            self._log_warning_once(f"{error} Starting from version {self._snapshot.number} in {restart_from}.")
        else:
            self._update_mirror(self._snapshot.state)
        self._start_thread()

    @property
    def step_cache(self) -> StepCache:
        """The loaded version."""
        if self._process_id != os.getpid():  # a forked child doesn't inherit the thread
            self._start_thread()
        return self._step_cache

    def pin(self) -> None:
        """Stay on the loaded version."""
        with self._lock:
            self._pinned_version = self._snapshot.number

    def refresh(self) -> None:
        """Load the bank's current version if it has changed. The previous version serves requests meanwhile."""
        with self._lock:
            if self._closed.is_set():
                return
            state = self._tracker.read_state()
            self.checked_at = time.time()
            self._check_withdrawals_retained(state)
            if self._pinned_version is None:
                if state.get_version().manifest != self._snapshot.version.manifest:
                    self._load_snapshot(self._tracker.bank.open_snapshot(), self._lookup)
                    state = self._snapshot.state
            elif self._step_cache.version.lookup == "database":
                is_pruned = all(version.number != self._pinned_version for version in state.versions)
                if is_pruned:  # copy its vectors into memory before they are deleted
                    self._load_snapshot(self._snapshot, "cached")
            self._update_mirror(state)

    def close(self) -> None:
        """Stop polling, and close the bank."""
        self._closed.set()
        with self._lock:
            self._tracker.close()

    def _check_withdrawals_retained(self, state: State) -> None:
        """Raise `BankError` if `state` lacks a patient withdrawal that the loaded snapshot records."""
        loaded_state = self._snapshot.state
        is_same_bank = state.salt == loaded_state.salt
        if is_same_bank and set(loaded_state.withdrawn_patients) - set(state.withdrawn_patients):
            raise BankError(
                f"The bank at {self._tracker.bank.location} has lost a withdrawal that this node has seen, which "
                "happens when an older backup is restored. Repeat the withdrawal, or restart the node."
            )

    def _load_snapshot(self, snapshot: Snapshot, lookup: Lookup) -> None:
        """Load `snapshot` onto every device in use, and then swap it in."""
        step_cache = StepCache(snapshot, lookup, self._tracker)
        for device in self._step_cache.devices:
            step_cache.get_step(device)
        self._snapshot, self._step_cache = snapshot, step_cache

    def _update_mirror(self, state: State) -> None:
        """Write the mirror if the version or `state` changed. A withdrawal or a migration may change only `state`."""
        mirror_key = self._snapshot.version.manifest, state
        if self._mirror_directory is not None and self._last_mirrored != mirror_key:
            write_mirror(self._snapshot, self._mirror_directory, state)
            self._last_mirrored = mirror_key

    def _start_thread(self) -> None:
        self._process_id, self._lock = os.getpid(), Lock()
        arguments = (weakref.ref(self), self._closed)
        Thread(target=_run_poll_loop, args=arguments, name="easylens-version-poller", daemon=True).start()

    def _poll_bank(self) -> None:
        try:
            self.refresh()
            self._last_warning = ""
        except Exception as error:  # the thread must survive any error, or the node would silently stop updating
            cause = str(error) if isinstance(error, BankError) else repr(error)
            self._log_warning_once(f"Staying on version {self._snapshot.number} of the bank. {cause}")

    def _log_warning_once(self, message: str) -> None:
        """Log `message` unless it repeats the previous warning."""
        if message != self._last_warning:
            logger.warning("%s", message)
        self._last_warning = message


def _run_poll_loop(poller_reference: weakref.ref[VersionPoller], closed: Event) -> None:
    """Poll until the poller is closed or garbage-collected."""
    while not closed.wait(POLL_INTERVAL_SECONDS) and (poller := poller_reference()):
        poller._poll_bank()
        del poller  # hold no strong reference while waiting
