"""The evaluator of validation and of `run evaluating`."""

from collections.abc import Sequence
from typing import Any, Protocol

import ignite.distributed as idist
import torch
from ignite.engine import Events
from ignite.handlers import ProgressBar
from monai.engines import Evaluator
from monai.engines.utils import IterationEvents
from torch import nn

from hbformer_components.data import CaseDataset, LabelledScan
from hbformer_components.engines.logger import engine_logger
from hbformer_components.errors import prefix_input_errors
from hbformer_components.inferers import InferencePipeline, Prediction
from hbformer_components.inferers.pipeline import create_engine_output


class Scoring(Protocol):
    """How a `CaseEvaluator` scores its predictions."""

    def score_case(self, item: LabelledScan, prediction: Prediction) -> Any:
        """Return a small, picklable result for one case."""

    def aggregate_scores(self, scores: list) -> dict[str, float]:
        """Return the metrics of all results. The metric `score` ranks checkpoints: higher is better."""


class CaseEvaluator(Evaluator):
    """Runs the inference pipeline on each case exactly once, across all processes, and fills `state.metrics`.

    After each case, `state.output` and `state.batch` hold ``image``, ``pred`` and ``label`` on the reference's grid,
    `state.case` is the `Case`, and `state.prediction` the `Prediction`.

    Args:
        device: the network's device.
        dataset: the labelled cases.
        network: its weights are read at the start of each run.
        pipeline: produces the predictions.
        scoring: turns them into metrics.
        val_handlers: see `monai.engines.Evaluator`.
        evaluator_options: further arguments of `monai.engines.Evaluator`, such as `key_val_metric`.
    """

    def __init__(
        self,
        device: torch.device | str,
        dataset: CaseDataset,
        network: nn.Module,
        pipeline: InferencePipeline,
        scoring: Scoring,
        val_handlers: Sequence = (),
        **evaluator_options: Any,
    ) -> None:
        self.case_count = len(dataset)
        local_indices = range(idist.get_rank(), self.case_count, idist.get_world_size())
        # MONAI attaches additional metrics only if there is a key metric.
        if not evaluator_options.get("key_val_metric"):
            evaluator_options["key_val_metric"] = evaluator_options.pop("additional_metrics", None) or None
        super().__init__(device, local_indices, decollate=False, **evaluator_options)
        self.logger = engine_logger
        self.dataset = dataset
        self.network = network
        self.pipeline = pipeline
        self.scoring = scoring
        self._scores: dict[int, Any] = {}
        self.add_event_handler(Events.EPOCH_COMPLETED, self._aggregate_scores)
        self._register_handlers(val_handlers)
        if idist.get_rank() == 0:
            ProgressBar(desc="Scoring", disable=None).attach(self)

    def check_cases(self) -> None:
        """Read and validate every case, so that a faulty one fails before training and not at the first validation."""
        for index in self.data_loader:
            item = self.dataset[index]
            with prefix_input_errors(item.case.images[0]):
                self.pipeline.preprocessor.validate_scan(item.scan)

    def run(self, global_epoch: int = 1) -> None:  # type: ignore[override]
        self._scores = {}
        self.state.metrics = {}
        if not self.state.epoch_length:
            self._aggregate_scores()
            return
        with self.pipeline.create_predictor(self.network) as self._predictor:
            super().run(global_epoch)

    def _iteration(self, engine: Evaluator, index: Any) -> Any:
        self.state.output = self.state.batch = self.state.prediction = None
        item = self.dataset[index]
        with prefix_input_errors(item.case.images[0]):
            prediction = self.pipeline(item.scan, self._predictor)
        self._scores[index] = self.scoring.score_case(item, prediction)
        self.state.case = item.case
        self.state.prediction = prediction
        self.state.output = create_engine_output(prediction, item.mask)
        self.state.batch = [dict(self.state.output[0])]
        self.fire_event(IterationEvents.FORWARD_COMPLETED)
        self.fire_event(IterationEvents.MODEL_COMPLETED)
        return self.state.output

    def _aggregate_scores(self) -> None:
        scores_by_rank: list[Any] = [self._scores] * idist.get_world_size()
        if len(scores_by_rank) > 1:
            torch.distributed.all_gather_object(scores_by_rank, self._scores)
        scores = {index: score for rank_scores in scores_by_rank for index, score in rank_scores.items()}
        if scores:
            self.state.metrics |= self.scoring.aggregate_scores([scores[index] for index in sorted(scores)])
