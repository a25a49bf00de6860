"""Migration of stored configs to the current format. Everything that opens a bundle or a run calls `migrate_config`."""

import copy
from collections.abc import Mapping
from typing import Any

from hbformer_components.bundle.migration.edits import insert_entries, is_base_config
from hbformer_components.bundle.migration.evaluation import migrate_evaluation
from hbformer_components.bundle.migration.inference import migrate_inference
from hbformer_components.bundle.migration.names import rename_references
from hbformer_components.bundle.migration.training import migrate_training, migrate_training_overrides
from hbformer_components.errors import StoredFileError

CONFIG_FORMAT = 2


def migrate_config(config: Mapping[str, Any]) -> dict[str, Any]:
    """Return a copy of `config` in the current format. The function is idempotent.

    Args:
        config: one config file, several merged files, or the settings of a run. Format 1 has no `config_format`.

    Raises:
        StoredFileError: if the config has a newer format.
    """
    version = config.get("config_format", 1)
    if version not in range(1, CONFIG_FORMAT + 1):
        raise StoredFileError(
            f"config_format is {version!r}, but this release reads formats up to {CONFIG_FORMAT}. "
            "Upgrade hbformer-components."
        )
    migrated = rename_references(copy.deepcopy(dict(config)))
    if version == 1:
        if is_base_config(migrated):
            insert_entries(migrated, {"config_format": CONFIG_FORMAT}, before="imports")
            insert_entries(migrated, {"resolved_config": None}, before="initialize")
        migrate_inference(migrated)
        migrate_training(migrated)
        migrate_evaluation(migrated)
    else:
        migrate_training_overrides(migrated)
    return migrated
