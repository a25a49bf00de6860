"""The starting weights of a new run."""

import logging
from pathlib import Path
from typing import Any

import ignite.distributed as idist
from monai.handlers import CheckpointLoader

from hbformer_components.bundle.directory import compute_file_digest
from hbformer_components.bundle.provenance import read_provenance
from hbformer_components.bundle.terms import read_weights_terms
from hbformer_components.bundle.weights import transfer_weights
from hbformer_components.engines.phases import TrainingPhase
from hbformer_components.engines.trainer import Trainer
from hbformer_components.engines.training_run import TrainingRun
from hbformer_components.handlers.base import RunHandler

logger = logging.getLogger(__name__)

# At the full learning rate, a few new scans would undo what the weights have learnt.
_FINETUNING_RATE_FACTOR = 0.1


class WeightInitializationHandler(RunHandler):
    """Loads the starting weights of a run that has no checkpoint. The first applicable source is used.

    A stock `CheckpointLoader`, such as the one that MONAI Label adds, precedes all sources except `finetune`.

    Args:
        run: the run.
        finetune: start from the bundle's own `model.pt`, at a tenth of the default schedule's learning rate.
        start_weights: a file, relative to the bundle. The tensors with matching names and shapes are loaded.
        pretrained: the encoder's ImageNet weights. ``"imagenet"`` downloads them, and a path names their file or
            directory. None leaves the encoder random.
    """

    def __init__(
        self, run: TrainingRun, finetune: bool = False, start_weights: str | None = None, pretrained: str | None = None
    ) -> None:
        super().__init__(run)
        self.finetune = finetune
        self.start_weights = start_weights
        self.pretrained = pretrained

    def attach(self, trainer: Trainer) -> None:
        super().attach(trainer)
        trainer.add_event_handler(TrainingPhase.LOAD_STATE, self._load_weights)

    def _load_weights(self, trainer: Trainer) -> None:
        run = self.run
        if run.directory.checkpoint_path.exists():
            return
        loaded_paths = [
            Path(handler.load_path).resolve()
            for handler in trainer.handlers
            if isinstance(handler, CheckpointLoader) and trainer.network in handler.load_dict.values()
        ]
        # The bundle's own file is loaded again, because MONAI Label's loader accepts damaged and mismatched weights.
        if self.finetune or run.source.weights_path.resolve() in loaded_paths:
            self._transfer_weights(trainer, run.source.weights_path)
            trainer.state.rate_factor = _FINETUNING_RATE_FACTOR
        elif loaded_paths:
            run.inherited_provenance = _describe_weights(loaded_paths[-1])
        elif self.start_weights:
            self._transfer_weights(trainer, run.source.root / Path(str(self.start_weights)).expanduser())
        elif self.pretrained:
            # timm takes a second to import, and inference never needs it.
            from hbformer_components.bundle.pretrained import load_pretrained

            with idist.one_rank_first(local=True):
                names = load_pretrained(trainer.network, self.pretrained)
            run.inherited_provenance = {"name": ", ".join(names)}

    def _transfer_weights(self, trainer: Trainer, path: Path) -> None:
        mismatched_keys = transfer_weights(trainer.network, path)
        self.run.inherited_provenance = _describe_weights(path)
        logger.info("Starting from %s. New tensors: %s.", path, ", ".join(mismatched_keys) or "none")


def _describe_weights(path: Path) -> dict[str, Any]:
    """Return the provenance of trained weights. It has `sha256` and `terms` even if nothing was recorded."""
    return read_provenance(path) | {"sha256": compute_file_digest(path), "terms": read_weights_terms(path)}
