"""The record of a run's settings."""

import logging

from hbformer_components.engines.phases import TrainingPhase
from hbformer_components.engines.run_directory import RUN_FORMAT
from hbformer_components.engines.trainer import Trainer
from hbformer_components.engines.training_run import get_versions
from hbformer_components.files import remove_partial_files, write_json
from hbformer_components.handlers.base import RunHandler, add_writing_handler

logger = logging.getLogger(__name__)


class RunRecordHandler(RunHandler):
    """Writes the settings, the split and the versions to `run.json`, unless a resumed run has an intact one."""

    def attach(self, trainer: Trainer) -> None:
        super().attach(trainer)
        add_writing_handler(trainer, TrainingPhase.PREPARE, self._write_record)

    def _write_record(self, trainer: Trainer) -> None:
        run = self.run
        remove_partial_files(run.directory.path)
        if not trainer.state.epoch:
            logger.info("Training into %s.", run.directory.path)
        elif run.directory.read_record():
            return
        patients = {split: {case.name: case.patient for case in cases} for split, cases in run.cases.items()}
        record = {"format": RUN_FORMAT, "settings": run.settings, "split": patients, "versions": get_versions()}
        write_json(run.directory.record_path, record)
