"""The table from stored mask values to label ids, built from a dataset's value names and a bundle's `mask_values`."""

import logging
import re
from collections.abc import Mapping, Sequence
from functools import cache

import numpy as np

from hbformer_components.data.masks import format_value, pack_values
from hbformer_components.errors import ConfigError, LabelError
from hbformer_components.labels import IGNORE_ID, Labels, is_same_name

logger = logging.getLogger(__name__)

# The `mask_values` of a binary mask with anti-aliased edges.
THRESHOLD_MASK_VALUES = {"1-127": 0, "128-255": 1}
# Value names that denote no structure. nnU-Net names its unannotated voxels "ignore".
RESERVED_NAME_IDS = {"background": 0, "ignore": IGNORE_ID}

_RANGE_LIMITS = (-(2**15), 2**16 - 1)
_VALUE_RANGE = re.compile(r"\s*(-?\d{1,10})\s*(?:-\s*(-?\d{1,10})\s*)?")
_COLOUR = re.compile(r"\s*(\d{1,3})\s*,\s*(\d{1,3})\s*,\s*(\d{1,3})\s*")


def get_default_name(value: int) -> str:
    """Return the structure name of a mask value that its dataset does not name."""
    return f"label {format_value(value)}"


def parse_mask_values(mask_values: Mapping[str, int] | None, labels: Labels) -> tuple[dict[int, int], dict[str, int]]:
    """Return the entries of `mask_values` as the ids by packed value, and the ids by value name.

    Raises:
        ConfigError: if a key or an id is invalid.
    """
    if not isinstance(mask_values, Mapping | None):
        raise ConfigError(f'mask_values must be null or an object such as {{"255": 1}}, got {mask_values!r}.')
    ids_by_value: dict[int, int] = {}
    ids_by_name: dict[str, int] = {}
    for key, label_id in (mask_values or {}).items():
        if label_id not in (0, *labels.ids, IGNORE_ID):
            raise ConfigError(
                f"mask_values[{key!r}] must be an id from 0 to {len(labels.ids)}, or {IGNORE_ID} to ignore the voxels, "
                f"got {label_id!r}."
            )
        if any(map(str.isalpha, str(key))):
            ids_by_name[key] = label_id
        else:
            ids_by_value |= dict.fromkeys(_parse_value_key(str(key)), label_id)
    return ids_by_value, ids_by_name


def _parse_value_key(key: str) -> Sequence[int]:
    minimum, maximum = _RANGE_LIMITS
    if (match := _COLOUR.fullmatch(key)) and max(map(int, match.groups())) <= 255:
        return pack_values(np.array([[int(component)] for component in match.groups()])).tolist()
    if match := _VALUE_RANGE.fullmatch(key):
        if match[2] is None:
            return [int(key)]
        if minimum <= int(match[1]) <= int(match[2]) <= maximum:
            return range(int(match[1]), int(match[2]) + 1)
    raise ConfigError(
        f"A key of mask_values must be a value, an ascending range within {minimum} to {maximum}, a colour R,G,B or a "
        f"name, got {key!r}."
    )


def build_value_table(
    labels: Labels,
    mask_values: Mapping[str, int] | None,
    value_names: Mapping[int, str],
    has_per_file_values: bool = False,
) -> dict[int, int]:
    """Return the label id of each packed mask value. A value that has no id is omitted, so reading it is an error.

    A named value gets its id from its name. One whose name matches no structure gets it from `mask_values`, or is
    background if the other names cover all of `labels`, as BTCV's 13 organs cover Synapse's 8.

    Args:
        labels: the bundle's structures.
        mask_values: ids by value, range, colour or value name. Without numeric keys, unnamed values are ids.
        value_names: the dataset's names of its values.
        has_per_file_values: the numbering differs between files, so numeric keys of `mask_values` do not apply.

    Raises:
        LabelError: if two different names match one structure, or if `mask_values` contradicts a name.
    """
    declared_ids, synonyms = parse_mask_values(mask_values, labels)
    value_names = {value: name for value, name in value_names.items() if value}
    if not value_names:
        return {0: 0} | (declared_ids or {label_id: label_id for label_id in labels.ids})
    ignored_ids = {value: IGNORE_ID for value in declared_ids.keys() - value_names if declared_ids[value] == IGNORE_ID}
    # Entries for values that the dataset lacks, as in the bladder bundle's default, were written for other data.
    single_values = {int(key) for key in mask_values or {} if str(key).strip().isdecimal()}
    if has_per_file_values or not single_values <= {0, *value_names}:
        declared_ids = {}

    matched_ids = _match_value_names(labels, value_names, synonyms, declared_ids)
    for value in value_names.keys() - matched_ids.keys():
        if get_default_name(value) in labels.names and not has_per_file_values:
            matched_ids[value] = labels.names.index(get_default_name(value)) + 1
    remaining = {value: name for value, name in value_names.items() if value not in matched_ids}
    reserved_ids = {
        value: RESERVED_NAME_IDS[name.casefold()]
        for value, name in remaining.items()
        if name.casefold() in RESERVED_NAME_IDS
    }
    unmatched = {value: name for value, name in remaining.items() if value not in reserved_ids}
    covers_labels = set(matched_ids.values()) >= set(labels.ids)

    conflicts = [value for value, label_id in matched_ids.items() if declared_ids.get(value) != label_id]
    if declared_ids and conflicts:
        value = conflicts[0]
        conflict = (
            f"mask_values gives {declared_ids.get(value, 'no id')} for value {value}, but its name "
            f"{value_names[value]!r} is id {matched_ids[value]}."
        )
        if unmatched and not covers_labels:
            raise LabelError(f"{conflict} Correct the entry, or key mask_values by name.")
        _log_once(
            logging.WARNING, f"{conflict} The dataset's names are used; key mask_values by name to override them."
        )
        declared_ids = {}

    table = {0: 0} | ignored_ids | declared_ids | reserved_ids | matched_ids
    if covers_labels and (extra := {value: name for value, name in unmatched.items() if value not in table}):
        _log_once(logging.INFO, f"Structures that the bundle lacks are background: {', '.join(extra.values())}.")
        table |= dict.fromkeys(extra, 0)
    return table


def _match_value_names(
    labels: Labels, value_names: Mapping[int, str], synonyms: Mapping[str, int], declared_ids: Mapping[int, int]
) -> dict[int, int]:
    matched_ids = {}
    names_by_id: dict[int, str] = {}
    for value, name in value_names.items():
        synonym = name if name in synonyms else next((key for key in synonyms if is_same_name(key, name)), None)
        if synonym is not None:
            matched_ids[value] = synonyms[synonym]
        elif label_id := labels.find_id(name):
            matched_ids[value] = label_id
            if declared_ids.get(value) != label_id and names_by_id.setdefault(label_id, name) != name:
                raise LabelError(
                    f"The value names {names_by_id[label_id]!r} and {name!r} both match the structure "
                    f"{labels.get_name(label_id)!r}. Give the id of each name in mask_values."
                )
    return matched_ids


@cache
def _log_once(level: int, message: str) -> None:
    logger.log(level, message)
