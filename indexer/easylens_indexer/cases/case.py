"""`Case`, and the content hashes that identify it. Banks store these hashes, so their inputs must not change."""

import hashlib
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np
from PIL import Image

from easylens.bank.schema import Recipe
from easylens.errors import InputError
from easylens.imaging import Study, read_study
from easylens_indexer.cases.labels import Labels, merge_annotations, read_annotation
from easylens_indexer.cases.rows import Row
from easylens_indexer.cases.slices import compute_ignore_mask, sample_evenly

HINT_BYTE_COUNT = 4096


@dataclass(frozen=True, eq=False)
class LabeledImage:
    """One windowed image or slice, with its masks."""

    id: int  # `hash_image` of the image
    image: Image.Image
    masks: dict[str, np.ndarray]  # finding name -> non-empty [rows, columns] of bool
    ignore: np.ndarray | None  # [rows, columns] of bool: neither lesion nor normal
    slice: int | None  # None for a 2-D image
    pixel_mm: float | None


@dataclass(frozen=True)
class Case:
    """A validated scan and its annotations. It retains no pixels: `load` and `slices` read the files again."""

    id: int  # a hash of the windowed pixels
    labels_hash: int
    patient: str | None = field(repr=False)
    study_uid_hash: int | None  # None without a DICOM StudyInstanceUID
    findings: tuple[str, ...]  # the finding names that have a lesion in this case
    read_for: tuple[str, ...]  # the finding names that the unannotated area is negative for
    report: str | None = field(repr=False)
    source: Path = field(compare=False)
    source_hint: int = field(compare=False)  # from `compute_source_hint`
    image_ids: tuple[int, ...]  # one per item of `slices()`
    lesion_image_count: int
    complete: bool  # if False, pixels that are neither lesion nor rejected are unlabeled
    extent_mm: tuple[float, float, float] | None = field(compare=False)  # `Study.extent_mm`
    _rows: tuple[Row, ...] = field(repr=False, compare=False)
    window: str | None = field(repr=False, compare=False)  # None if the source was already 8-bit
    _requested_window: str | None = field(repr=False, compare=False)
    _slice_indices: tuple[int, ...] = field(repr=False, compare=False)  # parallel to `image_ids`
    _lesion_slices: frozenset[int] = field(repr=False, compare=False)
    _required_slices: frozenset[int] = field(repr=False, compare=False)  # from `select_required_slices`

    def is_read_for(self, finding: str) -> bool:
        """Return whether the labels cover the finding. A cases file that names no finding covers all of them."""
        return finding in self.read_for or not self.read_for

    def drop_slices(self) -> Case:
        """Return a copy with no selected slices, for a bank that uses only the volume."""
        return self._keep_slices(())

    def drop_lesion_free_slices(self) -> Case:
        """Return a copy with only the selected slices that contain a lesion or a rejected region."""
        return self._keep_slices(self._lesion_slices | self._required_slices)

    def limit_slices(self, count: int) -> Case:
        """Return a copy with about `count` selected slices, half of them with a lesion if it has that many.

        Each finding's largest section and the slices with a rejected region are always kept.
        """
        optional = [index for index in self._slice_indices if index not in self._required_slices]
        lesion_slices = [index for index in optional if index in self._lesion_slices]
        other_slices = [index for index in optional if index not in self._lesion_slices]
        lesion_count = max(count // 2, count - len(other_slices)) - len(self._required_slices & self._lesion_slices)
        kept = self._required_slices.union(sample_evenly(lesion_slices, lesion_count))
        return self._keep_slices(kept.union(sample_evenly(other_slices, count - len(kept & self._lesion_slices))))

    def _keep_slices(self, kept_indices: Collection[int]) -> Case:
        pairs = zip(self._slice_indices, self.image_ids, strict=True)
        image_ids = {index: image_id for index, image_id in pairs if index in kept_indices}
        return replace(
            self,
            image_ids=tuple(image_ids.values()),
            lesion_image_count=len(self._lesion_slices.intersection(image_ids)),
            _slice_indices=tuple(image_ids),
        )

    def load(self) -> tuple[Study, Labels]:
        """Read the whole study and its labels from their files."""
        annotations = []
        for rows in group_rows_by_image(self._rows):
            study = read_study(rows[0].image, self._requested_window, series=rows[0].series, quiet=True)
            annotations += [read_annotation(row, study) for row in rows]
        return study, merge_annotations(annotations)

    def slices(self, loaded: tuple[Study, Labels] | None = None) -> Iterator[LabeledImage]:
        """Yield the image, or the selected slices of a volume in ascending order. `loaded` is from `load`.

        Raises:
            InputError: If the scan or its labels have changed since validation.
        """
        study, labels = loaded or self.load()
        is_unchanged = hash_labels(labels) == self.labels_hash and len(study) > max(self._slice_indices, default=0)
        for index, image_id in zip(self._slice_indices, self.image_ids, strict=True):
            image = study.image(index) if is_unchanged else None
            if image is None or hash_image(image) != image_id:
                raise InputError(f"{self.source} or its mask changed while it was in use. Run the command again.")
            yield LabeledImage(
                id=image_id,
                image=image,
                masks={finding: mask[index] for finding, mask in labels.lesions.items() if index in mask},
                ignore=compute_ignore_mask(labels, index, (image.height, image.width)),
                slice=index if study.is_volume else None,
                pixel_mm=study.pixel_mm,
            )


def group_rows_by_image(rows: Iterable[Row]) -> list[list[Row]]:
    """Group `rows` by image path and series, in order of first occurrence."""
    groups: dict[tuple[Path, str | None], list[Row]] = {}
    for row in rows:
        groups.setdefault((row.image, row.series), []).append(row)
    return list(groups.values())


def check_windows(recipe: Recipe, cases: Iterable[Case]) -> None:
    """Raise an error if any case was read with another window than the bank's."""
    for window in {case.window for case in cases}:
        recipe.resolve_window(window)


def _hash_parts(*parts: bytes) -> int:
    """Return the first 63 bits of the SHA-256 of the length-prefixed `parts`."""
    digest = hashlib.sha256()
    for part in parts:
        digest.update(len(part).to_bytes(8))
        digest.update(part)
    return int.from_bytes(digest.digest()[:8]) >> 1


def compute_source_hint(path: Path) -> int:
    """Return a hash of a few kilobytes of a scan's files, by which its case is found without decoding any.

    It doesn't depend on the file's name, which may identify the patient.
    """
    try:
        files = sorted(file for file in path.rglob("*") if file.is_file()) if path.is_dir() else [path]
        size = (middle_file := files[len(files) // 2]).stat().st_size
        with middle_file.open("rb") as stream:
            stream.seek(max(size - HINT_BYTE_COUNT, 0) // 2)
            return _hash_parts(size.to_bytes(8), stream.read(HINT_BYTE_COUNT))
    except OSError, IndexError:
        return 0


def hash_image(image: Image.Image) -> int:
    """Return a hash of the image's width and pixels."""
    return _hash_parts(image.width.to_bytes(4), image.tobytes())


def hash_study(study: Study) -> tuple[int, list[int]]:
    """Return the case id of `study`, and the image id of each slice. For a single image, the two are equal.

    The case id is that of `Study.native_study`, so it is the same with the window "auto" and with none.
    """
    image_ids = [hash_image(study.image(index)) for index in range(len(study))]
    if (native_study := study.native_study) is not study:
        return hash_study(native_study)[0], image_ids
    if not study.is_volume:
        return image_ids[0], image_ids
    return _hash_parts(*(image_id.to_bytes(8) for image_id in image_ids)), image_ids


def hash_study_uid(study: Study) -> int | None:
    """Return a hash of the DICOM StudyInstanceUID, or None if there is none."""
    uid = None if study.header is None else study.header.get("StudyInstanceUID")
    return _hash_parts(str(uid).encode()) if uid else None


def hash_labels(labels: Labels) -> int:
    """Return a hash of all masks, and of `labels.complete`."""
    parts = [] if labels.complete else [b"<partial>"]
    for name, mask in [*sorted(labels.lesions.items()), ("<ignore>", labels.ignore), ("<rejected>", labels.rejected)]:
        for index in sorted(mask):
            parts += [name.encode(), index.to_bytes(4), np.packbits(mask[index]).tobytes()]
    return _hash_parts(*parts)
