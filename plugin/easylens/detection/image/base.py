"""The `Scorer` protocol, with its input and output types."""

from collections.abc import Collection, Mapping
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from easylens.results.image_scan import Grid, Scan
from easylens.results.precomputed_findings import PrecomputedFindings
from easylens.settings import Settings


class ImageTokens(NamedTuple):
    """One whole image's tokens at intermediate layers of the vision encoder."""

    tokens: Mapping[int, Tensor]  # by layer: [patches, width], in row-major order
    grid: Grid
    settings: Settings
    study_size: int
    window: str | None = None  # the window that the image's metadata declares
    cropped_fraction: float | None = 0.0  # of the image, removed by the processor
    # The indices of the findings for which the image's study is in distribution; None to test the image alone.
    in_distribution_findings: Collection[int] | None = None
    # The findings that a whole-study scan assigned to this image; None to threshold the image's own scores.
    precomputed_findings: PrecomputedFindings | None = None

    @property
    def device(self) -> torch.device:
        return next(iter(self.tokens.values())).device


class Seeds(NamedTuple):
    """The patches from which one token rewrite starts."""

    confidence: Tensor  # [patches]: a in equation 29, or 0 for a patch below the threshold
    patch_indices: Tensor
    finding_index: int | None  # restricts retrieval to this finding's prototypes
    prototype_indices: Tensor | None = None  # [patches]: the nearest prototypes, if scoring has retrieved them already


class Decision(NamedTuple):
    """An image's result, and the rewrites that follow from it."""

    scan: Scan
    seeds: list[Seeds]  # by descending score


class Scorer(Protocol):
    """A 2-D detection method, split so that a batch of images needs one device synchronization."""

    def score_patches(self, image: ImageTokens) -> Tensor:
        """Return a flat float tensor on the model's device, without synchronizing."""

    def build_decision(self, image: ImageTokens, outputs: Tensor) -> Decision:
        """Return the decision, given the `outputs` of `score_patches` on the CPU."""
