"""DICOM header parsing: attribute access, frame positions and instance summaries."""

from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

import numpy as np
from pydicom import Dataset, dcmread
from pydicom.charset import convert_encodings, decode_bytes
from pydicom.tag import BaseTag, Tag
from pydicom.uid import ImplicitVRLittleEndian
from pydicom.valuerep import TEXT_VR_DELIMS

from easylens.errors import InputError
from easylens.imaging.files import check_size

NON_IMAGE_MODALITIES = {"SEG", "RTSTRUCT", "RTDOSE", "RTPLAN", "SR", "PR", "KO", "REG"}
_SCREENSHOT_MODALITIES = {"CT", "MR", "PT", "OT", "SC"}  # an image of these without a position is a screenshot
_PER_FRAME_GROUPS = Tag("PerFrameFunctionalGroupsSequence")
_SHARED_GROUPS = Tag("SharedFunctionalGroupsSequence")
# The tags that `read_instance` uses. Skipping the others saves time, since private ones can be large.
_INSTANCE_TAGS = [
    Tag(keyword)
    for keywords in (
        ("SOPInstanceUID", "SeriesInstanceUID", "SeriesNumber", "Modality", "ImageType", "PatientID"),
        ("AcquisitionNumber", "TemporalPositionIdentifier", "Rows", "Columns", "NumberOfFrames"),
        ("ImagePositionPatient", "ImageOrientationPatient", "PixelSpacing", "SpacingBetweenSlices", "SliceThickness"),
        ("DetectorInformationSequence", "SharedFunctionalGroupsSequence", "PerFrameFunctionalGroupsSequence"),
    )
    for keyword in keywords
]


@dataclass(frozen=True, eq=False, repr=False)
class Instance:
    """The header attributes needed to group and sort one DICOM image instance."""

    path: Path
    dataset: Dataset | None  # None if it is to be read from `path`
    uid: str
    series_uid: str
    series_number: str
    modality: str
    patient_id: str  # case-folded and not decoded: only for comparison
    acquisition: str  # AcquisitionNumber and TemporalPositionIdentifier
    shape: tuple[int, int]  # rows, columns
    planes: list[np.ndarray | None]  # `get_frame_plane` of each frame
    is_auxiliary: bool  # a localizer or a screenshot


def read_dataset(source: Path | BinaryIO, *, include_pixels: bool, tags: list[BaseTag] | None = None) -> Dataset:
    """Read a DICOM file, even one without a preamble or file meta information. `tags` limits what is parsed."""
    dataset = dcmread(source, stop_before_pixels=not include_pixels, force=True, specific_tags=tags)
    dataset.file_meta.setdefault("TransferSyntaxUID", ImplicitVRLittleEndian)  # the standard's default
    return dataset


def get_identifier(dataset: Dataset, keyword: str) -> str:
    """Return an attribute as text, or "". This skips pydicom's validation, which would log a malformed identifier."""
    element = dataset.get_item(keyword)
    value = "" if element is None else element.value or ""
    text = value.decode("latin-1") if isinstance(value, bytes) else str(value)
    return text.strip("\0 ")


def get_patient_id(dataset: Dataset) -> str:
    """Return PatientID, decoded with the dataset's character set and, like `get_identifier`, without validation."""
    element = dataset.get_item("PatientID")
    if element is None or not isinstance(element.value, bytes):
        return get_identifier(dataset, "PatientID")
    encodings = convert_encodings(dataset.get("SpecificCharacterSet"))
    return decode_bytes(element.value, encodings, TEXT_VR_DELIMS).strip("\0 ")


def get_decimals(dataset: Dataset, keyword: str) -> list[float]:
    """Return the values of a decimal string attribute, if any. Decimal commas, which some programs write, are valid."""
    element = dataset.get_item(keyword)
    if element is None or element.value is None:
        return []
    is_raw = isinstance(element.value, bytes)
    texts = get_identifier(dataset, keyword).split("\\") if is_raw else map(str, np.ravel(element.value))
    return [float(text.replace(",", ".")) for text in texts if text.strip()]


