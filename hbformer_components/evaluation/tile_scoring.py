"""Scoring masks and classes together, in validation and in `run evaluating`."""

import logging
import math
from statistics import fmean

import ignite.distributed as idist
import numpy as np
from torch import nn

from hbformer_components.data import LabelledScan
from hbformer_components.data.tiles import NO_CLASS, get_class_index
from hbformer_components.errors import ConfigError
from hbformer_components.evaluation.scorer import Scorer
from hbformer_components.evaluation.volume_scoring import CaseDice, VolumeValidation
from hbformer_components.inferers import Prediction
from hbformer_components.labels import Labels
from hbformer_components.metrics.classification import calibrate_temperature, score_classes
from hbformer_components.networks import CRCHybrid
from hbformer_components.reports.tiles import ScoredTile, write_tile_evaluation
from hbformer_components.writers.directory import publish_outputs

logger = logging.getLogger(__name__)


def _get_class_probabilities(prediction: Prediction) -> np.ndarray:
    assert prediction.class_probabilities is not None
    return np.array(list(prediction.class_probabilities.values()))


class TileValidation:
    """Scores masks and classes in validation, and fits the classifier's temperature, which is saved with the weights.

    Args:
        labels: the structures of the mask.
        classes: the tissue classes.
        network: the network in training. A temperature is fitted only if it is a `CRCHybrid`.
        choose_by: the metric that is averaged with Dice to rank checkpoints. ``"likelihood"``, the geometric mean of
            the true classes' calibrated probabilities, is less noisy on a few hundred tiles than ``"accuracy"``.
    """

    def __init__(self, labels: Labels, classes: Labels, network: nn.Module, choose_by: str = "likelihood") -> None:
        if choose_by not in ("likelihood", "accuracy"):
            raise ConfigError(f"choose_by must be 'likelihood' or 'accuracy', got {choose_by!r}.")
        self.mask_validation = VolumeValidation(labels)
        self.classes = classes
        self.network = network
        self.choose_by = choose_by

    def score_case(self, item: LabelledScan, prediction: Prediction) -> tuple[CaseDice, np.ndarray, int]:
        dice = self.mask_validation.score_case(item, prediction)
        return dice, _get_class_probabilities(prediction), get_class_index(item.case, self.classes)

    def aggregate_scores(self, scores: list[tuple[CaseDice, np.ndarray, int]]) -> dict[str, float]:
        metrics = self.mask_validation.aggregate_scores(dice for dice, _, _ in scores)
        classified = [(dice[0], probabilities, target) for dice, probabilities, target in scores if target != NO_CLASS]
        if not classified:
            return metrics
        patients, probabilities, targets = map(np.array, zip(*classified, strict=True))
        if isinstance(self.network, CRCHybrid):
            temperature = self.network.classifier.temperature
            fitted_temperature, probabilities = calibrate_temperature(probabilities, targets, float(temperature))
            temperature.fill_(fitted_temperature)
        summary = score_classes(probabilities, targets, self.classes.names, patients.tolist())
        metrics |= {
            "accuracy": summary.accuracy.mean,
            "macro_f1": summary.macro["f1"] or 0.0,
            "likelihood": math.exp(-summary.log_loss),
        }
        return metrics | {"score": fmean((metrics["score"], metrics[self.choose_by]))}


class TileScoring:
    """Scores masks through `scorer` and classes beside them, and writes the tables and the report."""

    def __init__(self, classes: Labels, scorer: Scorer) -> None:
        self.classes = classes
        self.scorer = scorer

    def score_case(self, item: LabelledScan, prediction: Prediction) -> ScoredTile:
        target = get_class_index(item.case, self.classes)
        return ScoredTile(*self.scorer.score(item, prediction.mask), _get_class_probabilities(prediction), target)

    def aggregate_scores(self, scores: list[ScoredTile]) -> dict[str, float]:
        if idist.get_rank():
            return {}
        scorer = self.scorer
        options = {"protocol": scorer.protocol, **scorer.selection.describe()}
        with publish_outputs(scorer.output_dir, "scores", scorer.overwrite) as staging_directory:
            mask_summary, class_summary = write_tile_evaluation(
                staging_directory, scores, scorer.labels, self.classes, scorer.report, **options
            )
        logger.info("%s\n%s\nThe scores are in %s.", mask_summary, class_summary, scorer.output_dir)
        return {"score": fmean((mask_summary.mean_dice, class_summary.accuracy.mean))}
