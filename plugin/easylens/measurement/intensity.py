"""The unit of a finding's `mean_intensity`."""

from typing import Literal

from easylens.imaging.study import Study
from easylens.imaging.windows import is_ct_window


def get_intensity_unit(study: Study) -> Literal["HU"] | None:
    """Return "HU" if the DICOM modality, or else the window, shows that `study.get_values` gives Hounsfield units."""
    if study.window is None:  # the values are display pixels
        return None
    modality = None if study.header is None else study.header.get("Modality")
    is_ct = modality == "CT" if modality else is_ct_window(study.window)
    return "HU" if is_ct else None
