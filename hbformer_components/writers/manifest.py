"""The entries of `manifest.json`, which is a snapshot of an output directory's journal."""

import json
import logging
import shutil
from collections.abc import Mapping
from pathlib import Path, PureWindowsPath
from typing import Any, TypedDict

from hbformer_components.errors import StoredFileError
from hbformer_components.files import check_format_version
from hbformer_components.writers.directory import OutputDirectory

logger = logging.getLogger(__name__)

MANIFEST_FORMAT = 2
MANIFEST_NAME = "manifest.json"
TABLE_NAME = "measurements.csv"
REPORT_NAME = "report.html"
SUMMARY_GROUP = "summaries"
# Text that identifies a table or a report as this program's when no digest was recorded.
_SIGNATURES = {TABLE_NAME: b"scan,structure,lesion,", REPORT_NAME: b"<title>Segmentation report</title>"}
_SIGNATURE_SEARCH_BYTES = 1024


class Entry(TypedDict):
    """The record of one bundle's result for one scan. `docs/segmenting.md` describes the fields.

    An entry of format 1 has no `source_id`, and empty `source`, `sha256` and `writers`.
    """

    input: str
    status: str
    error: str | None
    outputs: list[str]
    input_stamp: str
    bundle: str
    bundle_version: str
    weights_sha256: str
    settings: str
    ensemble_size: int
    scan: str
    source_id: str | None
    source: dict[str, Any]
    sha256: dict[str, str]
    writers: dict[str, list[str]]


def read_manifest(directory: Path) -> dict[str, Entry]:
    """Return the entries of an output directory by result name, including those of running and killed jobs.

    Raises:
        StoredFileError: if the only record is damaged, or a record has a newer format.
    """
    output = OutputDirectory(directory)
    output.journal.refresh()
    entries = output.journal.sections["scans"]
    return entries or _read_entries(output.path / MANIFEST_NAME)


def import_manifest(output: OutputDirectory) -> None:
    """Add the results that only `manifest.json` lists to the journal. The caller holds the journal's lock.

    This opens a directory of format 1, and one that was copied without its hidden files.

    Raises:
        StoredFileError: if the manifest has a newer format, or is damaged and there is no journal to rebuild it from.
    """
    known_entries = output.journal.sections["scans"]
    path = output.path / MANIFEST_NAME
    if known_entries or output.overwrite:
        set_aside_if_damaged(output, MANIFEST_NAME)
    entries = _read_entries(path)
    missing_entries = {
        name: entry
        for name, entry in entries.items()
        if name not in known_entries and (not known_entries or entry["outputs"])
    }
    if not missing_entries:
        return
    replaceable_names = [MANIFEST_NAME]
    for name, signature in _SIGNATURES.items():
        if _has_signature(output.path / name, signature) and not output.is_unmodified(SUMMARY_GROUP, name):
            # Without a digest it is unknown whether the file was edited, so a copy is kept.
            backup_path = shutil.copy2(output.path / name, output.find_unused_path(name, "previous"))
            logger.info("Copied the earlier %s to %s.", name, backup_path)
            replaceable_names.append(name)
    output.adopt_files(SUMMARY_GROUP, replaceable_names)
    output.journal.append(scans=missing_entries)


def set_aside_if_damaged(output: OutputDirectory, name: str) -> None:
    """Rename the file `name` if it is not valid JSON, so that it can be rebuilt."""
    path = output.path / name
    try:
        json.loads(path.read_bytes())
    except FileNotFoundError:
        return
    except ValueError:
        new_path = path.rename(output.find_unused_path(name, "damaged"))
        logger.warning("%s is not valid JSON. Renamed it to %s, and will rebuild it.", path, new_path.name)


def _read_entries(path: Path) -> dict[str, Entry]:
    """Read a manifest of any format. A missing file, or another program's, has no entries."""
    if not path.is_file():
        return {}
    try:
        content = json.loads(path.read_bytes())
    except ValueError as error:
        raise StoredFileError(f"{path}: is not valid JSON ({error}). Restore it, or move it away.") from error
    if not isinstance(content, dict) or not {"format", "scans"} <= content.keys():
        return {}
    check_format_version(content, MANIFEST_FORMAT, path)
    try:
        return {name: _migrate_entry(name, entry) for name, entry in content["scans"].items()}
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise StoredFileError(f"{path}: has an invalid entry ({error!r}). Restore it, or move it away.") from error


def _migrate_entry(name: str, stored: Mapping[str, Any]) -> Entry:
    defaults: dict[str, Any] = {
        "scan": name,
        "source_id": None,
        "source": {},
        "sha256": {},
        "writers": {},
        "ensemble_size": 1,
    }
    entry: Any = {**stored, **{key: value for key, value in defaults.items() if key not in stored}}
    if missing_keys := Entry.__required_keys__ - entry.keys():
        raise KeyError(min(missing_keys))
    if entry["status"] == "started":
        entry |= {"status": "failed", "error": "The command was interrupted."}
    for file_name in (name, entry["scan"], *entry["outputs"]):
        # A Windows path splits at both kinds of separator.
        if len(PureWindowsPath(file_name).parts) != 1:
            raise ValueError(f"{file_name} is not a file name")
    return entry


def _has_signature(path: Path, signature: bytes) -> bool:
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return signature in file.read(_SIGNATURE_SEARCH_BYTES)
