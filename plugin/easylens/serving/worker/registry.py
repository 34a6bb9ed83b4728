"""The first worker's registry of images: how each is to be edited, and what the lens detected in it.

vLLM caches an image's features under a random key that is created here for one image, one bank version and one set of
parameters. A key is reused only while its entry is registered and hasn't failed. So every cache hit has a report of
what the lens did, and no request refers to stale or unedited features.
"""

import logging
import secrets
import time
from collections import OrderedDict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple
from weakref import WeakValueDictionary

import torch

from easylens.backbones import Backbone
from easylens.backbones.prompts import compute_turn_sizes
from easylens.bank.schema import Recipe
from easylens.errors import ModelError
from easylens.injection.step import StepCache, check_image_matches_bank
from easylens.injection.version_poller import VersionPoller
from easylens.results.precomputed_findings import PrecomputedFindings, check_image_count
from easylens.serving.images import PromptImage
from easylens.serving.ipc import IpcMethod
from easylens.serving.options import RequestOptions, ServerOptions
from easylens.serving.worker.lookups import StepRunner
from easylens.settings import Settings

MAX_ENTRY_COUNT = 20_000  # in the LRU cache; an evicted image is encoded again
logger = logging.getLogger("easylens")


class EditParameters(NamedTuple):
    """Everything that an image's result depends on, besides its pixels and the bank. See `ImageJob` for the fields."""

    settings: Settings
    study_size: int
    window: str | None
    unseen: float | None
    precomputed_findings: PrecomputedFindings | None = None


@dataclass
class RegistryEntry:
    """One image under one bank version and one set of parameters."""

    step_cache: StepCache
    parameters: EditParameters
    cache_key: str = field(default_factory=lambda: secrets.token_hex(16))
    image_report: dict[str, Any] | None = None  # its entry in a response's `images`; None until it is encoded
    step_seconds: float | None = None  # the lens step's duration; reset once a request has reported it
    failure: str | None = None  # permanent, since vLLM may have cached plain features under `cache_key`


class ImageRegistry:
    """The entries by cache key. The model's thread calls `find_entry`, and the IPC thread the other methods.

    Args:
        options: The server's options.
        backbone: The served model's backbone.
        check_recipe: Raises `ModelError` for a recipe that doesn't match the served model.
        device: The device of the vision encoder.
    """

    def __init__(
        self, options: ServerOptions, backbone: Backbone, check_recipe: Callable[[Recipe], None], device: torch.device
    ) -> None:
        self.options, self.backbone, self._check_recipe = options, backbone, check_recipe
        self.poller = VersionPoller(options.bank, options.version, options.lookup, options.restart_from)
        self.step_runner = StepRunner(self.poller, options.lookup_timeout)
        self._step_cache = self._last_checked_step_cache = self.poller.step_cache
        check_recipe(self._step_cache.version.recipe)
        self._step_cache.get_step(device)  # allocate now, so that vLLM counts this memory before it sizes its cache
        self._lru_entries: OrderedDict[tuple[str, EditParameters], RegistryEntry] = OrderedDict()
        self._entries_by_key = WeakValueDictionary[str, RegistryEntry]()  # includes those of pending requests

    def refresh_step_cache(self) -> StepCache:
        """Switch to the bank's latest version if it matches the model, and return the version in use."""
        latest_step_cache = self.poller.step_cache
        if latest_step_cache is not self._last_checked_step_cache:
            self._last_checked_step_cache = latest_step_cache
            try:
                self._check_recipe(latest_step_cache.version.recipe)
            except ModelError as error:
                logger.error("Staying on version %d of the bank. %s", self._step_cache.version.number, error)
            else:
                self._step_cache = latest_step_cache
                self._lru_entries.clear()
        return self._step_cache

    def get_or_create_entry(self, image_hash: str, parameters: EditParameters) -> RegistryEntry:
        """Return the image's entry under the version that `refresh_step_cache` last returned."""
        lru_key = (image_hash, parameters)
        entry = self._lru_entries.pop(lru_key, None)
        if entry is None or entry.failure:
            entry = RegistryEntry(self._step_cache, parameters)
            self._entries_by_key[entry.cache_key] = entry
        self._lru_entries[lru_key] = entry
        if len(self._lru_entries) > MAX_ENTRY_COUNT:
            self._lru_entries.popitem(last=False)
        return entry

    def find_entry(self, cache_key: str) -> RegistryEntry | None:
        """Return the entry, or None if it was evicted and no pending request uses it."""
        return self._entries_by_key.get(cache_key)


