"""In-place edits of a config that work on a base file, an overlay and a merged config alike."""

from collections.abc import Iterator, Mapping
from typing import Any


def is_base_config(config: Mapping[str, Any]) -> bool:
    """Return whether `config` includes `train.json` or `inference.json`, as opposed to overlays only."""
    return {"network_def", "labels", "run"} <= config.keys()


def insert_entries(config: dict[str, Any], entries: Mapping[str, Any], *, before: str) -> None:
    """Add those of `entries` that `config` lacks before the key `before`, or at the end if there is no such key."""
    items = list(config.items())
    index = list(config).index(before) if before in config else len(items)
    items[index:index] = [(key, value) for key, value in entries.items() if key not in config]
    config.clear()
    config.update(items)


def override_entry(config: dict[str, Any], entry_id: str, value: Any, *, before: str) -> None:
    """Set the entry ``a#b#c``: in its parent if `config` has that, and otherwise as an overlay key before `before`."""
    *parent_keys, key = entry_id.split("#")
    if parent_keys[0] not in config:
        insert_entries(config, {entry_id: value}, before=before)
        return
    for parent_key in parent_keys:
        config = config[parent_key]
    config[key] = value


def find_components(config: Any, class_name: str) -> Iterator[dict[str, Any]]:
    """Yield each component, at any depth, whose `_target_` is the class `class_name` of this package."""
    if isinstance(config, dict):
        target = str(config.get("_target_"))
        if target.startswith("hbformer_components.") and target.endswith(f".{class_name}"):
            yield config
    if isinstance(config, dict | list):
        for item in list(config.values() if isinstance(config, dict) else config):
            yield from find_components(item, class_name)
