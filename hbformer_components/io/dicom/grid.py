"""The regular voxel grid of a DICOM series, computed from the positions of its slices."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from hbformer_components.errors import InputError
from hbformer_components.io import limits
from hbformer_components.io.dicom.headers import Frame
from hbformer_components.io.dicom.series import POSITION_TOLERANCE_MM, compute_slice_positions_mm
from hbformer_components.io.geometry import LPS_TO_RAS

# Headers round ImagePositionPatient, at worst to 0.1 mm.
_ROUNDING_TOLERANCE_MM = 0.1
_FLOAT_TOLERANCE_MM = 1e-6
# The largest deviation from uniform spacing that counts as rounding, as a fraction of the mean gap.
_RELATIVE_SPACING_TOLERANCE = 0.2
# A slice within this distance of an integer index is copied, not interpolated.
_INDEX_TOLERANCE = 0.02
# The largest in-plane offset of a slice from the line through the first and last slices.
_IN_PLANE_TOLERANCE_PIXELS = 0.5
# The ratios of a gap to its wider neighbour above which one slice, or more than one, is missing.
_MISSING_SLICE_GAP_RATIO = 1.75
_MAX_GAP_RATIO = 2.5
# Non-uniform slices are resampled at their smallest gap, but into at most this many times as many slices.
_MAX_UPSAMPLING_FACTOR = 8
_DEFAULT_THICKNESS_MM = 1.0


@dataclass(frozen=True)
class SeriesGrid:
    """The grid of a series, and the location of each frame on it.

    Args:
        frames_by_position: the frames at each distinct position along the normal. More than one is a duplicate.
        slice_indices: each position's index on the grid's third axis. It is fractional if the spacing is non-uniform.
        shape: the number of columns, rows and slices.
        affine: (4, 4), from (column, row, slice) to RAS millimetres. Gantry tilt makes it sheared.
        note: a warning for the user if the spacing is non-uniform, otherwise empty.
    """

    frames_by_position: list[list[Frame]]
    slice_indices: np.ndarray
    shape: tuple[int, int, int]
    affine: np.ndarray
    note: str

    @property
    def is_uniform(self) -> bool:
        """Whether the frames are the grid's slices, so that no resampling is needed."""
        return np.array_equal(self.slice_indices, np.arange(self.shape[2]))


def compute_series_grid(frames: Sequence[Frame]) -> SeriesGrid:
    """Compute the regular grid from the first to the last of `frames`, which are sorted along their normal.

    Raises:
        InputError: if consecutive slices are missing, the positions are not collinear, or the grid exceeds a limit.
    """
    gaps_mm = np.diff(compute_slice_positions_mm(frames), prepend=-np.inf)
    starts = np.flatnonzero(gaps_mm >= POSITION_TOLERANCE_MM).tolist()
    frames_by_position = [list(frames[start:end]) for start, end in pairwise([*starts, len(frames)])]
    slices = [duplicates[0] for duplicates in frames_by_position]
    first = slices[0]
    if len(slices) == 1:
        slice_indices = np.zeros(1)
        step_mm = first.normal * (first.thickness_mm or _DEFAULT_THICKNESS_MM)
        note = "" if first.thickness_mm else f"SliceThickness is missing, so {_DEFAULT_THICKNESS_MM:g} mm was assumed"
    else:
        slice_indices, note = _compute_slice_indices(slices)
        step_mm = np.subtract(slices[-1].position_mm, first.position_mm) / slice_indices[-1]
        _check_collinear(slices, expected_positions_mm=first.position_mm + slice_indices[:, None] * step_mm)

    affine = np.eye(4)
    affine[:3, :2] = np.reshape(first.orientation, (2, 3)).T * first.spacing_mm
    affine[:3, 2] = step_mm
    affine[:3, 3] = first.position_mm
    shape = (*first.size, round(slice_indices[-1]) + 1)
    limits.check_shape(shape)
    limits.check_grid(affine, shape)
    return SeriesGrid(frames_by_position, slice_indices, shape, affine=LPS_TO_RAS @ affine, note=note)


def _compute_slice_indices(slices: list[Frame]) -> tuple[np.ndarray, str]:
    """Return each slice's index on the regular grid, and a note if the spacing is non-uniform.

    For example, slices at 0, 1, 2, 4 and 6 mm have the indices 0, 1, 2, 4 and 6 on a grid with a spacing of 1 mm.
    """
    positions_mm = compute_slice_positions_mm(slices)
    offsets_mm = positions_mm - positions_mm[0]
    gaps_mm = np.diff(offsets_mm)
    uniform_indices = np.arange(len(slices), dtype=float)
    tolerance_mm = min(_ROUNDING_TOLERANCE_MM + _FLOAT_TOLERANCE_MM, _RELATIVE_SPACING_TOLERANCE * gaps_mm.mean())
    if np.abs(offsets_mm - uniform_indices * gaps_mm.mean()).max() <= tolerance_mm:
        return uniform_indices, ""

    gap_ratios = gaps_mm / np.maximum(np.r_[0, gaps_mm[:-1]], np.r_[gaps_mm[1:], 0])
    # Two adjacent large gaps have a ratio near 1, so also compare the largest gap with the median.
    is_sparse = gaps_mm.max() > _MAX_UPSAMPLING_FACTOR * np.median(gaps_mm) + _ROUNDING_TOLERANCE_MM
    gap_index = int((gaps_mm if is_sparse else gap_ratios).argmax())
    file_names = " and ".join(frame.entry.display_path.name for frame in slices[gap_index : gap_index + 2])
    gap_description = (
        f"a gap of {gaps_mm[gap_index]:.4g} mm between {file_names}, at {positions_mm[gap_index]:.6g} mm "
        "along the slice normal"
    )
    if is_sparse or gap_ratios[gap_index] > _MAX_GAP_RATIO:
        raise InputError(f"slices are missing: there is {gap_description}")

    step_count = min(round(offsets_mm[-1] / gaps_mm.min()), _MAX_UPSAMPLING_FACTOR * len(gaps_mm))
    indices = offsets_mm / offsets_mm[-1] * step_count
    indices = np.where(np.abs(indices - indices.round()) < _INDEX_TOLERANCE, indices.round(), indices)
    if gap_ratios[gap_index] > _MISSING_SLICE_GAP_RATIO:
        return indices, f"one missing slice was interpolated: there is {gap_description}"
    gap_range = f"{gaps_mm.min():.4g} to {gaps_mm.max():.4g} mm"
    return (
        indices,
        f"the slice spacing varies from {gap_range}, and was resampled to {offsets_mm[-1] / step_count:.4g} mm",
    )


def _check_collinear(slices: list[Frame], *, expected_positions_mm: np.ndarray) -> None:
    errors_mm = np.array([frame.position_mm for frame in slices]) - expected_positions_mm
    in_plane_errors_mm = np.linalg.norm(errors_mm @ np.reshape(slices[0].orientation, (2, 3)).T, axis=1)
    index = int(in_plane_errors_mm.argmax())
    tolerance_mm = max(_IN_PLANE_TOLERANCE_PIXELS * min(slices[0].spacing_mm), 2 * _ROUNDING_TOLERANCE_MM)
    if in_plane_errors_mm[index] > tolerance_mm:
        raise InputError(
            f"{slices[index].entry.display_path.name} has an in-plane offset of {in_plane_errors_mm[index]:.3g} mm "
            "from the other slices"
        )
