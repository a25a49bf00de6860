"""The state files with which a study resumes. A missing or damaged one is rebuilt."""

import hashlib
import json
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from hbformer_components.bundle.directory import compute_file_digest
from hbformer_components.data.cases import Case
from hbformer_components.errors import StoredFileError
from hbformer_components.files import check_format_version, read_json_object, write_json
from hbformer_components.io import list_source_files
from hbformer_components.writers.directory import iterate_numbered_names

_FORMAT_VERSION = 1
# The output directory archives earlier tables under this name.
_RESERVED_NAME = "previous"


def _read_state(path: Path) -> dict[str, Any]:
    """Return the content of a state file, or `{}` if it is missing or damaged. A newer format is an error."""
    try:
        content = read_json_object(path)
    except StoredFileError:
        return {}
    check_format_version(content, _FORMAT_VERSION, path)
    return content


def assign_variant_directories(output_directory: Path, variants: Iterable[str]) -> dict[str, Path]:
    """Return a distinct directory for each variant, and record the assignment in `variants.json`.

    A directory is named after its variant. If two names differ only in punctuation or letter case, as `+aug` and `-aug`
    do, the later one gets a numeric suffix.
    """
    path = output_directory / "variants.json"
    stored = _read_state(path).get("directories")
    is_valid = isinstance(stored, dict) and all(re.fullmatch(r"\w+", str(name)) for name in stored.values())
    names = {variant: str(name) for variant, name in stored.items()} if stored and is_valid else {}
    for variant in variants:
        if variant not in names:
            candidates = iterate_numbered_names(re.sub(r"\W+", "_", variant).lower())
            names[variant] = next(name for name in candidates if name not in (*names.values(), _RESERVED_NAME))
    write_json(path, {"format": _FORMAT_VERSION, "directories": names})
    return {variant: output_directory / name for variant, name in names.items()}


@dataclass(frozen=True)
class StepRecord:
    """Records that a step of a study finished, with digests of its inputs and its output file.

    Args:
        path: the record's file.
        inputs: a JSON-serializable description of everything that determines the output.
        output_path: the file that the step writes last, or that the study reads.
    """

    path: Path
    inputs: Any
    output_path: Path

    def is_current(self) -> bool:
        """Return whether the step finished with these inputs, and its output is unchanged."""
        stored = _read_state(self.path)
        return self.output_path.is_file() and stored == self._compute_content()

    def write(self) -> None:
        write_json(self.path, self._compute_content())

    def _compute_content(self) -> dict[str, Any]:
        return {
            "format": _FORMAT_VERSION,
            "inputs": hashlib.sha256(json.dumps(self.inputs, default=str).encode()).hexdigest(),
            "output": compute_file_digest(self.output_path),
        }


class CaseFingerprints:
    """Describes cases so that a change to their files is detected. Each mask file is hashed once."""

    def __init__(self) -> None:
        self._mask_digests: dict[Path, list[str]] = {}

    def describe_cases(self, cases: Sequence[Case]) -> list[Any]:
        """Return each case's patient, value names, image sizes and modification times, and mask digests."""
        return [
            (
                case.name,
                case.patient,
                case.value_names,
                [_get_file_stamp(file) for path in case.images for file in list_source_files(path)],
                [self._compute_mask_digests(path) for path in case.masks],
            )
            for case in cases
        ]

    def _compute_mask_digests(self, path: Path) -> list[str]:
        if path not in self._mask_digests:
            self._mask_digests[path] = [compute_file_digest(file) for file in list_source_files(path)]
        return self._mask_digests[path]


def _get_file_stamp(path: Path) -> tuple[int, int]:
    status = path.stat()
    return status.st_size, status.st_mtime_ns
