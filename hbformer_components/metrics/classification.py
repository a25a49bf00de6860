"""Scoring class probabilities, and calibrating them."""

from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean

import numpy as np
from scipy.special import log_softmax

from hbformer_components.metrics.bootstrap import Bootstrap, Estimate

CALIBRATION_BINS = 10
# If all validation tiles are correct, or all incorrect, an unbounded fit tends to 0 or to infinity.
TEMPERATURE_RANGE = (0.25, 8.0)
_TEMPERATURE_CANDIDATE_COUNT = 201
_MIN_PROBABILITY = 1e-40
_AVERAGED_METRICS = ("precision", "recall", "f1")


@dataclass(frozen=True)
class ClassScores:
    """The one-vs-rest scores of a class. A score is None where it is undefined, such as recall for an absent class.

    Args:
        tiles: the number of tiles of this class.
        roc: the false positive rates and the true positive rates of the ROC curve.
    """

    name: str
    tiles: int
    precision: float | None
    recall: float | None
    f1: float | None
    auc: float | None
    roc: tuple[list[float], list[float]]


@dataclass(frozen=True)
class CalibrationBin:
    """One bin of a reliability diagram: its tile count, their mean top probability, and their accuracy."""

    tiles: int
    confidence: float
    accuracy: float


@dataclass(frozen=True)
class ClassificationSummary:
    """The classification scores of a set of tiles.

    Args:
        accuracy: with an interval from resampling patients, since a patient's tiles are correlated.
        macro: precision, recall, F1 and AUC, averaged over the classes that are present or predicted.
        weighted: the same metrics, weighted by each class's tile count.
        confusion: a row for each true class, and a column for each predicted one.
        calibration_error: the expected calibration error over the bins of `calibration`.
    """

    accuracy: Estimate
    balanced_accuracy: float
    macro: dict[str, float | None]
    weighted: dict[str, float | None]
    classes: list[ClassScores]
    confusion: list[list[int]]
    log_loss: float
    calibration_error: float
    calibration: list[CalibrationBin]

    def __str__(self) -> str:
        return (
            f"Accuracy {self.accuracy.format()}, balanced accuracy {self.balanced_accuracy:.3f}, "
            f"macro F1 {self.macro['f1']:.3f}, calibration error {self.calibration_error:.3f}."
        )


def score_classes(
    probabilities: np.ndarray, targets: np.ndarray, names: Sequence[str], patients: Sequence[str]
) -> ClassificationSummary:
    """Score class probabilities against the true classes.

    Args:
        probabilities: (tiles, classes).
        targets: (tiles,), the true class indices.
        names: the name of each class.
        patients: the patient of each tile.
    """
    predicted = probabilities.argmax(1)
    is_correct = predicted == targets
    confusion = np.bincount(targets * len(names) + predicted, minlength=len(names) ** 2).reshape(len(names), -1)
    classes = [
        _score_class(name, probabilities[:, index], predicted == index, targets == index)
        for index, name in enumerate(names)
    ]
    bins = _bin_by_confidence(probabilities.max(1), is_correct)
    weighted_errors = (row.tiles * abs(row.confidence - row.accuracy) for row in bins)
    bootstrap = Bootstrap(patients)
    totals = bootstrap.sum_by_patient(zip(patients, is_correct, np.ones(len(targets)), strict=True))
    accuracy = bootstrap.estimate_mean([totals])
    assert accuracy is not None
    return ClassificationSummary(
        accuracy=accuracy,
        balanced_accuracy=fmean(row.recall for row in classes if row.recall is not None),
        macro=_average_scores(classes, [0 if row.f1 is None else 1 for row in classes]),
        weighted=_average_scores(classes, [row.tiles for row in classes]),
        classes=classes,
        confusion=confusion.tolist(),
        log_loss=_compute_log_loss(_convert_to_logits(probabilities), targets),
        calibration_error=sum(weighted_errors) / len(targets),
        calibration=bins,
    )


