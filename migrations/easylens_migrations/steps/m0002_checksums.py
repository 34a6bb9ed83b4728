"""Add a checksum and a backup to each log entry, so that corruption can't undo a withdrawal."""

from easylens.bank.log import Fields
from easylens.bank.store import Store


def upgrade_state(store: Store, entry_number: int, state: Fields) -> Fields:
    """Return `state` unchanged. From this format on, the log itself adds the checksum and the backup."""
    return state
