"""Atomic writing of text, JSON and CSV files, and validated reading of stored JSON files."""

import csv
import json
import os
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from hbformer_components.errors import StoredFileError, UserError, wrap_read_errors

_PARTIAL_PREFIX = ".partial-"
_FORMULA_PREFIXES = ("=", "+", "-", "@", "\t", "\r")


def read_json_object(path: Path, error_type: type[UserError] = StoredFileError) -> dict[str, Any]:
    """Read a JSON file whose top level is an object. Any failure is raised as `error_type`, naming `path`."""
    with wrap_read_errors(path, error_type):
        content = json.loads(path.read_bytes())
        if not isinstance(content, dict):
            raise error_type(f"expected a JSON object, got {type(content).__name__}")
    return content


def check_format_version(content: Mapping[str, Any], latest_version: int, path: Path) -> int:
    """Return the `format` entry of a stored file, which defaults to 1.

    Raises:
        StoredFileError: if it is not an integer from 1 to `latest_version`.
    """
    version = content.get("format", 1)
    if version not in range(1, latest_version + 1):
        raise StoredFileError(
            f"{path}: format is {version!r}, but this release reads formats up to {latest_version}. "
            "Upgrade hbformer-components."
        )
    return version


@contextmanager
def write_atomically(path: Path) -> Iterator[Path]:
    """Yield a hidden path beside `path`, with the same suffixes, and rename it to `path` if the block succeeds."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial_path = path.with_name(f"{_PARTIAL_PREFIX}{os.getpid()}-{path.name}")
    try:
        yield partial_path
        partial_path.replace(path)
    except OSError as error:
        # A failed write, unlike a failed open, does not name its file.
        error.filename = error.filename or str(path)
        raise
    finally:
        partial_path.unlink(missing_ok=True)


def remove_partial_files(directory: Path) -> None:
    """Remove the temporary files of `write_atomically` under `directory`. No other process may be writing there."""
    for partial_path in directory.rglob(f"{_PARTIAL_PREFIX}*"):
        partial_path.unlink(missing_ok=True)


def write_text(path: Path, text: str) -> None:
    """Write `text` atomically, as UTF-8."""
    with write_atomically(path) as partial_path:
        partial_path.write_text(text, encoding="utf-8")


def write_json(path: Path, content: Any) -> None:
    """Write `content` atomically, as indented JSON. NaN and infinity raise `ValueError`."""
    write_text(path, json.dumps(content, indent=4, ensure_ascii=False, allow_nan=False) + "\n")


def write_csv(path: Path, rows: Iterable[Mapping[str, Any]]) -> None:
    """Write `rows` under the union of their keys. Text that a spreadsheet would run as a formula gets a leading `'`."""
    rows = list(rows)
    columns = list(dict.fromkeys(key for row in rows for key in row))
    with write_atomically(path) as partial_path, partial_path.open("w", newline="", encoding="utf-8") as file:
        writer = csv.writer(file)
        writer.writerow(map(_escape_formula, columns))
        writer.writerows([_escape_formula(row.get(column)) for column in columns] for row in rows)


def _escape_formula(cell: Any) -> Any:
    return f"'{cell}" if isinstance(cell, str) and cell.startswith(_FORMULA_PREFIXES) else cell
