"""Saving a run after every epoch, and resuming it."""

import json
import logging
from typing import Any

from hbformer_components.bundle.weights import write_torch_file
from hbformer_components.engines.phases import TrainingPhase
from hbformer_components.engines.run_directory import CHECKPOINT_FORMAT
from hbformer_components.engines.trainer import Trainer
from hbformer_components.errors import StoredFileError, wrap_read_errors
from hbformer_components.handlers.base import RunHandler, add_writing_handler

logger = logging.getLogger(__name__)

_STATE_KEYS = ("epoch", "iteration", "history", "best_weights", "best_row", "finished", "rate_factor")


class CheckpointHandler(RunHandler):
    """Resumes from the run's checkpoint if there is one, and replaces it atomically after every epoch.

    No random state is stored, because every sample and every step is seeded by its number.
    """

    def attach(self, trainer: Trainer) -> None:
        super().attach(trainer)
        trainer.add_event_handler(TrainingPhase.LOAD_STATE, self._load_checkpoint)
        add_writing_handler(trainer, TrainingPhase.SAVE_CHECKPOINT, self._save_checkpoint)

    def _load_checkpoint(self, trainer: Trainer) -> None:
        directory = self.run.directory
        if not directory.checkpoint_path.exists():
            return
        checkpoint = directory.read_checkpoint()
        state = trainer.state
        with wrap_read_errors(directory.checkpoint_path, StoredFileError):
            for name, component in _get_stateful_components(trainer).items():
                component.load_state_dict(checkpoint[name])
            for key in _STATE_KEYS:
                setattr(state, key, checkpoint[key])
            self.run.inherited_provenance = checkpoint["inherited"]
        # Format 1 has no training metrics.
        state.best_metric, state.best_metric_epoch = checkpoint.get("best_train_metric", (-1, -1))
        self.run.was_finished = state.finished and directory.result_path.exists()
        if self.run.was_finished:
            logger.info("%s has already finished, after epoch %d.", directory.path, state.epoch)
        else:
            logger.info("Resuming %s after epoch %d.", directory.path, state.epoch)

    def _save_checkpoint(self, trainer: Trainer) -> None:
        state = trainer.state
        checkpoint = {
            "format": CHECKPOINT_FORMAT,
            "settings": json.dumps(self.run.settings),
            "inherited": self.run.inherited_provenance,
            "best_train_metric": (float(state.best_metric), state.best_metric_epoch),
            **{name: component.state_dict() for name, component in _get_stateful_components(trainer).items()},
            **{key: getattr(state, key) for key in _STATE_KEYS},
        }
        write_torch_file(self.run.directory.checkpoint_path, checkpoint)


def _get_stateful_components(trainer: Trainer) -> dict[str, Any]:
    return {
        "network": trainer.network,
        "optimizer": trainer.optimizer,
        "grad_scaler": trainer.grad_scaler,
        **{f"lr_scheduler_{index}": scheduler for index, scheduler in enumerate(trainer.lr_schedulers)},
    }
