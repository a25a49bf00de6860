"""The record, beside a weights file, of its training data and recipe."""

from pathlib import Path
from typing import Any

from hbformer_components.bundle.directory import compute_file_digest
from hbformer_components.errors import StoredFileError
from hbformer_components.files import check_format_version, read_json_object

PROVENANCE_FORMAT = 1


def get_provenance_path(weights_path: Path) -> Path:
    return weights_path.with_name("provenance.json")


def read_provenance_file(weights_path: Path) -> dict[str, Any] | None:
    """Return the file beside `weights_path`, or None if it is missing or damaged. A newer format is an error."""
    path = get_provenance_path(weights_path)
    try:
        provenance = read_json_object(path)
    except StoredFileError:
        return None
    check_format_version(provenance, PROVENANCE_FORMAT, path)
    return provenance if "sha256" in provenance else None


def read_provenance(weights_path: Path) -> dict[str, Any]:
    """Return the provenance of a weights file, or `{}` if there is none or it describes another file.

    Raises:
        StoredFileError: if the provenance is damaged or has a newer format.
    """
    path = get_provenance_path(weights_path)
    if not (path.is_file() and weights_path.is_file()):
        return {}
    if (provenance := read_provenance_file(weights_path)) is None:
        raise StoredFileError(f"{path}: is damaged. Restore it, or delete it to use the weights without provenance.")
    return provenance if provenance["sha256"] == compute_file_digest(weights_path) else {}
