"""Datasets with a JSON description: a Decathlon or nnU-Net `dataset.json`, or a MONAI datalist."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from hbformer_components.data.layouts.pairing import Pair, get_stem_key, list_files, make_keys_unique, pair_files
from hbformer_components.errors import DatasetError, wrap_read_errors
from hbformer_components.io.source import split_file_name

_SECTION_SPLITS = {
    "training": None,
    "train": None,
    "validation": "validation",
    "val": "validation",
    "valid": "validation",
    "test": "test",
    "testing": "test",
}
_MAX_CHANNEL_COUNT = 10


@dataclass(frozen=True)
class DatasetDescription:
    """The pairs of a dataset, a message for each unused entry, and `value_names` and `regions` as in `Case`."""

    pairs: list[Pair]
    left_out: list[str]
    value_names: dict[int, str]
    regions: dict[str, tuple[int, ...]]


def read_description(path: Path) -> DatasetDescription:
    """Read the description in `path`. If it lists no cases, pair the files in its directory."""
    with wrap_read_errors(path, DatasetError):
        content = json.loads(path.read_bytes())
        if not isinstance(content, dict):
            content = {"training": content}
        content = {key.strip().casefold(): value for key, value in content.items()}
        value_names, regions = _parse_labels(content.get("labels") or {})
        if any(isinstance(content.get(section), list) for section in _SECTION_SPLITS):
            pairs, left_out = _read_listed_pairs(path.parent, content)
        else:
            pairs, left_out = pair_files(path.parent, list_files(path.parent))
    return DatasetDescription(pairs, left_out, value_names, regions)


def _read_listed_pairs(root: Path, content: Mapping[str, Any]) -> tuple[list[Pair], list[str]]:
    pairs = []
    left_out = []
    for section, split in _SECTION_SPLITS.items():
        for entry in content.get(section) or []:
            if not isinstance(entry, dict) or not entry.get("label"):
                if split != "test":
                    left_out.append(f"{entry}: no mask")
                continue
            if not entry.get("image"):
                raise DatasetError(f'the entry {entry} of "{section}" has no "image"')
            names = [entry["image"]] if isinstance(entry["image"], str) else entry["image"]
            images = tuple(file for name in names for file in _find_channel_files(root / name.replace("\\", "/")))
            mask = root / entry["label"].replace("\\", "/")
            if missing := [file for file in (*images, mask) if not file.exists()]:
                left_out.append(f"{missing[0]}: listed, but missing")
            else:
                pairs.append(Pair(get_stem_key(mask.name), images, mask, split))
    if len({pair.key for pair in pairs}) < len(pairs) or not all(pair.key for pair in pairs):
        pairs = [replace(pair, key=f"{pair.mask.parent.name}/{pair.key}".rstrip("/")) for pair in pairs]
    splits_by_images: dict[tuple[Path, ...], str | None] = {}
    for pair in pairs:
        if splits_by_images.setdefault(pair.images, pair.split) != pair.split:
            raise DatasetError(f"lists {pair.images[0].name} in two splits. Remove one of the entries.")
    return make_keys_unique(pairs), left_out


def _find_channel_files(path: Path) -> list[Path]:
    """Return the files of a listed image. nnU-Net v1 lists `case.nii.gz` for `case_0000.nii.gz`, `case_0001.nii.gz`."""
    if path.exists():
        return [path]
    stem = split_file_name(path.name)[0]
    suffix = path.name[len(stem) :]
    channels = (path.with_name(f"{stem}_{index:04}{suffix}") for index in range(_MAX_CHANNEL_COUNT))
    return [file for file in channels if file.exists()] or [path]


def _parse_labels(labels: Any) -> tuple[dict[int, str], dict[str, tuple[int, ...]]]:
    """Return the name of each value, and the values of each region.

    The Decathlon maps values to names. nnU-Net maps names to a value, or to a list of values, which is a region. A
    value is then named after the smallest region that contains it.
    """
    if not isinstance(labels, dict):
        raise DatasetError(f'"labels" must be an object such as {{"1": "liver"}}, got {type(labels).__name__}')
    if all(key.strip().isdigit() for key in labels):
        return {int(value): str(name).strip() for value, name in labels.items()}, {}
    regions = {}
    for name, entry in labels.items():
        values = entry if isinstance(entry, list) else [entry]
        if not all(str(value).strip().isdigit() for value in values):
            raise DatasetError(
                f'"labels" must map only values to names or only names to values, got {name!r}: {entry!r}'
            )
        regions[name.strip()] = tuple(map(int, values))
    value_names: dict[int, str] = {}
    for name in sorted(regions, key=lambda name: len(regions[name])):
        for value in regions[name]:
            value_names.setdefault(value, name)
    has_regions = any(len(values) > 1 for values in regions.values())
    return dict(sorted(value_names.items())), regions if has_regions else {}
