"""Comparing the variants of a study."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from statistics import fmean, stdev

import numpy as np

from hbformer_components.errors import ConfigError, DatasetError
from hbformer_components.labels import Labels
from hbformer_components.metrics.cases import CaseScores

# Differences are rounded, so that floating-point error neither breaks ties nor counts as a difference.
_DIFFERENCE_DECIMALS = 12


@dataclass(frozen=True)
class StudyRun:
    """The held-out scores of one trained model. `dice` is keyed by patient, then by structure name."""

    variant: str
    fold: int
    seed: int
    dice: Mapping[str, Mapping[str, float]]


@dataclass(frozen=True)
class Spread:
    """The mean and sample standard deviation over runs. `sd` is None for a single run."""

    mean: float
    sd: float | None


@dataclass(frozen=True)
class PairedTest:
    """A two-sided Wilcoxon signed-rank test of patients' mean Dice against the reference variant.

    Args:
        difference: this variant's mean over the shared patients, minus the reference's.
        p_holm: `p`, corrected for the number of variants tested.
    """

    patients: int
    difference: float
    p: float
    p_holm: float


@dataclass(frozen=True)
class VariantSummary:
    """One variant's scores. `test` is None for the reference, and for a variant that shares no patient with it."""

    variant: str
    runs: int
    structures: Mapping[str, Spread]
    mean: Spread
    test: PairedTest | None


@dataclass(frozen=True)
class Comparison:
    """The scores of all variants of a study, and the name of the variant that they are tested against."""

    reference: str
    structures: tuple[str, ...]
    variants: tuple[VariantSummary, ...]


def compute_patient_dice(cases: Sequence[CaseScores], labels: Labels) -> dict[str, dict[str, float]]:
    """Return Dice by patient and structure name, averaged over each patient's cases."""
    return _average_by_patient(
        (case.patient, {labels.get_name(label_id): dice for label_id, dice in case.dice.items()}) for case in cases
    )


def compare_variants(runs: Sequence[StudyRun], reference: str | None = None) -> Comparison:
    """Tabulate `runs` by variant, in order of first appearance, and test each against `reference` (default: the first).

    A patient's scores are averaged over seeds before the test, because repeats on one patient are not independent.

    Raises:
        DatasetError: if no run has scores.
        ConfigError: if `reference` has no run with scores.
    """
    runs_by_variant = defaultdict(list)
    for run in runs:
        if any(run.dice.values()):
            runs_by_variant[run.variant].append(run)
    if not runs_by_variant:
        raise DatasetError(f"Cannot compare variants: none of the {len(runs)} runs has a Dice score.")
    reference = next(iter(runs_by_variant)) if reference is None else reference
    if reference not in runs_by_variant:
        raise ConfigError(
            f"reference must be a variant with scores, one of {list(runs_by_variant)}, got {reference!r}."
        )

    tests = _run_paired_tests(runs_by_variant, reference)
    variants = []
    for variant, variant_runs in runs_by_variant.items():
        run_means = [_average_by_key(run.dice.values()) for run in variant_runs]
        structures = {name: _compute_spread(values) for name, values in _group_by_key(run_means).items()}
        mean = _compute_spread([fmean(means.values()) for means in run_means])
        variants.append(VariantSummary(variant, len(variant_runs), structures, mean, tests.get(variant)))
    structure_names = tuple(dict.fromkeys(name for row in variants for name in row.structures))
    return Comparison(reference, structure_names, tuple(variants))


def adjust_p_values_holm(p_values: Sequence[float]) -> list[float]:
    """Apply Holm's step-down correction. The result has the order of `p_values`."""
    order = np.argsort(p_values)
    corrected = np.empty(len(order))
    corrected[order] = np.maximum.accumulate(np.sort(p_values) * np.arange(len(order), 0, -1))
    return corrected.clip(max=1).tolist()


def _run_paired_tests(runs_by_variant: Mapping[str, Sequence[StudyRun]], reference: str) -> dict[str, PairedTest]:
    """Test each variant that shares patients with `reference` against it."""
    # scipy.stats is slow to import, and only studies need it.
    from scipy.stats import wilcoxon

    scores = {}
    for variant, runs in runs_by_variant.items():
        patients = _average_by_patient(item for run in runs for item in run.dice.items())
        scores[variant] = {patient: fmean(dice.values()) for patient, dice in patients.items() if dice}
    baseline = scores.pop(reference)
    differences_by_variant = {
        variant: [
            round(dice[patient] - baseline[patient], _DIFFERENCE_DECIMALS) for patient in dice if patient in baseline
        ]
        for variant, dice in scores.items()
        if dice.keys() & baseline.keys()
    }
    p_values = [
        float(wilcoxon(differences).pvalue) if any(differences) else 1.0
        for differences in differences_by_variant.values()
    ]
    return {
        variant: PairedTest(len(differences), fmean(differences), p, p_holm)
        for (variant, differences), p, p_holm in zip(
            differences_by_variant.items(), p_values, adjust_p_values_holm(p_values), strict=True
        )
    }


def _average_by_patient(items: Iterable[tuple[str, Mapping[str, float]]]) -> dict[str, dict[str, float]]:
    groups = defaultdict(list)
    for patient, dice in items:
        groups[patient].append(dice)
    return {patient: _average_by_key(group) for patient, group in groups.items()}


def _group_by_key(rows: Iterable[Mapping[str, float]]) -> dict[str, list[float]]:
    columns = defaultdict(list)
    for row in rows:
        for key, value in row.items():
            columns[key].append(value)
    return columns


def _average_by_key(rows: Iterable[Mapping[str, float]]) -> dict[str, float]:
    return {key: fmean(values) for key, values in _group_by_key(rows).items()}


def _compute_spread(values: Sequence[float]) -> Spread:
    return Spread(fmean(values), stdev(values) if len(values) > 1 else None)