def get_decimal(dataset: Dataset, keyword: str) -> float:
    """Return the first value of a decimal string attribute, or 0 if it has none."""
    return next(iter(get_decimals(dataset, keyword)), 0.0)


def get_functional_group(dataset: Dataset, frame_index: int, keyword: str) -> Dataset:
    """Return a frame's functional group `keyword`: the per-frame item, else the shared one, else `dataset` itself."""
    for tag, index in ((_PER_FRAME_GROUPS, frame_index), (_SHARED_GROUPS, 0)):
        if tag in dataset and dataset[tag].value and (items := dataset[tag][index].get(keyword)):
            return items[0]
    return dataset


def get_frame_count(dataset: Dataset) -> int:
    return int(dataset.get("NumberOfFrames") or 1)


def get_frame_plane(dataset: Dataset, frame_index: int) -> np.ndarray | None:
    """Return [3, 3]: a frame's origin, row step and column step in LPS millimetres. None if absent or degenerate."""
    # A SPECT volume has one position, in its detector item, and a signed step between frames.
    is_spect = "RECON TOMO" in (dataset.get("ImageType") or ())
    detectors = dataset.get("DetectorInformationSequence") if is_spect else None
    position_source = detectors[0] if detectors else dataset
    position = get_functional_group(position_source, frame_index, "PlanePositionSequence")
    orientation = get_functional_group(position_source, frame_index, "PlaneOrientationSequence")
    origin = get_decimals(position, "ImagePositionPatient")
    cosines = get_decimals(orientation, "ImageOrientationPatient")
    spacing = get_decimals(get_functional_group(dataset, frame_index, "PixelMeasuresSequence"), "PixelSpacing")
    if not (origin and cosines and spacing):
        return None
    steps = np.reshape(cosines, (2, 3))[::-1] * np.reshape(spacing, (2, 1))
    plane = np.vstack([origin, steps]).astype(float)
    if not (np.isfinite(plane).all() and np.cross(plane[1], plane[2]).any()):
        return None
    if detectors:
        frame_step_mm = get_decimal(dataset, "SpacingBetweenSlices") or get_decimal(dataset, "SliceThickness")
        plane[0] += frame_index * frame_step_mm * compute_normal(plane)
    return plane


def compute_normal(planes: np.ndarray) -> np.ndarray:
    """Return the unit normals [..., 3] of `planes` [..., 3, 3]."""
    normal = np.cross(planes[..., 2, :], planes[..., 1, :])
    return normal / np.linalg.norm(normal, axis=-1, keepdims=True)


def read_instance(path: Path, dataset: Dataset | None = None) -> Instance | None:
    """Summarize the header of `dataset`, or else of the file `path`. Return None for a non-image object."""
    header = read_dataset(path, include_pixels=False, tags=_INSTANCE_TAGS) if dataset is None else dataset
    modality = str(header.get("Modality") or "")
    if modality in NON_IMAGE_MODALITIES:
        return None
    if "Rows" not in header:
        sop_class = header.file_meta.get("MediaStorageSOPClassUID")
        if not sop_class or "Image Storage" in sop_class.name:
            raise InputError(f"{path} is empty or damaged: its DICOM header is incomplete.")
        return None
    frame_count = get_frame_count(header)
    check_size(path, frame_count, header.Rows, header.Columns)
    planes = [get_frame_plane(header, frame_index) for frame_index in range(frame_count)]
    is_localizer = "LOCALIZER" in (header.get("ImageType") or ())
    is_screenshot = planes[0] is None and modality in _SCREENSHOT_MODALITIES
    acquisition_keywords = ("AcquisitionNumber", "TemporalPositionIdentifier")
    return Instance(
        path=path,
        dataset=dataset,
        uid=get_identifier(header, "SOPInstanceUID"),
        series_uid=get_identifier(header, "SeriesInstanceUID"),
        series_number=get_identifier(header, "SeriesNumber"),
        modality=modality,
        patient_id=get_identifier(header, "PatientID").casefold(),
        acquisition=" ".join(get_identifier(header, keyword) for keyword in acquisition_keywords),
        shape=(header.Rows, header.Columns),
        planes=planes,
        is_auxiliary=is_localizer or is_screenshot,
    )
