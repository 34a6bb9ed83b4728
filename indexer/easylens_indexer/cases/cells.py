"""Typed access to the cells of one row of a cases table."""

import math
import re
import unicodedata
from collections.abc import Collection, Iterable, Mapping

from easylens.errors import InputError
from easylens.names import is_placeholder

# With a thousands separator, it would be a possible coordinate: below 20,000.
_AMBIGUOUS_NUMBER = re.compile(r"[-+]?(?:[1-9]|1\d)([.,])\d{3}")
_DECIMAL_NUMBER = re.compile(r"[-+]?\d*([.,])\d+(?:[eE][-+]?\d+)?")


def find_decimal_separators(texts: Iterable[str]) -> set[str]:
    """Return those of "." and "," that some number in `texts` can use only as its decimal separator."""
    matches = (_DECIMAL_NUMBER.fullmatch(_normalize_number(text)) for text in texts)
    return {match[1] for match in matches if match and not _AMBIGUOUS_NUMBER.fullmatch(match[0])}


def _normalize_number(text: str) -> str:
    return unicodedata.normalize("NFKC", text).replace("\u2212", "-").strip()


class Cells:
    """One row's text by canonical column name. Errors name a column by the heading that the user wrote."""

    def __init__(
        self, values: Mapping[str, str], headings: Mapping[str, str], decimal_separators: Collection[str] = (".",)
    ) -> None:
        """Strip `values`, and replace placeholders such as NA with "".

        Args:
            values: The text by canonical column name.
            headings: The table's headings, likewise.
            decimal_separators: From `find_decimal_separators`, for the table's coordinates.
        """
        self._decimal_separators = decimal_separators
        self._values = {column: "" if is_placeholder(text) else text.strip() for column, text in values.items()}
        self._headings = headings

    def __contains__(self, column: str) -> bool:
        return column in self._values

    def __getitem__(self, column: str) -> str:
        """Return the cell's text, which is empty if the table has no such column."""
        return self._values.get(column, "")

    def __setitem__(self, column: str, text: str) -> None:
        self._values[column] = text

    def list_filled_columns(self) -> list[str]:
        """Return the columns whose cell isn't blank."""
        return [column for column, text in self._values.items() if text]

    def get_heading(self, column: str) -> str:
        """Return the name of `column` as written in the table's header."""
        return self._headings.get(column, column)

    def parse_float(self, column: str) -> float:
        """Return the cell as a number, which may have a decimal point or a decimal comma."""
        text = self[column]
        normalized = _normalize_number(text)
        # Millimetres often have three decimals, so a point is their default separator. Pixels seldom do.
        separators = self._decimal_separators or ((".",) if column.endswith("_mm") else ())
        if (match := _AMBIGUOUS_NUMBER.fullmatch(normalized)) and match[1] not in separators:
            raise InputError(
                f"{self.get_heading(column)} is {text!r}, whose separator may group thousands or start decimals. "
                "Write it with no thousands separator, or with more or fewer than three decimals."
            )
        try:
            number = float(normalized.replace(",", "."))
        except ValueError:
            number = math.nan
        if not abs(number) < 1e6:
            raise InputError(f"{self.get_heading(column)} must be a number between -1e6 and 1e6, got {text!r}.")
        return number

    def get_integer_text(self, column: str) -> str:
        """Return the cell without the zero fraction that data frames (2.0) and NumPy (2.0e+00) append to integers."""
        return re.sub(r"^(\d+)([.,]0+)?([eE]\+?0+)?$", r"\1", self[column])

    def parse_integer(self, column: str, minimum: int) -> int | None:
        """Return the cell as an integer of at least `minimum`, or None if it is empty."""
        text = self.get_integer_text(column)
        if not text:
            return None
        if not (text.isdecimal() and int(text) >= minimum):
            raise InputError(f"{self.get_heading(column)} must be an integer of at least {minimum}, got {text!r}.")
        return int(text)

    def parse_choice(self, column: str, *choices: str) -> str:
        """Return the cell in lower case, which must be empty or one of `choices`."""
        choice = self[column].lower()
        if choice and choice not in choices:
            raise InputError(f"{self.get_heading(column)} must be one of {', '.join(choices)}, got {self[column]!r}.")
        return choice
