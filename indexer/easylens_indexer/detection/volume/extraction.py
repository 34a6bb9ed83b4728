"""Extracting the 3-D rows of a command's cases, with a proposer that knows the bank's lesions and theirs."""

import math
from collections.abc import Mapping, Sequence

import numpy as np
import torch

from easylens.backbones.encoder import Encoder
from easylens.bank.groups import select_finding_groups
from easylens.bank.schema import Arrays
from easylens.detection.volume.format2 import convert_proposer, convert_spec
from easylens.detection.volume.proposer import Proposer
from easylens.detection.volume.requirements import MIN_STUDY_WIDTH_MM
from easylens.detection.volume.views import RING_COUNT, encode_views
from easylens.detection.volume.volume import Volume, VolumeSpec
from easylens.imaging import Study
from easylens.progress import Progress
from easylens_indexer.cases import Case
from easylens_indexer.cases.case_manifest import ManifestEntry
from easylens_indexer.cases.labels import Labels
from easylens_indexer.detection.base import CaseInputs
from easylens_indexer.detection.volume import format2
from easylens_indexer.detection.volume.annotations import Annotations
from easylens_indexer.detection.volume.proposer_fitting import PatientFolds, drop_unreliable_negatives, fit_proposer
from easylens_indexer.detection.volume.rows import CaseRows, Role, extract_case_rows
from easylens_indexer.detection.volume.sampling import CaseSampler
from easylens_indexer.features.crops import is_whole_study
from easylens_indexer.features.feature_tables import FeatureTables, concatenate_rows, drop_cases, index_group_names

# The sample that the mining proposer is fitted on. It stays in memory until its rows are extracted.
MAX_SAMPLE_VOXEL_COUNT, MAX_SAMPLE_STUDY_COUNT, MAX_SAMPLE_CROP_COUNT = 1.2e8, 24, 300
PROPOSER_TABLES = ("volume_cases", "screen_rows", "voxel_rows", "candidate_rows")
# The appearance ridge needs many more negatives than a few studies' shortlists. A bank's studies share this count.
ENCODED_NEGATIVE_COUNT, MAX_STUDY_ENCODED_COUNT = 800, 120
MINING_ROUND_COUNT = 2
MIN_REFIT_FRACTION = 0.25  # of the bank's volumes; fewer new ones are mined with the current version's proposer
MIN_HELD_OUT_PATIENT_COUNT = 3  # with lesions; with fewer, a proposer that excludes one knows too little to mine with


