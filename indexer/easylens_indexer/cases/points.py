"""Parsing of the point and box columns, and support for LUNA16's annotation file."""

import re
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path

from easylens.errors import InputError
from easylens.imaging.shapes import Ellipse, Ellipsoid, Shape
from easylens_indexer.cases.cells import Cells

_POINT_MM_COLUMNS = ("x_mm", "y_mm", "z_mm", "diameter_mm")
_POINT_PIXEL_COLUMNS = ("x", "y", "diameter")
_BOX_MM_COLUMNS = ("x_min_mm", "y_min_mm", "z_min_mm", "x_max_mm", "y_max_mm", "z_max_mm")
_BOX_PIXEL_COLUMNS = ("x_min", "y_min", "x_max", "y_max")
SHAPE_COLUMN_GROUPS = (_POINT_MM_COLUMNS, _BOX_MM_COLUMNS, _POINT_PIXEL_COLUMNS, _BOX_PIXEL_COLUMNS)
LUNA16_HEADINGS = {"x_mm": "coordX", "y_mm": "coordY", "z_mm": "coordZ"}  # by canonical column name
SHAPE_COLUMNS = frozenset[str]().union(*SHAPE_COLUMN_GROUPS)
# A heading that other tools give to a coordinate, a box or an outline: coordX, cx, x1, left, bbox, EncodedPixels.
_COORDINATE_HEADING = re.compile(
    r"(^|_)([cp]?[xyz][0-2]?|[xyz](min|max|coord|pos|cent\w+)|(min|max|coord|pos|point|world|voxel|cent\w+)[xyz])(_|$)"
    r"|bbox|(^|_)(box(es)?|coord(inate)?s?|centroid|polygon|rle|encoded_?pixels|top|bottom)(_|$)"
    r"|^(left|row|col|column|[ijk]|points?|position|location_mm)$"
)
_MAX_FRACTION = 1.1  # a normalized box may overshoot the image
_SCAN_HEADING = re.compile(r"spacing|size|dim|resolution|origin|shape|thick|fov|ray|count|num|has_")
_UNSET_NUMBERS = re.compile(r"([\s\[\](),;]|(0|-1)([.,]0*)?(?![\d.]))*")  # as 0, -1 or [], for "no lesion"


def check_no_unread_coordinates(cells: Cells) -> None:
    """Raise `InputError` if a row that would be read as lesion-free has coordinates under another heading."""
    columns = [
        column
        for column in cells.list_filled_columns()
        if (column in SHAPE_COLUMNS or _is_coordinate_heading(column.lower()))
        and re.search(r"\d", cells[column])
        and not _UNSET_NUMBERS.fullmatch(cells[column])
    ]
    # One number can't locate a lesion: a lone z or row describes the image.
    if sum(len(re.findall(r"\d+(?:\.\d+)?", cells[column])) for column in columns) > 1:
        expected = "; ".join(", ".join(group) for group in SHAPE_COLUMN_GROUPS)
        raise InputError(
            f"The row would be lesion-free, but has coordinates in {', '.join(map(cells.get_heading, columns))}. "
            f"Rename them to one of: {expected}. If they aren't a lesion's, remove them."
        )


def _is_coordinate_heading(column: str) -> bool:
    return bool(_COORDINATE_HEADING.search(column)) and not _SCAN_HEADING.search(column)


def parse_shape(cells: Cells) -> Shape | None:
    """Return the point or box of a row, or None if it has neither."""

    def format_headings(columns: Iterable[str]) -> str:
        return ", ".join(map(cells.get_heading, columns))

    filled_groups = [
        group for group in SHAPE_COLUMN_GROUPS if group[0] in cells and any(cells[column] for column in group)
    ]
    if not filled_groups:
        return None
    if len(filled_groups) > 1:
        first, second = (cells.get_heading(group[0]) for group in filled_groups[:2])
        raise InputError(f"The row has both {first} and {second}. Specify one point or one box per row.")
    (columns,) = filled_groups
    if missing := [column for column in columns if not cells[column]]:
        raise InputError(f"The row lacks {format_headings(missing)}. It needs all of {format_headings(columns)}.")

    numbers = [cells.parse_float(column) for column in columns]
    if set(numbers) in ({0}, {-1}):  # the placeholders that detection datasets write for "no lesion"
        return None
    pixel_columns = {_POINT_PIXEL_COLUMNS: columns[:2], _BOX_PIXEL_COLUMNS: columns}.get(columns)
    if pixel_columns and max(numbers[: len(pixel_columns)]) <= _MAX_FRACTION:
        raise InputError(
            f"{format_headings(pixel_columns)} look like fractions of the image's size. Specify them in pixels."
        )
    if columns in (_POINT_MM_COLUMNS, _POINT_PIXEL_COLUMNS):
        *center, diameter = numbers
        if diameter <= 0:
            raise InputError(f"{cells.get_heading(columns[-1])} must be positive, got {diameter:g}.")
        radii = [diameter / 2] * len(center)
    else:
        axis_count = len(columns) // 2
        bounds = list(zip(numbers[:axis_count], numbers[axis_count:], strict=True))
        for axis, (low, high) in enumerate(bounds):
            if low > high:
                low_heading, high_heading = map(cells.get_heading, columns[axis::axis_count])
                raise InputError(
                    f"{low_heading} ({low:g}) is greater than {high_heading} ({high:g}). "
                    "Specify the box's two corners, not its size."
                    + (" After changing the signs of RAS coordinates, swap the two." if axis_count == 3 else "")
                )
        center = [(low + high) / 2 for low, high in bounds]
        radii = [(high - low) / 2 for low, high in bounds]
    if len(center) == 3:
        return Ellipsoid(tuple(center), tuple(radii))
    slice_index = round(cells.parse_float("slice")) if cells["slice"] else None
    return Ellipse(tuple(center), tuple(radii), slice_index)


def find_luna16_scans(directory: Path) -> dict[str, list[Path]]:
    """Return the .mhd files in `directory` and up to three levels below it, by series UID."""
    scans = defaultdict(list)
    for depth in range(4):
        for path in sorted(directory.glob("*/" * depth + "*.mhd")):
            if not path.parent.name.lower().startswith("seg-lungs"):  # LUNA16's lung masks have the same file names
                scans[path.stem].append(path)
    return scans
