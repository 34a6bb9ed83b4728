"""Merging of a case's annotations into lesion, ignore and rejected masks."""

from collections import defaultdict
from dataclasses import dataclass, field

import numpy as np

from easylens.errors import InputError
from easylens.imaging import Study
from easylens.imaging.alignment import Mask, subtract_mask, unite_masks
from easylens.imaging.masks import read_mask
from easylens_indexer.cases.rows import Row


@dataclass(frozen=True)
class Annotation:
    """The masks of one row, aligned with its study."""

    row: Row
    region: Mask  # the row's mask, point or box, which `row.role` applies to
    ignore: Mask

    @property
    def lesion(self) -> Mask:
        return self.region if self.row.role == "lesion" else {}

    @property
    def is_negative_reading(self) -> bool:
        """Whether the row reports no lesion. A partial reading, or a row with only an ignore mask, doesn't."""
        if self.lesion or self.row.role != "lesion" or self.row.read_extent == "partial":
            return False
        return bool(self.row.mask or self.row.reader or not self.row.ignore)


@dataclass(frozen=True)
class Labels:
    """The merged ground truth of a case."""

    lesions: dict[str, Mask]  # finding name -> non-empty mask
    ignore: Mask
    rejected: Mask = field(default_factory=dict)  # regions that a reader judged to be false positives
    complete: bool = True  # if False, pixels that are neither lesion nor rejected are unlabeled


def read_annotation(row: Row, study: Study) -> Annotation:
    """Read the mask files of `row`, or rasterize its point or box."""
    if row.mask:
        region = read_mask(row.mask, study, row.labels, row.channel, row.by_voxel)
    else:
        region = row.shape.draw(study) if row.shape else {}
    if row.has_explicit_finding and not region:
        problem = "is all zero" if row.labels in ((), ("all",)) else f"has no {' or '.join(row.labels)}"
        raise InputError(
            f"The mask {row.mask} {problem}, but the row names the finding {row.finding!r}. "
            "For a lesion-free image, leave the finding blank."
        )
    ignore = read_mask(row.ignore, study, ("all",), by_voxel=row.by_voxel) if row.ignore else {}
    return Annotation(row, region, ignore)


def merge_annotations(annotations: list[Annotation]) -> Labels:
    """Merge the annotations of one case.

    For each finding, the masks are combined by vote, and points and boxes are added to the result. A negative reading
    votes against every finding. Regions that lose the vote are ignored.
    """
    explicit_ignore = unite_masks(*(annotation.ignore for annotation in annotations))
    negatives = [annotation for annotation in annotations if annotation.is_negative_reading]
    positives_by_finding: dict[str, list[Annotation]] = defaultdict(list)
    for annotation in annotations:
        if annotation.lesion:
            positives_by_finding[annotation.row.finding].append(annotation)

    lesions = {}
    for finding, positives in positives_by_finding.items():
        from_masks = [annotation for annotation in positives if annotation.row.mask]
        consensus = _compute_consensus(finding, from_masks + negatives) if from_masks else {}
        shapes = [annotation.lesion for annotation in positives if annotation.row.shape]
        if lesion := subtract_mask(unite_masks(consensus, *shapes), explicit_ignore):
            lesions[finding] = lesion

    all_lesions = unite_masks(*lesions.values())
    suspicious = unite_masks(*(annotation.region for annotation in annotations if annotation.row.role != "rejected"))
    ignore = unite_masks(explicit_ignore, subtract_mask(suspicious, all_lesions))
    rejected = unite_masks(*(annotation.region for annotation in annotations if annotation.row.role == "rejected"))
    rejected = subtract_mask(rejected, unite_masks(ignore, all_lesions))
    read_extents = {annotation.row.read_extent for annotation in annotations}
    return Labels(lesions, ignore, rejected, complete="full" in read_extents or "partial" not in read_extents)


def _compute_consensus(finding: str, annotations: list[Annotation]) -> Mask:
    """Return the pixels that a majority of the readers marked, or as many as the `votes` column requires."""
    reader_masks: dict[object, Mask] = defaultdict(dict)
    for annotation in annotations:
        row = annotation.row
        reader = row.reader or (row.mask, row.labels, row.channel)
        reader_masks[reader] = unite_masks(reader_masks[reader], annotation.lesion)

    subject = repr(finding) if finding else "the lesion"
    explicit_votes = {annotation.row.votes for annotation in annotations if annotation.lesion and annotation.row.votes}
    if len(explicit_votes) > 1:
        raise InputError(f"The rows for {subject} have different values of votes: {sorted(explicit_votes)}.")
    min_votes = max(explicit_votes, default=len(reader_masks) // 2 + 1)

    consensus: Mask = {}
    for index in sorted(set().union(*reader_masks.values())):
        planes = [mask[index] for mask in reader_masks.values() if index in mask]
        vote_counts = np.stack(planes).sum(axis=0, dtype=np.uint16)
        if vote_counts.max() >= min_votes:
            consensus[index] = np.asarray(vote_counts >= min_votes)
    if not consensus and not explicit_votes and not all(annotation.row.reader for annotation in annotations):
        raise InputError(
            f"{len(reader_masks)} rows have the same pixels as {annotations[0].row.image}, and no majority agrees on "
            f"any part of {subject}. If their masks are separate lesions, give them the same reader, or set votes to 1."
        )
    return consensus
