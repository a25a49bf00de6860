"""The CSV files `patient_table` and `split_table`."""

import csv
import re
import unicodedata
from pathlib import Path

from hbformer_components.errors import SplitError, wrap_read_errors

_DELIMITERS = ",;\t"


def fold_case(name: str) -> str:
    """Return `name` in a form that is independent of letter case, kinds of whitespace and Unicode normalization."""
    return re.sub(r"\s", " ", unicodedata.normalize("NFC", name).casefold())


def normalize_table_key(name: str) -> str:
    """Return the key that matches a table's cell with a name. Spreadsheets remove the leading zeros of `0005`."""
    return fold_case(name).lstrip("0")


def read_table(path: Path, key_column: str, value_column: str) -> dict[str, str]:
    """Read two columns of a CSV file, keyed by `normalize_table_key`. Titles, empty rows and other columns are ignored.

    Raises:
        SplitError: if a column or a cell is missing, or a key has two different values.
    """
    with wrap_read_errors(path, SplitError):
        lines = path.read_text(encoding="utf-8-sig").splitlines()
        rows, header_index = _find_header(lines, key_column, value_column)
        header = [cell.casefold() for cell in rows[header_index]]
        table: dict[str, str] = {}
        for line_number, row in enumerate(rows[header_index + 1 :], header_index + 2):
            if not any(row) or [cell.casefold() for cell in row] == header:
                continue
            cells = dict(zip(header, row, strict=False))
            for column in (key_column, value_column):
                if not cells.get(column):
                    raise SplitError(f"line {line_number} has no value in the column {column!r}")
            key = cells[key_column]
            value = cells[value_column]
            previous_value = table.setdefault(normalize_table_key(key), value)
            if fold_case(previous_value) != fold_case(value):
                raise SplitError(
                    f"line {line_number} gives {key!r} the {value_column} {value!r}, but an earlier line gives "
                    f"{previous_value!r}"
                )
    return table


def _find_header(lines: list[str], key_column: str, value_column: str) -> tuple[list[list[str]], int]:
    """Return the rows, and the index of the first row that names both columns."""
    for delimiter in _DELIMITERS:
        rows = [[cell.strip() for cell in row] for row in csv.reader(lines, delimiter=delimiter, skipinitialspace=True)]
        for index, row in enumerate(rows):
            if {key_column, value_column} <= {cell.casefold() for cell in row}:
                return rows, index
    raise SplitError(f"expected a header row with the columns {key_column!r} and {value_column!r}")
