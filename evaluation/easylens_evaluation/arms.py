"""The arms of an evaluation: each bank at one version, and its ablations."""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from easylens.bank.bank import Bank
from easylens.bank.schema import Recipe
from easylens.bank.snapshot import Snapshot
from easylens.errors import InputError
from easylens.injection.step import StepCache
from easylens.lens import Lens
from easylens.settings import Settings, validate_settings

PLAIN_MODEL_NAME = "plain model"
TOKEN_BUDGETS = ((32, 4), (64, 8), (128, 16), (256, 32), (512, 48))  # (token_budget, seeds): the paper's Table 7
TRUE_MASKS_ABLATION = "true-masks"
TOKEN_BUDGET_ABLATION = "token-budget"
ABLATION_OVERRIDES: dict[str, dict[str, Any]] = {
    TRUE_MASKS_ABLATION: {},
    "no-morphology": {"morphology": False},
    "no-residual": {"residual": False},
    "no-cue": {"cue": False},
    "no-rewrite": {"rewrite": False},
    "place": {"place": True},
    TOKEN_BUDGET_ABLATION: {},
}


@dataclass(frozen=True, eq=False)
class Arm:
    """One experimental condition: a bank version and the settings that it runs with."""

    name: str
    snapshot: Snapshot
    steps: StepCache
    settings: Settings
    true_masks: bool = False  # the reference masks select the patches, instead of the bank

    @property
    def recipe(self) -> Recipe:
        return self.snapshot.description.recipe

    @property
    def is_thresholded(self) -> bool:
        return self.recipe.is_thresholded

    @property
    def lens(self) -> Lens:
        return Lens(self.steps, "report", self.settings.model_dump())

    @property
    def identity(self) -> list[Any]:
        """The values that determine this arm's results, for journal keys."""
        return [self.snapshot.digest, self.settings.model_dump(), self.true_masks]

    def override_settings(self, name: str, overrides: Mapping[str, Any]) -> Arm:
        """Return a copy called `name`, with `overrides` validated and applied to its settings."""
        settings = validate_settings(Settings, {**self.settings.model_dump(), **overrides})
        return replace(self, name=name, settings=settings)


def parse_bank_reference(reference: str) -> tuple[str, int | None]:
    """Split "BANK@3" into the location and the version, unless a directory has that exact name."""
    match = re.fullmatch(r"(.+)@(\d{1,9})", reference)
    if match is None or Path(reference).exists():
        return reference, None
    return match[1], int(match[2])


def pinned(bank: Bank, version: int | None, preset: str, overrides: Mapping[str, Any]) -> Arm:
    """Return the arm of one bank version, loaded into memory so that later changes to the bank can't affect the run.

    Args:
        bank: An open bank.
        version: The version number, or None for the current version.
        preset: The name of the settings preset.
        overrides: Settings that replace the preset's.
    """
    snapshot = bank.open_snapshot(version)
    settings = Settings.from_preset(snapshot.description, preset, overrides)
    return Arm(f"{Path(bank.location).name}@{snapshot.number}", snapshot, StepCache(snapshot, "cached"), settings)


def disambiguate_names(banks: Sequence[Arm]) -> list[Arm]:
    """Append its position to each duplicate name. Banks at different locations may share one."""
    names = [bank.name for bank in banks]
    return [
        replace(bank, name=f"{bank.name} ({position})") if names.count(bank.name) > 1 else bank
        for position, bank in enumerate(banks, 1)
    ]


def build_ablation_arms(bank: Arm, ablations: Sequence[str]) -> list[Arm]:
    """Return the arms of the requested ablations, without those that are equivalent to `bank`."""
    expanded = (name for ablation in ablations for name in (ABLATION_OVERRIDES if ablation == "all" else [ablation]))
    arms = [arm for ablation in dict.fromkeys(expanded) for arm in _expand_ablation(bank, ablation)]
    bank_settings = _get_effective_settings(bank)
    return [arm for arm in arms if arm.true_masks or _get_effective_settings(arm) != bank_settings]


def _expand_ablation(bank: Arm, ablation: str) -> Iterator[Arm]:
    """Yield the arm of an ablation such as "true-masks+no-cue", or one arm for each token budget."""
    terms = ablation.split("+")
    overrides: dict[str, Any] = {}
    for term in terms:
        overrides |= _parse_ablation_term(term)
    arm = bank.override_settings(f"{bank.name}, {ablation}", overrides)
    arm = replace(arm, true_masks=TRUE_MASKS_ABLATION in terms)
    if TOKEN_BUDGET_ABLATION not in terms:
        yield arm
        return
    for budget, seed_count in TOKEN_BUDGETS:
        yield arm.override_settings(f"{arm.name} {budget}/{seed_count}", {"token_budget": budget, "seeds": seed_count})


def _parse_ablation_term(term: str) -> dict[str, Any]:
    """Return the setting overrides of an ablation name or of NAME=VALUE."""
    if term == "layer":
        raise InputError(
            "The layer is fixed when a bank is built. Index the same cases again with `--set rewrite_layer=N`, "
            "and give that bank as another --bank."
        )
    name, separator, value = term.partition("=")
    if separator:
        return {name.replace("-", "_"): value}
    if term not in ABLATION_OVERRIDES:
        choices = ", ".join(ABLATION_OVERRIDES)
        raise InputError(f"There is no ablation {term!r}. Choose from: {choices}, all, NAME=VALUE.")
    return ABLATION_OVERRIDES[term]


def _get_effective_settings(arm: Arm) -> dict[str, Any]:
    """Return the settings that the arm's method uses. The `paper` method has no cue."""
    return arm.settings.model_dump(exclude=set() if arm.is_thresholded else {"cue", "place"})
