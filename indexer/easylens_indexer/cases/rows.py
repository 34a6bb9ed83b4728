"""Parsing of a cases table, a directory or in-memory records into rows, without opening any image."""

import logging
import re
from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from itertools import zip_longest
from pathlib import Path
from typing import NamedTuple

from easylens.errors import InputError
from easylens.imaging.files import VOLUME_SUFFIXES, translate_read_errors
from easylens.imaging.masks import normalize_labels
from easylens.imaging.shapes import Shape
from easylens.imaging.sources import is_url
from easylens.names import normalize_finding_name, parse_patient_id
from easylens_indexer.cases.cells import Cells, find_decimal_separators
from easylens_indexer.cases.points import (
    LUNA16_HEADINGS,
    SHAPE_COLUMN_GROUPS,
    SHAPE_COLUMNS,
    check_no_unread_coordinates,
    find_luna16_scans,
    parse_shape,
)
from easylens_indexer.cases.tables import TableRecord, read_table

logger = logging.getLogger("easylens")

MAX_ERROR_COUNT = 50  # validation stops after this many, since they then have a common cause

_ANNOTATION_COLUMNS = {"mask", *(group[0] for group in SHAPE_COLUMN_GROUPS)}  # a header needs one of these
_RECOGNIZED_COLUMNS = {
    *("image", "mask", "mask_label", "mask_channel", "mask_align", "patient", "finding", "report", "ignore", "series"),
    *("read_for", "reader", "votes", "role", "read", "seriesuid"),
} | SHAPE_COLUMNS
_LUNA16_COLUMNS = {heading.lower(): column for column, heading in LUNA16_HEADINGS.items()}
_IMAGE_SUFFIX = re.compile(
    rf"(\.seg)?(\.(png|jpe?g|tiff?|bmp|webp|gif|dcm|zip)|{'|'.join(map(re.escape, VOLUME_SUFFIXES))})$", re.I
)
_NON_IMAGE_FILE_NAME = re.compile(r"^\.|\.(txt|md|json|csv|xml|db|ini|z?raw|raw\.gz|img|img\.gz)$", re.I)
_MASK_WORD = "(masks?|seg|segmentation|labels?|gt|annotation)"
_MASK_AFFIX = re.compile(f"^{_MASK_WORD}[-_. ]|[-_. ]{_MASK_WORD}$", re.I)


class RowError(NamedTuple):
    """A validation error, collected so that all of them can be reported together."""

    line: int  # as `Row.line`
    message: str


@dataclass(frozen=True, repr=False, slots=True)
class Row:
    """One annotation of one image. docs/your-data.md describes the columns."""

    line: int  # the line in a table or the ordinal of a record, from 1; 0 in a directory
    image: Path
    mask: Path | None = None
    ignore: Path | None = None
    finding: str = ""
    has_explicit_finding: bool = False  # `finding` isn't the default, so the mask must be non-empty
    patient: str = ""
    report: str = ""
    series: str | None = None
    read_for: tuple[str, ...] = ()
    reader: str = ""
    votes: int | None = None
    labels: tuple[str, ...] = ()
    channel: int | None = None
    by_voxel: bool | None = None
    shape: Shape | None = None  # only if `mask` is None
    role: str = "lesion"  # or "ignore" or "rejected"
    read_extent: str = ""  # the read column: "full", "partial" or empty


@dataclass
class ParsedRows:
    """The valid rows of a source, and the errors of its other rows."""

    rows: list[Row] = field(default_factory=list)
    errors: list[RowError] = field(default_factory=list)


def list_rows(path: Path, default_finding: str) -> ParsedRows:
    """Parse a cases table or directory. `default_finding` names the annotations that have no finding name."""
    if not path.exists():
        raise InputError(f"{path} doesn't exist.")
    with translate_read_errors(path):
        parsed = _pair_directory_files(path, default_finding) if path.is_dir() else _parse_table(path, default_finding)
    if not parsed.rows and not parsed.errors:
        raise InputError(f"{path} lists no cases.")
    return parsed


