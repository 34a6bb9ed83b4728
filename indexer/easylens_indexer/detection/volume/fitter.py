"""The `Fitter` of the 3-D detector."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from easylens.backbones.encoder import Encoder
from easylens.numerics.stored_arrays import format_group_name
from easylens.progress import Progress
from easylens_indexer.cases.case_manifest import ManifestEntry
from easylens_indexer.detection.base import CaseInputs, DerivedArrays, FrozenFit
from easylens_indexer.detection.volume.derivation import derive_volume_models
from easylens_indexer.detection.volume.extraction import VolumeRowExtractor
from easylens_indexer.detection.volume.spec_fitting import fit_volume_spec
from easylens_indexer.features.crops import is_volume
from easylens_indexer.features.feature_tables import FeatureTables

MAX_ENCODER_BLOCK = 1  # the views of candidates are encoded up to this block


class VolumeFitter:
    """Fits a 3-D detector for each finding that has enough lesions in volumes. The paper's method gets none."""

    def extend_frozen_fit(
        self, frozen: FrozenFit, entries: Sequence[ManifestEntry], encoder: Encoder, progress: Progress
    ) -> FrozenFit:
        """Add a spec for each finding whose first volumes are among `entries`, and an extractor for their rows."""
        groups, extractors, seed = dict(frozen.groups), [], frozen.options.seed
        for index, name in enumerate(frozen.findings if frozen.recipe.is_thresholded else ()):
            if not (volumes := [entry for entry in entries if is_volume(entry.case) and entry.case.is_read_for(name)]):
                continue
            spec_name = format_group_name("volume_spec", index)
            if spec_name not in groups and format_group_name("embedding", index) not in groups:
                block = min(frozen.recipe.rewrite_layer, MAX_ENCODER_BLOCK)
                groups[spec_name] = fit_volume_spec([entry.case for entry in volumes], frozen.recipe.width, block, seed)
            extractor = VolumeRowExtractor(
                name, index, {**frozen.base_groups, **groups}, volumes, encoder, seed, progress
            )
            extractors.append(extractor.extract_rows)
        return replace(frozen, groups=groups, volume_extractors=tuple(extractors))

    def extract_rows(self, frozen: FrozenFit, case: CaseInputs) -> Iterator[FeatureTables]:
        return (extract_rows(case) for extract_rows in frozen.volume_extractors)

    def fit_derived_arrays(self, frozen: FrozenFit, tables: FeatureTables) -> DerivedArrays:
        return derive_volume_models(tables, frozen.groups, frozen.findings, frozen.options.seed)
