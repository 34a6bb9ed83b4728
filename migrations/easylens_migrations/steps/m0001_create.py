"""Create the log and the storage for parts, and generate the salt for patient hashes."""

import secrets

from easylens.bank.log import Fields
from easylens.bank.store import Store


def upgrade_state(store: Store, entry_number: int, state: Fields) -> Fields:
    store.create_layout()
    return {"salt": secrets.token_hex(16)}
