"""A node's record of withdrawn cases and patients, and its connection to the bank."""

import math
import os
import time
from contextlib import suppress
from pathlib import Path

import numpy as np

from easylens.bank.bank import Bank
from easylens.bank.schema import Arrays, State
from easylens.errors import BankError

RETRY_DELAY_SECONDS = 60.0  # after a failed read, scans don't wait for the bank for this long


class Withdrawals:
    """The cases and patients to exclude from similar-case results. Both sets only grow."""

    def __init__(self) -> None:
        self._case_ids: set[int] = set()
        self._patient_hashes: set[int] = set()

    def record_withdrawals(self, state: State) -> None:
        self._case_ids.update(state.withdrawn_cases)
        self._patient_hashes.update(state.withdrawn_patients)

    def refresh(self) -> None:
        """Do nothing, since this class has no connection to a bank."""

    def get_withdrawn_mask(self, columns: Arrays) -> np.ndarray:
        """Return which rows of a table's `columns` belong to a withdrawn case or patient, [rows] of bool."""
        is_withdrawn_case = np.isin(columns["case"], list(self._case_ids))
        return is_withdrawn_case | np.isin(columns["patient"], list(self._patient_hashes))


class WithdrawalTracker(Withdrawals):
    """Withdrawals read from a bank. A node's versions share one tracker, so pinned versions see new withdrawals."""

    def __init__(self, location: str | Path) -> None:
        super().__init__()
        self._location = location
        self._process_id = os.getpid()
        self._bank: Bank | None = None
        self._failed_at = -math.inf

    @property
    def bank(self) -> Bank:
        if self._bank is None or self._process_id != os.getpid():  # a connection doesn't survive a fork
            self._bank = Bank.open(self._location)
            self._process_id = os.getpid()
        return self._bank

    def read_state(self) -> State:
        """Read the bank's state and record its withdrawals."""
        try:
            state = self.bank.read_state()
        except BankError:
            self._failed_at = time.monotonic()
            raise
        self._failed_at = -math.inf
        self.record_withdrawals(state)
        return state

    def refresh(self) -> None:
        """Read the bank's withdrawals now. During an outage, the last known ones remain in effect."""
        if time.monotonic() - self._failed_at > RETRY_DELAY_SECONDS:
            with suppress(BankError):
                self.read_state()

    def close(self) -> None:
        bank, self._bank = self._bank, None
        if bank and self._process_id == os.getpid():
            bank.close()
