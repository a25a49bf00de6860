"""Rescaling of stored values and assembly of volumes, with one copy of the volume in memory."""

import math
from collections.abc import Iterable, Sequence

import numpy as np

from hbformer_components.errors import IncompatibleInputError, InputError
from hbformer_components.io import limits


def rescale_values(stored: np.ndarray, slope: float = 1.0, intercept: float = 0.0) -> np.ndarray:
    """Return `stored * slope + intercept` in native byte order, as int16 or int32 if that is exact, else float32.

    Integers that need no rescaling keep their dtype.
    """
    if stored.dtype.kind not in "iuf":
        raise InputError(f"expected integer or real voxels, got dtype {stored.dtype}")
    if slope == 1 and intercept == 0:
        return stored.astype(np.float32 if stored.dtype.kind == "f" else stored.dtype.newbyteorder("="), copy=False)
    if stored.dtype.kind != "f" and slope % 1 == 0 and intercept % 1 == 0:
        extrema = [int(value) * int(slope) + int(intercept) for value in (stored.min(), stored.max())]
        for dtype in (np.int16, np.int32):
            if all(np.iinfo(dtype).min <= number <= np.iinfo(dtype).max for number in (*extrema, slope, intercept)):
                # An intermediate value may overflow, but modular arithmetic still gives the in-range result.
                return np.multiply(stored.astype(dtype), dtype(slope)) + dtype(intercept)
    return (stored.astype(np.float64) * slope + intercept).astype(np.float32)


def concatenate_chunks(chunks: Iterable[np.ndarray], shape: Sequence[int]) -> np.ndarray:
    """Concatenate `chunks`, which are in Fortran order, into an array of `shape` whose dtype holds them all.

    Raises:
        InputError: if they have fewer voxels than `shape`.
    """
    voxel_count = math.prod(shape)
    buffer = np.empty(0)
    filled_count = 0
    for chunk in chunks:
        if not filled_count:
            buffer = np.empty(voxel_count, chunk.dtype)
        elif not np.can_cast(chunk.dtype, buffer.dtype):
            common_dtype = np.result_type(buffer, chunk)
            promoted = np.empty(voxel_count, np.float32 if common_dtype.kind == "f" else common_dtype)
            promoted[:filled_count] = buffer[:filled_count]
            buffer = promoted
        buffer[filled_count : filled_count + chunk.size] = chunk.ravel()
        filled_count += chunk.size
    if filled_count != voxel_count:
        raise InputError(f"the voxel data is truncated: expected {voxel_count:,} voxels")
    return buffer.reshape(shape, order="F")


def normalize_volume_shape(shape: Sequence[int], channels: int | None) -> tuple[int, ...]:
    """Check a header's `shape`, and return it as (X, Y, Z, C).

    Args:
        channels: the expected C. None accepts any.
    """
    limits.check_shape(shape)
    extra_sizes = [size for size in shape[3:] if size > 1] or [1]
    if len(extra_sizes) > 1 or channels not in (None, extra_sizes[0]):
        expected = "a 3D volume" if channels in (None, 1) else f"a volume with {channels} channels on its fourth axis"
        raise IncompatibleInputError(f"expected {expected}, but the image has shape {limits.format_shape(shape)}")
    return (*(*shape, 1, 1)[:3], extra_sizes[0])
