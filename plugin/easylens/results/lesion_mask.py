"""A lesion's 3-D mask, cropped to its bounding box."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Annotated, Any

import numpy as np
from pydantic import PlainSerializer, PlainValidator, TypeAdapter
from scipy import ndimage

from easylens.results.packed_arrays import PackedArray

type Planes = Mapping[int, np.ndarray]  # slice index -> [rows, columns] of bool


@dataclass(frozen=True, eq=False)
class LesionMask(Mapping[int, np.ndarray]):
    """A mapping from the index of each slice that the lesion lies on to its whole plane, which is built on access."""

    voxels: np.ndarray  # [slices, rows, columns] of bool: the bounding box
    origin: tuple[int, int, int]  # the study's (slice, row, column) of `voxels[0, 0, 0]`
    plane_shape: tuple[int, int]  # the study's rows and columns

    @classmethod
    def from_block(cls, block: np.ndarray, origin: np.ndarray, plane_shape: tuple[int, int]) -> LesionMask:
        """Crop a [slices, rows, columns] block of bool, whose first voxel has the study's index `origin`."""
        (crop,) = ndimage.find_objects(block.astype(np.uint8)) or [(slice(0, 0),) * 3]
        slice_index, row, column = (int(start) + axis.start for start, axis in zip(origin, crop, strict=True))
        return cls(block[crop].copy(), (slice_index, row, column), plane_shape)

    @classmethod
    def from_planes(cls, planes: Planes) -> LesionMask:
        """Crop whole planes. A `LesionMask` is returned as it is."""
        if isinstance(planes, LesionMask):
            return planes
        if not any(plane.any() for plane in planes.values()):
            return cls(np.zeros((0, 0, 0), bool), (0, 0, 0), (0, 0))
        footprint = np.logical_or.reduce(list(planes.values()))
        ((rows, columns),) = ndimage.find_objects(footprint.astype(np.uint8))
        first_slice = min(planes)
        block = np.zeros((max(planes) - first_slice + 1, *footprint[rows, columns].shape), bool)
        for slice_index, plane in planes.items():
            block[slice_index - first_slice] = plane[rows, columns]
        return cls.from_block(block, np.array([first_slice, rows.start, columns.start]), footprint.shape)

    @property
    def crop(self) -> tuple[slice, ...]:
        """The index of `voxels` into the study's [slices, rows, columns]."""
        return tuple(slice(start, start + length) for start, length in zip(self.origin, self.voxels.shape, strict=True))

    @cached_property
    def slice_indices(self) -> tuple[int, ...]:
        return tuple((np.flatnonzero(self.voxels.any(axis=(1, 2))) + self.origin[0]).tolist())

    @property
    def centroid(self) -> np.ndarray:
        """The study's fractional (slice, row, column)."""
        return np.asarray(np.argwhere(self.voxels).mean(axis=0) + self.origin)

    def get_block(self, crop: tuple[slice, ...]) -> np.ndarray:
        """Return the mask within `crop`, an index with explicit bounds into the study's [slices, rows, columns]."""
        block = np.zeros([axis.stop - axis.start for axis in crop], bool)
        sources, targets = [], []
        for own, other in zip(self.crop, crop, strict=True):
            start = max(own.start, other.start)
            stop = max(min(own.stop, other.stop), start)
            sources.append(slice(start - own.start, stop - own.start))
            targets.append(slice(start - other.start, stop - other.start))
        block[*targets] = self.voxels[*sources]
        return block

    def count_overlap(self, other: LesionMask) -> int:
        """Return the number of voxels that are in both masks."""
        return int(np.count_nonzero(self.voxels & other.get_block(self.crop)))

    def compute_dice(self, other: LesionMask) -> float:
        """Return the Dice coefficient, which is 0 for masks that don't overlap."""
        overlap = self.count_overlap(other)
        return 2 * overlap / int(self.voxels.sum() + other.voxels.sum()) if overlap else 0.0

    def get_pixel_indices(self, slice_index: int) -> np.ndarray:
        """Return the [n, 2] (row, column) of the lesion's pixels on one of its slices."""
        return np.argwhere(self.voxels[slice_index - self.origin[0]]) + self.origin[1:]

    def __getitem__(self, slice_index: int) -> np.ndarray:
        if slice_index not in self:
            raise KeyError(slice_index)
        plane = np.zeros(self.plane_shape, bool)
        plane[self.crop[1:]] = self.voxels[slice_index - self.origin[0]]
        return plane

    def __contains__(self, slice_index: object) -> bool:
        return slice_index in self.slice_indices

    def __iter__(self) -> Iterator[int]:
        return iter(self.slice_indices)

    def __len__(self) -> int:
        return len(self.slice_indices)


_FIELDS_ADAPTER = TypeAdapter(tuple[PackedArray, tuple[int, int, int], tuple[int, int]])


def _encode_mask(planes: Planes) -> Any:
    mask = LesionMask.from_planes(planes)
    return _FIELDS_ADAPTER.dump_python((mask.voxels, mask.origin, mask.plane_shape))


def _decode_mask(record: Any) -> LesionMask:
    return LesionMask(*_FIELDS_ADAPTER.validate_python(record))


SerializableMask = Annotated[Mapping[int, np.ndarray], PlainValidator(_decode_mask), PlainSerializer(_encode_mask)]