def parse_records(records: Iterable[Mapping[str, object]], base_directory: Path, default_finding: str) -> ParsedRows:
    """Parse mappings from column name to value, as if they were the rows of a table in `base_directory`."""
    parsed = ParsedRows()
    for line, record in enumerate(records, 1):
        cells = Cells({column: "" if value is None else str(value) for column, value in record.items()}, headings={})
        try:
            parsed.rows.append(_parse_row(line, cells, base_directory, default_finding))
        except InputError as error:
            parsed.errors.append(RowError(line, str(error)))
    return parsed


def _pair_directory_files(directory: Path, finding: str) -> ParsedRows:
    """Pair the files in images/ and masks/ by name. A mask's name may have an affix such as _mask."""
    if not ((directory / "images").is_dir() and (directory / "masks").is_dir()):
        raise InputError(f"{directory} needs the subdirectories images/ and masks/. Otherwise, pass a CSV of cases.")
    images_by_stem = _group_files_by_stem(directory / "images")
    masks_by_stem = _group_files_by_stem(directory / "masks")
    for stem in [stem for stem in masks_by_stem if stem not in images_by_stem]:
        image_stem = _MASK_AFFIX.sub("", stem)
        if image_stem in images_by_stem:
            masks_by_stem[image_stem] += masks_by_stem.pop(stem)

    parsed = ParsedRows()
    for stem in sorted(images_by_stem.keys() | masks_by_stem.keys()):
        images, masks = images_by_stem[stem], masks_by_stem[stem]
        if len(images) == len(masks) == 1:
            parsed.rows.append(Row(0, images[0].absolute(), masks[0].absolute(), finding=finding))
            continue
        if not images:
            message = f"{masks[0]} has no image of the same name."
        elif not masks:
            message = f"{images[0]} has no mask of the same name. A lesion-free image needs an all-zero mask."
        else:
            message = f"These files have the same name, so they can't be paired: {', '.join(map(str, images + masks))}."
        parsed.errors.append(RowError(0, message))
    return parsed


def _group_files_by_stem(directory: Path) -> dict[str, list[Path]]:
    paths_by_stem = defaultdict(list)
    for path in sorted(directory.iterdir()):
        if not _NON_IMAGE_FILE_NAME.search(path.name):
            paths_by_stem[_IMAGE_SUFFIX.sub("", path.name)].append(path)
    return paths_by_stem


def _parse_table(path: Path, default_finding: str) -> ParsedRows:
    table = read_table(path, _is_header)
    if not table:
        raise InputError(f"{path} needs a header row with the columns image and mask, or image and a point or box.")
    header, *records = table
    columns = _normalize_headings(header.cells)
    is_luna16 = "image" not in columns
    has_luna16_headings = is_luna16 or "coordx" in (cell.strip().lower() for cell in header.cells)
    headings = dict(LUNA16_HEADINGS if has_luna16_headings else {})  # errors also name columns that the header lacks
    headings.update(zip(columns, map(str.strip, header.cells), strict=True))
    if duplicates := sorted(column for column in _RECOGNIZED_COLUMNS if columns.count(column) > 1):
        raise InputError(f"{path}, line {header.line}: the column {headings[duplicates[0]]} appears more than once.")

    base_directory = path.absolute().parent
    luna16_scans = find_luna16_scans(base_directory) if is_luna16 else {}
    number_indices = [index for index, column in enumerate(columns) if column in SHAPE_COLUMNS]
    decimal_separators = find_decimal_separators(
        cell for record in records for index in number_indices for cell in record.cells[index : index + 1]
    )
    missing_series, missing_images = set(), set()
    parsed = ParsedRows()
    for record in records:
        if not "".join(record.cells).strip() or _normalize_headings(record.cells) == columns:
            continue  # an empty row, or a repeated header
        try:
            cells = Cells(_map_cells_to_columns(record, columns), headings, decimal_separators)
            if is_luna16 and (series_uid := cells["seriesuid"]):
                scan_paths = luna16_scans.get(series_uid)
                if not scan_paths:
                    missing_series.add(series_uid)
                    continue
                if len(scan_paths) > 1:
                    raise InputError(f"Several scans match this seriesuid: {', '.join(map(str, scan_paths))}.")
                cells["image"] = str(scan_paths[0])
                cells["patient"] = cells["patient"] or series_uid
            row = _parse_row(record.line, cells, base_directory, default_finding)
            parsed.rows.append(row)
        except InputError as error:
            parsed.errors.append(RowError(record.line, str(error)))
        else:
            if not (is_url(row.image) or row.image.exists()):
                missing_images.add(row.image)
        if max(len(parsed.errors), len(missing_images)) > MAX_ERROR_COUNT:  # validation reports the missing images
            break

    if missing_series and not parsed.rows and not parsed.errors:
        raise InputError(f"None of the series in {path} has a SERIESUID.mhd in that file's directory or below it.")
    if missing_series:
        logger.warning(
            "%s lists %d series with no .mhd file in its directory or below it. They are skipped.",
            path,
            len(missing_series),
        )
    return parsed


