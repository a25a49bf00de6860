"""Early stopping."""

import logging

from hbformer_components.engines.phases import TrainingPhase
from hbformer_components.engines.trainer import Trainer
from hbformer_components.handlers.base import TrainingHandler

logger = logging.getLogger(__name__)


class EarlyStoppingHandler(TrainingHandler):
    """Ends the run after `patience` consecutive validations without a better score. None never ends it."""

    def __init__(self, patience: int | None = None) -> None:
        self.patience = patience

    def attach(self, trainer: Trainer) -> None:
        if self.patience:
            trainer.add_event_handler(TrainingPhase.CHECK_STOPPING, self._stop_if_stalled, self.patience)

    def _stop_if_stalled(self, trainer: Trainer, patience: int) -> None:
        state = trainer.state
        best_epoch = state.best_row.get("epoch", state.epoch)
        if sum("val_score" in row and row["epoch"] > best_epoch for row in state.history) >= patience:
            logger.info("Stopping early: %d validations were no better than epoch %d.", patience, best_epoch)
            state.finished = True
