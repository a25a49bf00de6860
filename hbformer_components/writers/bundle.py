"""Writing a new bundle from an existing one."""

import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from hbformer_components.bundle import Bundle
from hbformer_components.bundle.entries import (
    SHARED_TRANSFORM_KEYS,
    SPEC_KEYS,
    collect_entries,
    get_component_arguments,
)
from hbformer_components.files import write_atomically, write_json, write_text
from hbformer_components.transforms import create_spec

# MONAI Label needs these in `inference.json`. Training works without them, so its config may omit them.
_FIRST_TRANSFORMS = ("LoadImaged", "EnsureChannelFirstd")
_LAST_TRANSFORMS = ("RestoreInputGridd", "DropChannelForLabeld")


def write_bundle_copy(source: Bundle, directory: Path, changes: Mapping[str, Any], card: str) -> Bundle:
    """Write a copy of `source` without its weights and their scores.

    Args:
        source: the bundle to copy. Its configs are migrated.
        directory: the directory of the copy.
        changes: new values for top-level entries of `train.json` and `inference.json`. Each goes to the files that
            have the entry or refer to it. Shared transforms go to `inference.json` only.
        card: the model card of the copy.
    """
    copy = Bundle(directory)
    for pattern in ("LICENSE", "studies.json", "docs/*.txt", "configs/*.conf", "scripts/**/*.py"):
        for path in source.root.glob(pattern):
            with write_atomically(directory / path.relative_to(source.root)) as partial_path:
                shutil.copyfile(path, partial_path)
    for name in source.list_config_names():
        config = source.read_config(name)
        if name in ("train", "inference"):
            config = _apply_changes(config, changes)
        if name == "train":
            config |= dict.fromkeys(changes.keys() & SHARED_TRANSFORM_KEYS)
        write_json(copy.get_config_path(name), config)
    write_text(copy.card_path, card)
    metadata = _derive_metadata(source.read_config("metadata"), copy.read_config("inference"))
    write_json(copy.get_config_path("metadata"), metadata)
    return copy


def _apply_changes(config: dict[str, Any], changes: Mapping[str, Any]) -> dict[str, Any]:
    """Return `config` with those of `changes` that it has or that these refer to."""
    is_training = "train" in config
    keys = (config.keys() & changes.keys()) - (set(SHARED_TRANSFORM_KEYS) if is_training else set())
    changed = config | collect_entries(changes, keys)
    if "imports" in changes:
        custom_imports = [line for line in changes["imports"] if "hbformer_components" not in line]
        changed["imports"] = list(dict.fromkeys([*config["imports"], *custom_imports]))
    if not is_training:
        for key in keys.intersection(SHARED_TRANSFORM_KEYS):
            changed[key] = _add_required_transforms(changed[key], config[key])
    return changed


def _add_required_transforms(entry: Any, source_entry: Any) -> Any:
    """Add the transforms of `source_entry` that load an image or restore its grid, if `entry` lacks them."""
    transforms = _list_transforms(entry)

    def list_missing(class_names: tuple[str, ...]) -> list[Any]:
        missing_names = tuple(name for name in class_names if not any(_has_class(one, (name,)) for one in transforms))
        return [one for one in _list_transforms(source_entry) if _has_class(one, missing_names)]

    completed = [*list_missing(_FIRST_TRANSFORMS), *transforms, *list_missing(_LAST_TRANSFORMS)]
    return entry if completed == transforms else {"_target_": "Compose", "transforms": completed}


def _list_transforms(entry: Any) -> list[Any]:
    transforms = entry["transforms"] if _has_class(entry, ("Compose",)) else entry
    return transforms if isinstance(transforms, list) else [transforms] if transforms else []


def _has_class(component: Any, class_names: tuple[str, ...]) -> bool:
    return isinstance(component, dict) and str(component.get("_target_")).endswith(class_names)


def _derive_metadata(metadata: dict[str, Any], config: Mapping[str, Any]) -> dict[str, Any]:
    """Update `metadata` to match the inference config, because MONAI's tools read the metadata alone."""
    spec = create_spec(config)
    data_format = metadata["network_data_format"]
    names = ["background", *config["labels"]["names"]]
    data_format["inputs"]["image"]["spatial_shape"] = list(spec.input_shape[1:])
    data_format["outputs"]["pred"] |= {
        "spatial_shape": list(spec.input_shape[1:]),
        "num_channels": len(names),
        "channel_def": {str(label_id): name for label_id, name in enumerate(names)},
    }
    spec.update_data_format(data_format, config)
    spec_arguments = next(get_component_arguments(config[key]) for key in SPEC_KEYS if key in config)
    return metadata | {"preprocessing": spec_arguments, "eval_metrics": {}}
