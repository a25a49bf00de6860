"""The complete bundle in a run's directory."""

import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from hbformer_components.bundle import MODEL_KEYS, Bundle
from hbformer_components.bundle.entries import SHARED_TRANSFORM_KEYS, collect_entries
from hbformer_components.bundle.provenance import read_provenance_file
from hbformer_components.bundle.terms import write_terms
from hbformer_components.bundle.weights import read_state_dict, save_weights
from hbformer_components.engines.phases import TrainingPhase
from hbformer_components.engines.run_settings import FREE_OPTIONS
from hbformer_components.engines.trainer import Trainer
from hbformer_components.errors import ConfigError, WeightsError
from hbformer_components.files import write_json
from hbformer_components.handlers.base import RunHandler, add_writing_handler
from hbformer_components.reports.card import render_model_card
from hbformer_components.writers.bundle import write_bundle_copy

# The options with which the run's bundle reads and splits data as the run did.
_DATA_OPTIONS = ("mask_values", "units", "fold", "folds", "test_patients", "patient_pattern", "split_by")
_TABLE_OPTIONS = ("patient_table", "split_table")


class RunBundleHandler(RunHandler):
    """Makes the run's directory a bundle with the best weights so far, and with the run's model and data options."""

    def attach(self, trainer: Trainer) -> None:
        super().attach(trainer)
        add_writing_handler(trainer, TrainingPhase.RECORD_EPOCH, self._write_if_improved)
        add_writing_handler(trainer, TrainingPhase.WRITE_OUTPUTS, self._write_final_bundle)

    def _write_if_improved(self, trainer: Trainer) -> None:
        if trainer.state.best_row.get("epoch") == trainer.state.epoch and not trainer.state.finished:
            self._write_bundle(trainer, self.run.bundle)

    def _write_final_bundle(self, trainer: Trainer) -> None:
        if self.run.was_finished:
            self._repair_bundle(trainer, self.run.bundle)
        else:
            self._write_bundle(trainer, self.run.bundle)

    def _repair_bundle(self, trainer: Trainer, bundle: Bundle) -> None:
        """Rewrite only missing and damaged files, because the user may have edited or retrained a finished bundle."""
        config_names = [*self.run.source.list_config_names(), "metadata"]
        if damaged_names := [name for name in config_names if not _has_readable_config(bundle, name)]:
            with tempfile.TemporaryDirectory() as directory:
                intact = Bundle(Path(directory))
                self._write_bundle(trainer, intact)
                for name in damaged_names:
                    write_json(bundle.get_config_path(name), intact.read_config(name))
        if not _has_readable_weights(bundle):
            save_weights(bundle, trainer.state.best_weights, self.run.create_provenance(trainer.state.best_row))

    def _write_bundle(self, trainer: Trainer, bundle: Bundle) -> None:
        run = self.run
        provenance = run.create_provenance(trainer.state.best_row)
        card_settings = {key: run.config[key] for key in (*MODEL_KEYS, *_DATA_OPTIONS) if key in run.config}
        card = render_model_card(card_settings, provenance)
        write_bundle_copy(run.source, bundle.root, _collect_changes(run.config), card)
        write_terms(bundle, provenance["terms"])
        save_weights(bundle, trainer.state.best_weights, provenance)


def _collect_changes(config: Mapping[str, Any]) -> dict[str, Any]:
    keys = (*MODEL_KEYS, *_DATA_OPTIONS, *_TABLE_OPTIONS, *SHARED_TRANSFORM_KEYS, "augmentation", "imports")
    changes = {key: value for key, value in collect_entries(config, keys).items() if key not in FREE_OPTIONS}
    for key in _TABLE_OPTIONS:
        if changes.get(key) and not str(changes[key]).startswith(("$", "@")):
            changes[key] = str(Path(str(changes[key])).expanduser().absolute())
    return changes | {"start_weights": None}


def _has_readable_config(bundle: Bundle, name: str) -> bool:
    try:
        bundle.read_config(name)
    except ConfigError:
        return False
    return True


def _has_readable_weights(bundle: Bundle) -> bool:
    if read_provenance_file(bundle.weights_path) is None:
        return False
    try:
        read_state_dict(bundle.weights_path)
    except WeightsError:
        return False
    return True
