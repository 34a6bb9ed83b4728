"""The mask and measurements of a lesion that a reader added."""

from pathlib import Path

import numpy as np
import pytest

from easylens.imaging import Study
from easylens.imaging.geometry import Geometry
from easylens_reports.multiplanar_views import SlicePoint
from easylens_review.decisions import Location
from easylens_review.measuring import measure_added_lesion

OFFSETS_MM = np.moveaxis(np.indices((41, 41, 41)), 0, -1) - 20
LESION = np.linalg.norm(OFFSETS_MM / (4.2, 4.2, 6.2), axis=-1) <= 1  # 12.4 x 8.4 mm


def measure_at_center(diameter):
    geometry = Geometry.from_regular_grid(np.zeros(3), np.eye(3)[::-1], LESION.shape)
    study = Study(Path("ct"), np.where(LESION, 40, -800).astype(np.int16), "lung", geometry)
    return measure_added_lesion(Location.from_point(study, SlicePoint(20, 20.5, 20.5), diameter, "nodule"), study, None)


def test_measure_added_lesion_follows_lesion_when_size_agrees():
    finding = measure_at_center(12.4)
    assert finding.short_axis_mm == pytest.approx(8.4, abs=1)
    assert finding.volume_mm3 == finding.region.voxels.sum() == pytest.approx(LESION.sum(), rel=0.15)
    assert finding.mean_intensity > -100


@pytest.mark.parametrize("diameter", [6, 24])
def test_measure_added_lesion_keeps_readers_size(diameter):
    finding = measure_at_center(diameter)
    assert finding.diameter_mm == pytest.approx(diameter, abs=1)
    assert finding.volume_mm3 == finding.region.voxels.sum()
