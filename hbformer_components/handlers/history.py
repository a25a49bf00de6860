"""The table of a run's epochs."""

from hbformer_components.engines.phases import TrainingPhase
from hbformer_components.engines.trainer import Trainer
from hbformer_components.files import write_csv
from hbformer_components.handlers.base import RunHandler, add_writing_handler


class TrainingHistoryHandler(RunHandler):
    """Writes `state.history` to `history.csv`."""

    def attach(self, trainer: Trainer) -> None:
        super().attach(trainer)
        add_writing_handler(trainer, TrainingPhase.RECORD_EPOCH, self._write_history)
        # A process that was killed after its last checkpoint has not written the last row.
        add_writing_handler(trainer, TrainingPhase.WRITE_OUTPUTS, self._write_history)

    def _write_history(self, trainer: Trainer) -> None:
        write_csv(self.run.directory.path / "history.csv", trainer.state.history)