def _bin_by_confidence(confidence: np.ndarray, is_correct: np.ndarray) -> list[CalibrationBin]:
    """Group tiles into `CALIBRATION_BINS` equal intervals of `confidence`, and return the non-empty bins."""
    bin_indices = (confidence * CALIBRATION_BINS).astype(int).clip(max=CALIBRATION_BINS - 1)
    bins = []
    for bin_index in np.unique(bin_indices):
        in_bin = bin_indices == bin_index
        bins.append(
            CalibrationBin(int(in_bin.sum()), float(confidence[in_bin].mean()), float(is_correct[in_bin].mean()))
        )
    return bins


def _score_class(name: str, scores: np.ndarray, is_predicted: np.ndarray, is_true: np.ndarray) -> ClassScores:
    """Score one class against the rest. `scores` is each tile's probability of that class; all arrays are (tiles,)."""
    tile_count = int(is_true.sum())
    predicted_count = int(is_predicted.sum())
    true_positive_count = int((is_true & is_predicted).sum())
    auc = None
    false_positive_rates = np.zeros(0)
    true_positive_rates = np.zeros(0)
    if 0 < tile_count < len(scores):
        thresholds = np.append(np.inf, np.unique(scores)[::-1])
        false_positive_rates = _compute_positive_rates(scores[~is_true], thresholds)
        true_positive_rates = _compute_positive_rates(scores[is_true], thresholds)
        auc = float(np.diff(false_positive_rates) @ (true_positive_rates[1:] + true_positive_rates[:-1]) / 2)
    return ClassScores(
        name,
        tile_count,
        precision=true_positive_count / predicted_count if predicted_count else None,
        recall=true_positive_count / tile_count if tile_count else None,
        f1=2 * true_positive_count / (tile_count + predicted_count) if tile_count + predicted_count else None,
        auc=auc,
        roc=(false_positive_rates.round(4).tolist(), true_positive_rates.round(4).tolist()),
    )


def _compute_positive_rates(scores: np.ndarray, thresholds: np.ndarray) -> np.ndarray:
    """Return the fraction of `scores` at or above each threshold."""
    return 1 - np.searchsorted(np.sort(scores), thresholds) / len(scores)


def _average_scores(classes: Sequence[ClassScores], weights: Sequence[int]) -> dict[str, float | None]:
    """Average each metric over `classes`. A class that is never predicted counts with precision 0."""
    means: dict[str, float | None] = {
        metric: float(np.average([getattr(row, metric) or 0 for row in classes], weights=weights))
        for metric in _AVERAGED_METRICS
    }
    weighted_aucs = np.array(
        [(row.auc, weight) for row, weight in zip(classes, weights, strict=True) if row.auc is not None]
    )
    return means | {
        "auc": float(np.average(weighted_aucs[:, 0], weights=weighted_aucs[:, 1])) if len(weighted_aucs) else None
    }


def calibrate_temperature(
    probabilities: np.ndarray, targets: np.ndarray, temperature: float
) -> tuple[float, np.ndarray]:
    """Find the softmax temperature in `TEMPERATURE_RANGE` that minimises the log loss.

    Args:
        probabilities: (tiles, classes).
        targets: (tiles,), the true class indices.
        temperature: the temperature at which `probabilities` were computed.

    Returns:
        The best temperature, and the (tiles, classes) probabilities at that temperature.
    """
    logits = _convert_to_logits(probabilities) * temperature
    candidates = np.geomspace(*TEMPERATURE_RANGE, _TEMPERATURE_CANDIDATE_COUNT)
    best_temperature = min(candidates, key=lambda candidate: _compute_log_loss(logits / candidate, targets))
    return float(best_temperature), np.exp(log_softmax(logits / best_temperature, 1))


def _convert_to_logits(probabilities: np.ndarray) -> np.ndarray:
    return np.log(probabilities.astype(float).clip(_MIN_PROBABILITY))


def _compute_log_loss(logits: np.ndarray, targets: np.ndarray) -> float:
    return float(-log_softmax(logits, 1)[np.arange(len(targets)), targets].mean())
