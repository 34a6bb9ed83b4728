"""`Study`: one image or volume, with its geometry and window."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from copy import copy
from datetime import date
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from PIL import Image

from easylens.errors import InputError
from easylens.imaging.geometry import AxisTransform, Geometry
from easylens.imaging.intensity_scale import estimate_display_range
from easylens.imaging.stamps import stamped
from easylens.imaging.windows import AUTO_WINDOW, apply_window, build_sample_index, get_window_ranges

if TYPE_CHECKING:
    from nibabel import Nifti1Header
    from pydicom import Dataset

type Point = tuple[float, float, float]  # LPS millimetres

_MIN_GAP_RATIO = 1.6  # of a slice distance to the typical one
_MAX_PIXEL_ASPECT_RATIO = 1.1  # for pixels that count as square


class InstanceRef(NamedTuple):
    """The DICOM frame that a slice was read from."""

    sop_class: str
    uid: str
    series: str
    frame: int  # zero-based
    number: int | None  # InstanceNumber, which viewers display


class Study:
    """Slices in radiological orientation, from inferior to superior. Rescale and window are applied on access."""

    def __init__(
        self,
        path: Path,
        stored: np.ndarray,
        window: str | None = None,
        geometry: Geometry | None = None,
        *,
        slope: np.ndarray | float = 1.0,
        intercept: np.ndarray | float = 0.0,
        inverted: bool = False,
        spacing_mm: tuple[float, float] | None = None,
        patient: str | None = None,
        frame_of_reference: str = "",
        instances: Sequence[InstanceRef] = (),
        header: Dataset | None = None,
        exif_orientation: int = 1,
        nifti_header: Nifti1Header | None = None,
        has_orientation: bool = True,
        read_native: Callable[[], Study | None] | None = None,
    ) -> None:
        """Wrap `stored` without copying it.

        Args:
            path: The source, for messages.
            stored: [slices, rows, columns], or [slices, rows, columns, 3] of 8-bit color.
            window: A normalized window, or None if `stored` already contains display pixels.
            geometry: The grid of `stored`, if it has patient coordinates.
            slope: The rescale slope: a scalar, or one per stored slice.
            intercept: The rescale intercept, likewise.
            inverted: Whether the minimum value is displayed as white.
            spacing_mm: The row and column spacing. `geometry` overrides it.
            patient: The patient id in the DICOM header.
            frame_of_reference: The DICOM FrameOfReferenceUID.
            instances: One per stored slice of a DICOM study.
            header: The first DICOM instance, without pixel data.
            exif_orientation: The orientation that has already been applied to `stored`.
            nifti_header: The header of a NIfTI source, whose transforms exported masks repeat.
            has_orientation: False if the axes of `geometry` are assumed, so that left and right are unknown.
            read_native: Returns `native_study`.
        """
        self.path = path
        self.window = window
        self.patient = patient
        self.frame_of_reference = frame_of_reference
        self.stored_instances = tuple(instances)
        self.header = header
        self.nifti_header = nifti_header
        self.exif_orientation = exif_orientation
        self.has_orientation = has_orientation
        self._is_inverted = inverted
        self._read_native = read_native

        self.stored_geometry = geometry
        self.geometry = geometry
        self.axis_transform = AxisTransform()
        self.spacing_mm = spacing_mm
        if geometry is not None:
            self.geometry, self.axis_transform = geometry.reorient()
            row_spacing, column_spacing = np.linalg.norm(self.geometry.steps[1:], axis=1).tolist()
            self.spacing_mm = row_spacing, column_spacing
        self.pixel_mm = sum(self.spacing_mm) / 2 if self.spacing_mm else None

        self._voxels = self.axis_transform.apply(stored)
        self._slopes = self.axis_transform.apply(_broadcast_per_slice(slope, stored.shape[:3]))
        self._intercepts = self.axis_transform.apply(_broadcast_per_slice(intercept, stored.shape[:3]))

    def __len__(self) -> int:
        return len(self._voxels)

    def __repr__(self) -> str:
        return f"Study({self.size[0]}x{self.size[1]}x{len(self)})"

    @property
    def is_volume(self) -> bool:
        return len(self) > 1

    @property
    def size(self) -> tuple[int, int]:
        """The width and height of a slice, in pixels."""
        return self._voxels.shape[2], self._voxels.shape[1]

    @property
    def stored_plane_shape(self) -> tuple[int, int]:
        """The row and column counts of a slice in the file, which 2-D masks and pixel coordinates refer to."""
        transform = self.axis_transform
        voxels = self._voxels if transform.changes_slice_axis else transform.apply_inverse(self._voxels)
        return voxels.shape[1], voxels.shape[2]

    @property
    def extent_mm(self) -> tuple[float, float, float] | None:
        """The size along slices, rows and columns. The first is 0 for a single image or a stack without geometry."""
        if self.spacing_mm is None:
            return None
        depth_mm = float(np.ptp(self.geometry.depths)) + (self.slice_spacing_mm or 0.0) if self.geometry else 0.0
        width, height = self.size
        return depth_mm, height * self.spacing_mm[0], width * self.spacing_mm[1]

    @property
    def gaps(self) -> list[tuple[int, float]]:
        """The (slice index, distance to the next slice in millimetres) wherever that distance is unusually large."""
        if self.geometry is None:
            return []
        min_gap_mm = _MIN_GAP_RATIO * self.geometry.spacing
        distances = np.diff(self.geometry.depths).tolist()
        return [(index, distance) for index, distance in enumerate(distances) if distance > min_gap_mm]

    @property
    def notes(self) -> list[str]:
        """Warnings about the scan that affect how its results should be interpreted."""
        notes = []
        if gaps := self.gaps:
            index, largest_gap_mm = max(gaps, key=lambda gap: gap[1])
            other_gaps = f", and {len(gaps) - 1} more" if len(gaps) > 1 else ""
            notes.append(
                f"Slices may be missing: most are {self.slice_spacing_mm:.3g} mm apart, but there is a gap of "
                f"{largest_gap_mm:.3g} mm after slice {index}{other_gaps}."
            )
        if self.spacing_mm and max(self.spacing_mm) > _MAX_PIXEL_ASPECT_RATIO * min(self.spacing_mm):
            row_spacing, column_spacing = self.spacing_mm
            notes.append(f"Its pixels aren't square, but {column_spacing:.3g} mm wide and {row_spacing:.3g} mm tall.")
        return notes

    @property
    def slice_spacing_mm(self) -> float | None:
        """The typical distance between slices, computed from their positions."""
        return self.geometry.spacing if self.geometry and self.is_volume else None

    @property
    def instances(self) -> tuple[InstanceRef, ...] | None:
        """One per displayed slice. None if the study isn't DICOM, or is displayed in another plane than stored."""
        if not self.stored_instances or self.axis_transform.changes_slice_axis:
            return None
        return self.stored_instances[::-1] if 0 in self.axis_transform.flips else self.stored_instances

    @property
    def study_date(self) -> date | None:
        """DICOM's StudyDate, or None if there is no valid one."""
        text = "" if self.header is None else str(self.header.get("StudyDate") or "")
        with suppress(ValueError):
            return date.fromisoformat(text.strip().replace(".", "-"))
        return None

    @property
    def display_range(self) -> tuple[float, float]:
        """The values displayed as black and as white. A multi-channel window gives those of its first channel."""
        low, high = self._window_ranges[0]
        return (high, low) if self._is_inverted else (low, high)

    @property
    def native_study(self) -> Study:
        """The study in its file's own display, if it has one and was read with the window "auto". Otherwise, itself.

        Case ids hash these pixels, and a bank that has no window was built from them.
        """
        return (self._read_native and self._read_native()) or self

    @cached_property
    def _window_ranges(self) -> list[tuple[float, float]]:
        if self.window == AUTO_WINDOW:
            return [estimate_display_range(self.get_values(*build_sample_index(self._voxels.shape)))]
        return get_window_ranges(self.window) if self.window else [(0.0, 255.0)]

    def image(self, index: int) -> Image.Image:
        """Return slice `index`, counted from 0 at the inferior end, as 8-bit RGB. This method is thread-safe."""
        return stamped(Image.fromarray(self._render_pixels(index)).convert("RGB"), self.window)

    def get_grayscale(self, index: int, *region: slice) -> np.ndarray:
        """Return the luminance of a displayed slice, or of a `region` of rows and columns, as float32 in [0, 255]."""
        pixels = self._render_pixels(index, *region)
        return np.array(pixels if pixels.ndim == 2 else Image.fromarray(pixels).convert("L"), np.float32)

    def get_values(self, *index: int | slice) -> np.ndarray:
        """Return the rescaled values at `index` into [slices, rows, columns], as float32, before windowing.

        They are Hounsfield units for CT, the scan's own units for MRI, and in [0, 255] for a study that has no window.
        """
        return np.asarray(self._rescale_voxels(index), np.float32)

    def crop(self, centre_mm: Point, size_mm: float, spacing_mm: float) -> np.ndarray:
        """Return a cube of display pixels, interpolated along the patient axes and padded with the scan's edge values.

        Args:
            centre_mm: The cube's center, in LPS millimetres.
            size_mm: The cube's side length.
            spacing_mm: The side length of its voxels.

        Returns:
            8-bit [superior, posterior, left], with a last axis of 3 if the study is displayed in color.
        """
        from scipy import ndimage

        if self.geometry is None:
            raise InputError(f"{self.path} has no patient coordinates, so it can't be cropped in millimetres.")
        side_voxels = max(round(size_mm / spacing_mm), 1)
        grid = np.moveaxis(np.indices((side_voxels,) * 3)[::-1], 0, -1)
        offsets_mm = (grid - (side_voxels - 1) / 2) * spacing_mm
        voxels = self.geometry.positions_to_voxels(offsets_mm + centre_mm).clip(0, np.array(self.geometry.shape) - 1)

        first, last = voxels.min((0, 1, 2)).astype(int), voxels.max((0, 1, 2)).astype(int)
        slices, rows, columns = (slice(low, high + 2) for low, high in zip(first, last, strict=True))
        block = np.stack([self._render_pixels(index, rows, columns) for index in range(len(self))[slices]])

        is_color = block.ndim == 4
        channels = np.moveaxis(block, -1, 0) if is_color else [block]
        coordinates = np.moveaxis(voxels - first, -1, 0)
        cubes = [ndimage.map_coordinates(channel, coordinates, order=1, mode="nearest") for channel in channels]
        return np.stack(cubes, -1) if is_color else cubes[0]

    def extract_block(self, slices: slice, rows: slice, columns: slice) -> Study:
        """Return a view of a box of voxels, with this study's patient coordinates and display, for measuring only."""
        assert self.geometry
        block, index = copy(self), (slices, rows, columns)
        block._window_ranges, block.stored_instances, block._read_native = self._window_ranges, (), None
        block._voxels, block._slopes = self._voxels[index], self._slopes[index]
        block._intercepts = self._intercepts[index]
        origins = self.geometry.origins[slices] + np.array([rows.start, columns.start]) @ self.geometry.steps[1:]
        block.geometry = Geometry(origins, self.geometry.steps, block._voxels.shape[:3])
        return block

    def position_mm(self, slice: float, x: float, y: float) -> Point | None:
        """Return the LPS position of a point on a slice, or None if the study has no geometry.

        `x` and `y` are in pixels, and (0, 0) is the top-left corner of the top-left pixel.
        """
        if self.geometry is None:
            return None
        left, posterior, superior = self.geometry.voxel_to_position(slice, y - 0.5, x - 0.5).tolist()
        return left, posterior, superior

    def _rescale_voxels(self, index: tuple[int | slice, ...]) -> np.ndarray:
        voxels = self._voxels[index]
        return voxels if self.window is None else voxels * self._slopes[index] + self._intercepts[index]

    def _render_pixels(self, *index: int | slice) -> np.ndarray:
        """Return the 8-bit display pixels at `index`."""
        pixels = self._rescale_voxels(index)
        if self.window is not None:
            pixels = apply_window(pixels, self._window_ranges)
        return 255 - pixels if self._is_inverted else pixels


def _broadcast_per_slice(values: np.ndarray | float, shape: tuple[int, ...]) -> np.ndarray:
    """Return a float32 view of `shape` that repeats a scalar, or one value per slice."""
    return np.broadcast_to(np.asarray(values, np.float32).reshape(-1, 1, 1), shape)
