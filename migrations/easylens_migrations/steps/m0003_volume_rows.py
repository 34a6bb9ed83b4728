"""Allow raw descriptor rows for 3-D detection, which earlier releases would drop or refuse."""

from easylens.bank.log import Fields
from easylens.bank.store import Store


def upgrade_state(store: Store, entry_number: int, state: Fields) -> Fields:
    """Return `state` unchanged. Versions are immutable, so readers convert a format 2 detector when they load it."""
    return state
