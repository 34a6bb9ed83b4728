"""One finding's 3-D model, as a bank version stores it, and the lesions that it finds in a study."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from easylens.backbones.encoder import Encoder
from easylens.bank.groups import select_finding_groups
from easylens.bank.schema import Arrays
from easylens.detection.volume import format2
from easylens.detection.volume.blobs import Blobs, refine_centers
from easylens.detection.volume.proposer import Proposer, find_region_labels, select_shortlist
from easylens.detection.volume.scorer import Scorer, build_appearance_inputs, build_evidence, combine_evidence
from easylens.detection.volume.suppression import ScoredSpheres, merge_candidates
from easylens.detection.volume.views import encode_views
from easylens.detection.volume.volume import Volume, VolumeSpec
from easylens.imaging import Study
from easylens.numerics.calibration import LengthCalibration

MIN_LENGTH_VOXELS = 16
MAX_SPACING_RATIO = 2.05  # of a study's slice spacing to the largest in the bank
MAX_SPACING_VOXELS = 5.5  # any bank accepts this slice spacing


class VolumeLesion(NamedTuple):
    score: float
    center: np.ndarray  # in the volume's millimeters
    diameter_mm: float
    key: np.ndarray
    region_label: int  # in `VolumeLesions.region_labels`; 0 for a blob


class VolumeLesions(NamedTuple):
    lesions: list[VolumeLesion]  # in descending order of score
    region_labels: np.ndarray | None


@dataclass(frozen=True)
class VolumeModel:
    spec: VolumeSpec
    encoder_block: int
    proposer: Proposer
    scorer: Scorer
    calibration: LengthCalibration
    max_slice_spacing_mm: float
    min_lesion_score: float  # the lowest held-out score of a proposed lesion in the bank

    @classmethod
    def from_groups(cls, groups: Mapping[str, Arrays], finding_index: int) -> Self:
        own = select_finding_groups(groups, finding_index)
        if frozen := own.get("embedding"):
            spec, proposer = format2.convert_spec(frozen), format2.convert_proposer(frozen)
            scorer = own.get("scorer") or format2.convert_scorer(frozen, own["verifier"])
        else:
            frozen, proposer, scorer = own["volume_spec"], own["proposer"], own["scorer"]
            spec = VolumeSpec.from_arrays(frozen)
        return cls(
            spec,
            int(frozen["block"][0]),
            Proposer.from_arrays(proposer),
            Scorer.from_arrays(scorer),
            LengthCalibration.from_arrays(scorer),
            float(scorer["max_slice_spacing_mm"][0]),
            float(scorer["min_lesion_score"][0]),
        )

    def compute_threshold(self, false_positives: float, volume: Volume) -> float:
        """Return the score above which the volume has at most `false_positives`, on average.

        If all the bank's lesions score higher still, false positives would buy no sensitivity. The threshold then
        lies halfway to the lowest of them, unless the slices are thicker than the bank's, which lowers lesions' scores.
        """
        threshold = self.calibration.compute_threshold(false_positives / volume.length_mm)
        if volume.slice_spacing_mm > self.max_calibrated_spacing_mm:
            return threshold
        return max(threshold, (threshold + self.min_lesion_score) / 2)

    @property
    def max_calibrated_spacing_mm(self) -> float:
        """The largest slice spacing that the bank's false-positive rate applies to."""
        return MAX_SPACING_RATIO * self.max_slice_spacing_mm

    def supports_study(self, study: Study) -> bool:
        """Return whether the study has enough slices, close enough together, for detection in 3-D."""
        if study.slice_spacing_mm is None or study.extent_mm is None:
            return False
        max_spacing_mm = max(self.max_calibrated_spacing_mm, MAX_SPACING_VOXELS * self.spec.voxel_mm)
        return study.extent_mm[0] >= MIN_LENGTH_VOXELS * self.spec.voxel_mm and study.slice_spacing_mm <= max_spacing_mm

    def find_lesions(
        self,
        volume: Volume,
        encoder: Encoder,
        compute_margins: Callable[[Tensor], Tensor],
        threshold: float,
        report_progress: Callable[[int, int], None],
    ) -> VolumeLesions:
        """Propose, encode, score and merge a volume's candidates.

        Args:
            volume: Built with `spec`.
            encoder: The model's first vision blocks.
            compute_margins: For keys, the mean similarity to the nearest lesions less that to the nearest negatives.
            threshold: The score above which a lesion will be flagged.
            report_progress: Called with the number of candidates encoded and their total.
        """
        proposals = self.proposer.propose_candidates(volume)
        rows = select_shortlist(proposals.candidates, volume.length_mm, volume.voxel_mm)
        if not len(rows):
            return VolumeLesions([], None)
        candidates = proposals.candidates.select_rows(rows)
        blobs, is_region = candidates.blobs, candidates.is_region
        tokens = encode_views(encoder, volume, blobs, self.encoder_block, report_progress)
        keys = self.scorer.key_projection.compute_keys(tokens)
        appearance_scores = self.scorer.appearance_ridge.predict(build_appearance_inputs(candidates, keys))
        evidence = build_evidence(candidates, appearance_scores, compute_margins(keys), self.spec.context_mm)
        scores = combine_evidence(evidence, self.scorer.evidence_weights, is_region, volume.is_crop)

        diameters = self.scorer.estimate_diameters(candidates, keys, volume.voxel_mm)
        centers = refine_centers(Blobs(blobs.centers, diameters, blobs.contrasts), proposals.all_blobs)
        centers = torch.where(is_region[:, None], blobs.centers, centers)
        own_labels = ((rows + 1) * is_region).numpy()
        containment = own_labels[:, None] == find_region_labels(volume, proposals.region_labels, blobs.centers)
        spheres = ScoredSpheres(centers.double().numpy(), diameters.double().numpy(), scores, is_region.numpy())
        kept_rows, kept_scores = merge_candidates(
            spheres, containment, self.spec, threshold, self.scorer.region_penalty
        )
        lesions = [
            VolumeLesion(score, spheres.centers[row], float(diameters[row]), keys[row].numpy(), int(own_labels[row]))
            for row, score in zip(kept_rows.tolist(), kept_scores.tolist(), strict=True)
        ]
        return VolumeLesions(lesions, proposals.region_labels)
