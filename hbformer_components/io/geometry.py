"""Voxel grids and their slice views. Affines map voxel indices to RAS millimetres, as in nibabel."""

from typing import Literal

import numpy as np
from nibabel import orientations

Plane = Literal["axial", "coronal", "sagittal"]

# The directions in which the slice, row and column indices increase, in the radiological convention.
PLANE_DIRECTIONS: dict[Plane, str] = {"axial": "SPL", "coronal": "PIL", "sagittal": "LIP"}

# DICOM and ITK use LPS coordinates. The matrix is its own inverse.
LPS_TO_RAS = np.diag([-1.0, -1.0, 1.0, 1.0])

# Two affines that differ by less than this describe the same grid.
AFFINE_TOLERANCE_MM = 1e-3


def compute_voxel_spacing_mm(affine: np.ndarray) -> np.ndarray:
    """Return the voxel spacing along each of the three array axes."""
    return np.linalg.norm(affine[:3, :3], axis=0)


def remove_shear(affine: np.ndarray) -> np.ndarray:
    """Return the orthogonal affine with the same first slice and spacing, on which ITK reads a tilted series."""
    directions, upper_triangular = np.linalg.qr(affine[:3, :3])
    orthogonal_affine = affine.copy()
    orthogonal_affine[:3, :3] = directions * np.sign(np.diag(upper_triangular)) * compute_voxel_spacing_mm(affine)
    return orthogonal_affine


def view_as_slices(voxels: np.ndarray, affine: np.ndarray, plane: Plane = "axial") -> np.ndarray:
    """View `voxels`, shaped (..., X, Y, Z), as (..., slice, row, column) in the radiological convention.

    Only strides change, so writing to the result writes to the original grid.
    """
    axes, flips = _compute_axis_order(affine, plane)
    leading_dims = voxels.ndim - 3
    view = voxels.transpose(*range(leading_dims), *(leading_dims + axes))
    return np.flip(view, tuple(leading_dims + np.flatnonzero(flips)))


def select_slice_plane(voxels: np.ndarray, affine: np.ndarray, plane: Plane) -> Plane:
    """Return the plane in which `voxels` are a single slice, or `plane` for a volume."""
    for candidate in (plane, *PLANE_DIRECTIONS):
        if view_as_slices(voxels, affine, candidate).shape[-3] == 1:
            return candidate
    return plane


def compute_slice_spacing_mm(affine: np.ndarray, plane: Plane = "axial") -> np.ndarray:
    """Return the spacing along the slice, row and column axes of `view_as_slices`."""
    return compute_voxel_spacing_mm(affine)[_compute_axis_order(affine, plane)[0]]


def _compute_axis_order(affine: np.ndarray, plane: Plane) -> tuple[np.ndarray, np.ndarray]:
    """Return the array axis that is closest to each of slice, row and column, and whether it is reversed."""
    target_orientation = orientations.axcodes2ornt(tuple(PLANE_DIRECTIONS[plane]))
    transform = orientations.ornt_transform(orientations.io_orientation(affine), target_orientation)
    axes = np.argsort(transform[:, 0])
    return axes, transform[axes, 1] < 0
