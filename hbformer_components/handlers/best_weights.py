"""Selection of the weights that a run keeps."""

from hbformer_components.bundle.weights import get_half_state_dict
from hbformer_components.engines.phases import TrainingPhase
from hbformer_components.engines.trainer import Trainer
from hbformer_components.handlers.base import TrainingHandler


class BestWeightsHandler(TrainingHandler):
    """Keeps the weights with the highest `val_score` in `state.best_weights`. With no scores, it keeps the latest."""

    def attach(self, trainer: Trainer) -> None:
        trainer.add_event_handler(TrainingPhase.SELECT_WEIGHTS, self._select_weights)

    def _select_weights(self, trainer: Trainer) -> None:
        state = trainer.state
        row = state.history[-1]
        if "val_score" in row:
            is_best = "val_score" not in state.best_row or row["val_score"] > state.best_row["val_score"]
        else:
            is_best = "val_score" not in state.best_row and (state.finished or state.validated_epoch == state.epoch)
        if is_best:
            state.best_weights = get_half_state_dict(trainer.network)
            state.best_row = row
