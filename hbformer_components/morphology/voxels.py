"""Run-length passes over whole masks.

Masks consist mostly of long runs of one id, so each pass finds the runs and computes on those. A pass visits the mask
slab by slab in memory order, which is fast for any strides and keeps temporary arrays small.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import reduce

import numpy as np

Box = tuple[slice, ...]

_ID_COUNT = 256
_SLAB_VOXELS = 1 << 21


def get_memory_order(mask: np.ndarray) -> list[int]:
    """Return the axes of `mask` from the largest stride to the smallest. Axes of length 1 come first."""
    return sorted(range(mask.ndim), key=lambda axis: (mask.shape[axis] > 1, -abs(mask.strides[axis])))


def select_labels(mask: np.ndarray, ids: Sequence[int]) -> np.ndarray:
    """Return `np.isin(mask, ids)` in the memory order of `mask`, without an int64 temporary array."""
    return reduce(np.logical_or, (mask == label_id for label_id in ids))


def iterate_slabs(mask: np.ndarray) -> Iterator[tuple[int, np.ndarray]]:
    """Split `mask` along its first axis, and yield the start index and a C-contiguous uint8 copy of each slab."""
    planes_per_slab = max(1, _SLAB_VOXELS // mask[0].size)
    for start in range(0, len(mask), planes_per_slab):
        # Copy in memory order first, so that any transposition happens within the CPU cache.
        slab = mask[start : start + planes_per_slab].astype(np.uint8, order="K")
        yield start, np.ascontiguousarray(slab)


def find_runs(*arrays: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Find the runs along the last axis within which each of `arrays` is constant.

    Args:
        arrays: arrays of one shape.

    Returns:
        The flat start index and the length of each run, both (runs,). No run crosses the end of a row.
    """
    is_start = np.zeros(arrays[0].size, dtype=bool)
    for array in arrays:
        values = array.ravel()
        is_start[1:] |= values[1:] != values[:-1]
    row_length = arrays[0].shape[-1]
    is_start[::row_length] = True
    starts = np.flatnonzero(is_start)
    return starts, np.diff(starts, append=is_start.size)


def count_confusion(pred: np.ndarray, ref: np.ndarray) -> np.ndarray:
    """Return the (256, 256) confusion matrix of two masks, indexed by predicted id and then by reference id."""
    if pred.shape != ref.shape:
        raise ValueError(f"pred has shape {pred.shape} and ref has shape {ref.shape}; they must be equal.")
    order = get_memory_order(ref)
    counts = np.zeros(_ID_COUNT * _ID_COUNT, dtype=np.int64)
    slab_pairs = zip(iterate_slabs(pred.transpose(order)), iterate_slabs(ref.transpose(order)), strict=True)
    for (_, pred_slab), (_, ref_slab) in slab_pairs:
        starts, lengths = find_runs(pred_slab, ref_slab)
        pred_ids = pred_slab.ravel()[starts].astype(np.intp)
        ref_ids = ref_slab.ravel()[starts]
        np.add.at(counts, pred_ids * _ID_COUNT + ref_ids, lengths)
    return counts.reshape(_ID_COUNT, _ID_COUNT)


@dataclass(frozen=True)
class LabelStatistics:
    """The voxel count and the extent of each id in a mask.

    Args:
        counts: (256,), the voxel count of each id.
        occupancy: for each axis, a (256, axis length) boolean table. An id's row is True at least at the first and
            the last index at which the id occurs.
    """

    counts: np.ndarray
    occupancy: tuple[np.ndarray, ...]

    def count_voxels(self, ids: Sequence[int]) -> int:
        """Return the total voxel count of `ids`."""
        return int(self.counts[list(ids)].sum())

    def get_bounding_box(self, ids: Sequence[int]) -> Box | None:
        """Return the bounding box of `ids`, or None if none of them occurs."""
        if not self.count_voxels(ids):
            return None
        indices_by_axis = (np.flatnonzero(table[list(ids)].any(axis=0)) for table in self.occupancy)
        return tuple(slice(int(indices[0]), int(indices[-1]) + 1) for indices in indices_by_axis)


def compute_label_statistics(mask: np.ndarray) -> LabelStatistics:
    """Count and locate every id of a 3D mask in one pass."""
    order = get_memory_order(mask)
    counts = np.zeros(_ID_COUNT, dtype=np.int64)
    occupancy = tuple(np.zeros((_ID_COUNT, size), dtype=bool) for size in mask.shape)
    plane_occupancy, row_occupancy, column_occupancy = (occupancy[axis] for axis in order)
    for slab_start, slab in iterate_slabs(mask.transpose(order)):
        starts, lengths = find_runs(slab)
        ids = slab.ravel()[starts]
        planes, rows, columns = np.unravel_index(starts, slab.shape)
        np.add.at(counts, ids, lengths)
        plane_occupancy[ids, slab_start + planes] = True
        row_occupancy[ids, rows] = True
        column_occupancy[ids, columns] = True
        column_occupancy[ids, columns + lengths - 1] = True
    return LabelStatistics(counts, occupancy)
