"""The fitter protocols, which are the indexer's counterparts of the plugin's detectors."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple, Protocol, Self

from easylens.backbones.encoder import Encoder
from easylens.bank.groups import filter_groups_by_role
from easylens.bank.parts import hash_arrays
from easylens.bank.schema import Arrays, Content, Points, Recipe
from easylens.imaging import Study
from easylens.progress import Progress
from easylens.results.image_scan import Grid
from easylens.user_cache import compute_cache_key
from easylens_indexer.cases.case_manifest import ManifestEntry
from easylens_indexer.cases.labels import Labels
from easylens_indexer.features.encoding import EncodedImage
from easylens_indexer.features.feature_tables import FeatureTables
from easylens_indexer.options import IndexOptions

type Layers = tuple[int, ...]


@dataclass(frozen=True, eq=False)
class FrozenFit:
    """The part of a bank that only a rebuild changes, because every stored vector depends on it."""

    recipe: Recipe
    findings: tuple[str, ...]
    groups: dict[str, Arrays]  # the array groups whose role is "frozen"
    sampled_entries: tuple[ManifestEntry, ...] = ()  # the cases that the running command fitted it on
    base_groups: Mapping[str, Arrays] = field(default_factory=dict)  # of the version that the command extends
    volume_extractors: tuple[Callable[[CaseInputs], FeatureTables], ...] = ()  # for the command's cases, per finding

    @classmethod
    def from_content(cls, content: Content) -> Self:
        """Return the frozen fit of a stored version."""
        groups = filter_groups_by_role(content.arrays, "frozen")
        return cls(content.description.recipe, content.description.findings, groups, base_groups=content.arrays)

    @cached_property
    def options(self) -> IndexOptions:
        return IndexOptions(**self.recipe.indexing_options)

    @cached_property
    def cache_key(self) -> str:
        digests = {name: hash_arrays(arrays) for name, arrays in sorted(self.groups.items())}
        return compute_cache_key(self.recipe.model_dump_json(), self.findings, digests)


class CaseInputs(NamedTuple):
    """One case, in the forms that fitters extract rows from."""

    entry: ManifestEntry
    images: Iterator[EncodedImage]  # its indexed slices, encoded lazily; only the `ImageFitter` consumes them
    encoder: Encoder
    labeled_study: tuple[Study, Labels]
    pending_count: int = 0  # of the command's cases after this one


class Sample(NamedTuple):
    """The images that an `ImageFitter` fits its frozen arrays on."""

    images: Sequence[EncodedImage]
    grid: Grid
    findings: Mapping[str, int]  # by name: the index of each finding to fit
    entries: Sequence[ManifestEntry]  # all the cases that the images were drawn from


class DerivedArrays(NamedTuple):
    """The array groups and vector tables that a detector reads."""

    groups: dict[str, Arrays]
    tables: dict[str, Points]
    missing_requirements: Mapping[str, str] = {}  # by finding name: why it has no 3-D detector


class Fitter(Protocol):
    """The indexing side of one detector, 2-D or 3-D."""

    def extract_rows(self, frozen: FrozenFit, case: CaseInputs) -> Iterator[FeatureTables]:
        """Yield the rows that one case adds to the bank's feature tables, in any number of parts."""

    def fit_derived_arrays(self, frozen: FrozenFit, tables: FeatureTables) -> DerivedArrays:
        """Fit the detector from the feature tables alone, with neither the model nor any image."""


class ImageFitter(Fitter, Protocol):
    """The fitter of a 2-D method. It also selects the scoring layers, so it determines the bank's recipe."""

    sample_size: int  # images
    fits_each_finding: bool  # if so, a new finding needs a sample of its own
    averages_every_case: bool  # if not, only the sampled cases leave a contribution that can't be removed

    def should_augment(self, image_count: int, is_volume_bank: bool) -> bool:
        """Return whether a bank of `image_count` images also indexes a mirrored and shifted copy of each.

        `is_volume_bank` is whether all its findings have 3-D detection.
        """

    def list_layer_choices(self, depth: int, lesion_image_count: int) -> list[Layers]:
        """Return the sets of scoring layers to try in a vision encoder of `depth` layers, the default first."""

    def fit_frozen_arrays(
        self, sample: Sample, layer_choices: Sequence[Layers], progress: Progress
    ) -> tuple[Layers, dict[str, Arrays]]:
        """Return the best of `layer_choices`, and the frozen groups fitted at those layers, by name."""

    def reduce_batch(self, frozen: FrozenFit, batch: list[FeatureTables]) -> list[FeatureTables]:
        """Convert the extracted rows of several cases to the form that the bank stores."""
