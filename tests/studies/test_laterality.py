from pathlib import Path

import numpy as np
import pytest
import SimpleITK

from easylens.imaging import Study, read_study
from easylens.imaging.geometry import Geometry
from easylens.measurement.laterality import estimate_midline
from imaging.scan_files import make_dataset

MIDLINE_X = 30.0


def make_study(render, x_range, half_depth=150, window="lung", **options):
    """Return 2 mm pixels of `render(x, y)`, with x from the midline. The midline is at the LPS x `MIDLINE_X`."""
    x, y = np.meshgrid(np.arange(*x_range, 2.0), np.arange(-half_depth, half_depth, 2.0))
    values = np.stack([render(x, y)] * 3).astype(np.int16)
    origin = np.array([MIDLINE_X + x_range[0], -half_depth, 0])
    geometry = Geometry.from_regular_grid(origin, np.diag([2.0, 2, 2])[::-1], values.shape)
    return Study(Path("scan"), values, window, geometry, **options)


def render_chest(x, y):
    spine, lungs, torso = (
        np.hypot(x, y - 70) < 20,
        np.hypot((abs(x) - 75) / 60, y / 80) < 1,
        np.hypot(x / 160, y / 110) < 1,
    )
    return np.select([spine, lungs, torso], [400, -850, 40], -1000)


def render_chest_with_arm(x, y):
    return np.where(np.hypot(x - 200, y) < 45, 40, render_chest(x, y))


def render_chest_in_circle(x, y):
    return np.where(np.hypot(x - 40, y) < 150, render_chest(x, y), -2000)


@pytest.mark.parametrize(
    ("render", "x_range"),
    [
        (render_chest, (-180, 260)),
        (render_chest_with_arm, (-200, 260)),
        (render_chest, (-100, 200)),
        (render_chest_in_circle, (-110, 190)),
    ],
    ids=["off center", "arm down", "one side truncated", "reconstruction circle"],
)
def test_estimate_midline_follows_symmetry(render, x_range):
    assert estimate_midline(make_study(render, x_range)) == pytest.approx(MIDLINE_X, abs=2)


@pytest.mark.parametrize("x_range", [(-40, 260), (0, 300), (10, 140)])
def test_estimate_midline_returns_none_for_field_on_one_side(x_range):
    assert estimate_midline(make_study(render_chest, x_range)) is None


@pytest.mark.parametrize(
    ("depth_mm", "laterality", "expected"), [(160, None, MIDLINE_X), (120, None, None), (160, "L", None)]
)
def test_estimate_midline_distinguishes_brain_from_limb(depth_mm, laterality, expected):
    def render_ellipse(x, y):
        return 200 * (np.hypot(x / 60, 2 * y / depth_mm) < 1)

    study = make_study(render_ellipse, (-100, 120), window="auto", header=make_dataset(Laterality=laterality))
    assert estimate_midline(study) == pytest.approx(expected, abs=1)


@pytest.mark.parametrize(
    ("name", "removed_fields", "replacement", "has_midline"),
    [
        ("a.mhd", (), "", True),
        ("a.mhd", ("TransformMatrix",), "", True),
        ("a.mhd", ("AnatomicalOrientation",), "", True),
        ("a.mhd", ("TransformMatrix", "AnatomicalOrientation"), "", False),
        ("a.mhd", ("AnatomicalOrientation",), "AnatomicalOrientation = LPI\n", False),
        ("a.nhdr", (), "", True),
        ("a.nhdr", ("space:",), "space: 3D-right-handed\n", False),
    ],
)
def test_estimate_midline_requires_stated_orientation(tmp_path, name, removed_fields, replacement, has_midline):
    image = SimpleITK.GetImageFromArray(make_study(render_chest, (-180, 180)).get_values())
    image.SetSpacing((2, 2, 2))
    SimpleITK.WriteImage(image, tmp_path / name)
    lines = (tmp_path / name).read_text().splitlines(keepends=True)
    (tmp_path / name).write_text("".join(replacement if line.startswith(removed_fields) else line for line in lines))
    assert estimate_midline(read_study(tmp_path / name, "lung")) == pytest.approx(180 if has_midline else None, abs=2)