class RequestState:
    """The `CallHandler` for one request. It keeps the request's entries and bank version in memory."""

    def __init__(self, registry: ImageRegistry) -> None:
        self._registry = registry
        self._step_cache = registry.refresh_step_cache()
        self._entries: list[RegistryEntry] = []

    def handle_call(self, method: IpcMethod, *arguments: Any) -> Any:
        match method:
            case IpcMethod.DESCRIBE_BANK:
                return self.describe_bank()
            case IpcMethod.REGISTER_IMAGES:
                return self.register_images(*arguments)
            case IpcMethod.BUILD_REPORT:
                return self.build_report(*arguments)

    def describe_bank(self) -> dict[str, Any]:
        """Return the bank's part of the response to GET /v1/easylens."""
        version, current_time = self._step_cache.version, time.time()
        return {
            "bank_version": version.number,
            "version_age_seconds": current_time - version.created.timestamp(),
            "seconds_since_contact": current_time - self._registry.poller.checked_at,
            "method": version.recipe.method,
            "family": version.recipe.family,
            "window": version.recipe.window,
            "findings": version.description.findings,
        }

    def register_images(self, image_fields: Sequence[Sequence[Any]], option_values: dict[str, Any]) -> list[str]:
        """Return the cache keys of one prompt's images. An invalid image raises here, so it never joins a batch.

        Args:
            image_fields: The fields of each `PromptImage`.
            option_values: The fields of the request's `RequestOptions`.
        """
        images = [PromptImage(*fields) for fields in image_fields]
        registry, options = self._registry, RequestOptions.from_dict(option_values)
        registry.step_runner.check_bank_available()
        self._step_cache = registry.refresh_step_cache()
        settings = self._resolve_settings(options)
        check_image_count(options.findings, len(images))
        turn_sizes = compute_turn_sizes(registry.backbone, [image.preceding_token_ids for image in images])
        entries = []
        for index, (image, turn_size) in enumerate(zip(images, turn_sizes, strict=True)):
            check_image_matches_bank(self._step_cache.version.recipe, image.grid, image.window)
            parameters = EditParameters(
                settings,
                study_size=options.study_size or registry.options.study_size or turn_size,
                window=image.window,
                unseen=registry.backbone.unseen(image.size),
                precomputed_findings=None if options.findings is None else options.findings[index],
            )
            entries.append(registry.get_or_create_entry(image.hash, parameters))
        self._entries += entries
        return [entry.cache_key for entry in entries]

    def build_report(self, encoded_keys: Sequence[str]) -> dict[str, Any]:
        """Return the results for the request's images, once the model has produced output for `encoded_keys`."""
        step_seconds = []
        for entry in self._entries:
            if entry.cache_key in encoded_keys and entry.image_report is None:
                entry.failure = entry.failure or "vLLM never passed this image to the lens."
            if entry.step_seconds is not None:
                step_seconds.append(entry.step_seconds)
                entry.step_seconds = None
        return {
            "bank_version": self._step_cache.version.number,
            "images": [entry.image_report for entry in self._entries],
            "finding_names": self._step_cache.version.description.findings,
            "seconds": step_seconds,
            "failure": next((entry.failure for entry in self._entries if entry.failure), None),
        }

    def _resolve_settings(self, options: RequestOptions) -> Settings:
        """Return the server's settings with the request's `preset` and `cue`."""
        server_options = self._registry.options
        overrides = server_options.settings | ({} if options.cue is None else {"cue": options.cue})
        description = self._step_cache.version.description
        return Settings.from_preset(description, options.preset or server_options.preset, overrides)
