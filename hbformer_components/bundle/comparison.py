"""Comparison of configs by their effect, across formats and spellings."""

from collections.abc import Mapping
from typing import Any

from hbformer_components.bundle.entries import SHARED_TRANSFORM_KEYS
from hbformer_components.bundle.migration import migrate_config

# Every bundle has these transforms, and none of them depends on the model.
_STOCK_TRANSFORMS = ("LoadImaged", "EnsureChannelFirstd", "RestoreInputGridd", "DropChannelForLabeld")
# Neither changes a result: `modality` only rejects inputs.
_IGNORED_KEYS = ("_desc_", "modality")


def normalize_config(config: Mapping[str, Any]) -> dict[str, Any]:
    """Return `config` migrated, with `#` spelled `::`, and without entries that do not affect results.

    Two configs that compute the same have equal top-level entries in this form.
    """
    normalized = _normalize_value(migrate_config(config))
    for key in SHARED_TRANSFORM_KEYS:
        entry = normalized.get(key) or []
        transforms = entry.get("transforms", [entry]) if isinstance(entry, dict) else entry
        if isinstance(transforms, list):
            normalized[key] = [transform for transform in transforms if not _is_stock_transform(transform)]
    return normalized


def _is_stock_transform(transform: Any) -> bool:
    return isinstance(transform, dict) and str(transform.get("_target_")).endswith(_STOCK_TRANSFORMS)


def _normalize_value(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _normalize_value(item) for key, item in value.items() if key not in _IGNORED_KEYS}
    if isinstance(value, list | tuple):
        return [_normalize_value(item) for item in value]
    return value.replace("#", "::") if isinstance(value, str) else value
