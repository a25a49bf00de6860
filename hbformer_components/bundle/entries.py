"""Queries on the entries of a config that has not been evaluated."""

import re
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

EntryPath = tuple[str, ...]

# A config has exactly one of these entries, its preprocessing spec.
SPEC_KEYS = ("slicing", "tiling")
# The entries that weights depend on. They are literals, and equal in `train.json` and `inference.json`.
MODEL_KEYS = ("network_def", "labels", "classes", *SPEC_KEYS)
# The entries that `train.json` takes from `inference.json` if it leaves them null.
SHARED_TRANSFORM_KEYS = ("preprocessing", "postprocessing")
# The options that assign the cases of one particular dataset to patients and splits.
CASE_SELECTION_OPTIONS = ("patient_pattern", "patient_table", "split_table", "test_patients")

_SEPARATOR = re.compile("#|::")
_REFERENCE = re.compile(r"[@%](\w+(?:(?:#|::)\w+)*)")
_AUGMENTATION_FLIPS = {"flip_left_right": "left_right", "flip_up_down": "up_down", "transpose": "transpose"}


def escape_config_text(text: str) -> str:
    """Prefix a space to `text` if MONAI would read it as an expression, a reference or a macro."""
    return f" {text}" if text.startswith(("$", "@", "%")) else text


def get_component_arguments(component: Mapping[str, Any]) -> dict[str, Any]:
    """Return a component's entry without MONAI's own keys, such as `_target_`."""
    return {key: value for key, value in component.items() if not key.startswith("_")}


def list_augmentation_flips(config: Mapping[str, Any]) -> list[str]:
    """Return the flips that the `augmentation` of a training config applies."""
    augmentation = config.get("augmentation") or {}
    return [flip for key, flip in _AUGMENTATION_FLIPS.items() if augmentation.get(key)]


def split_entry_id(entry_id: str) -> EntryPath:
    """Split an id such as ``train#dataset`` or ``train::dataset`` into its keys. An overlay's ``+`` is dropped."""
    return tuple(_SEPARATOR.split(entry_id.removeprefix("+")))


def iterate_leaves(config: Mapping[str, Any], parent: EntryPath = ()) -> Iterator[tuple[EntryPath, Any]]:
    """Yield the path and value of every entry that is not a non-empty dict. Lists count as leaves."""
    for key, value in config.items():
        path = (*parent, *split_entry_id(str(key)))
        if isinstance(value, dict) and value:
            yield from iterate_leaves(value, path)
        else:
            yield path, value


def find_referenced_paths(config: Mapping[str, Any], roots: Iterable[EntryPath]) -> set[EntryPath]:
    """Return `roots` and the paths of all entries that they refer to, directly or indirectly."""
    leaves = list(iterate_leaves(config))
    referenced_paths: set[EntryPath] = set()
    pending_paths = list(roots)
    while pending_paths:
        if (current := pending_paths.pop()) in referenced_paths:
            continue
        referenced_paths.add(current)
        for path, value in leaves:
            if paths_overlap(path, current):
                pending_paths.extend(_iterate_references(value))
    return referenced_paths


def collect_entries(config: Mapping[str, Any], keys: Iterable[str]) -> dict[str, Any]:
    """Return those of the top-level entries `keys` that exist, with every top-level entry that they refer to."""
    referenced_keys = {path[0] for path in find_referenced_paths(config, [(key,) for key in keys])}
    return {key: value for key, value in config.items() if key in referenced_keys}


def paths_overlap(first: EntryPath, second: EntryPath) -> bool:
    """Return whether one of the paths is a prefix of the other."""
    return first[: len(second)] == second[: len(first)]


def _iterate_references(value: Any) -> Iterator[EntryPath]:
    if isinstance(value, str) and value.startswith(("$", "@", "%")):
        yield from map(split_entry_id, _REFERENCE.findall(value))
    elif isinstance(value, list | dict):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _iterate_references(item)
