"""Validation during training."""

import logging

from hbformer_components.engines.evaluator import CaseEvaluator
from hbformer_components.engines.phases import TrainingPhase
from hbformer_components.engines.trainer import Trainer, check_positive_integer, select_history_metrics
from hbformer_components.handlers.base import TrainingHandler

logger = logging.getLogger(__name__)


class PeriodicValidationHandler(TrainingHandler):
    """Runs `validator` every `interval` epochs and after the last, and adds its metrics to the epoch's history row."""

    def __init__(self, validator: CaseEvaluator, interval: int = 1) -> None:
        check_positive_integer("val_interval", interval)
        self.validator = validator
        self.interval = interval

    def attach(self, trainer: Trainer) -> None:
        trainer.add_event_handler(TrainingPhase.PREPARE, self._check_cases)
        trainer.add_event_handler(TrainingPhase.VALIDATE, self._validate)

    def _check_cases(self, trainer: Trainer) -> None:
        if trainer.state.finished:
            return
        if not self.validator.case_count:
            logger.warning("There are no validation cases, so the run keeps the weights of its last epoch.")
        self.validator.check_cases()

    def _validate(self, trainer: Trainer) -> None:
        state = trainer.state
        if state.epoch % self.interval and not state.finished:
            return
        self.validator.run(state.epoch)
        state.validated_epoch = state.epoch
        state.history[-1] |= select_history_metrics(self.validator.state.metrics, "val_")
        state.history[-1]["minutes"] = trainer.elapsed_minutes
