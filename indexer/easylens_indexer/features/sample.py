"""The bounded, seeded sample of images that a bank's frozen arrays are fitted on."""

import warnings
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from itertools import islice
from math import prod
from pathlib import Path
from typing import cast

import numpy as np

from easylens.progress import Progress
from easylens_indexer.cases.case_manifest import ManifestEntry
from easylens_indexer.features.encoding import CaseEncoder, CaseImage, EncodedImage, StoredTokens, iterate_case_images
from easylens_indexer.features.token_subsampling import subsample_tokens

MAX_BYTES = 6 * 2**30  # of tokens on disk
MIN_PATCH_COUNT = 256  # that an image is subsampled to
IMAGES_PER_CASE = 4
LESION_FREE_INTERVAL = 4  # one lesion-free case is drawn for this many cases of each finding


def draw_sample(
    entries: Sequence[ManifestEntry],
    case_encoder: CaseEncoder,
    layers: Collection[int],
    requested_size: int,
    progress: Progress,
) -> list[EncodedImage]:
    """Encode about `requested_size` images, stratified by finding. Tokens are subsampled to fit in MAX_BYTES."""
    missing_findings = {name for entry in entries for name in entry.case.findings}
    sample_size = sum(min(len(entry.case.image_ids), IMAGES_PER_CASE) for entry in entries)
    if sample_size >= requested_size:
        sample_size = max(requested_size, IMAGES_PER_CASE * len(missing_findings))
    drawn_ids: list[int] = []  # runs ahead of the encoding

    def iterate_images() -> Iterator[CaseImage]:
        for entry in _interleave_by_finding(entries, case_encoder.seed):
            for case_image in _select_case_images(entry, case_encoder.seed):
                drawn_ids.append(case_image.labeled.id)
                yield case_image

    images: list[EncodedImage] = []
    used_bytes = 0
    for image in case_encoder.encode_images(islice(iterate_images(), sample_size), layers, cache_tokens=True):
        budget_bytes = (MAX_BYTES - used_bytes) // (sample_size - len(images))
        stored_image, stored_bytes = _limit_image_bytes(image, budget_bytes, images)
        is_file_shared = drawn_ids.count(drawn_ids[len(images)]) > 1  # by equal images, such as blank ones
        if stored_image is not image and not is_file_shared:
            _get_token_path(image).unlink()
        images.append(stored_image)
        progress("Encoding the sample", len(images), sample_size)
        missing_findings -= image.lesions.keys()
        used_bytes += stored_bytes
        if used_bytes > MAX_BYTES and not missing_findings and len(images) < sample_size:
            warnings.warn(
                f"The bank is fitted on a sample of {len(images):,} images, not {sample_size:,}, as no more of their "
                f"tokens fit in {MAX_BYTES / 2**30:g} GiB. Every case is still indexed.",
                stacklevel=1,
            )
            break
    return images


def _limit_image_bytes(
    image: EncodedImage, budget_bytes: int, previous_images: Sequence[EncodedImage]
) -> tuple[EncodedImage, int]:
    """Return the image, subsampled if it exceeds `budget_bytes`, and its size. The first image stays whole."""
    path, patch_count = _get_token_path(image), prod(image.grid)
    full_bytes = path.stat().st_size
    retained_count = max(patch_count * budget_bytes // full_bytes, MIN_PATCH_COUNT)
    if retained_count >= patch_count or not previous_images:
        return image, full_bytes
    subsampled_path = path.with_name(f"subsampled-{len(previous_images)}.safetensors")
    subsampled = subsample_tokens(image, retained_count, len(previous_images), previous_images[0], subsampled_path)
    return subsampled, subsampled_path.stat().st_size


def _get_token_path(image: EncodedImage) -> Path:
    return cast(StoredTokens, image.tokens).path


def _interleave_by_finding(entries: Sequence[ManifestEntry], seed: int) -> list[ManifestEntry]:
    """Return `entries` shuffled, and then ordered round-robin by finding, so that a rare finding comes early."""
    round_numbers: Counter[str | None] = Counter()
    sort_keys: list[tuple[int, int, int]] = []
    for position, index in enumerate(np.random.default_rng(seed).permutation(len(entries)).tolist()):
        stratum = min(entries[index].case.findings, key=round_numbers.__getitem__, default=None)
        round_numbers[stratum] += 1 if stratum is not None else LESION_FREE_INTERVAL
        sort_keys.append((round_numbers[stratum], position, index))
    return [entries[index] for *_, index in sorted(sort_keys)]


def _select_case_images(entry: ManifestEntry, seed: int) -> Iterator[CaseImage]:
    """Return one image of each of the case's findings, then others at random, mostly with lesions."""
    images = list(iterate_case_images(entry))
    images = [images[index] for index in np.random.default_rng([seed, entry.case.id]).permutation(len(images))]
    finding_images = [next(image for image in images if name in image.labeled.masks) for name in entry.case.findings]
    lesion_images = [image for image in images if image.labeled.masks][: IMAGES_PER_CASE - 1]
    distinct_images = {image.ordinal: image for image in (*finding_images, *lesion_images, *images)}
    return islice(distinct_images.values(), max(IMAGES_PER_CASE, len(finding_images)))
