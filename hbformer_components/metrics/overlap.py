"""Overlap scores, computed from voxel counts."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from hbformer_components.labels import Labels
from hbformer_components.morphology.voxels import count_confusion


@dataclass(frozen=True)
class Overlap:
    """One structure's voxel counts. A score is None where it is undefined, such as Dice for two empty masks.

    Args:
        predicted: the count in the prediction.
        reference: the count in the reference.
        shared: the count in both.
        grid: the size of the whole mask.
    """

    predicted: int
    reference: int
    shared: int
    grid: int

    @classmethod
    def from_confusion(cls, confusion: np.ndarray, ids: Sequence[int]) -> "Overlap":
        """Read the counts of the union of `ids` from a (predicted id, reference id) confusion matrix."""
        predicted_rows = confusion[list(ids)]
        return cls(
            predicted=int(predicted_rows.sum()),
            reference=int(confusion[:, list(ids)].sum()),
            shared=int(predicted_rows[:, list(ids)].sum()),
            grid=int(confusion.sum()),
        )

    @property
    def dice(self) -> float | None:
        return _divide_or_none(2 * self.shared, self.predicted + self.reference)

    @property
    def iou(self) -> float | None:
        return _divide_or_none(self.shared, self.predicted + self.reference - self.shared)

    @property
    def volume_error(self) -> float | None:
        """The signed relative error of the predicted volume."""
        return _divide_or_none(self.predicted - self.reference, self.reference)

    @property
    def pixel_accuracy(self) -> float:
        return 1 - (self.predicted + self.reference - 2 * self.shared) / self.grid

    @property
    def missed(self) -> bool:
        """Whether the structure is in the reference and the prediction overlaps none of it."""
        return self.reference > 0 and self.shared == 0

    @property
    def spurious(self) -> bool:
        """Whether the structure is predicted but absent from the reference."""
        return self.predicted > 0 and self.reference == 0


def count_overlaps(pred: np.ndarray, ref: np.ndarray, labels: Labels) -> dict[int, Overlap]:
    """Return the `Overlap` of each id in `labels`, for two masks of the same shape."""
    confusion = count_confusion(pred, ref)
    return {label_id: Overlap.from_confusion(confusion, labels.get_member_ids(label_id)) for label_id in labels.ids}


def compute_dice_scores(pred: np.ndarray, ref: np.ndarray, labels: Labels) -> dict[int, float]:
    """Return Dice by id for two masks of the same shape. A structure that is in neither mask is omitted."""
    overlaps = count_overlaps(pred, ref, labels)
    return {label_id: overlap.dice for label_id, overlap in overlaps.items() if overlap.dice is not None}


def _divide_or_none(numerator: int, denominator: int) -> float | None:
    return numerator / denominator if denominator else None
