import numpy as np
import pytest
from scipy import stats

from hbformer_components.errors import ConfigError, DatasetError
from hbformer_components.labels import Labels
from hbformer_components.metrics import score_case, summarise
from hbformer_components.metrics.bootstrap import Bootstrap

LABELS = Labels(["tumour"], lesions=[1])


def create_line_mask(*lengths):
    """Return a mask of two slices, the first of which holds a line of each length."""
    mask = np.zeros((30, 10, 2), np.uint8)
    for row, length in enumerate(lengths):
        mask[:length, 2 * row, 0] = 1
    return mask


def score_lines(name, pred, ref, patient=None, spacing=(1, 1, 5)):
    return score_case(
        name,
        None if pred is None else create_line_mask(*pred),
        create_line_mask(*ref),
        LABELS,
        spacing,
        patient=patient,
    )


@pytest.fixture
def cases():
    return [
        score_lines("perfect", [20], [20], "ann"),
        score_lines("half", [2], [6], "ann"),
        score_lines("unpredicted", None, [4]),
        score_lines("spurious", [8], []),
        score_lines("empty", [], []),
    ]


@pytest.mark.parametrize(
    ("protocol", "dice"),
    [("patient", 0.75 / 3), ("slice", 7.5 / 10), ("transunet", 2.5 / 5), ("pooled", 44 / 60)],
)
def test_protocol_mean_matches_worked_example(cases, protocol, dice):
    summary = summarise(cases, LABELS, protocol)
    assert summary.mean_dice == pytest.approx(dice)
    assert f"'{protocol}'" in str(summary)
    assert summary.to_json()["protocol"] == protocol


def test_missed_structures_are_counted_and_excluded_from_hd95(cases):
    summary = summarise(cases, LABELS)
    row = summary.structures[1]
    assert (row.present, row.missed, row.spurious) == (3, 1, 1)
    assert row.metrics["hd95_mm"].mean == pytest.approx(3.75 / 2)
    assert (row.metrics["hd95_mm"].patients, row.metrics["hd95_mm"].low) == (1, None)
    assert summary.no_prediction == ("unpredicted",)
    assert "unpredicted" in str(summary)


def test_lesions_are_grouped_by_diameter():
    summary = summarise([score_lines("a", [25, 0, 0, 0, 3], [21, 20, 10, 9]), score_lines("b", [1, 12], [5])], LABELS)
    assert [(r.size, r.found, r.lesions, r.recall.mean, r.false_positives_per_scan.mean) for r in summary.lesions] == [
        ("under 10 mm", 1, 2, 0.5, 0.5),
        ("10–20 mm", 0, 2, 0, 0.5),
        ("over 20 mm", 1, 1, 1, 0),
        ("all", 2, 5, 0.4, 1),
    ]


def test_pixel_and_millimetre_distances_are_averaged_separately():
    summary = summarise([score_lines("a", [5], [5]), score_lines("b", [2], [6], spacing=None)], LABELS)
    assert (summary.mean["hd95_mm"].mean, summary.mean["hd95_px"].mean) == (0, pytest.approx(3.75))
    assert [row.size for row in summary.lesions if row.lesions == 1] == ["under 10 mm", "under 10 px"]


def test_intervals_ignore_order_and_repeats_of_a_patient():
    cases = [score_lines(str(n), [n], [20]) for n in range(1, 12)]
    assert summarise(cases, LABELS).mean["dice"] == summarise(cases[::-1] * 2, LABELS).mean["dice"]


def test_interval_matches_scipy():
    values = np.random.default_rng(0).beta(5, 2, 40)
    bootstrap = Bootstrap(map(str, range(40)))
    actual = bootstrap.estimate_mean([bootstrap.sum_by_patient((str(n), value, 1) for n, value in enumerate(values))])
    expected = stats.bootstrap([values], np.mean, method="percentile", random_state=1).confidence_interval
    assert (actual.low, actual.high) == pytest.approx(tuple(expected), abs=0.005)


def test_mean_dice_of_empty_masks_is_nan():
    assert np.isnan(summarise([score_lines("empty", [], [])], LABELS).mean_dice)


def test_unknown_protocol_and_empty_input_raise(cases):
    with pytest.raises(ConfigError, match="best"):
        summarise(cases, LABELS, "best")
    with pytest.raises(DatasetError):
        summarise([], LABELS)
