"""Decoding of a DICOM series into a `Study`."""

from collections.abc import Iterable, Iterator
from functools import partial
from pathlib import Path

import numpy as np
from pydicom import Dataset
from pydicom.pixels import iter_pixels, pixel_array
from pydicom.uid import ExplicitVRLittleEndian, ImplicitVRLittleEndian

from easylens.errors import InputError, MissingWindowError
from easylens.imaging.dicom.directories import is_container, iterate_instances
from easylens.imaging.dicom.display import (
    DisplaySettingsError,
    get_rescale,
    get_value_transform,
    has_arbitrary_units,
    render_frame,
    rescale_frame,
    uses_requested_window,
)
from easylens.imaging.dicom.series import (
    Instance,
    get_decimal,
    get_decimals,
    get_frame_count,
    get_functional_group,
    get_identifier,
    get_patient_id,
    read_dataset,
    read_instance,
)
from easylens.imaging.dicom.stack import select_series, sort_frames
from easylens.imaging.files import translate_read_errors
from easylens.imaging.study import InstanceRef, Study
from easylens.imaging.windows import (
    AUTO_WINDOW,
    NATIVE_WINDOW,
    build_ct_mismatch_error,
    check_hounsfield,
    is_ct_window,
    normalize_window,
    require_window,
    resolve_window,
    sample_values,
)
from easylens.names import parse_patient_id

_NON_HOUNSFIELD_RESCALE_TYPES = {"Z_EFF", "ED", "EDW", "MGML", "PCT"}
_MAX_12_BIT_HOUNSFIELD = 3071
_MAX_MAGNIFICATION = 10.0
_PIXEL_DATA_GROUP_START = 0x7FE00000


def iterate_frames(path: Path, header: Dataset) -> Iterator[np.ndarray]:
    """Return an iterator that decodes one frame at a time, to avoid a second copy of the volume. Color is RGB."""
    is_uncompressed = header.file_meta.TransferSyntaxUID in (ExplicitVRLittleEndian, ImplicitVRLittleEndian)
    if "PixelData" not in header and is_uncompressed and header.preamble:
        return iter_pixels(path)
    # iter_pixels fails on GDCM's read-only output when it has to correct the sign of a JPEG 2000 frame.
    dataset = header if "PixelData" in header else read_dataset(path, include_pixels=True)
    return (pixel_array(dataset, index=index) for index in range(get_frame_count(dataset)))


def read_dicom(path: Path, window: str | None, series: str | None) -> Study:
    """Read one series from a file, directory, zip archive or DICOMDIR. `series` is ignored for a single file."""
    instances = select_series(path, iterate_instances(path), series if is_container(path) else None)
    return _build_study(path, instances, window)


def build_study_from_datasets(datasets: Iterable[Dataset], window: str | None, name: str = "The series") -> Study:
    """Build a study from the in-memory datasets of one series.

    Args:
        datasets: The instances, with pixel data.
        window: As in `read_study`.
        name: The name of the series in error messages.
    """
    path = Path(name)
    with translate_read_errors(path):
        instances = select_series(path, (read_instance(path, dataset) for dataset in datasets), None)
        return _build_study(path, instances, window and normalize_window(window))


def _build_study(path: Path, instances: list[Instance], window: str | None) -> Study:
    header = instances[0].dataset or read_dataset(instances[0].path, include_pixels=False)
    thickness_mm = get_decimal(get_functional_group(header, 0, "PixelMeasuresSequence"), "SliceThickness")
    slice_indices, geometry = sort_frames(path, instances, abs(thickness_mm) or 1.0)
    if window is None and len(slice_indices) > 1 and has_arbitrary_units(header):
        window = AUTO_WINDOW
    if window == AUTO_WINDOW and header.get("Modality") == "CT":
        raise build_ct_mismatch_error(path)
    if uses_requested_window(header, window):
        content = "CT" if header.get("Modality") == "CT" else "values with no display settings"
        window = require_window(path, window, content)
    else:
        window = None

    stack = _SliceStack(path, header, window, len(slice_indices))
    remaining_indices = iter(slice_indices)
    references: dict[int, InstanceRef] = {}
    for instance in instances:
        with translate_read_errors(instance.path):
            dataset = instance.dataset or read_dataset(instance.path, include_pixels=len(instance.planes) == 1)
            for frame_index, frame in enumerate(iterate_frames(instance.path, dataset)):
                slice_index = next(remaining_indices)
                references[slice_index] = _build_instance_ref(dataset, instance, frame_index)
                stack.insert_frame(slice_index, frame, dataset, frame_index)
    stack.check_units()
    stack.check_contrast()

    return Study(
        path,
        stack.voxels,
        window,
        geometry,
        slope=stack.slopes,
        intercept=stack.intercepts,
        inverted=header.get("PhotometricInterpretation") == "MONOCHROME1",
        spacing_mm=_get_patient_spacing(header),
        patient=parse_patient_id(get_patient_id(header)),
        frame_of_reference=get_identifier(header, "FrameOfReferenceUID"),
        instances=[references[slice_index] for slice_index in sorted(references)],
        header=header[:_PIXEL_DATA_GROUP_START],
        read_native=partial(_build_native_study, path, instances) if window == AUTO_WINDOW else None,
    )


def _build_native_study(path: Path, instances: list[Instance]) -> Study | None:
    """Return the series as its headers display it, or None if they define no usable display for some slice."""
    try:
        return _build_study(path, instances, NATIVE_WINDOW)
    except DisplaySettingsError, MissingWindowError:
        return None


