"""The result for one image: what was detected in it, and what was injected into its tokens."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Literal

from easylens.bank.schema import LesionSizes
from easylens.results.packed_arrays import PackedArray

Grid = tuple[int, int]  # rows, columns
Box = tuple[float, float, float, float]  # x0, y0, x1, y1, as fractions of the model's input
Status = Literal["flagged", "not_flagged", "foreign", "uncalibrated"]  # `foreign` is out of distribution


def compute_patch_box(patch_indices: Iterable[int], grid: Grid) -> Box:
    """Return the bounding box of the patches, whose indices are in row-major order on `grid`."""
    row_count, column_count = grid
    rows, columns = zip(*(divmod(int(index), column_count) for index in patch_indices), strict=True)
    return (
        min(columns) / column_count,
        min(rows) / row_count,
        (max(columns) + 1) / column_count,
        (max(rows) + 1) / row_count,
    )


@dataclass(frozen=True)
class Finding:
    """One detection in one image."""

    name: str  # "" if the bank's cases named no finding
    score: float
    box: Box
    peak: Box  # the highest-scoring patch
    chance: float | None  # the p-value: the fraction of lesion-free images that score as high; None if uncalibrated
    cue: str | None = None  # the text that was written into the visual tokens here
    patches: tuple[int, ...] = field(default=(), repr=False)  # the region's patch indices, in row-major order

    @property
    def centre(self) -> tuple[float, float]:
        """The (x, y) of the peak's center, as fractions of the model's input."""
        return (self.peak[0] + self.peak[2]) / 2, (self.peak[1] + self.peak[3]) / 2


@dataclass(frozen=True)
class Scan:
    """The result for one image, or for one slice of a study."""

    bank_version: int
    status: Status
    score: float  # of the highest-scoring patch, whatever the status
    peak: Box
    findings: tuple[Finding, ...]  # by descending score: regions above the threshold, or the `paper` method's seeds
    candidates: tuple[Finding, ...]  # detections below the threshold, which were neither rewritten nor cued
    study_size: int
    extrapolated: bool  # the threshold for this study size lies beyond the bank's calibration data
    heat: PackedArray = field(repr=False, compare=False)  # [rows, columns]: each patch's score
    edited: tuple[int, ...] = field(default=(), repr=False)  # the rewritten patch indices, in row-major order
    window_verified: bool | None = None  # False if the image doesn't record its window; None if the bank has none
    unseen: float | None = 0.0  # the fraction that the processor cropped away; None if the image's size is unknown
    # Detections above the threshold whose surrounding tissue is out of distribution.
    set_aside: tuple[Finding, ...] = ()
    known_sizes: dict[str, LesionSizes] = field(default_factory=dict, repr=False)  # of the bank's lesions, by finding
    # The heat map's color range: the median top score of lesion-free images, and the threshold.
    heat_range: tuple[float, float] = field(default=(0.0, 1.0), repr=False, compare=False)

    @property
    def flagged(self) -> bool:
        return self.status == "flagged"

    @property
    def cued(self) -> tuple[Finding, ...]:
        return tuple(finding for finding in self.findings if finding.cue)
