"""The base classes of the training handlers."""

from collections.abc import Callable

import ignite.distributed as idist

from hbformer_components.engines.phases import TrainingPhase
from hbformer_components.engines.trainer import Trainer
from hbformer_components.engines.training_run import TrainingRun


class TrainingHandler:
    """A handler that does not read `state.output`, and so permits a CUDA graph."""

    needs_step_outputs = False


class RunHandler(TrainingHandler):
    """A handler that uses the run's directory. The directory is locked while the trainer runs."""

    def __init__(self, run: TrainingRun) -> None:
        self.run = run

    def attach(self, trainer: Trainer) -> None:
        trainer.add_event_handler(TrainingPhase.CLAIM_DIRECTORY, lambda: self.run.directory)
        trainer.exit_stack.callback(self.run.release_directory)


def add_writing_handler(trainer: Trainer, phase: TrainingPhase, handler: Callable[[Trainer], None]) -> None:
    """Attach `handler` in the first process only, which is the one that writes files."""
    if idist.get_rank() == 0:
        trainer.add_event_handler(phase, handler)
