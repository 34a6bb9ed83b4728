"""Fitting and extending a bank's `FrozenFit`."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

from easylens.backbones.fingerprint import compute_fingerprint
from easylens.bank.schema import Recipe
from easylens.errors import InputError
from easylens.numerics.tensors import get_dtype_name
from easylens.progress import Progress
from easylens_indexer.cases.case_manifest import ManifestEntry
from easylens_indexer.detection.base import FrozenFit, Layers, Sample
from easylens_indexer.detection.fitters import create_fitters
from easylens_indexer.features.encoding import CaseEncoder, EncodedImage
from easylens_indexer.features.sample import draw_sample
from easylens_indexer.options import MAX_FINDINGS, IndexOptions


def list_new_findings(entries: Sequence[ManifestEntry], existing_names: Sequence[str] = ()) -> list[str]:
    """Return the sorted finding names that `entries` add to `existing_names`.

    Raises:
        InputError: If the bank would have too many findings, or an unnamed finding beside a named one.
    """
    new_names = sorted({name for entry in entries for name in entry.case.findings} - set(existing_names))
    total_count = len(existing_names) + len(new_names)
    if total_count > MAX_FINDINGS:
        raise InputError(f"A bank holds up to {MAX_FINDINGS} findings, and this one would have {total_count}.")
    if "" in new_names and total_count > 1:
        unnamed_source = next(entry.case.source for entry in entries if "" in entry.case.findings)
        other_names = ", ".join(repr(name) for name in (*existing_names, *new_names) if name)
        raise InputError(
            f"The mask of {unnamed_source} names no finding, and the bank has {other_names}. Name it with --finding."
        )
    return new_names


def resolve_layer_choices(entries: Sequence[ManifestEntry], options: IndexOptions, depth: int) -> list[Layers]:
    """Return the sets of scoring layers to try, the default first. Raise InputError if a layer exceeds `depth`."""
    deepest_layer = max((options.rewrite_layer, *(options.score_layers or ())))
    if deepest_layer >= depth:
        raise InputError(
            f"The model's vision blocks are numbered from 0 to {depth - 1}, but rewrite_layer or score_layers has "
            f"{deepest_layer}."
        )
    lesion_image_count = sum(entry.case.lesion_image_count for entry in entries)
    return create_fitters(options).image.list_layer_choices(depth, lesion_image_count)


def build_frozen_fit(
    entries: Sequence[ManifestEntry],
    case_encoder: CaseEncoder,
    model_name: str,
    window: str | None,
    options: IndexOptions,
    progress: Progress,
) -> FrozenFit:
    """Fit the recipe and every frozen group on `entries`, which come from `select_crop_slices`."""
    encoder, fitters = case_encoder.encoder, create_fitters(options)
    backbone = encoder.backbone
    findings = {name: index for index, name in enumerate(list_new_findings(entries))}
    layer_choices = resolve_layer_choices(entries, options, backbone.depth())
    sample_layers = {options.rewrite_layer}.union(*layer_choices)
    entries_with_images = [entry for entry in entries if entry.case.image_ids]
    images = draw_sample(entries_with_images, case_encoder, sample_layers, fitters.image.sample_size, progress)
    ((grid, _),) = Counter(image.grid for image in images).most_common(1)
    sample = Sample(images, grid, findings, entries)
    score_layers, groups = fitters.image.fit_frozen_arrays(sample, layer_choices, progress)
    recipe = Recipe(
        method=options.method,
        model=model_name,
        family=backbone.model_types[0],
        fingerprint=compute_fingerprint(encoder.model, backbone, max(options.rewrite_layer, *score_layers)),
        preprocessing=backbone.preprocessing(),
        window=window,
        grid=grid,
        width=images[0].tokens[options.rewrite_layer].shape[1],
        rewrite_layer=options.rewrite_layer,
        score_layers=score_layers,
        indexing_options=options.model_dump(mode="json"),
        dtype=get_dtype_name(backbone.placement(encoder.model)[1]),
        field_mm=case_encoder.field_mm,
    )
    frozen = FrozenFit(recipe, tuple(findings), groups, _list_distinct_entries(images))
    return fitters.volume.extend_frozen_fit(frozen, entries, encoder, progress)


def extend_frozen_fit(
    frozen: FrozenFit, entries: Sequence[ManifestEntry], case_encoder: CaseEncoder, progress: Progress
) -> FrozenFit:
    """Add the findings that `entries` are the first to show, or to show in 3-D, fitted on `entries` alone."""
    recipe, fitters = frozen.recipe, create_fitters(frozen.options)
    new_names = list_new_findings(entries, frozen.findings)
    new_findings = {name: index for index, name in enumerate(new_names, len(frozen.findings))}
    frozen = replace(frozen, findings=(*frozen.findings, *new_names))
    if new_findings and fitters.image.fits_each_finding:
        annotated = [entry for entry in entries if new_findings.keys() & entry.case.read_for and entry.case.image_ids]
        images = draw_sample(annotated, case_encoder, recipe.layers, fitters.image.sample_size, progress)
        sample = Sample(images, recipe.grid, new_findings, entries)
        _, groups = fitters.image.fit_frozen_arrays(sample, [recipe.score_layers], progress)
        frozen = replace(frozen, groups=frozen.groups | groups, sampled_entries=_list_distinct_entries(images))
    return fitters.volume.extend_frozen_fit(frozen, entries, case_encoder.encoder, progress)


def _list_distinct_entries(images: Sequence[EncodedImage]) -> tuple[ManifestEntry, ...]:
    return tuple({image.entry.case.id: image.entry for image in images}.values())