def _get_patient_spacing(header: Dataset) -> tuple[float, float] | None:
    """Return the row and column spacing in the patient, correcting a projection for its stated magnification.

    A PixelSpacing that only repeats the detector's spacing isn't calibrated (PS3.3, 10.7.1.1).
    """
    detector_spacing = get_decimals(header, "ImagerPixelSpacing")
    spacing = get_decimals(header, "PixelSpacing") or detector_spacing
    if min(spacing, default=0) <= 0:
        return None
    magnification = 1.0
    is_detector_spacing = len(spacing) == len(detector_spacing) and np.allclose(spacing, detector_spacing, rtol=1e-3)
    if is_detector_spacing and not header.get("PixelSpacingCalibrationType"):
        patient_distance = get_decimal(header, "DistanceSourceToPatient")
        distance_ratio = get_decimal(header, "DistanceSourceToDetector") / patient_distance if patient_distance else 0
        factors = (get_decimal(header, "EstimatedRadiographicMagnificationFactor"), distance_ratio)
        magnification = next((factor for factor in factors if 1 <= factor <= _MAX_MAGNIFICATION), 1.0)
    return spacing[0] / magnification, spacing[-1] / magnification


class _SliceStack:
    """A buffer for the frames of one series.

    Without a window, frames are rendered to 8 bits. With one, CT keeps its stored integers and a rescale per slice, to
    save memory, and other modalities are rescaled on insertion.
    """

    def __init__(self, path: Path, header: Dataset, window: str | None, slice_count: int) -> None:
        self.voxels = np.empty(0)  # allocated for the first frame, which determines the shape and dtype
        self.slopes = np.ones(slice_count)
        self.intercepts = np.zeros(slice_count)
        self._path = path
        self._window = window
        self._modality = str(header.get("Modality") or "")
        self._padding_range = _get_bright_padding_range(header) if window and self._modality == "CT" else None
        self._declares_intercept = False
        self._has_gray_pixels = False  # some rendered pixel is neither black nor white
        self._saturated_levels: set[float] = set()  # stored values, sampled until a frame has gray pixels

    def insert_frame(self, slice_index: int, frame: np.ndarray, dataset: Dataset, frame_index: int) -> None:
        """Convert frame `frame_index` of `dataset`, and store it at `slice_index`."""
        transform = get_value_transform(dataset, frame_index)
        self._declares_intercept = "RescaleIntercept" in transform
        if self._window is None:
            frame = self._render_frame(frame, dataset, frame_index)
        elif transform.get("RescaleType") in _NON_HOUNSFIELD_RESCALE_TYPES and is_ct_window(self._window):
            raise InputError(f"{self._path} isn't in Hounsfield units: its RescaleType is {transform.RescaleType}.")
        elif transform.get("ModalityLUTSequence") or self._modality != "CT":
            frame = rescale_frame(frame, transform)
            frame = frame.astype(np.float32) if frame.dtype.kind == "f" else frame
        else:
            self.slopes[slice_index], self.intercepts[slice_index] = get_rescale(transform)
            if self._padding_range:
                low, high = self._padding_range
                frame = np.where((frame >= low) & (frame <= high), np.iinfo(frame.dtype).min, frame)

        if not self.voxels.size:
            self.voxels = np.zeros((len(self.slopes), *frame.shape), frame.dtype.newbyteorder("="))
        self.voxels = self.voxels.astype(np.promote_types(self.voxels.dtype, frame.dtype), copy=False)
        self.voxels[slice_index] = frame

    def _render_frame(self, frame: np.ndarray, dataset: Dataset, frame_index: int) -> np.ndarray:
        pixels = render_frame(self._path, frame, dataset, frame_index)
        self._has_gray_pixels = self._has_gray_pixels or bool(((pixels > 0) & (pixels < 255)).any())
        if not self._has_gray_pixels:
            self._saturated_levels.update(sample_values(frame).ravel().tolist())
        return pixels

    def check_contrast(self) -> None:
        """Raise `DisplaySettingsError` if the headers' window saturates every pixel of a series that isn't binary."""
        if not self._has_gray_pixels and len(self._saturated_levels) > 2:
            raise DisplaySettingsError(
                f"The window in the header of {self._path} saturates every pixel, whose stored values range from about "
                f"{min(self._saturated_levels):g} to {max(self._saturated_levels):g}. Set --window LOW:HIGH."
            )

    def check_units(self) -> None:
        """Check the values against the window, unless the headers establish their units."""
        if self._window == AUTO_WINDOW and self._modality != "MR":
            resolve_window(self._path, self._window, sample_values(self.voxels), is_volume=True)
        is_signed = self.voxels.dtype.kind == "i"
        has_ct_rescale = self.intercepts.min() < 0 or (is_signed and self._declares_intercept)
        if self._window is not None and not (self._modality == "CT" and has_ct_rescale):
            check_hounsfield(self._path, self._window, self.voxels, self.slopes[0], self.intercepts[0], self._modality)


def _build_instance_ref(dataset: Dataset, instance: Instance, frame_index: int) -> InstanceRef:
    instance_number = get_identifier(dataset, "InstanceNumber")
    return InstanceRef(
        sop_class=get_identifier(dataset, "SOPClassUID"),
        uid=instance.uid,
        series=instance.series_uid,
        frame=frame_index,
        number=int(instance_number) if instance_number.isdecimal() else None,
    )


def _get_bright_padding_range(header: Dataset) -> tuple[int, int] | None:
    """Return the range of stored values that pads a CT outside its field of view, if it would be displayed as white."""
    attributes = [header.get(keyword) for keyword in ("PixelPaddingValue", "PixelPaddingRangeLimit")]
    bounds = [value if header.PixelRepresentation else value % 65536 for value in attributes if isinstance(value, int)]
    slope, intercept = get_rescale(get_value_transform(header, 0))
    if bounds and min(bounds) * slope + intercept > _MAX_12_BIT_HOUNSFIELD:
        return min(bounds), max(bounds)
    return None
