"""One version of a bank, loaded and ready for lookups."""

import numpy as np
import torch
from torch import Tensor

from easylens.bank.groups import GROUPS, get_group_prefix
from easylens.bank.snapshot import Snapshot
from easylens.bank.withdrawal_tracker import Withdrawals
from easylens.errors import BankError
from easylens.retrieval.tables import CachedTable, DatabaseTable, VectorTable
from easylens.settings import Lookup

CASE_TABLE_PREFIXES = ("lesions", "look_alikes")  # of the tables whose points can be listed as similar cases


class LoadedVersion:
    """A version's inference arrays. After loading, only `database` lookups and similar cases access the bank."""

    def __init__(self, snapshot: Snapshot, lookup: Lookup, withdrawals: Withdrawals | None = None) -> None:
        self.number = snapshot.number
        self.created = snapshot.created
        self.digest = snapshot.digest
        self.description = snapshot.description
        self.recipe = snapshot.description.recipe
        self.lookup = lookup
        if not snapshot.get_row_count("prototypes"):
            raise BankError(f"Version {self.number} of the bank holds no lesions. Add cases, or roll back.")
        group_names = [name for name in snapshot.groups if GROUPS[get_group_prefix(name)].read_at_inference]
        self.arrays = {name: snapshot.read_group(name) for name in group_names}
        self.prototype_findings: np.ndarray = snapshot.read_columns("prototypes")["finding"]
        self._support_norms = snapshot.read_columns("supports")["length"]
        self.columns = {
            name: snapshot.read_columns(name) for name in snapshot.tables if name.startswith(CASE_TABLE_PREFIXES)
        }
        self.withdrawals = withdrawals or Withdrawals()
        self.withdrawals.record_withdrawals(snapshot.state)
        self._points = {name: snapshot.read_points(name) for name in snapshot.tables} if lookup == "cached" else {}
        self._indexes = {name: snapshot.open_index(name) for name in snapshot.tables} if lookup == "database" else {}

    def open_table(self, name: str, device: torch.device) -> VectorTable:
        """Return the vector table `name`: a copy on `device` if `lookup` is "cached", else a view of the bank."""
        if self.lookup == "cached":
            return CachedTable(self._points[name], device)
        return DatabaseTable(self._indexes[name])

    def load_priors(self, device: torch.device) -> Tensor:
        """Return the morphology priors, as [prototypes, window, window]."""
        return torch.tensor(self.arrays["morphology"]["priors"], device=device)

    def load_support_norms(self, device: torch.device) -> Tensor:
        """Return the norm that each support token had before it was stored as a unit vector."""
        return torch.tensor(self._support_norms, device=device)
