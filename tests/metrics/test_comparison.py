import numpy as np
import pytest

from hbformer_components.errors import ConfigError
from hbformer_components.labels import Labels
from hbformer_components.metrics import StudyRun, compare_variants, compute_patient_dice, score_case
from hbformer_components.metrics.comparison import adjust_p_values_holm


def create_runs(variant, gain):
    return [
        StudyRun(variant, fold, seed, {f"p{n}": {"liver": 0.5 + fold / 10 + gain * n} for n in patients})
        for fold, patients in enumerate([(1, 2, 3), (4, 5, 6)])
        for seed in (1, 2)
    ]


def test_seeds_do_not_increase_sample_size():
    base, better, same = compare_variants(
        create_runs("base", 0) + create_runs("better", 0.01) + create_runs("same", 0)
    ).variants
    assert (base.runs, base.test) == (4, None)
    assert (base.mean.mean, base.mean.sd) == pytest.approx((0.55, np.std([0.5, 0.5, 0.6, 0.6], ddof=1)))
    # All six differences are positive, and 2 of the 2⁶ sign patterns are that extreme.
    assert vars(better.test) == pytest.approx({"patients": 6, "difference": 0.035, "p": 2 / 64, "p_holm": 4 / 64})
    assert same.test.p_holm == 1


def test_unfinished_variants_are_paired_on_shared_patients():
    runs = create_runs("base", 0)[:2] + create_runs("complete", 0.01) + create_runs("other", 0)[3:]
    _, complete, other = compare_variants(runs, "base").variants
    assert complete.test.patients == 3
    assert (other.test, other.mean.sd) == (None, None)


def test_holm_correction_matches_worked_example():
    assert adjust_p_values_holm([0.01, 0.04, 0.03, 0.005]) == pytest.approx([0.03, 0.06, 0.06, 0.02])
    assert adjust_p_values_holm([0.9, 0.7]) == [1, 1]


def test_patient_dice_averages_a_patients_cases():
    labels = Labels(["liver", "absent"])
    mask = np.ones((3, 3, 3), np.uint8)
    cases = [score_case(name, pred, mask, labels, None, patient="p") for name, pred in (("a", mask), ("b", None))]
    assert compute_patient_dice(cases, labels) == {"p": {"liver": 0.5}}


def test_unknown_reference_raises():
    with pytest.raises(ConfigError, match="'nope'"):
        compare_variants(create_runs("base", 0), "nope")
