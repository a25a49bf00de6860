"""Lesion-wise matching of a prediction against its reference."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np

from hbformer_components.labels import Labels
from hbformer_components.morphology.components import Component, find_components

Outcome = Literal["found", "missed", "false positive"]


@dataclass(frozen=True)
class LesionScore:
    """A reference lesion, or a predicted lesion that overlaps no reference lesion.

    Args:
        outcome: a reference lesion is found if a predicted one shares a voxel with it.
        diameter: the largest in-slice diameter, in the case's unit of length.
        dice: against the union of the predicted lesions that overlap it. It is low if one of those covers many lesions.
        centre: its centroid, in the mask's indices.
    """

    label_id: int
    outcome: Outcome
    voxels: int
    diameter: float
    dice: float
    centre: tuple[float, ...]


def score_lesions(
    pred: np.ndarray, ref: np.ndarray, labels: Labels, spacing: Sequence[float], slice_axis: int
) -> list[LesionScore]:
    """Match the lesions of two (X, Y, Z) masks.

    Returns:
        For each id in `labels.lesions`, the reference lesions, largest first, and then the false positives.
    """
    scores = []
    for label_id in labels.lesions:
        member_ids = labels.get_member_ids(label_id)
        pred_lesions = list(find_components(pred, member_ids))
        ref_lesions = list(find_components(ref, member_ids))
        scores += _match_lesions(label_id, pred_lesions, ref_lesions, spacing, slice_axis)
    return scores


def _match_lesions(
    label_id: int, pred: Sequence[Component], ref: Sequence[Component], spacing: Sequence[float], slice_axis: int
) -> list[LesionScore]:
    def create_score(lesion: Component, outcome: Outcome, dice: float) -> LesionScore:
        diameter = lesion.compute_diameter(spacing, slice_axis)
        return LesionScore(label_id, outcome, lesion.voxels, diameter, dice, lesion.centre)

    scores = []
    matched_indices: set[int] = set()
    pred_boxes = _stack_boxes(pred)
    for lesion, box in zip(ref, _stack_boxes(ref), strict=True):
        intersects_box = ((pred_boxes[..., 0] < box[:, 1]) & (pred_boxes[..., 1] > box[:, 0])).all(axis=1)
        candidates = np.flatnonzero(intersects_box).tolist()
        shared_counts = {index: count for index in candidates if (count := lesion.count_shared_voxels(pred[index]))}
        predicted_count = sum(pred[index].voxels for index in shared_counts)
        dice = 2 * sum(shared_counts.values()) / (lesion.voxels + predicted_count)
        scores.append(create_score(lesion, "found" if shared_counts else "missed", dice))
        matched_indices.update(shared_counts)
    false_positives = [lesion for index, lesion in enumerate(pred) if index not in matched_indices]
    return scores + [create_score(lesion, "false positive", 0.0) for lesion in false_positives]


def _stack_boxes(components: Sequence[Component]) -> np.ndarray:
    """Return the start and stop of each bounding box along each axis, (components, 3, 2)."""
    boxes = [[(bounds.start, bounds.stop) for bounds in component.box] for component in components]
    return np.array(boxes).reshape(-1, 3, 2)
