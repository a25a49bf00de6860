"""Study presets: the variants, folds and seeds to train."""

import reprlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from hbformer_components.bundle import Bundle
from hbformer_components.bundle.migration import migrate_config
from hbformer_components.errors import ConfigError
from hbformer_components.files import read_json_object

_PRESET_KEYS = ("variants", "folds", "seeds")


@dataclass(frozen=True)
class Preset:
    """A validated preset.

    Args:
        variants: the config overrides of each variant, by name. The first variant is the reference.
        folds: fold indices. None trains on all folds. Empty if the preset does not state them.
        seeds: random seeds. Empty if the preset does not state them.
    """

    variants: Mapping[str, Mapping[str, Any]]
    folds: Sequence[int | None]
    seeds: Sequence[int]


def read_preset(bundle: Bundle, name: str | None) -> Preset:
    """Read a preset.

    Args:
        bundle: the bundle of the study.
        name: the path of a `.json` file, or a key of the bundle's `studies.json`. None selects the first key.

    Raises:
        ConfigError: if the preset is missing or has a value of the wrong type.
    """
    if name is not None and name.endswith(".json"):
        path = Path(name).expanduser()
        return _parse_preset(read_json_object(path, ConfigError), path)
    path = bundle.root / "studies.json"
    presets = read_json_object(path, ConfigError)
    name = next(iter(presets), None) if name is None else name
    if name not in presets:
        raise ConfigError(f"{path}: --preset must be one of {', '.join(presets)}, got {name!r}.")
    return _parse_preset(presets[name], path)


def _parse_preset(content: Any, path: Path) -> Preset:
    def create_error(key: str, expected: str, actual: Any) -> ConfigError:
        return ConfigError(f"{path}: {key} must be {expected}, got {reprlib.repr(actual)}.")

    if not isinstance(content, dict):
        raise create_error("a preset", "an object", content)
    if unknown_keys := sorted(content.keys() - set(_PRESET_KEYS)):
        raise create_error("the keys of a preset", f"among {', '.join(_PRESET_KEYS)}", unknown_keys)
    variants = content.get("variants")
    if not isinstance(variants, dict) or not variants or "" in variants:
        raise create_error("variants", "an object with at least one named variant", variants)
    for name, overrides in variants.items():
        if not isinstance(overrides, dict):
            raise create_error(f"variants[{name!r}]", "an object of config overrides", overrides)
    for key in content.keys() & {"folds", "seeds"}:
        values = content[key]
        if not isinstance(values, list) or not values or not all(_is_index(value, key) for value in values):
            raise create_error(key, "a non-empty list of non-negative integers", values)
    migrated_variants = {name: migrate_config(overrides) for name, overrides in variants.items()}
    return Preset(migrated_variants, content.get("folds", ()), content.get("seeds", ()))


def _is_index(value: Any, key: str) -> bool:
    return (type(value) is int and value >= 0) or (value is None and key == "folds")
