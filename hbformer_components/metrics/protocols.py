"""Protocols for aggregating per-case scores into one value for each structure."""

from collections.abc import Callable
from dataclasses import dataclass

from hbformer_components.errors import ConfigError
from hbformer_components.metrics.cases import CaseScores, StructureScores

Terms = dict[str, tuple[float | None, float]]
"""For each metric, a case's value (None excludes the case) and its weight in the mean."""


@dataclass(frozen=True)
class Protocol:
    """An aggregation protocol.

    Args:
        description: the text that is shown beside its results.
        get_terms: returns the terms that one structure of one case contributes to the means.
        by_patient: whether each patient counts once, regardless of their case count.
    """

    description: str
    get_terms: Callable[[CaseScores, StructureScores], Terms]
    by_patient: bool = False


def _get_patient_terms(case: CaseScores, scores: StructureScores) -> Terms:
    overlap = scores.overlap
    values = {
        "dice": overlap.dice,
        "iou": overlap.iou,
        f"hd95_{case.unit}": scores.hd95,
        "surface_dice": scores.surface_dice,
        "absolute_volume_error": None if overlap.volume_error is None else abs(overlap.volume_error),
        "pixel_accuracy": None if overlap.dice is None else overlap.pixel_accuracy,
    }
    return {metric: (value, 1) for metric, value in values.items()}


def _get_slice_terms(case: CaseScores, scores: StructureScores) -> Terms:
    return {"dice": (scores.slice_dice, case.slices)}


def _get_transunet_terms(case: CaseScores, scores: StructureScores) -> Terms:
    if scores.surfaces:
        return {"dice": (scores.overlap.dice, 1), "hd95_px": (scores.surfaces.transunet_hd95, 1)}
    return {"dice": (1.0 if scores.overlap.spurious else 0.0, 1), "hd95_px": (0.0, 1)}


def _get_pooled_terms(case: CaseScores, scores: StructureScores) -> Terms:
    overlap = scores.overlap
    total = overlap.predicted + overlap.reference
    return {"dice": (overlap.dice, total), "iou": (overlap.iou, total - overlap.shared)}


PROTOCOLS = {
    "patient": Protocol("per patient, then the mean over patients", _get_patient_terms, by_patient=True),
    "slice": Protocol("slice-averaged; a slice that is empty in both masks scores 1", _get_slice_terms),
    "transunet": Protocol(
        "TransUNet's; distances in voxels, 0 for a missed structure, and Dice 1 for a spurious one",
        _get_transunet_terms,
    ),
    "pooled": Protocol("pooled over the voxels of all cases, so that large structures weigh most", _get_pooled_terms),
}


def find_protocol(name: str) -> Protocol:
    """Return the protocol called `name`, or raise `ConfigError`."""
    if name not in PROTOCOLS:
        raise ConfigError(f"protocol must be one of {', '.join(PROTOCOLS)}, got {name!r}.")
    return PROTOCOLS[name]
