"""The record that marks a run as finished."""

import logging

from hbformer_components.bundle.weights import have_equal_files
from hbformer_components.engines.phases import TrainingPhase
from hbformer_components.engines.trainer import Trainer
from hbformer_components.errors import StoredFileError
from hbformer_components.files import check_format_version, read_json_object, write_json
from hbformer_components.handlers.base import RunHandler, add_writing_handler

logger = logging.getLogger(__name__)

_RESULT_FORMAT = 1


class RunResultHandler(RunHandler):
    """Writes `result.json` after all other outputs, and logs where the weights are."""

    def attach(self, trainer: Trainer) -> None:
        super().attach(trainer)
        trainer.add_event_handler(TrainingPhase.PREPARE, self._has_result)
        add_writing_handler(trainer, TrainingPhase.RECORD_RESULT, self._write_result)

    def _has_result(self) -> bool:
        """Return whether `result.json` is intact. A newer format is an error."""
        path = self.run.directory.result_path
        try:
            result = read_json_object(path)
        except StoredFileError:
            return False
        check_format_version(result, _RESULT_FORMAT, path)
        return "best" in result

    def _write_result(self, trainer: Trainer) -> None:
        run = self.run
        reason = run.replacement_skip_reason
        if reason is None or not (run.was_finished and self._has_result()):
            was_replaced = run.was_finished and have_equal_files(run.source.weights_path, run.bundle.weights_path)
            is_replaced = reason is None or was_replaced
            result = {"format": _RESULT_FORMAT, "best": trainer.state.best_row, "replaced_weights": is_replaced}
            write_json(run.directory.result_path, result)
        outcome = "now holds its weights" if reason is None else f"is not replaced: {reason}"
        logger.info("The trained bundle is %s. %s %s.", run.directory.path, run.source.weights_path, outcome)
