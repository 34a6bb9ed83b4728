"""Readers for NIfTI, NRRD and MetaImage files."""

import re
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np

from easylens.errors import InputError
from easylens.imaging.files import check_size
from easylens.imaging.geometry import LPS_TO_RAS, Geometry
from easylens.imaging.study import Study
from easylens.imaging.windows import AUTO_WINDOW, check_hounsfield, is_ct_window, resolve_window, sample_values

MM_PER_UNIT = {"meter": 1000.0, "micron": 0.001}
_MAX_HEADER_BYTES = 16_384  # of a MetaImage or NRRD header, for its orientation fields
_ITK_READERS = {".nrrd": "NrrdImageIO", ".nhdr": "NrrdImageIO", ".mha": "MetaImageIO", ".mhd": "MetaImageIO"}


class Segment(NamedTuple):
    """One segment of a 3D Slicer segmentation."""

    name: str
    layer: int
    value: int


@dataclass(frozen=True)
class VolumeFile:
    """A volume's header, with lazy access to its voxels. Axes are in file order: columns, rows, slices, channels."""

    path: Path
    shape: tuple[int, ...]
    affine: np.ndarray | None  # [3, 4], from those axes to LPS millimetres
    nifti_proxy: Any = None  # nibabel's ArrayProxy; None for formats that ITK reads
    segments: tuple[Segment, ...] = ()
    nifti_header: Any = None  # None unless it is a NIfTI header that states an orientation
    has_orientation: bool = True  # False if `affine` has ITK's default axes, which the header doesn't confirm

    @property
    def rescale(self) -> tuple[float, float]:
        """The slope and intercept."""
        proxy = self.nifti_proxy
        return (1.0, 0.0) if proxy is None else (float(proxy.slope), float(proxy.inter))

    def build_geometry(self) -> Geometry | None:
        """Return the grid of [slices, rows, columns], or None if the header has no orientation."""
        if self.affine is None:
            return None
        if not np.isfinite(self.affine).all() or np.linalg.matrix_rank(self.affine[:, :3]) < 3:
            raise InputError(f"{self.path} has an invalid position or voxel size in its header.")
        return Geometry.from_regular_grid(self.affine[:, 3], self.affine[:, 2::-1].T, self.shape[2::-1])

    def read_voxels(self, channel: int = 0, channel_first: bool = False) -> np.ndarray:
        """Return one channel as [slices, rows, columns], without rescaling.

        Args:
            channel: The channel index.
            channel_first: Treat the file's first axis as the channel axis, instead of its last.
        """
        shape = (self.shape[1:] if channel_first else self.shape[:3])[::-1]
        check_size(self.path, *shape)
        if self.nifti_proxy is not None:
            return self._read_nifti_voxels(shape, channel, channel_first)
        voxels = _read_itk_voxels(self.path).reshape(self.shape)
        return voxels[(channel, ...) if channel_first else (..., channel)].T

    def _read_nifti_voxels(self, shape: tuple[int, ...], channel: int, channel_first: bool) -> np.ndarray:
        """Read slice by slice, since a single read would allocate twice the volume's size."""
        from nibabel.arrayproxy import ArrayProxy
        from nibabel.openers import ImageOpener

        dtype = self.nifti_proxy.dtype
        if dtype.kind not in "iuf":
            raise InputError(f"{self.path} contains colors or complex numbers, not one real value per voxel.")
        voxels = np.empty(shape, np.float32 if dtype.kind == "f" else dtype.newbyteorder("="))
        plane = (slice(None), slice(None))
        with ImageOpener(self.nifti_proxy.file_like) as stream:
            unscaled = ArrayProxy(stream, (self.shape, dtype, self.nifti_proxy.offset), mmap=False)
            for index in range(len(voxels)):
                voxels[index] = unscaled[(channel, *plane, index) if channel_first else (*plane, index, channel)].T
            stream.read(1)  # gzip verifies its checksum on reaching the end of the stream
        return voxels


def open_volume(path: Path) -> VolumeFile:
    """Read the header of a volume file."""
    return _open_itk_volume(path) if path.suffix.lower() in _ITK_READERS else _open_nifti_volume(path)


def _to_4d_shape(shape: tuple[int, ...]) -> tuple[int, ...]:
    """Pad `shape` to three spatial axes, and flatten any further axes into one channel axis."""
    spatial_shape = (*shape, 1, 1)[:3]
    return (*spatial_shape, int(np.prod(shape[3:])))


def _open_nifti_volume(path: Path) -> VolumeFile:
    import nibabel

    image: Any = nibabel.load(path)
    header = image.header
    affine = None
    # Analyze files have another header type, and no orientation.
    if isinstance(header, nibabel.Nifti1Header) and (header["sform_code"] or header["qform_code"]):
        affine = (LPS_TO_RAS @ image.affine)[:3]
        voxel_sizes = abs(header["pixdim"][1:4])
        has_unit_axes = np.allclose(np.linalg.norm(affine[:, :3], axis=0), 1, atol=1e-4)
        if has_unit_axes and not np.allclose(voxel_sizes, 1, atol=0.01):  # the sform contains only direction cosines
            affine[:, :3] *= np.where(voxel_sizes > 0, voxel_sizes, 1)
        affine *= MM_PER_UNIT.get(header.get_xyzt_units()[0], 1.0)
    return VolumeFile(
        path, _to_4d_shape(image.shape), affine, image.dataobj, nifti_header=None if affine is None else header
    )


