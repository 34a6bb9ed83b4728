"""A study's layout without its pixels: what a saved result needs to give positions and to be printed again."""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, NoReturn

import numpy as np
from pydantic import PlainSerializer, PlainValidator, TypeAdapter

from easylens.errors import InputError
from easylens.imaging.geometry import Geometry
from easylens.imaging.study import Study
from easylens.results.packed_arrays import PackedArray


@dataclass(frozen=True)
class _StudyLayout:
    shape: tuple[int, int, int]  # slices, rows, columns
    spacing_mm: tuple[float, float] | None
    geometry: tuple[PackedArray, PackedArray] | None  # `Geometry.origins` and `Geometry.steps`
    window: str | None = None
    modality: str | None = None  # with `window`, it determines the unit of intensities


_LAYOUT_ADAPTER = TypeAdapter(_StudyLayout)


class PixelFreeStudy(Study):
    """The shape and geometry of a study, with no pixels, path or patient identifier."""

    def _refuse_pixels(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise InputError("This result was saved without pixels. Pass its study to `load_study_scan`.")

    image = get_grayscale = get_values = crop = _refuse_pixels


def remove_pixels(study: Study) -> PixelFreeStudy:
    """Return a copy of `study` that holds no pixels."""
    return _decode_layout(_encode_layout(study))


def _encode_layout(study: Study) -> Any:
    width, height = study.size
    geometry = None if study.geometry is None else (study.geometry.origins, study.geometry.steps)
    modality = None if study.header is None else str(study.header.get("Modality") or "")
    layout = _StudyLayout((len(study), height, width), study.spacing_mm, geometry, study.window, modality)
    return _LAYOUT_ADAPTER.dump_python(layout)


def _decode_layout(record: Any) -> PixelFreeStudy:
    layout = _LAYOUT_ADAPTER.validate_python(record)
    geometry = None if layout.geometry is None else Geometry(*layout.geometry, layout.shape)
    placeholder = np.broadcast_to(np.uint8(0), layout.shape)  # allocates one byte
    study = PixelFreeStudy(Path("study"), placeholder, layout.window, geometry, spacing_mm=layout.spacing_mm)
    if layout.modality is not None:
        from pydicom import Dataset

        study.header = Dataset.from_json({"00080060": {"vr": "CS", "Value": [layout.modality]}})
    return study


SerializableStudy = Annotated[Study, PlainValidator(_decode_layout), PlainSerializer(_encode_layout)]
