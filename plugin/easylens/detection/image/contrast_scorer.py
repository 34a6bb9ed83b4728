"""The default `Scorer`: one patch scorer per finding, each with a calibrated threshold."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
import torch
from scipy import ndimage
from torch import Tensor

from easylens.detection.image.base import Decision, ImageTokens, Seeds
from easylens.detection.image.patch_scorer import PatchScorer
from easylens.numerics.stored_arrays import format_group_name
from easylens.numerics.tensors import select_top_indices
from easylens.results.image_scan import Finding, Grid, Scan, Status, compute_patch_box
from easylens.retrieval.version import LoadedVersion
from easylens.settings import scale_budget

MAX_CANDIDATE_COUNT = 3  # detections listed below the threshold
REGION_COVERAGE_RATIO = 0.5  # a region includes the connected patches with this fraction of its peak's coverage
MIN_PEAK_COVERAGE = 0.2  # a lower peak is treated as this, so that its region stays small
UNCALIBRATED_HEAT_RANGE = 3.0, 6.0
EIGHT_CONNECTIVITY = np.ones((3, 3), bool)


class _Peak(NamedTuple):
    score: float
    patch_index: int
    scorer_index: int


class ContrastScorer:
    """Scores patches against the bank's lesions and hard negatives, and thresholds them at the false-alarm rate."""

    def __init__(self, version: LoadedVersion, device: torch.device) -> None:
        self._version_number, self._recipe = version.number, version.recipe
        self._finding_names = version.description.findings
        lesions, hard_negatives = version.open_table("lesions", device), version.open_table("look_alikes", device)
        self._scorers: list[PatchScorer] = []
        for index in range(len(self._finding_names)):
            if detector_arrays := version.arrays.get(format_group_name("detector", index)):
                arrays = version.arrays[format_group_name("projection", index)] | detector_arrays
                self._scorers.append(PatchScorer(index, arrays, self._recipe.grid, lesions, hard_negatives, device))

    def score_patches(self, image: ImageTokens) -> Tensor:
        layer_tokens, rewrite_tokens = self._get_layer_tokens(image), image.tokens[self._recipe.rewrite_layer]
        return torch.cat([scorer.score_patches(layer_tokens, image.grid, rewrite_tokens) for scorer in self._scorers])

    def build_decision(self, image: ImageTokens, outputs: Tensor) -> Decision:
        table = outputs.view(len(self._scorers), -1).numpy()
        scores, ood_distances = table[:, :-1].copy(), table[:, -1]  # [scorers, patches], [scorers]
        in_distribution = np.array(
            [self._is_in_distribution(image, index, scores[index], ood_distances[index]) for index in range(len(table))]
        )
        if in_distribution.any():
            scores[~in_distribution] = -np.inf

        calibrations = {
            index: scorer.calibration
            for index, scorer in enumerate(self._scorers)
            if in_distribution[index] and scorer.calibration
        }
        # Bonferroni correction over the study's images and the findings that are tested.
        p_value = image.settings.false_alarm_rate / image.study_size / max(len(calibrations), 1)
        thresholds = np.full(len(scores), np.inf)
        for index, calibration in calibrations.items():
            thresholds[index] = calibration.compute_threshold(p_value)
        is_positive = scores > thresholds[:, None]
        coverages = {
            index: self._estimate_coverage(image, index) for index in np.flatnonzero(is_positive.any(1)).tolist()
        }
        heat, peak_index = self._build_heat_map(scores, coverages)

        suppressed = np.zeros(image.grid, bool)
        findings, rejected_findings = [], []
        for peak in _rank_peaks(scores, is_positive):
            if suppressed.flat[peak.patch_index]:
                continue
            previously_suppressed = suppressed.copy()
            finding = self._extract_finding(peak, coverages[peak.scorer_index], suppressed)
            if self._has_in_distribution_surroundings(image, peak, finding):
                findings.append(finding)
            else:
                rejected_findings.append(finding)
                scores[:, (suppressed & ~previously_suppressed).ravel()] = -np.inf
        is_candidate = np.isfinite(scores) & ~is_positive & in_distribution[:, None]
        candidates = self._extract_candidates(_rank_peaks(scores, is_candidate), suppressed)

        median_score = min((calibration.compute_threshold(0.5) for calibration in calibrations.values()), default=0.0)
        status: Status = "flagged" if findings else "not_flagged" if calibrations else "uncalibrated"
        scan = Scan(
            bank_version=self._version_number,
            status=status if in_distribution.any() else "foreign",
            score=float(heat[peak_index]),
            peak=compute_patch_box([peak_index], image.grid),
            findings=tuple(findings),
            set_aside=tuple(rejected_findings),
            candidates=tuple(candidates),
            study_size=image.study_size,
            extrapolated=any(p_value < calibration.min_empirical_rate for calibration in calibrations.values()),
            heat=heat.reshape(image.grid),
            heat_range=(median_score, float(thresholds.min())) if calibrations else UNCALIBRATED_HEAT_RANGE,
        )
        flagged_indices = [index for index in coverages if scores[index].max() > thresholds[index]]
        flagged_indices.sort(key=lambda index: -scores[index].max())
        seeds = [
            self._select_seeds(image, index, scores[index] - float(thresholds[index])) for index in flagged_indices
        ]
        return Decision(scan, seeds)

    def _get_layer_tokens(self, image: ImageTokens) -> list[Tensor]:
        return [image.tokens[layer] for layer in self._recipe.score_layers]

    def _estimate_coverage(self, image: ImageTokens, scorer_index: int) -> np.ndarray:
        return self._scorers[scorer_index].estimate_coverage(self._get_layer_tokens(image), image.grid).cpu().numpy()

    def _build_heat_map(self, scores: np.ndarray, coverages: Mapping[int, np.ndarray]) -> tuple[np.ndarray, int]:
        """Return the [patches] heat map and its peak's index. Coverage fills the patches that failed the screen."""
        heat = scores.max(0)
        peak_index, passed_screen = int(heat.argmax()), np.isfinite(heat)
        heat[~passed_screen] = heat[passed_screen].min()
        for scorer_index, coverage in coverages.items():
            scorer = self._scorers[scorer_index]
            standardized = (coverage - scorer.score_center) / scorer.score_spread
            heat = np.where(passed_screen, heat, np.maximum(heat, standardized.clip(max=heat[peak_index] - 1e-3)))
        return heat, peak_index

    def _is_in_distribution(self, image: ImageTokens, scorer_index: int, scores: np.ndarray, distance: float) -> bool:
        """Return the study's result if there is one. A lone image that fails is retested without its best region."""
        scorer = self._scorers[scorer_index]
        if image.in_distribution_findings is not None:
            return scorer.finding_index in image.in_distribution_findings
        if distance <= 1:
            return True
        peak = _Peak(float(scores.max()), int(scores.argmax()), scorer_index)
        finding = self._extract_finding(peak, self._estimate_coverage(image, scorer_index), np.zeros(image.grid, bool))
        tokens, region = image.tokens[self._recipe.rewrite_layer], _build_region_mask(finding, image.grid)
        return scorer.ood_detector.accepts_background(tokens, region, peak.patch_index)

    def _has_in_distribution_surroundings(self, image: ImageTokens, peak: _Peak, finding: Finding) -> bool:
        tokens, region = image.tokens[self._recipe.rewrite_layer], _build_region_mask(finding, image.grid)
        return self._scorers[peak.scorer_index].ood_detector.accepts_surroundings(tokens, region, peak.patch_index)

    def _extract_finding(self, peak: _Peak, coverage: np.ndarray | None, suppressed: np.ndarray) -> Finding:
        """Return the finding around `peak`, and mark its region and the adjacent patches in `suppressed`."""
        grid: Grid = (suppressed.shape[0], suppressed.shape[1])
        region = [peak.patch_index]
        if coverage is not None:
            min_coverage = REGION_COVERAGE_RATIO * max(coverage[peak.patch_index], MIN_PEAK_COVERAGE)
            is_covered = (coverage >= min_coverage).reshape(grid) & ~suppressed
            is_covered.flat[peak.patch_index] = True
            components, _ = ndimage.label(is_covered, EIGHT_CONNECTIVITY)
            region = np.flatnonzero(components == components.flat[peak.patch_index]).tolist()
        for row, column in (divmod(patch_index, grid[1]) for patch_index in region):
            suppressed[max(row - 1, 0) : row + 2, max(column - 1, 0) : column + 2] = True
        scorer = self._scorers[peak.scorer_index]
        p_value = scorer.calibration.estimate_p_value(peak.score) if scorer.calibration else None
        region_box, peak_box = compute_patch_box(region, grid), compute_patch_box([peak.patch_index], grid)
        name = self._finding_names[scorer.finding_index]
        return Finding(name, peak.score, region_box, peak_box, p_value, patches=tuple(region))

    def _extract_candidates(self, peaks: list[_Peak], suppressed: np.ndarray) -> list[Finding]:
        candidates: list[Finding] = []
        for peak in peaks:
            if len(candidates) == MAX_CANDIDATE_COUNT:
                break
            if not suppressed.flat[peak.patch_index]:
                candidates.append(self._extract_finding(peak, None, suppressed))
        return candidates

    def _select_seeds(self, image: ImageTokens, scorer_index: int, excess_scores: np.ndarray) -> Seeds:
        """Return the seeds for one finding, given each patch's score less the threshold."""
        excess = torch.from_numpy(excess_scores)
        is_positive = excess > 0
        seed_count = min(scale_budget(image.settings.seeds, len(excess)), int(is_positive.sum()))
        confidence = excess.sigmoid().where(is_positive, 0)
        return Seeds(confidence, select_top_indices(excess, seed_count), self._scorers[scorer_index].finding_index)


def _build_region_mask(finding: Finding, grid: Grid) -> np.ndarray:
    return np.isin(np.arange(grid[0] * grid[1]), finding.patches).reshape(grid)


def _rank_peaks(scores: np.ndarray, mask: np.ndarray) -> list[_Peak]:
    """Return the entries of the [scorers, patches] scores that `mask` selects, by descending score."""
    scorer_indices, patch_indices = np.nonzero(mask)
    peaks = map(_Peak, scores[mask].tolist(), patch_indices.tolist(), scorer_indices.tolist(), strict=True)
    return sorted(peaks, key=lambda peak: -peak.score)
