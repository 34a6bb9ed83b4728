"""The registry of array groups that a version may store. The keys are stored names and must not change."""

import re
from collections.abc import Mapping
from typing import Literal, NamedTuple

from easylens.bank.schema import Arrays

# frozen: changed only by a rebuild. memory: rows that belong to cases. derived: computed from the other two.
# obsolete: stored by an earlier format, never read, and left out of the next version.
type Role = Literal["frozen", "memory", "derived", "obsolete"]


class ArrayGroup(NamedTuple):
    """How updates treat a group, and whether inference loads it."""

    role: Role
    read_at_inference: bool = False
    max_row_factor: float | None = None  # a memory group's maximum row count, as a multiple of the bank's capacity


GROUPS = {
    "projection": ArrayGroup("frozen", read_at_inference=True),
    "volume_spec": ArrayGroup("frozen", read_at_inference=True),
    "centres": ArrayGroup("frozen"),
    "ledger": ArrayGroup("memory"),
    "images": ArrayGroup("memory"),
    "sources": ArrayGroup("memory"),
    "sums": ArrayGroup("memory"),
    "means": ArrayGroup("memory", max_row_factor=1),
    "supports": ArrayGroup("memory", max_row_factor=1),
    "lesions": ArrayGroup("memory", max_row_factor=1),
    "normals": ArrayGroup("memory", max_row_factor=6),
    "summaries": ArrayGroup("memory", max_row_factor=1 / 16),
    "surroundings": ArrayGroup("memory", max_row_factor=1 / 8),
    "grids": ArrayGroup("memory"),
    "sizes": ArrayGroup("memory"),
    "volume_cases": ArrayGroup("memory"),
    "screen_rows": ArrayGroup("memory", max_row_factor=16),
    "voxel_rows": ArrayGroup("memory", max_row_factor=32),
    "candidate_rows": ArrayGroup("memory", max_row_factor=4),
    "token_rows": ArrayGroup("memory", max_row_factor=1),
    "sphere_prompts": ArrayGroup("memory", max_row_factor=1 / 8),
    "disc_prompts": ArrayGroup("memory", max_row_factor=1 / 16),
    "region_prompts": ArrayGroup("memory", max_row_factor=1 / 16),
    "sphere_segmenter": ArrayGroup("derived", read_at_inference=True),
    "disc_segmenter": ArrayGroup("derived", read_at_inference=True),
    "region_segmenter": ArrayGroup("derived", read_at_inference=True),
    "morphology": ArrayGroup("derived", read_at_inference=True),
    "proposer": ArrayGroup("derived", read_at_inference=True),
    "scorer": ArrayGroup("derived", read_at_inference=True),
    "detector": ArrayGroup("derived", read_at_inference=True),
    # The 3-D detector of a bank that was built in format 2. Its next update replaces `verifier` with `scorer`.
    "embedding": ArrayGroup("frozen", read_at_inference=True),
    "volumes": ArrayGroup("memory"),
    "lesions_3d": ArrayGroup("memory", max_row_factor=1 / 4),
    "look_alikes_3d": ArrayGroup("memory", max_row_factor=3 / 8),
    "verifier": ArrayGroup("derived", read_at_inference=True),
    "large_blobs": ArrayGroup("obsolete"),
    "mass_gate": ArrayGroup("obsolete"),
}


def get_group_prefix(name: str) -> str:
    """Return a group's key in `GROUPS`. A per-finding group is stored as PREFIX_INDEX."""
    return re.sub(r"_\d+$", "", name)


def select_finding_groups(groups: Mapping[str, Arrays], finding_index: int) -> dict[str, Arrays]:
    """Return one finding's array groups by their prefixes."""
    names = {prefix: f"{prefix}_{finding_index}" for prefix in GROUPS}
    return {prefix: groups[name] for prefix, name in names.items() if name in groups}


def filter_groups_by_role(groups: Mapping[str, Arrays], role: Role) -> dict[str, Arrays]:
    """Return the groups with `role`. Raise ValueError for an undeclared group, which the next update would drop."""
    if undeclared_names := [name for name in groups if get_group_prefix(name) not in GROUPS]:
        raise ValueError(f"The array group {undeclared_names[0]!r} isn't declared in easylens.bank.groups.")
    return {name: arrays for name, arrays in groups.items() if GROUPS[get_group_prefix(name)].role == role}
