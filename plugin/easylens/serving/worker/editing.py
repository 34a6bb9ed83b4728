"""The lens's edits to one call of a vLLM model's image encoder."""

import logging
import time
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from copy import replace
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from easylens.backbones import Backbone, View
from easylens.backbones.hooks import BlockObserver
from easylens.bank.schema import Recipe
from easylens.detection.image.base import ImageTokens
from easylens.errors import EasyLensError, ModelError
from easylens.injection.step import StepResult
from easylens.injection.vision_pass import ImageJob, VisionPass
from easylens.results.schema import build_image_record
from easylens.serving.worker.lookups import move_to_cpu
from easylens.serving.worker.registry import EditParameters, ImageRegistry, RegistryEntry

Features = Sequence[Tensor]  # per image: [tokens, width], with any side inputs concatenated along the width
logger = logging.getLogger("easylens")


class _JobSpecification(NamedTuple):
    """What every tensor-parallel rank needs to build one image's `ImageJob`. Only the first rank loads the bank."""

    recipe: Recipe
    version_key: int
    parameters: EditParameters

    def build_job(self, view: View) -> ImageJob:
        return ImageJob(
            view,
            self.recipe,
            self.version_key,
            settings=self.parameters.settings,
            study_size=self.parameters.study_size,
            window=self.parameters.window,
            unseen=self.parameters.unseen,
            precomputed_findings=self.parameters.precomputed_findings,
        )


@dataclass
class FeatureEditor:
    """Applies the rewrite and the cue to the image features of one worker's model."""

    backbone: Backbone
    observe_blocks: Callable[[BlockObserver], AbstractContextManager[None]]  # attaches an observer to the vision blocks
    embed_tokens: Callable[[Tensor], Tensor]  # token ids to the language model's input embeddings
    broadcast: Callable[[Any], Any]  # returns the first rank's value in every tensor-parallel rank
    registry: ImageRegistry | None  # None except in the first rank

    def encode_images(
        self,
        cache_keys: Sequence[str],
        get_whole_views: Callable[[], list[View]],
        run_encoder: Callable[[], Features],
    ) -> Features:
        """Return the edited features of a batch of images.

        An exception here would stop the engine. So on failure this returns the plain features, and records the
        failure in the images' entries, which fails their requests.
        """
        entry_per_image = [self.registry.find_entry(key) for key in cache_keys] if self.registry else []
        entries = [entry for entry in entry_per_image if entry]
        specifications = self.broadcast(_build_job_specifications(entry_per_image))
        if not any(specifications):
            return run_encoder()
        try:
            jobs = [
                specification.build_job(view)
                for view, specification in zip(get_whole_views(), specifications, strict=True)
                if specification
            ]
            return self._run_vision_pass(jobs, entries, run_encoder)
        except Exception as error:
            failure = _describe_failure(error)
        for entry in entries:
            entry.failure = failure
        return run_encoder()

    def _run_vision_pass(
        self, jobs: list[ImageJob], entries: list[RegistryEntry], run_encoder: Callable[[], Features]
    ) -> Features:
        # vLLM's fused norms overwrite their input, so the pass must copy the tokens.
        vision_pass = VisionPass(jobs, partial(self._run_step, entries), copy_tokens=True)
        with self.observe_blocks(vision_pass):
            features = run_encoder()
        width = self.backbone.config.get_text_config().hidden_size
        projected, *side_inputs = zip(*(tokens.split(width, -1) for tokens in features), strict=True)
        vision_pass.write_cues(projected, side_inputs, self.backbone.encode, self.embed_tokens)
        for entry, scan in zip(entries, vision_pass.get_scans(), strict=False):  # other ranks have no entries
            entry.image_report = build_image_record(scan) | {"cued": [finding.cue for finding in scan.cued]}
        return features

    def _run_step(
        self, entries: list[RegistryEntry], jobs: Sequence[ImageJob], images: Sequence[ImageTokens]
    ) -> list[StepResult]:
        """Run the lens step in the first rank and broadcast it, so that all ranks make the same edit or all fail."""
        results_or_failure: list[StepResult] | str | None = None
        if self.registry is not None:
            version_entries = [entry for entry in entries if id(entry.step_cache) == jobs[0].version_key]
            try:
                results_or_failure = _run_timed_step(self.registry, version_entries, images)
            except Exception as error:
                results_or_failure = _describe_failure(error)
        results_or_failure = self.broadcast(results_or_failure)
        if not isinstance(results_or_failure, list):
            raise ModelError(results_or_failure)
        return results_or_failure


def _build_job_specifications(entries: Sequence[RegistryEntry | None]) -> list[_JobSpecification | None]:
    """Return a specification for each entry. Recipes omit the fingerprint, to keep the broadcast small."""
    recipes = {entry.step_cache: replace(entry.step_cache.version.recipe, fingerprint={}) for entry in entries if entry}
    return [
        _JobSpecification(recipes[entry.step_cache], id(entry.step_cache), entry.parameters) if entry else None
        for entry in entries
    ]


def _run_timed_step(
    registry: ImageRegistry, entries: list[RegistryEntry], images: Sequence[ImageTokens]
) -> list[StepResult]:
    device = images[0].device
    torch.get_device_module(device).synchronize()  # exclude the preceding blocks from the timeout and the metric
    start_time = time.perf_counter()
    results = [move_to_cpu(result) for result in registry.step_runner.run_step(entries[0].step_cache, images, device)]
    seconds_per_image = (time.perf_counter() - start_time) / len(entries)
    for entry in entries:
        entry.step_seconds = seconds_per_image
    return results


def _describe_failure(error: Exception) -> str:
    """Return a message that is safe to send to the client. Unexpected errors are logged instead."""
    if isinstance(error, EasyLensError):
        return str(error)
    logger.error("The lens failed.", exc_info=error)
    return f"It raised {type(error).__name__}; the server's log has the details."
