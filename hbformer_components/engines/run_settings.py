"""The settings that identify a training run, and their comparison with those of a stored run."""

import hashlib
import itertools
import json
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import ignite.distributed as idist

from hbformer_components.bundle.comparison import normalize_config
from hbformer_components.bundle.entries import CASE_SELECTION_OPTIONS
from hbformer_components.data import Case
from hbformer_components.data.preparation import get_file_stamps

# A run may be resumed with other values of these options.
FREE_OPTIONS = ("bundle_root", "dataset_dir", "output_dir", "device", "resume", "report", "compile", "replace_weights")
_DATA_DIGEST_KEYS = ("data", "data_files")
# These options act only through the patients and the splits, which the data digests cover.
_MAX_VALUE_LENGTH = 60


def create_settings(config: Mapping[str, Any], cases_by_split: Mapping[str, Sequence[Case]]) -> dict[str, Any]:
    """Return the entries of `config` that affect results, a digest of the data and the process count, as JSON."""
    settings = {key: value for key, value in config.items() if key not in FREE_OPTIONS}
    settings["data"] = _compute_data_digest(cases_by_split, include_detached=False)
    # Format 1 has `data` only, which omits files such as the .raw of a .mhd header.
    settings["data_files"] = _compute_data_digest(cases_by_split, include_detached=True)
    settings["processes"] = idist.get_world_size()
    return json.loads(json.dumps(settings, default=str))


def describe_differences(settings: Mapping[str, Any], stored_settings: Mapping[str, Any]) -> list[str]:
    """Describe each entry in which `settings` differ from `stored_settings`, which may have format 1."""
    current = normalize_config(settings)
    stored = normalize_config(stored_settings)
    if "config_format" not in stored_settings:
        # Format 1 did not record the postprocessing, which was part of the inferer.
        stored |= {key: current[key] for key in ("postprocessing", "data_files")}
    differences = []
    if any(current.get(key) != stored.get(key) for key in _DATA_DIGEST_KEYS):
        differences.append("the data has other patients, splits, paths, file sizes or modification times")
    for key in (*FREE_OPTIONS, *_DATA_DIGEST_KEYS, *CASE_SELECTION_OPTIONS):
        current.pop(key, None)
        stored.pop(key, None)
    for path, value, stored_value in _iterate_differences(current, stored, ()):
        differences.append(f"{'#'.join(path)} is {_format_value(value)} (checkpoint: {_format_value(stored_value)})")
    return differences


def _compute_data_digest(cases_by_split: Mapping[str, Sequence[Case]], include_detached: bool) -> str:
    stamps = [
        [(case.patient, get_file_stamps(case, include_detached)) for case in cases] for cases in cases_by_split.values()
    ]
    return hashlib.sha256(repr(stamps).encode()).hexdigest()


def _iterate_differences(value: Any, stored: Any, path: tuple[str, ...]) -> Iterator[tuple[tuple[str, ...], Any, Any]]:
    """Yield the path and both values of each differing leaf. Lists of components are compared item by item."""
    if isinstance(value, dict) and isinstance(stored, dict):
        for key in value | stored:
            yield from _iterate_differences(value.get(key), stored.get(key), (*path, key))
    elif isinstance(value, list) and isinstance(stored, list) and dict in map(type, value + stored):
        for index, items in enumerate(itertools.zip_longest(value, stored)):
            yield from _iterate_differences(*items, (*path, str(index)))
    elif value != stored:
        yield path, value, stored


def _format_value(value: Any) -> str:
    text = json.dumps(value, ensure_ascii=False)
    return text if len(text) <= _MAX_VALUE_LENGTH else f"{text[:_MAX_VALUE_LENGTH]}…"
