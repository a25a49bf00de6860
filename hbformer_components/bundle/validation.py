"""Checks of a running config for mistakes that MONAI would accept silently."""

import difflib
import json
from collections.abc import Collection, Iterator, Mapping
from typing import Any

from hbformer_components.bundle.directory import Bundle
from hbformer_components.bundle.entries import EntryPath, find_referenced_paths, iterate_leaves, paths_overlap
from hbformer_components.errors import ConfigError

# Read by MONAI Label, by `initialize` or by the migration, and not through references.
_EXTERNAL_KEYS = ("config_format", "resolved_config", "displayable_configs")
# Options of components that a user may replace, after which they may remain in the file.
_COMPONENT_OPTIONS = (
    *("pixel_loss", "label_smoothing", "class_weighting", "mask_weight", "learning_rate", "pretrained_factor"),
    *("stain", "choose_by", "flips", "ensemble", "precision", "probabilities"),
)
# Strings that an otherwise boolean option accepts.
_KEYWORD_VALUES = (("replace_weights", "always"),)
_REQUIRED_NUMBERS = ("seed", "batch_size", "learning_rate", "folds")
_JSON_CONSTANTS = ("true", "false", "null")


def validate_config(config: dict[str, Any], bundle: Bundle, ignored_keys: Collection[str] = ()) -> None:
    """Check a merged config against the files of its bundle, and convert overrides such as ``"false"`` in place.

    Args:
        config: with all overlays and overrides applied.
        bundle: the bundle that the config belongs to.
        ignored_keys: further top-level keys that need no reference.

    Raises:
        ConfigError: if an override has the wrong type, an entry has no effect, or the bundle's files disagree.
    """
    files = {name: bundle.read_config(name) for name in bundle.list_config_names()}
    used_files = [file for file in files.values() if all(key in config for key in file if "#" not in key)]
    if not any("run" in file for file in used_files):
        raise ConfigError(f"bundle_root={str(bundle.root)!r} is not the directory of this config's bundle.")
    if "train" in files and (differences := bundle.find_model_differences(files["train"])):
        raise ConfigError(
            f"{bundle.root}: train.json and inference.json differ in {', '.join(differences)}. "
            "Make the same edit in both files."
        )
    defaults = {key: value for file in used_files for key, value in file.items()}
    for key in config.keys() & defaults.keys():
        config[key] = _convert_override(key, config[key], defaults[key])
    for path in _find_unused_paths(config, used_files):
        if path[0] not in ignored_keys:
            raise ConfigError(_describe_unused_path(path, config, defaults))


def _convert_override(entry_id: str, value: Any, default: Any) -> Any:
    if isinstance(value, dict):
        # The bundle's own values stay as written, because they define the network that its weights belong to.
        defaults = default if isinstance(default, dict) else {}
        return {
            key: item if item == defaults.get(key) else _convert_override(f"{entry_id}#{key}", item, defaults.get(key))
            for key, item in value.items()
        }
    # MONAI's command line passes these on as strings, and the string "false" is truthy.
    if isinstance(value, str) and value in _JSON_CONSTANTS:
        value = json.loads(value)
    if value is None and entry_id in _REQUIRED_NUMBERS:
        raise ConfigError(f"{entry_id} must be a number, got null.")
    if not isinstance(value, str) or value.startswith(("$", "@")):
        return value
    if isinstance(default, int | float) and (entry_id, value) not in _KEYWORD_VALUES:
        expected = "true or false" if isinstance(default, bool) else "a number"
        raise ConfigError(f"{entry_id} must be {expected}, got {value!r}.")
    return value


def _find_unused_paths(config: Mapping[str, Any], files: list[dict[str, Any]]) -> Iterator[EntryPath]:
    """Yield the entries that nothing refers to, except defaults that an overlay or an override has displaced."""
    used_paths = _find_used_paths(config)
    default_paths = {path for file in files for path in _find_used_paths(file)} | {(key,) for key in _COMPONENT_OPTIONS}
    default_leaves = [dict(iterate_leaves(file)) for file in files]
    for path, value in iterate_leaves(config):
        if any(key.startswith("_") and key != "_target_" for key in path) or _is_covered(path, used_paths):
            continue
        is_default = any(path in leaves and _equals_as_written(value, leaves[path]) for leaves in default_leaves)
        # Evaluation is an overlay on the training config, which may carry any training settings.
        if not (_is_covered(path, default_paths) and (is_default or "evaluating" in config)):
            yield path


def _find_used_paths(config: Mapping[str, Any]) -> set[EntryPath]:
    """Return the paths that are reachable from lists of expressions, such as `run`, and from their aliases."""
    root_keys = [key for key, value in config.items() if _is_expression_list(value)]
    root_keys += [key for key, value in config.items() if value in [f"@{root_key}" for root_key in root_keys]]
    roots: list[EntryPath] = [(key,) for key in (*root_keys, *_EXTERNAL_KEYS)]
    return find_referenced_paths(config, [*roots, ("train", "trainer")])


def _is_expression_list(value: Any) -> bool:
    return bool(value) and isinstance(value, list) and all(str(item).startswith("$") for item in value)


def _is_covered(path: EntryPath, used_paths: Collection[EntryPath]) -> bool:
    return any(paths_overlap(path, used_path) for used_path in used_paths)


def _equals_as_written(value: Any, default: Any) -> bool:
    """Compare across MONAI's replacement of `#` by `::`."""
    return repr(value).replace("#", "::") == repr(default).replace("#", "::")


def _describe_unused_path(path: EntryPath, config: Mapping[str, Any], defaults: Mapping[str, Any]) -> str:
    used_paths = _find_used_paths(config)
    depth = next(depth for depth in range(1, len(path) + 1) if not _is_covered(path[:depth], used_paths))
    entry_id = "#".join(path[:depth])
    known_ids = {"#".join(known_path[:depth]) for known_path, _ in iterate_leaves(defaults)} - {entry_id}
    suggestion = "".join(
        f" Did you mean {match!r}?" for match in difflib.get_close_matches(entry_id, known_ids, 1, 0.8)
    )
    return f"The config entry {entry_id!r} has no effect: nothing in this bundle refers to it.{suggestion}"
