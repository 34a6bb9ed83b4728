"""`Lens`, the plugin's entry point."""

from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence, Sized
from itertools import batched, chain
from pathlib import Path
from typing import Any, Self, get_args

from PIL import Image

from easylens.backbones.encoder import Encoder, prefetch_items
from easylens.backbones.fingerprint import check_model_matches_bank
from easylens.bank.schema import Description, Recipe
from easylens.detection.image.base import ImageTokens
from easylens.detection.study_distribution import select_in_distribution_findings
from easylens.errors import InputError
from easylens.imaging import Study
from easylens.imaging.stamps import get_stamped_window
from easylens.injection.run import LensRun
from easylens.injection.step import StepCache
from easylens.injection.version_poller import VersionPoller
from easylens.loading import ModelSource
from easylens.results.image_scan import Scan
from easylens.results.precomputed_findings import extract_precomputed_findings
from easylens.results.study_scan import StudyScan
from easylens.settings import Lookup, Settings, check_study_size


class Lens:
    """A bank and its inference settings. It is thread-safe."""

    def __init__(self, source: VersionPoller | StepCache, preset: str, overrides: Mapping[str, Any]) -> None:
        """Wrap a poller, or one loaded version, which has nothing to pin, refresh or close. Callers use `open`."""
        self._source, self._preset, self._overrides = source, preset, dict(overrides)
        self._poller = source if isinstance(source, VersionPoller) else None
        self._default_encoder: tuple[Recipe, Encoder] | None = None
        self.get_state()  # validates the settings

    @classmethod
    def open(
        cls,
        bank: str | Path,
        *,
        version: int | None = None,
        preset: str = "report",
        lookup: Lookup = "database",
        restart_from: str | Path | None = None,
        **settings: Any,
    ) -> Self:
        """Open a bank.

        Args:
            bank: A directory, or a URL such as https://host:6333/name.
            version: Stay on this version. By default, the lens follows new ones.
            preset: `report`, `count` or `select`.
            lookup: `database` queries Qdrant for each image; `cached` loads the version into memory first.
            restart_from: A directory that mirrors the version in use, for a `cached` node to start from in an outage.
            **settings: Any of `Settings`, in place of the preset's.
        """
        if lookup not in get_args(Lookup):
            raise InputError(f"lookup must be one of {', '.join(get_args(Lookup))}, got {lookup!r}.")
        return cls(VersionPoller(bank, version, lookup, restart_from), preset, settings)

    def get_state(self) -> tuple[StepCache, Settings]:
        """Return the version in use and its settings, read atomically."""
        steps = self._steps
        return steps, Settings.from_preset(steps.version.description, self._preset, self._overrides)

    @property
    def _steps(self) -> StepCache:
        return self._source.step_cache if isinstance(self._source, VersionPoller) else self._source

    @property
    def version(self) -> int:
        return self._steps.version.number

    @property
    def description(self) -> Description:
        return self._steps.version.description

    @property
    def settings(self) -> Settings:
        return self.get_state()[1]

    def using(self, preset: str | None = None, **settings: Any) -> Self:
        """Return a lens with other settings, which shares this one's bank and is pinned or updated with it."""
        return type(self)(self._source, preset or self._preset, self._overrides | settings)

    def held(self) -> Self:
        """Return a lens that is pinned to the version in use, while this one keeps following the bank."""
        return type(self)(self._steps, self._preset, self._overrides)

    def pin(self) -> Self:
        """Pin this lens to the version in use."""
        if self._poller:
            self._poller.pin()
        return self

    def refresh(self) -> None:
        """Poll for a new version now, and wait until it is loaded."""
        if self._poller:
            self._poller.refresh()

    def apply(
        self,
        model: Any,
        processor: Any,
        *,
        study_size: int | None = None,
        scan: StudyScan | None = None,
        slices: Sequence[int] | None = None,
    ) -> LensRun:
        """Return a context manager that injects findings into the model. Its `scans` has one `Scan` per image.

        Args:
            model: A transformers model that the bank was built with.
            processor: Its processor.
            study_size: The number of images that share the false-positive rate. By default, those of a chat turn.
            scan: From `scan_study`. Its findings are rewritten and cued, with their sides and sizes, and no others.
            slices: With the scan of a volume: the slice that each image of a prompt shows, in the prompt's order.
        """
        if scan is None and slices is not None:
            raise InputError(f"`slices` is {list(slices)}, but `scan` is None. Pass the scanned study as `scan`.")
        findings = None if scan is None else extract_precomputed_findings(scan, slices)
        return LensRun(
            self.get_state, model, processor, study_size, accumulate_scans=True, precomputed_findings=findings
        )

    def attach(self, model: Any, processor: Any, *, study_size: int | None = None) -> LensRun:
        """Inject findings until the returned handle's `remove()`. Its `scans` are from the thread's latest call."""
        return LensRun(self.get_state, model, processor, study_size, accumulate_scans=False).__enter__()

    def encoder(self, source: ModelSource | None = None) -> Encoder:
        """Load only the vision blocks that `scan` needs: by default, of the model that the bank names."""
        return _load_encoder(self.description.recipe, source)

    def scan(
        self,
        images: Study | Iterable[Image.Image],
        *,
        study_size: int | None = None,
        encoder: Encoder | None = None,
        tag: bool = False,
        finding_indices: Collection[int] | None = None,
    ) -> Iterator[Scan]:
        """Score the images of one study, in order, on one version. The language model is never loaded.

        Args:
            images: A study, or PIL images that are windowed already.
            study_size: The number of images that share the false-positive rate. By default, `len(images)`.
            encoder: The model's first vision blocks. By default, they are loaded once from the bank's model.
            tag: Also list, in each scan's `edited`, the patches that `apply` would rewrite.
            finding_indices: Detect only these findings, and skip the out-of-distribution test. By default, that
                test runs once for a volume, and once per image otherwise.
        """
        if study_size is None:
            if not isinstance(images, Sized):
                raise InputError(
                    f"`study_size` is required, since `images` is a {type(images).__name__} with no length."
                )
            study_size = max(len(images), 1)
        check_study_size(study_size)
        steps, settings = (self if tag else self.using(rewrite=False)).get_state()
        recipe = steps.version.recipe
        if isinstance(images, Study):
            recipe.resolve_window(images.window)
            images = images if recipe.window else images.native_study
        encoder = encoder or self._load_default_encoder(recipe)
        check_model_matches_bank(encoder.model, encoder.backbone, recipe)
        step, backbone = steps.get_step(encoder.device), encoder.backbone
        if isinstance(images, Study):
            if finding_indices is None:
                finding_indices = select_in_distribution_findings(steps.version, images, encoder)
            images = map(images.image, range(len(images)))

        def prepare_image(image: Image.Image) -> tuple[Image.Image, dict[str, Any]]:
            return image, backbone.prepare(image)

        def scan_batch(batch: Sequence[tuple[Image.Image, dict[str, Any]]]) -> list[Scan]:
            batch_images, inputs = zip(*batch, strict=True)
            image_tokens = []
            for image, (tokens, grid) in zip(batch_images, encoder.encode_batch(inputs, recipe.layers), strict=True):
                window, unseen = get_stamped_window(image), backbone.unseen(image.size)
                image_tokens.append(ImageTokens(tokens, grid, settings, study_size, window, unseen, finding_indices))
            return [result.scan for result in step.run(image_tokens)]

        batch_size = encoder.get_batch_size(recipe.grid)
        rgb_images = (image.convert("RGB") for image in images)
        prepared = prefetch_items(rgb_images, prepare_image, encoder.device, batch_size)
        return chain.from_iterable(map(scan_batch, batched(prepared, batch_size, strict=False)))

    def _load_default_encoder(self, recipe: Recipe) -> Encoder:
        """Return the encoder of the bank's model. It is loaded on first use, and again after a rebuild."""
        if self._default_encoder is None or self._default_encoder[0] != recipe:
            self._default_encoder = recipe, _load_encoder(recipe, None)
        return self._default_encoder[1]

    def close(self) -> None:
        if self._poller:
            self._poller.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()


def _load_encoder(recipe: Recipe, source: ModelSource | None) -> Encoder:
    source = (source or ModelSource(recipe.model)).for_bank(recipe)
    return Encoder(source.load(max(recipe.layers) + 1), source.backbone)
