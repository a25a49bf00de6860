import numpy as np
import pytest
from scipy.special import softmax
from sklearn import metrics

from hbformer_components.metrics.classification import TEMPERATURE_RANGE, calibrate_temperature, score_classes


def sample_calibrated_logits(tile_count):
    rng = np.random.default_rng(0)
    logits = rng.normal(0, 2, (tile_count, 4)).round()
    return logits, (logits + rng.gumbel(size=logits.shape)).argmax(1)


def test_scores_match_scikit_learn():
    logits, targets = sample_calibrated_logits(300)
    probabilities = softmax(logits, 1)
    predicted = logits.argmax(1)
    summary = score_classes(probabilities, targets, "abcd", [str(i // 5) for i in range(300)])
    assert summary.accuracy.mean == pytest.approx(metrics.accuracy_score(targets, predicted))
    assert summary.accuracy.low < summary.accuracy.mean < summary.accuracy.high
    assert summary.balanced_accuracy == pytest.approx(metrics.balanced_accuracy_score(targets, predicted))
    assert summary.confusion == metrics.confusion_matrix(targets, predicted).tolist()
    assert summary.log_loss == pytest.approx(metrics.log_loss(targets, probabilities))
    for average in ("macro", "weighted"):
        expected = metrics.precision_recall_fscore_support(targets, predicted, average=average)[:3]
        auc = metrics.roc_auc_score(targets, probabilities, average=average, multi_class="ovr")
        assert list(getattr(summary, average).values()) == pytest.approx([*expected, auc])


def test_macro_average_excludes_absent_class_and_includes_missed_class():
    summary = score_classes(np.array([[0.9, 0.1, 0], [0.7, 0.3, 0]]), np.array([0, 1]), "abc", ["p", "q"])
    assert (summary.classes[2].f1, summary.classes[2].auc) == (None, None)
    assert summary.macro == pytest.approx({"precision": 0.25, "recall": 0.5, "f1": 1 / 3, "auc": 1})
    assert summary.calibration_error == pytest.approx((0.1 + 0.7) / 2)


@pytest.mark.parametrize("initial_temperature", [1.0, 0.5])
def test_calibration_is_independent_of_initial_temperature(initial_temperature):
    logits, targets = sample_calibrated_logits(2000)
    temperature, probabilities = calibrate_temperature(
        softmax(2 * logits / initial_temperature, 1), targets, initial_temperature
    )
    assert temperature == pytest.approx(2, rel=0.08)
    assert probabilities == pytest.approx(softmax(logits, 1), abs=0.03)


def test_temperature_is_bounded_at_perfect_accuracy():
    assert calibrate_temperature(np.array([[0.6, 0.4]]), np.array([0]), 1.0)[0] == TEMPERATURE_RANGE[0]
