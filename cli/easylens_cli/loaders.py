"""Construction of a lens, a model source, cases and masks from command options. torch is imported lazily."""

from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from easylens.settings import Lookup
from easylens_cli import output

if TYPE_CHECKING:
    from easylens.bank.schema import Recipe
    from easylens.imaging import Study
    from easylens.imaging.alignment import Mask
    from easylens.lens import Lens
    from easylens.loading import ModelSource
    from easylens_indexer.cases import Case


def open_lens(bank: str, version: int | None, preset: str, lookup: Lookup, settings: dict[str, Any]) -> Lens:
    """Open a lens that is pinned to one bank version for the whole command."""
    from easylens.lens import Lens

    return Lens.open(bank, version=version, preset=preset, lookup=lookup, **settings).pin()


def create_model_source(
    name: str,
    device: str | None,
    dtype: str | None,
    trust_remote_code: bool,
    *,
    recipe: Recipe | None = None,
    quantise: int | None = None,
) -> ModelSource:
    """Return a model source. If a bank's `recipe` is given, `dtype` defaults to the bank's."""
    from easylens.loading import ModelSource

    source = ModelSource(name, device, dtype, trust_remote_code, quantise=quantise)
    return source.for_bank(recipe) if recipe else source


def load_cases(path: Path, finding: str | None, window: str | None) -> list[Case]:
    from easylens_indexer.cases import read_cases

    with output.show_progress() as report_progress:
        return read_cases(path, finding=finding, window=window, progress=partial(report_progress, "Validating cases"))


def load_mask(path: Path | None, study: Study, labels: list[str] | None) -> Mask:
    from easylens.imaging.masks import read_mask

    return {} if path is None else read_mask(path, study, tuple(labels or ()))
