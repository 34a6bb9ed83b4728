"""The lens step, which scores, thresholds, tags and amplifies an image's tokens for one bank version."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property, partial, reduce
from math import prod
from threading import Lock
from typing import NamedTuple

import torch
from torch import Tensor

from easylens.bank.bank import Snapshot
from easylens.bank.schema import Recipe
from easylens.bank.withdrawal_tracker import Withdrawals
from easylens.detection.image.base import Decision, ImageTokens, Scorer, Seeds
from easylens.detection.image.contrast_scorer import ContrastScorer
from easylens.detection.image.paper_scorer import PaperScorer
from easylens.detection.volume.detector import VolumeDetector
from easylens.errors import InputError, ModelError
from easylens.injection.amplify import amplify_tokens
from easylens.injection.precomputed_findings import build_precomputed_decision
from easylens.injection.tag import Tags, merge_tags, tag_patches
from easylens.results.image_scan import Grid, Scan
from easylens.retrieval.version import LoadedVersion
from easylens.settings import Lookup

MAX_PATCH_COUNT_RATIO = 1.25  # between an image and the bank's images, in either direction; 12% in side length


def check_image_matches_bank(recipe: Recipe, grid: Grid | None, window: str | None) -> None:
    """Raise `InputError` if an image's `window` or patch `grid` would make its scores invalid. None is not checked."""
    recipe.resolve_window(window)
    bank_grids = sorted(recipe.grid_range or (recipe.grid,), key=prod)
    min_patch_count = prod(bank_grids[0]) / MAX_PATCH_COUNT_RATIO
    max_patch_count = prod(bank_grids[-1]) * MAX_PATCH_COUNT_RATIO
    if grid and not min_patch_count <= prod(grid) <= max_patch_count:
        grid_range = " to ".join(f"{row_count}x{column_count}" for row_count, column_count in dict.fromkeys(bank_grids))
        raise InputError(
            f"This image has a grid of {grid[0]}x{grid[1]} patches, and the bank's images had {grid_range}, so "
            "lesions would be at another scale. Resize it to the size of the bank's images, restore the processor's "
            "min_pixels and max_pixels, or rebuild the bank with images of this size."
        )


class StepResult(NamedTuple):
    scan: Scan
    rewritten_tokens: Tensor | None = None  # [edited, width]: new values for the patches in `scan.edited`


class LensStep:
    """The lens step for one bank version on one device."""

    def __init__(self, version: LoadedVersion, device: torch.device) -> None:
        self._device = device
        self._recipe = version.recipe
        self._finding_names = version.description.findings
        self._lesion_sizes = version.description.lesion_sizes
        scorer_class = ContrastScorer if self._recipe.is_thresholded else PaperScorer
        self._scorer: Scorer = scorer_class(version, device)
        self._prototypes = version.open_table("prototypes", device)
        self._supports = version.open_table("supports", device)
        self._priors = version.load_priors(device)
        self._support_norms = version.load_support_norms(device)

    @torch.no_grad()
    def run(self, images: Sequence[ImageTokens]) -> list[StepResult]:
        """Score, threshold and rewrite each image. All the scores are read in one device synchronization.

        Args:
            images: Each has [patches, width] tokens from every block in the recipe's `layers`.

        Returns:
            For each image, its scan and the [edited, width] new values of its rewritten tokens.
        """
        for image in images:
            check_image_matches_bank(self._recipe, image.grid, image.window)
        with torch.autocast(self._device.type, enabled=False):
            device_scores = [self._scorer.score_patches(image) for image in images]
            host_scores = torch.cat(device_scores).cpu()
            if host_scores.isnan().any():
                raise ModelError(
                    "The vision encoder produced values that are not numbers (NaN). Try dtype bfloat16 or float32."
                )
            scores_by_image = host_scores.split([len(scores) for scores in device_scores])
            return [
                self.rewrite_tokens(image, self._build_decision(image, scores))
                for image, scores in zip(images, scores_by_image, strict=True)
            ]

    def _build_decision(self, image: ImageTokens, scores: Tensor) -> Decision:
        decision = self._scorer.build_decision(image, scores)
        if image.precomputed_findings is not None and self._recipe.is_thresholded:
            decision = build_precomputed_decision(decision.scan, image.precomputed_findings, self._finding_names)
        scan = replace(
            decision.scan,
            window_verified=None if self._recipe.window is None else image.window is not None,
            unseen=image.cropped_fraction,
            known_sizes=self._lesion_sizes,
        )
        return decision._replace(scan=scan)

    def rewrite_tokens(self, image: ImageTokens, decision: Decision) -> StepResult:
        """Grow a region from each of the seeds in `decision`, and compute new values for its tokens."""
        if not (decision.seeds and image.settings.rewrite and image.settings.strength):
            return StepResult(decision.scan)
        tags = reduce(merge_tags, (self._tag_region(image, seeds) for seeds in decision.seeds))
        if not len(tags.patches):
            return StepResult(decision.scan)
        rewritten_tokens = amplify_tokens(
            image.tokens[self._recipe.rewrite_layer],
            tags,
            self._supports,
            self._support_norms,
            image.settings,
            clamp_step=self._recipe.is_thresholded,
        )
        return StepResult(replace(decision.scan, edited=tuple(tags.patches.tolist())), rewritten_tokens)

    def _tag_region(self, image: ImageTokens, seeds: Seeds) -> Tags:
        confidence = seeds.confidence.to(self._device)
        seed_indices = seeds.patch_indices.to(self._device)
        find_prototypes = partial(self._find_nearest_prototypes, image.tokens[self._recipe.rewrite_layer], seeds)
        return tag_patches(confidence, seed_indices, find_prototypes, self._priors, image.grid, image.settings)

    def _find_nearest_prototypes(self, tokens: Tensor, seeds: Seeds, patch_indices: Tensor) -> Tensor:
        """Return the index of the nearest lesion prototype for each of `patch_indices`: equation 31."""
        if seeds.prototype_indices is not None:
            return seeds.prototype_indices.to(self._device)[patch_indices]
        prototype_indices, _ = self._prototypes.find_nearest(tokens[patch_indices].float(), 1, seeds.finding_index)
        return prototype_indices[:, 0]


class StepCache:
    """A loaded bank version, with a lazily created `LensStep` for each device."""

    def __init__(self, snapshot: Snapshot, lookup: Lookup, withdrawals: Withdrawals | None = None) -> None:
        self.version = LoadedVersion(snapshot, lookup, withdrawals)
        self._steps_by_device: dict[torch.device, LensStep] = {}
        self._lock = Lock()

    @cached_property
    def volume_detector(self) -> VolumeDetector:
        return VolumeDetector(self.version)

    @property
    def devices(self) -> list[torch.device]:
        """The devices that have a step."""
        return list(self._steps_by_device)

    def get_step(self, device: torch.device) -> LensStep:
        """Return the step for `device`, creating it on first use."""
        with self._lock:
            if device not in self._steps_by_device:
                self._steps_by_device[device] = LensStep(self.version, device)
            return self._steps_by_device[device]

    def run(self, images: Sequence[ImageTokens]) -> list[StepResult]:
        """Run the lens step on the device of `images`."""
        return self.get_step(images[0].device).run(images)
