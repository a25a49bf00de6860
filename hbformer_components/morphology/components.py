"""Connected components and their sizes.

Components are found on runs of voxels, because `scipy.ndimage.label` needs four bytes for each voxel in the bounding
box of all lesions.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import product
from math import prod

import numpy as np
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components
from scipy.spatial.distance import pdist

from hbformer_components.morphology.voxels import Box, find_runs, get_memory_order, iterate_slabs, select_labels


@dataclass(frozen=True)
class Component:
    """A 26-connected component of a 3D mask.

    Args:
        box: its bounding box, in the mask's indices.
        mask: a boolean array with the shape of `box`, which is True at the component's voxels.
        voxels: its voxel count.
        centre: its centroid, in the mask's indices.
    """

    box: Box
    mask: np.ndarray
    voxels: int
    centre: tuple[float, ...]

    def compute_diameter(self, spacing: Sequence[float], slice_axis: int) -> float:
        """Return the largest in-slice distance between midpoints of pixel edges, in the unit of `spacing`."""
        slices = np.moveaxis(self.mask, slice_axis, 0)
        pixel_spacing = np.array([step for axis, step in enumerate(spacing) if axis != slice_axis])
        row_occupancy = slices.max(axis=2)
        column_occupancy = slices.max(axis=1)
        # The diagonal of a slice's bounding box bounds its diameter, so most slices need no pairwise search.
        upper_bounds = np.hypot(
            _measure_extents(row_occupancy) * pixel_spacing[0], _measure_extents(column_occupancy) * pixel_spacing[1]
        )
        diameter = 0.0
        for index in np.argsort(-upper_bounds):
            if upper_bounds[index] <= diameter:
                break
            row_endpoints = _find_row_endpoints(slices[index], row_occupancy[index])
            column_endpoints = _find_row_endpoints(slices[index].T, column_occupancy[index])[:, ::-1]
            points = np.concatenate([row_endpoints, column_endpoints]) * pixel_spacing
            diameter = max(diameter, float(pdist(points).max()))
        return diameter

    def count_shared_voxels(self, other: "Component") -> int:
        """Count the voxels that belong to both components. Their bounding boxes must intersect."""
        return int(np.count_nonzero(self._crop_to(other.box) & other._crop_to(self.box)))

    def _crop_to(self, box: Box) -> np.ndarray:
        """Return the part of `mask` that lies in `box`, which is in the mask's indices."""
        local_box = tuple(
            slice(max(crop.start - bounds.start, 0), crop.stop - bounds.start)
            for bounds, crop in zip(self.box, box, strict=True)
        )
        return self.mask[local_box]


def find_components(mask: np.ndarray, ids: Sequence[int]) -> Iterator[Component]:
    """Yield the connected components of the union of `ids` in a 3D mask, largest first."""
    order = get_memory_order(mask)
    inverse_order = np.argsort(order).tolist()
    run_starts, run_lengths = _encode_runs(mask.transpose(order), ids)
    if not len(run_lengths):
        return
    component_of_run = _label_runs(run_starts, run_lengths)
    sorted_runs = np.argsort(component_of_run, kind="stable")
    run_counts = np.bincount(component_of_run)
    runs_by_component = np.split(sorted_runs, run_counts.cumsum()[:-1])
    voxel_counts = np.bincount(component_of_run, run_lengths)
    for component_index in np.argsort(-voxel_counts, kind="stable"):
        starts = run_starts[runs_by_component[component_index]]
        lengths = run_lengths[runs_by_component[component_index]]
        ends = starts + np.outer(lengths - 1, (0, 0, 1))
        box_start = starts.min(axis=0)
        box_stop = ends.max(axis=0) + 1
        centroid = lengths @ (starts + ends) / (2 * lengths.sum())
        yield Component(
            box=tuple(map(slice, box_start[inverse_order].tolist(), box_stop[inverse_order].tolist())),
            mask=_decode_runs(starts - box_start, lengths, tuple(box_stop - box_start)).transpose(inverse_order),
            voxels=int(lengths.sum()),
            centre=tuple(centroid[inverse_order].tolist()),
        )


def _encode_runs(mask: np.ndarray, ids: Sequence[int]) -> tuple[np.ndarray, np.ndarray]:
    """Run-length encode the voxels of `ids` along the last axis of a 3D mask.

    Returns:
        The index of each run's first voxel, (runs, 3), and each run's length, (runs,), in C order.
    """
    run_starts = []
    run_lengths = []
    for slab_start, slab in iterate_slabs(mask):
        foreground = select_labels(slab, ids)
        flat_starts, lengths = find_runs(foreground)
        is_foreground = foreground.ravel()[flat_starts]
        starts = np.column_stack(np.unravel_index(flat_starts[is_foreground], slab.shape))
        run_starts.append(starts + np.array([slab_start, 0, 0]))
        run_lengths.append(lengths[is_foreground])
    return np.concatenate(run_starts), np.concatenate(run_lengths)


def _label_runs(run_starts: np.ndarray, run_lengths: np.ndarray) -> np.ndarray:
    """Return the component index of each run from `_encode_runs`, (runs,)."""
    # One padding row and column keep the end of a row or plane from being adjacent to the start of the next.
    row_stride = int((run_starts[:, 2] + run_lengths).max()) + 1
    plane_stride = (int(run_starts[:, 1].max()) + 2) * row_stride
    starts = run_starts @ np.array([plane_stride, row_stride, 1])
    stops = starts + run_lengths
    offsets = {plane * plane_stride + row * row_stride for plane, row in product((-1, 0, 1), repeat=2)} - {0}
    edges = []
    for offset in offsets:
        # Of two adjacent runs, one is the other's first neighbour in that row, so first neighbours suffice.
        neighbours = np.searchsorted(stops, starts + offset).clip(max=len(starts) - 1)
        adjacent = np.flatnonzero((starts[neighbours] <= stops + offset) & (stops[neighbours] >= starts + offset))
        edges.append(np.array([adjacent, neighbours[adjacent]], dtype=np.int32))
    edge_index = np.concatenate(edges, axis=1)
    graph = coo_array((np.ones(edge_index.shape[1], dtype=bool), tuple(edge_index)), shape=(len(starts), len(starts)))
    return connected_components(graph, directed=False)[1]


def _decode_runs(run_starts: np.ndarray, run_lengths: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    """Return a boolean array of `shape` that is True in the given runs. This inverts `_encode_runs`."""
    starts = np.ravel_multi_index(tuple(run_starts.T), shape)
    run_bounds = np.column_stack([starts, starts + run_lengths]).ravel()
    boundaries = np.concatenate([[0], run_bounds, [prod(shape)]])
    is_foreground = np.arange(len(boundaries) - 1) % 2 == 1
    return np.repeat(is_foreground, np.diff(boundaries)).reshape(shape)


def _measure_extents(occupancy: np.ndarray) -> np.ndarray:
    """Return the length from the first True to the last True in each row of a 2D boolean array."""
    return occupancy.shape[1] - occupancy.argmax(axis=1) - occupancy[:, ::-1].argmax(axis=1)


def _find_row_endpoints(foreground: np.ndarray, row_occupancy: np.ndarray) -> np.ndarray:
    """Return the (row, column) of the outer edges of the first and last pixel in each non-empty row, (2 · rows, 2)."""
    rows = np.flatnonzero(row_occupancy)
    left = foreground[rows].argmax(axis=1) - 0.5
    right = foreground.shape[1] - foreground[rows, ::-1].argmax(axis=1) - 0.5
    return np.column_stack([np.concatenate([rows, rows]), np.concatenate([left, right])])
