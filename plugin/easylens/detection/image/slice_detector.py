"""The `StudyDetector` that scores each slice as an image, and merges the detections across slices."""

from collections.abc import Callable, Iterable
from functools import cache, partial

import numpy as np
import torch

from easylens.backbones.encoder import Encoder
from easylens.detection.base import Detection, DetectionRequest, DetectionResult, SimilarityQuery
from easylens.detection.image.discriminant import Projection
from easylens.detection.image.slice_merging import merge_slices
from easylens.imaging import Study
from easylens.measurement.segmentation import BoxPrompt
from easylens.numerics.stored_arrays import format_group_name
from easylens.results.boxes import convert_to_model_box
from easylens.results.image_scan import Scan, Status
from easylens.results.study_findings import StudyFinding
from easylens.retrieval.version import LoadedVersion

TABLE_NAMES = ("lesions", "look_alikes")
STATUS_PRIORITY: tuple[Status, ...] = ("flagged", "not_flagged", "uncalibrated", "foreign")
CPU = torch.device("cpu")

type ScanSlices = Callable[[DetectionRequest, float], Iterable[Scan]]  # takes the rate that the findings share


class SliceDetector:
    def __init__(self, version: LoadedVersion, scan_slices: ScanSlices) -> None:
        self._version = version
        self._scan_slices = scan_slices

    def supports_study(self, study: Study, finding_index: int) -> bool:
        return True

    def detect_lesions(self, request: DetectionRequest) -> DetectionResult:
        study, encoder = request.study, request.encoder
        finding_count = 1 if request.finding_indices is None else len(request.finding_indices)
        scans: list[Scan] = []
        for scan in self._scan_slices(request, request.false_positive_rate * finding_count):
            scans.append(scan)
            request.report_progress(len(scans), len(study))
        frame = encoder.backbone.frame(study.size)
        findings, candidates = merge_slices(study, scans, frame, request.max_candidate_count)
        build_query = self._create_query_builder(study, encoder)
        statuses = {scan.status for scan in scans}
        return DetectionResult(
            status=next(status for status in STATUS_PRIORITY if status in statuses),
            findings=[self._build_detection(finding, build_query(finding)) for finding in findings],
            candidates=[self._build_detection(candidate, build_query(candidate)) for candidate in candidates],
            extrapolated=any(scan.extrapolated for scan in scans),
            unexamined=_describe_unexamined(scans),
            slice_scans=tuple(scans),
        )

    def _build_detection(self, finding: StudyFinding, query: SimilarityQuery | None) -> Detection:
        return Detection(
            finding_index=self._version.description.findings.index(finding.name),
            score=finding.score,
            prompt=BoxPrompt(finding.slice, finding.slices, finding.box, finding.peak),
            false_positives_per_study=finding.false_findings,
            p_value=finding.chance,
            similarity_query=query,
        )

    def _create_query_builder(self, study: Study, encoder: Encoder) -> Callable[[StudyFinding], SimilarityQuery | None]:
        """Return a function from a finding to the query for its peak patch. Each slice is encoded once, on demand."""
        version, recipe = self._version, self._version.recipe
        if not recipe.is_thresholded:  # the paper's method keeps no cases
            return lambda finding: None
        tables = {name: version.open_table(name, CPU) for name in TABLE_NAMES}

        @cache
        def encode_slice(slice_index: int) -> tuple[list[torch.Tensor], tuple[int, int]]:
            tokens, grid = encoder.encode(encoder.backbone.prepare(study.image(slice_index)), recipe.score_layers)
            return [tokens[layer].cpu() for layer in recipe.score_layers], grid

        def compute_key(finding: StudyFinding) -> np.ndarray:
            layers, grid = encode_slice(finding.slice)
            finding_index = version.description.findings.index(finding.name)
            projection = Projection.from_arrays(
                version.arrays[format_group_name("projection", finding_index)], CPU
            ).resample(recipe.grid, grid)
            x0, y0, x1, y1 = convert_to_model_box(finding.peak, encoder.backbone.frame(study.size), study.size)
            patch_index = int((y0 + y1) / 2 * grid[0]) * grid[1] + int((x0 + x1) / 2 * grid[1])
            (key,) = projection.compute_keys(layers, torch.tensor([patch_index]).clamp(0, len(layers[0]) - 1)).numpy()
            return np.asarray(key)

        return lambda finding: SimilarityQuery(tables, partial(compute_key, finding))


def _describe_unexamined(scans: list[Scan]) -> tuple[str, ...]:
    sentences = []
    if count := sum(len(scan.set_aside) for scan in scans):
        sentences.append(f"Detections set aside, as their surrounding tissue is out of distribution: {count:,}.")
    if unseen := scans[0].unseen:
        sentences.append(f"The model sees only the middle of each image, and {unseen:.0%} went unseen.")
    return tuple(sentences)
