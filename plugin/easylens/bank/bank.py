"""The entry point for reading a bank."""

from pathlib import Path
from typing import Self

from easylens.bank.log import read_head
from easylens.bank.schema import State
from easylens.bank.snapshot import PartCache, Snapshot
from easylens.bank.store import Store, open_store
from easylens.errors import BankError, BankUnavailableError


class Bank:
    """Numbered, immutable versions in a directory or on a Qdrant server. Thread-safe."""

    def __init__(self, store: Store) -> None:
        self.store = store
        self.location = store.location
        self._cache = PartCache()

    @classmethod
    def open(cls, location: str | Path) -> Self:
        """Open the bank at `location`: a directory, or a URL like https://host:6333/name."""
        bank = cls(open_store(location))
        try:
            bank.read_state()
        except BaseException:
            bank.close()
            raise
        return bank

    def read_state(self) -> State:
        """Read the latest state from the store."""
        return read_head(self.store).state

    def open_snapshot(self, version: int | None = None) -> Snapshot:
        """Open version number `version`, or the current one. Retry if a concurrent writer prunes it meanwhile."""
        state = self.read_state()
        while True:
            try:
                snapshot = self.open_snapshot_at(state, version)
                # If it is still listed after its files were opened, no prune has deleted them.
                self.read_state().get_version(snapshot.number)
                return snapshot
            except BankUnavailableError:
                raise
            except BankError:
                previous_state, state = state, self.read_state()
                if state == previous_state:
                    raise

    def open_snapshot_at(self, state: State, version: int | None = None) -> Snapshot:
        """Open a version as of `state`. Writers use this, since they must base a commit on a single state."""
        return Snapshot(self.store, state, version, self._cache)

    def close(self) -> None:
        self.store.close()
        self._cache = PartCache()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()
