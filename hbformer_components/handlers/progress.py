"""Progress output during training."""

import logging
import math
import sys
import time

import ignite.distributed as idist
from ignite.engine import Events
from ignite.handlers import ProgressBar

from hbformer_components.engines.phases import TrainingPhase
from hbformer_components.engines.trainer import Trainer
from hbformer_components.handlers.base import TrainingHandler

logger = logging.getLogger(__name__)


class ProgressHandler(TrainingHandler):
    """Logs each epoch. Steps appear as a bar on a terminal, and otherwise as a line every `interval_seconds`."""

    def __init__(self, interval_seconds: float = 60.0) -> None:
        self.interval_seconds = interval_seconds
        self._last_log_time = -math.inf

    def attach(self, trainer: Trainer) -> None:
        if idist.get_rank():
            return
        if sys.stderr.isatty():
            ProgressBar().attach(trainer)
        else:
            trainer.add_event_handler(Events.ITERATION_COMPLETED, self._log_step)
        trainer.add_event_handler(TrainingPhase.RECORD_EPOCH, self._log_epoch)

    def _log_step(self, trainer: Trainer) -> None:
        if time.monotonic() - self._last_log_time < self.interval_seconds:
            return
        self._last_log_time = time.monotonic()
        state = trainer.state
        step = (state.iteration - 1) % state.epoch_length + 1
        position = f"Epoch {state.epoch}/{state.max_epochs}, step {step}/{state.epoch_length}"
        logger.info("%s: loss %.4f, %.1f min", position, float(state.output[0]["loss"]), trainer.elapsed_minutes)

    def _log_epoch(self, trainer: Trainer) -> None:
        row = trainer.state.history[-1]
        validation = f", validation {row['val_score']:.4f}" if "val_score" in row else ""
        position = f"Epoch {row['epoch']}/{trainer.state.max_epochs}"
        logger.info("%s: loss %.4f%s, %.1f min", position, row["loss"], validation, row["minutes"])
