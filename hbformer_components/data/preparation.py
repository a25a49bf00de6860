"""Reading and preprocessing of training cases, and the cache keys that identify the result."""

import json
import uuid
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from hbformer_components.bundle.comparison import normalize_config
from hbformer_components.bundle.entries import collect_entries
from hbformer_components.data.cases import Case, CaseReader, LabelledScan
from hbformer_components.data.digests import compute_text_digest
from hbformer_components.errors import prefix_input_errors
from hbformer_components.files import write_atomically
from hbformer_components.io.source import list_image_files
from hbformer_components.transforms import ScanPreprocessor

# What `np.load` raises for a cache file that was deleted or truncated.
CACHE_READ_ERRORS = (OSError, ValueError, EOFError)

_CACHE_FORMAT = 2
_KEY_LENGTH = 24


class CasePreparer:
    """Reads a case and applies the deterministic preprocessing.

    Args:
        reader: reads the image and converts the mask to ids.
        preprocessor: None applies no transform.
        config: the config that defines `preprocessor`. Without it, transformed cases are not reused by another run.
    """

    def __init__(
        self, reader: CaseReader, preprocessor: ScanPreprocessor | None = None, config: Mapping[str, Any] | None = None
    ) -> None:
        self.reader = reader
        self.preprocessor = preprocessor
        self.has_transforms = bool(preprocessor and preprocessor.transform.transforms)
        entries: dict[str, Any] = {"units": preprocessor and preprocessor.units}
        if self.has_transforms and config is None:
            entries["preprocessing"] = uuid.uuid4()
        elif self.has_transforms:
            entries |= collect_entries(normalize_config(config or {}), ["preprocessing", "preprocessor"])
        self._settings = json.dumps(entries, sort_keys=True, default=str)

    def read_case(self, case: Case) -> LabelledScan:
        """Return `case` after preprocessing, with the mask on the image's new grid."""
        labelled = self.reader(case)
        if self.preprocessor is None:
            return labelled
        with prefix_input_errors(case.images[0]):
            scan, mask = self.preprocessor.transform_pair(labelled.scan, labelled.mask)
        return replace(labelled, scan=scan, mask=mask)

    def compute_cache_key(self, case: Case, *settings: Any) -> str:
        """Return a digest of `settings` and of everything that determines `read_case`, except the files' content."""
        paths = [path.absolute() for path in (*case.images, *case.masks)]
        naming = (type(case).__name__, case.collection, case.value_names, case.has_per_file_values)
        return compute_key(_CACHE_FORMAT, paths, naming, self.reader, self._settings, settings)

    def list_unannotated_names(self, cases: Sequence[Case], present_ids: Iterable[int]) -> list[str]:
        """Return the structures that some mask's value names omit, or that occur in no mask.

        An empty segment, as 3D Slicer stores it, states that its structure is absent, and so annotates it.

        Args:
            cases: the training cases.
            present_ids: the ids that occur in their masks.
        """
        labels = self.reader.labels
        annotated_ids = set(labels.ids).intersection(*map(self.reader.find_annotated_ids, cases))
        if not any(case.has_per_file_values for case in cases):
            annotated_ids.intersection_update(present_ids)
        return [labels.get_name(label_id) for label_id in labels.ids if label_id not in annotated_ids]


def compute_key(*values: Any) -> str:
    """Return a short digest of the `repr` of `values`."""
    return compute_text_digest(repr(values))[:_KEY_LENGTH]


def get_file_stamps(case: Case, include_detached: bool = True) -> list[tuple[str, int, int]]:
    """Return the path, size and modification time of each file of `case`, optionally with detached data files."""
    files: list[Path] = []
    for path in (*case.images, *case.masks):
        if path.is_dir():
            files += path.iterdir()
        else:
            files += list_image_files(path) if include_detached else [path]
    return sorted((str(file.absolute()), (status := file.stat()).st_size, status.st_mtime_ns) for file in files)


def write_array(path: Path, array: np.ndarray) -> None:
    """Write a `.npy` file atomically. On a full disk, `np.save` would raise an `OSError` that omits the cause."""
    array = np.ascontiguousarray(array)
    with write_atomically(path) as partial_path, partial_path.open("wb") as file:
        np.lib.format.write_array_header_1_0(file, np.lib.format.header_data_from_array_1_0(array))
        file.write(array.data)
