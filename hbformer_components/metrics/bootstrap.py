"""Means over patients, with percentile bootstrap confidence intervals."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np

_RESAMPLE_COUNT = 2000
_SEED = 0
_INTERVAL_PERCENTILES = (2.5, 97.5)


@dataclass(frozen=True)
class Estimate:
    """A mean and its 95% confidence interval. `low` and `high` are None for fewer than two patients."""

    mean: float
    low: float | None
    high: float | None
    patients: int

    def format(self, digits: int = 3) -> str:
        """Return "mean [low, high]" with `digits` decimals."""
        interval = "" if self.low is None else f" [{self.low:.{digits}f}, {self.high:.{digits}f}]"
        return f"{self.mean:.{digits}f}{interval}"


class Bootstrap:
    """One fixed set of resamples of `patients`, shared by all metrics so that their means can be averaged.

    The resamples depend neither on the order of the patients nor on any global random state.
    """

    def __init__(self, patients: Iterable[str]) -> None:
        self._patient_indices = {patient: index for index, patient in enumerate(sorted(set(patients)))}
        patient_count = len(self._patient_indices)
        probabilities = np.full(patient_count, 1 / patient_count)
        resamples = np.random.default_rng(_SEED).multinomial(patient_count, probabilities, size=_RESAMPLE_COUNT)
        # How often each patient occurs in each resample. Row 0 is the original sample.
        self._multiplicities = np.vstack([np.ones(patient_count), resamples])

    def sum_by_patient(self, terms: Iterable[tuple[str, float, float]], *, normalize: bool = False) -> np.ndarray:
        """Accumulate (patient, value, weight) terms.

        Args:
            terms: the terms of a weighted mean.
            normalize: scale each patient's total weight to 1, so that each patient counts once.

        Returns:
            (patients, 2): each patient's weighted sum and total weight.
        """
        totals = np.zeros((len(self._patient_indices), 2))
        for patient, value, weight in terms:
            totals[self._patient_indices[patient]] += value * weight, weight
        if not normalize:
            return totals
        weights = totals[:, 1:]
        return np.divide(totals, weights, out=np.zeros_like(totals), where=weights > 0)

    def estimate_mean(self, tables: Sequence[np.ndarray]) -> Estimate | None:
        """Estimate the unweighted average of several weighted means.

        Args:
            tables: a result of `sum_by_patient` for each weighted mean.

        Returns:
            None if all weights are 0.
        """
        totals = np.stack(tables)
        patient_count = int(totals[..., 1].any(axis=0).sum())
        if not patient_count:
            return None
        sums, weights = np.moveaxis(self._multiplicities @ totals, -1, 0)
        # Mask the tables that have no weight in a resample, and drop the resamples in which none has any.
        means = np.ma.divide(sums, weights).mean(axis=0).compressed()
        low, high = np.percentile(means[1:], _INTERVAL_PERCENTILES).tolist() if patient_count > 1 else (None, None)
        return Estimate(float(means[0]), low, high, patient_count)
