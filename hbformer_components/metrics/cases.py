"""The overlap, surface and lesion scores of one case."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from math import prod

import numpy as np

from hbformer_components.labels import Labels
from hbformer_components.metrics.lesions import LesionScore, score_lesions
from hbformer_components.metrics.overlap import Overlap, count_overlaps
from hbformer_components.metrics.surfaces import SurfaceScores, score_surfaces
from hbformer_components.morphology.voxels import Box, compute_label_statistics, get_memory_order, select_labels

SURFACE_TOLERANCE = 2.0
"""The largest distance at which two surfaces agree: in millimetres, or in pixels if there is no spacing."""


@dataclass(frozen=True)
class StructureScores:
    """The scores of one structure in one case.

    Args:
        surfaces: None unless the structure is in both masks.
        slice_dice: the mean Dice over the case's slices, where a slice that is empty in both masks scores 1.
    """

    overlap: Overlap
    surfaces: SurfaceScores | None
    slice_dice: float

    @property
    def hd95(self) -> float | None:
        return self.surfaces.hd95 if self.surfaces else None

    @property
    def surface_dice(self) -> float | None:
        """The surface Dice. Like Dice, it is 0 for a structure in only one mask, and None if it is in neither."""
        return self.surfaces.surface_dice if self.surfaces else self.overlap.dice


@dataclass(frozen=True)
class CaseScores:
    """The scores of one case.

    Args:
        voxel_ml: the volume of a voxel. None if there is no spacing, in which case lengths are in pixels.
        slices: the slice count.
        structures: the scores by id, including structures that are in neither mask.
    """

    name: str
    patient: str
    has_prediction: bool
    voxel_ml: float | None
    slices: int
    structures: Mapping[int, StructureScores]
    lesions: tuple[LesionScore, ...]

    @property
    def unit(self) -> str:
        """The unit of length: "mm" or "px"."""
        return "px" if self.voxel_ml is None else "mm"

    @property
    def dice(self) -> dict[int, float]:
        """Dice by id, without the structures that are in neither mask."""
        return {
            label_id: dice for label_id, scores in self.structures.items() if (dice := scores.overlap.dice) is not None
        }

    @property
    def mean_dice(self) -> float | None:
        return float(np.mean(list(self.dice.values()))) if self.dice else None

    def compute_volume_ml(self, voxels: int) -> float | None:
        """Convert a voxel count to millilitres. Return None if the case has no spacing."""
        return None if self.voxel_ml is None else voxels * self.voxel_ml


def score_case(
    name: str,
    pred: np.ndarray | None,
    ref: np.ndarray,
    labels: Labels,
    spacing_mm: Sequence[float] | None,
    *,
    patient: str | None = None,
    slice_axis: int = 2,
) -> CaseScores:
    """Score a predicted mask against its reference.

    Args:
        pred: (X, Y, Z) ids, or None if the reference has no prediction, which is scored as an empty mask.
        ref: (X, Y, Z) ids on the same grid. A single slice is scored in 2D, with its outline as its surface.
        spacing_mm: the voxel size along the three axes, or None to score in pixels.
        patient: groups cases for the means and their intervals. By default each case is its own patient.
        slice_axis: the axis normal to the slices, for lesion diameters and the slice-averaged protocol.
    """
    has_prediction = pred is not None
    pred = np.zeros_like(ref) if pred is None else pred
    spacing = [1.0] * 3 if spacing_mm is None else [float(step) for step in spacing_mm]
    overlaps = count_overlaps(pred, ref, labels)
    mask_statistics = [compute_label_statistics(mask) for mask in (pred, ref)]

    structures = {}
    for label_id, overlap in overlaps.items():
        ids = labels.get_member_ids(label_id)
        if boxes := [box for statistics in mask_statistics if (box := statistics.get_bounding_box(ids))]:
            structures[label_id] = _score_structure(pred, ref, ids, _merge_boxes(boxes), overlap, spacing, slice_axis)
        else:
            structures[label_id] = StructureScores(overlap, None, slice_dice=1.0)

    return CaseScores(
        name=name,
        patient=name if patient is None else patient,
        has_prediction=has_prediction,
        voxel_ml=None if spacing_mm is None else prod(spacing) / 1000,
        slices=ref.shape[slice_axis],
        structures=structures,
        lesions=tuple(score_lesions(pred, ref, labels, spacing, slice_axis)),
    )


def _merge_boxes(boxes: Sequence[Box]) -> Box:
    """Return the bounding box of `boxes`."""
    return tuple(
        slice(min(bounds.start for bounds in axis_bounds), max(bounds.stop for bounds in axis_bounds))
        for axis_bounds in zip(*boxes, strict=True)
    )


def _score_structure(
    pred: np.ndarray,
    ref: np.ndarray,
    ids: Sequence[int],
    box: Box,
    overlap: Overlap,
    spacing: Sequence[float],
    slice_axis: int,
) -> StructureScores:
    """Compute the slice-averaged Dice and the surface scores of the union of `ids`, which lies within `box`."""
    order = get_memory_order(ref)
    pred_crop = np.ascontiguousarray(select_labels(pred[box], ids).transpose(order))
    ref_crop = np.ascontiguousarray(select_labels(ref[box], ids).transpose(order))

    crop_slice_axis = order.index(slice_axis % 3)
    total_counts = _count_per_slice(pred_crop, crop_slice_axis) + _count_per_slice(ref_crop, crop_slice_axis)
    shared_counts = _count_per_slice(pred_crop & ref_crop, crop_slice_axis)
    has_foreground = total_counts > 0
    # Empty slices, including those outside `box`, score 1 and add nothing to this sum.
    dice_deficit = np.sum(1 - 2 * shared_counts[has_foreground] / total_counts[has_foreground])
    slice_dice = 1 - dice_deficit / ref.shape[slice_axis]

    surfaces = None
    if overlap.predicted and overlap.reference:
        # Drop axes of length 1, so that a single slice is scored in 2D.
        axes = [axis for axis in order if ref.shape[axis] > 1] or order[-1:]
        shape = pred_crop.shape[-len(axes) :]
        crop_spacing = [spacing[axis] for axis in axes]
        surfaces = score_surfaces(pred_crop.reshape(shape), ref_crop.reshape(shape), crop_spacing, SURFACE_TOLERANCE)
    return StructureScores(overlap, surfaces, float(slice_dice))


def _count_per_slice(foreground: np.ndarray, slice_axis: int) -> np.ndarray:
    return np.array([np.count_nonzero(plane) for plane in np.moveaxis(foreground, slice_axis, 0)])
