"""The HTML report of a run."""

from hbformer_components.engines.phases import TrainingPhase
from hbformer_components.engines.trainer import Trainer
from hbformer_components.handlers.base import RunHandler, add_writing_handler
from hbformer_components.reports import write_training_report


class TrainingReportHandler(RunHandler):
    """Writes `report.html` at the end of the run."""

    def attach(self, trainer: Trainer) -> None:
        super().attach(trainer)
        add_writing_handler(trainer, TrainingPhase.WRITE_OUTPUTS, self._write_report)

    def _write_report(self, trainer: Trainer) -> None:
        summary = {"Bundle": self.run.source.name, "Seed": str(trainer.seed)}
        summary |= {f"{split.capitalize()} cases": str(len(cases)) for split, cases in self.run.cases.items()}
        write_training_report(self.run.directory.path / "report.html", trainer.state.history, summary)
