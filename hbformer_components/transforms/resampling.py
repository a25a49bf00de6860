"""Nearest-neighbour resampling of label arrays between grids."""

from collections.abc import Sequence

import numpy as np
from scipy import ndimage

_AFFINE_TOLERANCE = 1e-5


def resample_to_grid(
    array: np.ndarray, affine: np.ndarray, target_affine: np.ndarray, target_shape: Sequence[int]
) -> np.ndarray:
    """Resample `array`, ([C,] X, Y, Z), by nearest neighbour. It is returned as is if the grids are equal.

    Args:
        array: keeps its dtype, unlike in MONAI's resamplers, which need 8 bytes per voxel and a coordinate grid.
        affine: 4×4, from the indices of `array` to world coordinates.
        target_affine: the same for the result.
        target_shape: (X, Y, Z) of the result. Target voxels more than one voxel outside `array` become 0.
    """
    index_transform = np.linalg.solve(affine, target_affine)
    if array.shape[-3:] == tuple(target_shape) and np.allclose(index_transform, np.eye(4), atol=_AFFINE_TOLERANCE):
        return array
    if array.ndim == 4:
        return np.stack([resample_to_grid(channel, affine, target_affine, target_shape) for channel in array])
    # Resampling to a coarser grid can shorten the field of view by up to one of its voxels, so the edge is repeated
    # on each axis that was resampled. A crop keeps its exact extent.
    is_resampled = np.abs(index_transform - np.rint(index_transform))[:3].max(axis=1) > _AFFINE_TOLERANCE
    padding = is_resampled.astype(int)
    index_transform[:3, 3] += padding
    padded = np.pad(array, [(amount, amount) for amount in padding], mode="edge")
    return ndimage.affine_transform(padded, index_transform, output_shape=target_shape, order=0, mode="grid-constant")
