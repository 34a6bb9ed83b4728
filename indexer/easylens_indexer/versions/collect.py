"""Streaming of cases into feature tables, for `index`, `add` and `rebuild`. No finished case is encoded twice."""

from collections.abc import Collection, Iterable, Iterator, Sequence
from itertools import groupby
from pathlib import Path

import numpy as np

from easylens.bank.schema import Arrays
from easylens.imaging import Study
from easylens.measurement.components import find_lesion_components
from easylens.progress import Progress
from easylens.results.image_scan import Grid
from easylens_indexer.cases.case_manifest import ManifestEntry
from easylens_indexer.cases.labels import Labels
from easylens_indexer.detection.base import CaseInputs, FrozenFit
from easylens_indexer.detection.fitters import create_fitters
from easylens_indexer.features.disk_cache import load_tables, save_tables
from easylens_indexer.features.encoding import CaseEncoder, CaseImage, EncodedImage, augment_image, iterate_case_images
from easylens_indexer.features.feature_tables import (
    TRACES_TABLE,
    FeatureTables,
    count_bytes,
    drop_cases,
    get_case_ids,
    index_group_names,
    merge_tables,
)

MAX_NOISE_PIXEL_COUNT = 4  # a mask component this small is a stray mark, and doesn't count as a lesion size
MIN_BATCH_BYTES = 2**25  # of cases waiting to be merged; the batch grows with the merged tables


