"""Scoring of volumes, in validation and in `run evaluating`."""

import logging
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import replace
from statistics import fmean

import ignite.distributed as idist

from hbformer_components.data import LabelledScan
from hbformer_components.evaluation.scorer import Scored, Scorer
from hbformer_components.inferers import Prediction
from hbformer_components.labels import Labels, exclude_ignored_voxels
from hbformer_components.metrics import compute_dice_scores

logger = logging.getLogger(__name__)

CaseDice = tuple[str, dict[int, float]]
"""A case's patient, and its Dice by label id."""


class VolumeValidation:
    """Computes Dice in 3D on the reference's grid, averaged over patients and then over structures."""

    def __init__(self, labels: Labels) -> None:
        self.labels = labels

    def score_case(self, item: LabelledScan, prediction: Prediction) -> CaseDice:
        return item.case.patient, compute_dice_scores(*exclude_ignored_voxels(prediction.mask, item.mask), self.labels)

    def aggregate_scores(self, scores: Iterable[CaseDice]) -> dict[str, float]:
        """Return each structure's mean Dice over patients, and the mean of those as `score`."""
        by_label: dict[int, dict[str, list[float]]] = defaultdict(lambda: defaultdict(list))
        for patient, dice_scores in scores:
            for label_id, dice in dice_scores.items():
                by_label[label_id][patient].append(dice)
        means = {
            f"dice_{self.labels.get_name(label_id)}": fmean(map(fmean, by_patient.values()))
            for label_id, by_patient in sorted(by_label.items())
        }
        return {"score": fmean(means.values() or [1.0]), **means}


class VolumeScoring:
    """Passes predictions to `scorer`, which computes all metrics and writes the tables and the report."""

    def __init__(self, scorer: Scorer) -> None:
        self.scorer = scorer

    def score_case(self, item: LabelledScan, prediction: Prediction) -> Scored:
        return self.scorer.score(replace(item, scan=prediction.scan), prediction.mask)

    def aggregate_scores(self, scores: list[Scored]) -> dict[str, float]:
        if idist.get_rank():
            return {}
        summary = self.scorer.write(scores)
        logger.info("%s\nThe scores are in %s.", summary, self.scorer.output_dir)
        return {"score": summary.mean_dice}
