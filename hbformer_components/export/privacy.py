"""Removal of the entries that describe the user's data from a bundle's configs, provenance and model card.

The allow-lists are constants. The shipped bundles' files are no reference, because training in a checkout edits them.
"""

import hashlib
import json
import re
from collections.abc import Mapping
from typing import Any

from hbformer_components.bundle import Bundle
from hbformer_components.bundle.entries import split_entry_id
from hbformer_components.data.public_datasets import SYNAPSE_TEST_PATIENTS
from hbformer_components.data.seen_cases import SEEN_CASE_KEYS
from hbformer_components.errors import ConfigError

# The options that can hold a path or a patient id, with their allowed values. The first replaces any other value.
_ALLOWED_VALUES: dict[str, tuple[Any, ...]] = {
    "dataset_dir": (None,),
    "output_dir": (None, "segmentations", "evaluation"),
    "split_table": (None,),
    "test_patients": ([], list(SYNAPSE_TEST_PATIENTS)),
    "patient_pattern": (None, "^[^-]+"),
    "patient_table": (None,),
    "start_weights": (None,),
    "pretrained": ("imagenet", True, False),
    "ensemble": ([],),
}
_OUTPUT_DIRECTORIES = {"inference": "segmentations", "evaluate": "evaluation"}
_PROVENANCE_KEYS = (
    "format",
    "sha256",
    "started_from",
    "epoch",
    "recipe",
    "cases",
    "validation",
    "versions",
    "terms",
    "flips",
)
# SHA-256 of the `SEEN_CASE_KEYS` entries of each released provenance. They list the patients of public datasets.
_RELEASED_SEEN_CASE_DIGESTS = (
    "830ee842ccc6299328798c6aa317a17d96d8096bcbd88f51433ec5babc9e2ba0",  # EBHI-Seg
    "43a95e6280deb60f1b54a2f9841958fd83b8651c2d24ed0a68361125f0217ce9",  # LiTS
    "b27a636eaa6931f47258337f45f471ac12e46fc21caceb11037d936372ecae8a",  # Synapse
)

_REFERENCE = re.compile(r"@(\w+)")
_EXPRESSION_LITERAL = re.compile(r"""["']|\b\d""")
_DATA_KEY_LITERAL = re.compile(r"""(["'])(image|label)\1""")
_CARD_SETTINGS_BLOCK = re.compile(r"^```yaml\n.*?^```", re.MULTILINE | re.DOTALL)


def sanitize_config(bundle: Bundle, name: str) -> dict[str, Any]:
    """Return the config `name` of `bundle`, with each private option reset at any depth unless its value is allowed.

    Raises:
        ConfigError: if a dataset lists its cases, or a private option takes its value from a custom entry.
    """
    config = bundle.read_config(name)
    root_entries = config if name == "inference" else bundle.read_config("train") | config

    def sanitize_entry(path: str, value: Any) -> Any:
        *parents, key = split_entry_id(path)
        if key == "data" and value and not _has_no_literals(_DATA_KEY_LITERAL.sub("", str(value))):
            raise ConfigError(
                f"{bundle.get_config_path(name)}: {path} lists cases, which cannot be exported. Remove it."
            )
        if key in _ALLOWED_VALUES:
            # The inferer's `ensemble` is a function call that takes other options as arguments.
            if key != "ensemble" and (custom_key := _find_custom_reference(value, root_entries)):
                raise ConfigError(
                    f"{bundle.get_config_path(name)}: {path} refers to {custom_key}, which cannot be exported. "
                    f"Move its value into {key}."
                )
            if value is None or value in _ALLOWED_VALUES[key] or _has_no_literals(value):
                return value
            if parents and key in root_entries and key != "ensemble":
                return f"@{key}"
            return _OUTPUT_DIRECTORIES.get(name) if key == "output_dir" else _ALLOWED_VALUES[key][0]
        if isinstance(value, dict):
            return {child: sanitize_entry(f"{path}#{child}", item) for child, item in value.items()}
        if isinstance(value, list):
            return [sanitize_entry(f"{path}#{index}", item) for index, item in enumerate(value)]
        return value

    return {key: sanitize_entry(key, value) for key, value in config.items()}


def _has_no_literals(value: Any) -> bool:
    """Return whether `value` is a reference or an expression that contains no string and no number."""
    return isinstance(value, str) and value.startswith(("@", "$")) and not _EXPRESSION_LITERAL.search(value)


def _find_custom_reference(value: Any, root_entries: Mapping[str, Any]) -> str | None:
    """Return a top-level key that `value` refers to, if it is no private option and holds text, a number or a list."""
    for key in _REFERENCE.findall(json.dumps(value)):
        if key not in (*_ALLOWED_VALUES, "bundle_root") and not isinstance(root_entries.get(key), dict | None):
            return key
    return None


def sanitize_provenance(provenance: Mapping[str, Any]) -> dict[str, Any]:
    """Return the allowed entries of `provenance`. A name digest can be reversed by hashing candidate names."""
    allowed = {key: value for key, value in provenance.items() if key in _PROVENANCE_KEYS}
    seen_cases = {key: provenance[key] for key in SEEN_CASE_KEYS if key in provenance}
    digest = hashlib.sha256(json.dumps(seen_cases, sort_keys=True).encode()).hexdigest()
    return allowed | seen_cases if digest in _RELEASED_SEEN_CASE_DIGESTS else allowed


def sanitize_card(card: str, provenance: Mapping[str, Any]) -> str:
    """Return `card` without the private options and provenance entries that training lists in its YAML blocks."""
    private_keys = {*_ALLOWED_VALUES, *SEEN_CASE_KEYS, *(provenance.keys() - set(_PROVENANCE_KEYS))}

    def filter_block(block: re.Match[str]) -> str:
        lines = block[0].splitlines(keepends=True)
        return "".join(line for line in lines if line.partition(":")[0] not in private_keys)

    return _CARD_SETTINGS_BLOCK.sub(filter_block, card)