class FeatureCollector:
    """Runs every fitter's `extract_rows` over cases, with checkpoints under `job_directory`."""

    def __init__(self, frozen: FrozenFit, case_encoder: CaseEncoder, job_directory: Path) -> None:
        self._frozen, self._case_encoder = frozen, case_encoder
        self._directory = job_directory / frozen.cache_key
        self._capacity = frozen.options.capacity
        self._fitters = create_fitters(frozen.options, case_encoder.encoder.device)

    def collect_tables(
        self,
        entries: Sequence[ManifestEntry],
        existing_image_count: int,
        progress: Progress,
        volume_findings: Collection[str] = (),
    ) -> FeatureTables:
        """Return the feature tables of `entries` alone.

        The bank has `existing_image_count` images besides theirs, and detects `volume_findings` in 3-D.
        """
        image_fitter = self._fitters.image
        image_count = existing_image_count + sum(len(entry.case.image_ids) for entry in entries)
        self._directory.mkdir(exist_ok=True)
        checkpoint_path = self._directory / "checkpoint.safetensors"
        tables = load_tables(checkpoint_path) if checkpoint_path.exists() else {}
        merged_ids = get_case_ids(tables)
        pending = [entry for entry in entries if entry.case.id not in merged_ids]
        uncached = [entry for entry in pending if not self._get_case_path(entry).exists()]
        is_volume_bank = set(self._frozen.findings) <= set(volume_findings)
        extracted = self._extract_cases(uncached, image_fitter.should_augment(image_count, is_volume_bank))

        batch: list[FeatureTables] = []
        batch_bytes = batch_start = 0
        for done_count, entry in enumerate(pending, 1):
            case_path = self._get_case_path(entry)
            if case_path.exists():
                batch.append(load_tables(case_path))
            else:
                batch.append(next(extracted))
                save_tables(case_path, batch[-1])
            batch_bytes += count_bytes(batch[-1])
            if done_count == len(pending) or batch_bytes > max(MIN_BATCH_BYTES, count_bytes(tables) // 2):
                tables = merge_tables([tables, *image_fitter.reduce_batch(self._frozen, batch)], self._capacity)
                save_tables(checkpoint_path, tables)
                for merged_entry in pending[batch_start:done_count]:
                    self._get_case_path(merged_entry).unlink()
                batch, batch_bytes, batch_start = [], 0, done_count
            progress("Encoding cases", len(entries) - len(pending) + done_count, len(entries))

        sample_traces = _build_id_columns(() if image_fitter.averages_every_case else self._frozen.sampled_entries)
        stale_ids = get_case_ids(tables) - {entry.case.id for entry in entries}
        return merge_tables([drop_cases(tables, stale_ids), {TRACES_TABLE: sample_traces}], self._capacity)

    def _get_case_path(self, entry: ManifestEntry) -> Path:
        return self._directory / f"{entry.case.id}.safetensors"

    def _extract_cases(self, entries: Sequence[ManifestEntry], augment: bool) -> Iterator[FeatureTables]:
        """Yield each case's rows. All the cases share one stream of images, so that decoding runs ahead."""
        loaded_by_id: dict[int, tuple[Study, Labels]] = {}  # read by the stream's thread, and not yet extracted

        def iterate_images() -> Iterator[CaseImage]:
            for entry in filter(lambda entry: entry.case.image_ids, entries):
                loaded_by_id[entry.case.id] = entry.case.load()
                for image in iterate_case_images(entry, loaded_by_id[entry.case.id]):
                    yield image
                    if augment and image.labeled.masks:
                        yield augment_image(image, self._frozen.recipe.grid)

        stream = self._case_encoder.encode_images(iterate_images(), self._frozen.recipe.layers)
        images_by_case = (images for _, images in groupby(stream, lambda image: image.entry))
        for done_count, entry in enumerate(entries, 1):
            grids: set[Grid] = set()
            images = _record_grids(next(images_by_case) if entry.case.image_ids else (), grids)
            labeled_study = loaded_by_id.pop(entry.case.id, None) or entry.case.load()
            inputs = CaseInputs(entry, images, self._case_encoder.encoder, labeled_study, len(entries) - done_count)
            parts = [rows for fitter in self._fitters for rows in fitter.extract_rows(self._frozen, inputs)]
            parts += [self._build_manifest_rows(entry, grids), *self._measure_lesion_sizes(inputs)]
            del inputs, labeled_study  # releases the study before the next case is loaded
            yield merge_tables(parts, self._capacity)

    def _build_manifest_rows(self, entry: ManifestEntry, grids: set[Grid]) -> FeatureTables:
        case, id_columns = entry.case, _build_id_columns([entry])
        return {
            "ledger": id_columns | {"labels": np.array([case.labels_hash])},
            "images": {"case": np.full(len(case.image_ids), case.id), "image": np.array(case.image_ids, np.int64)},
            "sources": {"case": np.array([case.id]), "hint": np.array([case.source_hint])},
            "grids": {"case": np.full(len(grids), case.id), "grid": np.array(sorted(grids), np.int64).reshape(-1, 2)},
            TRACES_TABLE: id_columns if self._fitters.image.averages_every_case else _build_id_columns([]),
        }

    def _measure_lesion_sizes(self, inputs: CaseInputs) -> Iterator[FeatureTables]:
        """Yield each finding's smallest and largest diameter, in millimetres and as a fraction of the image width."""
        case = inputs.entry.case
        if not case.findings:
            return
        study, labels = inputs.labeled_study
        image_width = study.extent_mm[2] if study.extent_mm else study.size[0]
        for name, mask in labels.lesions.items():
            components = find_lesion_components(mask, study)
            lesions = [component for component in components if len(component.pixels) > MAX_NOISE_PIXEL_COUNT]
            diameters = [lesion.diameter for lesion in lesions or components]
            diameter_range = np.array([[min(diameters), max(diameters)]])
            unknown_range = diameter_range * np.nan
            sizes = {
                "case": np.array([case.id]),
                "mm": diameter_range if study.spacing_mm else unknown_range,
                "share": diameter_range / image_width if case.image_ids else unknown_range,
            }
            yield index_group_names({"sizes": sizes}, self._frozen.findings.index(name))


def _record_grids(images: Iterable[EncodedImage], grids: set[Grid]) -> Iterator[EncodedImage]:
    """Yield `images`, and add the grid of each to `grids`."""
    for image in images:
        grids.add(image.grid)
        yield image


def _build_id_columns(entries: Sequence[ManifestEntry]) -> Arrays:
    return {
        "case": np.array([entry.case.id for entry in entries], np.int64),
        "patient": np.array([entry.patient for entry in entries], np.int64),
    }
