"""Alignment of a stored mask with its image, and conversion of its values to label ids."""

import itertools
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from nibabel import affines, orientations

from hbformer_components.errors import LabelError
from hbformer_components.io import Scan
from hbformer_components.io.geometry import compute_voxel_spacing_mm

# An RGB colour is packed into one integer with this bit set, so that it exceeds every grey value.
_COLOUR_FLAG = 1 << 24
_UNMAPPED_ID = -1
_MAX_GRID_OFFSET_VOXELS = 0.5
_INTEGER_TOLERANCE = 1e-3
_MAX_LISTED_VALUES = 16


def align_mask(mask: Scan, scan: Scan, path: Path, trust_indices: bool = False) -> np.ndarray:
    """Return a view of the voxels of `mask` in the axis order of `scan`, (C, X, Y, Z).

    Args:
        path: the mask's file, for the error message.
        trust_indices: accept a mask of the scan's shape even if the affines differ.

    Raises:
        LabelError: if the two grids differ by more than axis order, flips and rounding.
    """
    shape = scan.voxels.shape[1:]
    has_geometry = mask.has_spacing and scan.has_spacing
    if has_geometry:
        transform = orientations.ornt_transform(*(orientations.io_orientation(one.affine) for one in (mask, scan)))
        voxels = orientations.apply_orientation(mask.voxels.transpose(1, 2, 3, 0), transform).transpose(3, 0, 1, 2)
        affine = mask.affine @ orientations.inv_ornt_aff(transform, mask.voxels.shape[1:])
        corners = list(itertools.product(*((0, length - 1) for length in shape)))
        offsets = affines.apply_affine(np.linalg.inv(scan.affine) @ affine, corners) - corners
        if voxels.shape[1:] == shape and np.abs(offsets).max() < _MAX_GRID_OFFSET_VOXELS:
            return voxels
    if (trust_indices or not has_geometry) and mask.voxels.shape[1:] == shape:
        return mask.voxels
    raise LabelError(
        f"{path}: the grid is {_describe_grid(mask)}, expected {_describe_grid(scan)}. Resample it onto that grid."
    )


def _describe_grid(scan: Scan) -> str:
    shape = "×".join(map(str, scan.voxels.shape[1:]))
    if not scan.has_spacing:
        return shape
    spacing = "×".join(f"{step:.4g}" for step in compute_voxel_spacing_mm(scan.affine))
    directions = "".join(orientations.aff2axcodes(scan.affine))
    return f"{shape} voxels of {spacing} mm ({directions}, origin {scan.affine[:3, 3].round(1).tolist()})"


def format_value(value: int) -> str:
    """Return the `mask_values` key of a value from `pack_values`."""
    return f"{value >> 16 & 255},{value >> 8 & 255},{value & 255}" if value >= _COLOUR_FLAG else str(value)


def pack_values(values: np.ndarray) -> np.ndarray:
    """Return one number for each voxel of a (C, ...) mask. A grey RGB colour becomes its grey value."""
    if len(values) == 1:
        return values[0]
    red, green, blue = values.astype(np.int32)
    return np.where((red == green) & (green == blue), red, _COLOUR_FLAG | red << 16 | green << 8 | blue)


def map_values(
    values: np.ndarray, table: Mapping[int, int], paths: Sequence[Path], value_names: Mapping[int, str] | None = None
) -> np.ndarray:
    """Convert a stored mask to label ids.

    Args:
        values: (C, X, Y, Z), as stored.
        table: the id of each packed value.
        paths: the mask's file, or the file of each slice, for the error message.
        value_names: the dataset's names of the values, for the error message.

    Returns:
        uint8 ids, (X, Y, Z).

    Raises:
        LabelError: if a value is not in `table`.
    """
    table_values = np.array(sorted(table))
    table_ids = np.array([table[value] for value in table_values.tolist()], np.int16)
    byte_ids = np.array([table.get(value, _UNMAPPED_ID) for value in range(256)], np.int16)
    mask = np.empty(values.shape[1:], np.uint8, order="F")
    for z in range(values.shape[3]):
        packed = pack_values(values[..., z]).T
        if packed.dtype == np.uint8:
            ids = byte_ids.take(packed)
        else:
            nearest = np.searchsorted(table_values, packed - _INTEGER_TOLERANCE).clip(max=len(table_values) - 1)
            is_mapped = np.abs(table_values[nearest] - packed) < _INTEGER_TOLERANCE
            ids = np.where(is_mapped, table_ids[nearest], _UNMAPPED_ID)
        if ids.min() == _UNMAPPED_ID:
            reason = _describe_unmapped_value(packed[ids == _UNMAPPED_ID][0].item(), table, value_names or {})
            raise LabelError(f"{paths[z % len(paths)]}: {reason}")
        mask[..., z] = ids.T
    return mask


def _describe_unmapped_value(value: float, table: Mapping[int, int], value_names: Mapping[Any, str]) -> str:
    text = format_value(value) if isinstance(value, int) else f"{value:g}"
    if value in value_names:
        return (
            f"value {text} is named {value_names[value]!r}, which is not a structure of the bundle. Rename it, add "
            f'"{value_names[value]}": ID to mask_values (0 is background), or create a bundle with `hbformer new`.'
        )
    expected = ", ".join(map(format_value, sorted(table)[:_MAX_LISTED_VALUES]))
    return f"contains value {text}, expected only {expected}. Correct the mask, or add it to the bundle's mask_values."


def find_values(values: np.ndarray, path: Path) -> list[int]:
    """Return the distinct packed values of a stored (C, X, Y, Z) mask, in ascending order.

    Raises:
        LabelError: if a value is not an integer. The message names `path`.
    """
    distinct: set[float] = set()
    for z in range(values.shape[3]):
        flat = pack_values(values[..., z]).ravel("K")
        # Masks consist of long runs, so sorting only the first value of each run is much faster.
        changed_values = flat[1:][flat[1:] != flat[:-1]]
        run_values = np.append(changed_values, flat[0])
        distinct.update(np.unique(run_values).tolist())
    for value in distinct:
        if not (np.isfinite(value) and abs(value - round(value)) < _INTEGER_TOLERANCE):
            raise LabelError(
                f"{path}: contains value {value:g}, expected integers. Resample masks with nearest-neighbour "
                "interpolation."
            )
    return sorted({round(value) for value in distinct})
