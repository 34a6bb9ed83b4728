"""Readers for delimited text files and workbooks."""

import csv
import io
import logging
from collections.abc import Callable, Iterator
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from easylens.errors import InputError

if TYPE_CHECKING:
    from python_calamine import CalamineSheet

logger = logging.getLogger("easylens")

MAX_FILE_BYTES = 500_000_000
MAX_LINE_COUNT = 2_000_000
_HEADER_SEARCH_LINES = 50
_DELIMITERS = ",;\t|"
_WORKBOOK_SUFFIXES = (".xlsx", ".xlsm", ".xlsb", ".xls", ".ods")
# Without this restriction, a few accented characters among file names are often detected as a rare encoding.
_ENCODINGS = ("utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "cp1250", "cp1251", "cp1252", "cp932")


class TableRecord(NamedTuple):
    """One row of a table, as text."""

    line: int  # where the row starts, from 1
    cells: list[str]
    error: str = ""  # a syntax error that makes `cells` invalid


def read_table(path: Path, is_header: Callable[[list[str]], bool]) -> list[TableRecord]:
    """Return the header and the records after it, or an empty list if `is_header` accepts none of the first lines."""
    if path.stat().st_size > MAX_FILE_BYTES:
        raise InputError(f"{path} is too large for a cases file: the limit is {MAX_FILE_BYTES:,} bytes.")
    if path.suffix.lower() in _WORKBOOK_SUFFIXES:
        return _read_workbook(path, is_header)
    lines = list(islice(io.StringIO(_read_text(path), newline=None), MAX_LINE_COUNT + 1))
    if len(lines) > MAX_LINE_COUNT:
        raise InputError(f"{path} is too long for a cases file: the limit is {MAX_LINE_COUNT:,} lines.")
    for header_index, line in enumerate(lines[:_HEADER_SEARCH_LINES]):
        for delimiter in _DELIMITERS:
            if is_header(next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])):
                return list(_parse_delimited_lines(lines, header_index, delimiter))
    return []


def _read_text(path: Path) -> str:
    import chardet

    data = path.read_bytes()
    encoding = chardet.detect(data, max_bytes=len(data) + 1, include_encodings=_ENCODINGS)["encoding"]
    if encoding is None:
        raise InputError(f'{path} isn\'t a text table or a workbook. Save it as "CSV UTF-8".')
    if not (data.isascii() or encoding.lower().startswith("utf")):
        logger.warning('%s was read as %s. If accented characters are wrong, save it as "CSV UTF-8".', path, encoding)
    return data.decode(encoding)


def _parse_delimited_lines(lines: list[str], start_index: int, delimiter: str) -> Iterator[TableRecord]:
    """Yield the records from `lines[start_index]` on. A multi-line one is parsed strictly, to detect an open quote."""
    reader = csv.reader(lines[start_index:], delimiter=delimiter, skipinitialspace=True)
    last_line = start_index
    for cells in reader:
        first_line, last_line = last_line + 1, start_index + reader.line_num
        try:
            if last_line > first_line:
                record_lines = lines[first_line - 1 : last_line]
                list(csv.reader(record_lines, delimiter=delimiter, skipinitialspace=True, strict=True))
        except csv.Error:
            yield TableRecord(first_line, cells, "A quote isn't closed, so its cell includes the following rows.")
        else:
            yield TableRecord(first_line, cells)


def _read_workbook(path: Path, is_header: Callable[[list[str]], bool]) -> list[TableRecord]:
    """Return the table of the only visible worksheet that has a header."""
    from python_calamine import CalamineWorkbook, SheetTypeEnum, SheetVisibleEnum

    tables = {}
    with CalamineWorkbook.from_path(path) as workbook:
        for metadata in workbook.sheets_metadata:
            if (metadata.typ, metadata.visible) != (SheetTypeEnum.WorkSheet, SheetVisibleEnum.Visible):
                continue
            sheet = workbook.get_sheet_by_name(metadata.name, load_merged_cells=path.suffix.lower() != ".ods")
            records = _read_sheet(sheet)
            if header := next((record for record in records[:_HEADER_SEARCH_LINES] if is_header(record.cells)), None):
                tables[metadata.name] = records[header.line - 1 :]
    if len(tables) > 1:
        raise InputError(f"{path} has cases on the sheets {', '.join(tables)}. Save the one to use as a separate file.")
    return next(iter(tables.values()), [])


def _read_sheet(sheet: CalamineSheet) -> list[TableRecord]:
    """Return all rows as text. A merged cell's value is copied to each of its rows."""
    from python_calamine import CellError

    def format_cell(cell: object) -> str:
        if isinstance(cell, CellError):  # as an empty cell, a formula error would make its row lesion-free
            return cell.value
        return str(int(cell) if isinstance(cell, float) and cell.is_integer() else cell)

    rows = [list(map(format_cell, row)) for row in sheet.to_python(skip_empty_area=False, preserve_errors=True)]
    for (top, left), (bottom, _) in sheet.merged_cell_ranges or ():
        for row in rows[top + 1 : bottom + 1]:
            row[left : left + 1] = rows[top][left : left + 1]
    return [TableRecord(line, row) for line, row in enumerate(rows, 1)]
