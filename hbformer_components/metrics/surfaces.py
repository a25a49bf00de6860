"""Distances between the surfaces of two structures. A surface voxel shares a face with a background voxel."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from scipy.spatial import KDTree


@dataclass(frozen=True)
class SurfaceScores:
    """The scores of two non-empty surfaces.

    Args:
        hd95: the larger of the two directed 95th percentiles of distance, as in MONAI.
        surface_dice: the fraction of both surfaces that lies within the tolerance of the other, as in MONAI.
        transunet_hd95: the 95th percentile of both directions pooled, in voxels regardless of the spacing.
    """

    hd95: float
    surface_dice: float
    transunet_hd95: float


def score_surfaces(pred: np.ndarray, ref: np.ndarray, spacing: Sequence[float], tolerance: float) -> SurfaceScores:
    """Compare the surfaces of two structures.

    Args:
        pred: a boolean array of any rank, with at least one True. Voxels outside the array count as background.
        ref: the same for the reference, with the shape of `pred`.
        spacing: the voxel size along each axis.
        tolerance: the largest distance at which surfaces agree, in the unit of `spacing`.
    """
    pred_surface = _extract_surface(pred)
    ref_surface = _extract_surface(ref)
    pred_to_ref, ref_to_pred = _compute_surface_distances(pred_surface, ref_surface, spacing)
    distances = np.concatenate([pred_to_ref, ref_to_pred])
    is_isotropic = len(set(spacing)) == 1
    if is_isotropic:
        voxel_distances = distances / spacing[0]
    else:
        voxel_distances = np.concatenate(_compute_surface_distances(pred_surface, ref_surface, [1] * ref.ndim))
    return SurfaceScores(
        hd95=float(max(np.percentile(pred_to_ref, 95), np.percentile(ref_to_pred, 95))),
        # Compare in single precision, so that rounding cannot push a distance equal to `tolerance` above it.
        surface_dice=float(np.mean(distances.astype(np.float32) <= np.float32(tolerance))),
        transunet_hd95=float(np.percentile(voxel_distances, 95)),
    )


def _extract_surface(foreground: np.ndarray) -> np.ndarray:
    """Return the surface voxels of a boolean array, padded by one voxel at both ends of each axis."""
    padded = np.pad(foreground, 1)
    flat_mask = padded.ravel()
    eroded_mask = flat_mask.copy()
    for stride in np.cumprod((1, *padded.shape[:0:-1])):
        eroded_mask[stride:] &= flat_mask[:-stride]
        eroded_mask[:-stride] &= flat_mask[stride:]
    return (flat_mask ^ eroded_mask).reshape(padded.shape)


def _compute_surface_distances(
    pred_surface: np.ndarray, ref_surface: np.ndarray, spacing: Sequence[float]
) -> list[np.ndarray]:
    """Return the distance from each voxel of `pred_surface` to the nearest of `ref_surface`, then the reverse."""
    surfaces = (pred_surface, ref_surface)
    flat_indices = [np.flatnonzero(surface) for surface in surfaces]
    points = [
        np.column_stack(np.unravel_index(indices, ref_surface.shape)) * np.asarray(spacing, float)
        for indices in flat_indices
    ]
    directed_distances = []
    for source, target in ((0, 1), (1, 0)):
        # A voxel on both surfaces has distance 0 and needs no query.
        needs_query = ~surfaces[target].ravel()[flat_indices[source]]
        distances = np.zeros(len(needs_query))
        tree = KDTree(points[target], leafsize=32, balanced_tree=False, compact_nodes=False)
        distances[needs_query] = tree.query(points[source][needs_query])[0]
        directed_distances.append(distances)
    return directed_distances