def _open_itk_volume(path: Path) -> VolumeFile:
    import SimpleITK

    reader = SimpleITK.ImageFileReader()
    reader.SetImageIO(_ITK_READERS[path.suffix.lower()])
    reader.SetFileName(str(path))
    reader.ReadImageInformation()
    size = reader.GetSize()
    affine = None
    if len(size) >= 3 and (reader.GetImageIO() == "MetaImageIO" or reader.HasMetaDataKey("NRRD_space")):
        axes = np.reshape(reader.GetDirection(), (len(size), -1)) * reader.GetSpacing()
        affine = np.column_stack([axes, reader.GetOrigin()])[:3, [0, 1, 2, -1]]
    padded_size = (*size, 1, 1)[: max(3, len(size))]
    shape = _to_4d_shape((*padded_size, reader.GetNumberOfComponents()))
    metadata = {key: reader.GetMetaData(key) for key in reader.GetMetaDataKeys()}
    return VolumeFile(
        path, shape, affine, segments=_parse_segments(metadata), has_orientation=_states_orientation(path)
    )


def _states_orientation(path: Path) -> bool:
    """Return whether a MetaImage or NRRD header relates its axes to the patient's. ITK assumes LPS if it doesn't."""
    with path.open("rb") as stream:
        header = stream.read(_MAX_HEADER_BYTES).decode("latin-1").partition("ElementDataFile")[0]
    fields = dict(re.findall(r"^[ \t]*(\w[\w ]*?)[ \t]*[:=][ \t]*(.*?)\s*$", header.lower(), re.MULTILINE))
    if _ITK_READERS[path.suffix.lower()] == "NrrdImageIO":
        return "space directions" in fields and bool(re.match(r"(left|right)-|[lr][ap]s", fields.get("space", "")))
    axis_codes = fields.get("anatomicalorientation", "???")  # RAI is MetaImage's name for ITK's default axes
    matrix = fields.get("transformmatrix") or fields.get("orientation") or fields.get("rotation")
    if not matrix:
        return axis_codes == "rai"
    is_default_matrix = [float(number) for number in matrix.split()] == np.eye(3).ravel().tolist()
    return not is_default_matrix or axis_codes in ("rai", "???")


def _parse_segments(metadata: dict[str, str]) -> tuple[Segment, ...]:
    """Return the segments that 3D Slicer's `Segment<N>_*` header fields define."""
    segments: list[Segment] = []
    while f"Segment{len(segments)}_Name" in metadata:
        index = len(segments)
        layer = int(metadata.get(f"Segment{index}_Layer", index))  # older files have one layer per segment
        value = int(metadata.get(f"Segment{index}_LabelValue", 1))
        segments.append(Segment(metadata[f"Segment{index}_Name"], layer, value))
    return tuple(segments)


def _read_itk_voxels(path: Path) -> np.ndarray:
    """Return [columns, rows, slices, channels], sharing memory with the decoded image."""
    import SimpleITK

    image = SimpleITK.ReadImage(str(path), imageIO=_ITK_READERS[path.suffix.lower()])
    interface = SimpleITK.GetArrayViewFromImage(image).__array_interface__
    voxels = np.asarray(SimpleNamespace(__array_interface__=interface, keep_alive=image)).T
    return np.moveaxis(voxels, 0, -1) if image.GetNumberOfComponentsPerPixel() > 1 else voxels


def read_volume(path: Path, window: str | None) -> Study:
    """Read a single-channel volume. Unscaled 8-bit voxels are treated as already windowed."""
    volume = open_volume(path)
    _, _, slice_count, channel_count = volume.shape
    if channel_count > 1:
        raise InputError(f"{path} contains {channel_count} volumes or channels. Save the one to read separately.")
    geometry = volume.build_geometry()
    if geometry is None and slice_count > 1:
        raise InputError(f"{path} has no orientation in its header, so left and right are unknown. Export it again.")
    voxels = volume.read_voxels()
    slope, intercept = volume.rescale
    build_study = partial(
        Study, path, voxels, geometry=geometry, nifti_header=volume.nifti_header, has_orientation=volume.has_orientation
    )
    if voxels.dtype == np.uint8 and (slope, intercept) == (1, 0):
        if slice_count > 1 and window == AUTO_WINDOW:
            return build_study(window, read_native=build_study)
        if not (slice_count > 1 and window and is_ct_window(window)):
            return build_study()
    window = resolve_window(path, window, sample_values(voxels, slope, intercept), is_volume=slice_count > 1)
    check_hounsfield(path, window, voxels, slope, intercept)
    return build_study(window, slope=slope, intercept=intercept)
