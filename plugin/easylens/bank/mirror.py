"""Restart directories: a mirror of one version on a node's local disk, to start from while the server is down."""

from copy import replace
from pathlib import Path

from easylens.bank.commit import commit_state, delete_unused_parts
from easylens.bank.draft import Draft
from easylens.bank.filesystem.store import FilesystemStore
from easylens.bank.log import append_entry, read_latest_entry
from easylens.bank.schema import State
from easylens.bank.snapshot import Snapshot
from easylens.errors import BankError


def write_mirror(snapshot: Snapshot, directory: str | Path, state: State | None = None) -> None:
    """Make `directory` a bank that contains only `snapshot`. If several nodes share it, the last write wins.

    Args:
        snapshot: The version to mirror.
        directory: A new or empty directory, or an existing mirror of the same bank.
        state: The source bank's state, if it has changed since `snapshot` was opened.
    """
    if "://" in str(directory):
        raise BankError("restart_from must be a directory, got a URL.")  # not echoed, as a URL may contain a key
    store = FilesystemStore(Path(directory))
    source_state = state or snapshot.state
    if not read_latest_entry(store).number:
        store.create_layout()
        initial_state = State(format=source_state.format, salt=source_state.salt, is_mirror=True)
        append_entry(store, 1, initial_state.model_dump(mode="json"))

    def build_state(mirror_state: State, draft: Draft) -> State:
        if not mirror_state.is_mirror or mirror_state.salt != source_state.salt:
            kind = "the restart directory of another bank" if mirror_state.is_mirror else "a regular bank"
            raise BankError(f"{store.location} is {kind}. Choose a new or empty directory to restart from.")
        version = replace(draft.copy_version(snapshot.version, lambda: snapshot, mirror_state), staged=False)
        return replace(source_state, current=version.number, versions=(version,), is_mirror=True, lease_seconds=0)

    head = commit_state(store, build_state, is_copy=True, allow_mirror=True)
    delete_unused_parts(store, head)