def _normalize_headings(headings: list[str]) -> list[str]:
    """Return the canonical column names. LUNA16's are translated, unless the table also has x_mm."""
    columns = [re.sub(r"[\s-]+", "_", heading.strip().lower()) for heading in headings]
    return columns if "x_mm" in columns else [_LUNA16_COLUMNS.get(column, column) for column in columns]


def _is_header(cells: list[str]) -> bool:
    columns = set(_normalize_headings(cells))
    return bool(columns & _ANNOTATION_COLUMNS) if "image" in columns else {"seriesuid", "x_mm"} <= columns


def _map_cells_to_columns(record: TableRecord, columns: list[str]) -> dict[str, str]:
    """Return the record's text by column. Trailing cells may be omitted, but not the first annotation column."""
    if record.error:
        raise InputError(record.error)
    required_columns = {"mask"} if "mask" in columns else _ANNOTATION_COLUMNS.intersection(columns)
    min_cell_count = min(map(columns.index, required_columns)) + 1
    has_extra_text = any(cell.strip() for cell in record.cells[len(columns) :])
    if has_extra_text or len(record.cells) < min_cell_count:
        raise InputError(
            f"The row has {len(record.cells)} cells, but the header has {len(columns)}. "
            "Keep the separator before an empty cell, and quote text that contains a separator."
        )
    return dict(zip_longest(columns, record.cells[: len(columns)], fillvalue=""))


def _parse_row(line: int, cells: Cells, base_directory: Path, default_finding: str) -> Row:
    def resolve_path(column: str) -> Path | None:
        text = cells[column].replace("\\", "/")
        if not text:
            return None
        return Path(text) if column == "image" and is_url(text) else base_directory / text

    image = resolve_path("image")
    if image is None:
        raise InputError("The image is blank.")
    finding = normalize_finding_name(cells["finding"]) if cells["finding"] else ""
    mask = resolve_path("mask")
    shape = None if mask else parse_shape(cells)
    role = cells.parse_choice("role", "lesion", "ignore", "rejected") or "lesion"
    has_annotation = bool(mask or shape)
    if not has_annotation:
        check_no_unread_coordinates(cells)
    if (finding or role != "lesion") and not has_annotation:
        subject = f"finding {finding!r}" if finding else f"role {role}"
        raise InputError(f"The {subject} has no mask, point or box. For a lesion-free image, leave both blank.")
    return Row(
        line=line,
        image=image,
        mask=mask,
        ignore=resolve_path("ignore"),
        finding=(finding or default_finding) if has_annotation else "",
        has_explicit_finding=bool(finding),
        patient=parse_patient_id(cells["patient"]) or "",
        report=cells["report"].replace("\u00a0", " "),
        series=cells.get_integer_text("series") or None,
        read_for=tuple(normalize_finding_name(name) for name in re.split("[|;,]", cells["read_for"]) if name.strip()),
        reader=cells["reader"].casefold(),
        votes=cells.parse_integer("votes", minimum=1),
        labels=normalize_labels([cells["mask_label"]]),
        channel=cells.parse_integer("mask_channel", minimum=0),
        by_voxel={"voxels": True, "position": False}.get(cells.parse_choice("mask_align", "position", "voxels")),
        shape=shape,
        role=role,
        read_extent=cells.parse_choice("read", "full", "partial"),
    )