class VolumeRowExtractor:
    """Extracts one finding's rows from each of a command's volumes.

    Args:
        finding: Its name.
        finding_index: Its index in the bank.
        groups: The bank's frozen groups, and for `add` the current version's rows and proposers.
        entries: The volumes that were read for the finding.
        encoder: The model's first vision blocks.
        seed: The bank's.
        progress: Told how far the mining has come.
    """

    def __init__(
        self,
        finding: str,
        finding_index: int,
        groups: Mapping[str, Arrays],
        entries: Sequence[ManifestEntry],
        encoder: Encoder,
        seed: int,
        progress: Progress,
    ) -> None:
        self._finding, self._finding_index, self._encoder, self._seed = finding, finding_index, encoder, seed
        self._samplers: dict[int, CaseSampler] = {}
        self._proposer: Proposer | None = None
        self._folds: PatientFolds | None = None
        self._entries, self._progress = {entry.case.id: entry for entry in entries}, progress
        self._stored = select_finding_groups(groups, finding_index)
        stored_cases = self._stored.get("volume_cases") or self._stored.get("volumes")
        study_count = sum(is_whole_study(entry.case) for entry in entries)
        study_count += int(np.count_nonzero(stored_cases["length_mm"])) if stored_cases else 0
        self._encoded_count = min(ENCODED_NEGATIVE_COUNT // max(study_count, 1), MAX_STUDY_ENCODED_COUNT)
        self._needs_mining = False
        if embedding := self._stored.get("embedding"):
            self._frozen, self._spec = embedding, convert_spec(embedding)
            self._proposer = Proposer.from_arrays(convert_proposer(embedding))
            return
        self._frozen = self._stored.pop("volume_spec")
        self._spec = VolumeSpec.from_arrays(self._frozen)
        proposer_arrays = self._stored.get("proposer")
        if proposer_arrays and len(entries) < MIN_REFIT_FRACTION * len(self._stored["volume_cases"]["case"]):
            self._proposer = Proposer.from_arrays(proposer_arrays)
            self._folds = PatientFolds.from_cases(self._stored["volume_cases"])
        else:
            self._needs_mining = True

    def extract_rows(self, case: CaseInputs) -> FeatureTables:
        """Return the case's tables under their stored names; none unless it is one of `entries`."""
        if case.entry.case.id not in self._entries:
            return {}
        if self._needs_mining:  # not before the first case, so that a resumed command with none left skips it
            self._fit_mining_proposer()
            self._needs_mining = False
        entry, (study, labels) = case.entry, case.labeled_study
        sampler = self._samplers.pop(entry.case.id, None) or self._build_sampler(entry, study, labels)
        case_rows, tables = self._mine_rows(entry, sampler)
        blobs, rows = case_rows.candidates.blobs, tables["candidate_rows"]
        indices = sampler.volume.convert_to_indices(blobs.centers.double().numpy())
        positions = [study.position_mm(index, column + 0.5, row + 0.5) for index, row, column in indices]
        rows["position_mm"] = np.array(positions, np.float32).reshape(-1, 3)
        encoded = case_rows.encoded_rows
        if len(encoded):
            tokens = encode_views(
                self._encoder, sampler.volume, blobs.select_rows(encoded), int(self._frozen["block"][0])
            )
        else:
            width = len(
                self._frozen["token_sketch"] if "token_sketch" in self._frozen else self._frozen["token_bases"][0]
            )
            tokens = torch.empty(0, self._spec.view_kind_count, RING_COUNT, width)
        if self._spec.reads_display_pixels:
            tables = format2.convert_case_rows(case_rows, tables, tokens, self._frozen)
        else:
            sketched = (tokens @ torch.tensor(self._frozen["token_sketch"])).clamp(-65504, 65504).half().numpy()
            identity = {column: rows[column][encoded.numpy()] for column in ("case", "patient", "priority", "index")}
            tables["token_rows"] = identity | {"tokens": sketched}
        return index_group_names(tables, self._finding_index)

    def _build_sampler(self, entry: ManifestEntry, study: Study, labels: Labels) -> CaseSampler:
        volume = Volume(study, self._spec, self._encoder.device)
        annotations, limits = (
            Annotations(study, volume, labels, self._finding),
            self._proposer and self._proposer.limits,
        )
        return CaseSampler(volume, annotations, limits, seed=entry.case.id ^ self._seed)

    def _mine_rows(self, entry: ManifestEntry, sampler: CaseSampler) -> tuple[CaseRows, FeatureTables]:
        """Return the case's rows, and its tables with their identity columns."""
        fold = self._folds.get_fold(entry.holdout_group) if self._folds else None
        case_rows, volume = extract_case_rows(sampler, self._proposer, fold, self._encoded_count), sampler.volume
        rows, is_whole = case_rows.tables["candidate_rows"], sampler.annotations.is_complete and not volume.is_crop
        summary = {
            "length_mm": volume.length_mm if is_whole else 0.0,
            "spacing_mm": volume.slice_spacing_mm,
            "is_crop": volume.is_crop,
            "lesion_count": sampler.annotations.lesions.row_count,
            "shortlist_count": int(((rows["role"] == Role.NEGATIVE) & (rows["priority"] == 0)).sum()),
        }
        tables = {"volume_cases": {column: np.array([value]) for column, value in summary.items()}}
        # Among equal priorities, a full table drops whole cases, in an order that their hashes decide.
        offset = np.random.default_rng(entry.case.id).random()
        for name, table in case_rows.tables.items():
            tables[name] = table | {"priority": table["priority"] + offset * (1 if name == "candidate_rows" else 1e-3)}
        for table in tables.values():
            count = len(next(iter(table.values())))
            table |= {"case": np.full(count, entry.case.id), "patient": np.full(count, entry.holdout_group)}
        return case_rows, tables

    def _fit_mining_proposer(self) -> None:
        """Fit a proposer on the stored rows and on a sample of the new volumes, mining that sample in rounds."""
        sample, sample_tables = _draw_sample(list(self._entries.values()), self._spec), {}
        stored = drop_cases(
            {name: self._stored[name] for name in PROPOSER_TABLES if name in self._stored}, self._entries
        )
        for round_index in range(MINING_ROUND_COUNT):
            for done, entry in enumerate(sample, 1):
                if not round_index:
                    self._samplers[entry.case.id] = self._build_sampler(entry, *entry.case.load())
                if not (round_index and self._samplers[entry.case.id].volume.is_crop):
                    sample_tables[entry.case.id] = self._mine_rows(entry, self._samplers[entry.case.id])[1]
                self._progress(
                    "Mining hard negatives", round_index * len(sample) + done, MINING_ROUND_COUNT * len(sample)
                )
            tables = _concatenate_tables([*sample_tables.values(), stored])
            cases = tables["volume_cases"]
            folds = PatientFolds.from_cases(cases)
            self._proposer = fit_proposer(drop_unreliable_negatives(tables), folds, self._seed)
            patient_count = len(set(cases["patient"][cases["lesion_count"] > 0].tolist()))
            self._folds = folds if patient_count >= MIN_HELD_OUT_PATIENT_COUNT else None
            if self._proposer is None:
                break


def _draw_sample(entries: Sequence[ManifestEntry], spec: VolumeSpec) -> list[ManifestEntry]:
    """Return the first crops, and the first studies within the limits. Those with lesions come first."""

    def is_crop(case: Case) -> bool:
        return case.extent_mm is None or min(case.extent_mm[1:]) < MIN_STUDY_WIDTH_MM

    ordered = sorted(entries, key=lambda entry: (not entry.case.findings, not entry.case.complete, entry.case.id))
    sample, voxel_count = [entry for entry in ordered if is_crop(entry.case)][:MAX_SAMPLE_CROP_COUNT], 0.0
    for entry in [entry for entry in ordered if not is_crop(entry.case)][:MAX_SAMPLE_STUDY_COUNT]:
        if voxel_count < MAX_SAMPLE_VOXEL_COUNT:
            sample.append(entry)
            voxel_count += math.prod(entry.case.extent_mm or ()) / spec.voxel_mm**3
    return sample


def _concatenate_tables(parts: Sequence[FeatureTables]) -> FeatureTables:
    """Join the tables that the proposer is fitted on, in the columns that the first part with each table has."""
    tables = {}
    for name in PROPOSER_TABLES:
        if present := [part[name] for part in parts if name in part]:
            tables[name] = concatenate_rows(present)
    return tables
