"""The TensorBoard curves of a run."""

from hbformer_components.engines.phases import TrainingPhase
from hbformer_components.engines.trainer import Trainer
from hbformer_components.handlers.base import RunHandler, add_writing_handler


class TensorBoardHistoryHandler(RunHandler):
    """Writes each epoch's history row as scalars into the run's `tensorboard` directory."""

    def attach(self, trainer: Trainer) -> None:
        super().attach(trainer)
        add_writing_handler(trainer, TrainingPhase.RECORD_EPOCH, self._write_scalars)

    def _write_scalars(self, trainer: Trainer) -> None:
        # Evaluation imports this package too, and does not need TensorBoard.
        from torch.utils.tensorboard import SummaryWriter

        row = trainer.state.history[-1]
        with SummaryWriter(str(self.run.directory.path / "tensorboard")) as writer:
            for name in row.keys() - {"epoch"}:
                writer.add_scalar(name, row[name], row["epoch"])
