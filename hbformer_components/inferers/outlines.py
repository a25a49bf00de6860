"""Tracing the foreground into classified polygons, one band of pixel rows at a time."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import contourpy
import numpy as np
import shapely
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components
from shapely import Polygon
from torch import nn

from hbformer_components.backends.predictor import Predictor
from hbformer_components.inferers.tiles import TileInferer, TileRowPrediction, average_class_probabilities
from hbformer_components.inferers.windows import WindowGrid

# As fractions of the window size: the edge of the smallest polygon or hole, and the simplification tolerance.
_MIN_POLYGON_SIZE = 0.04
_SIMPLIFICATION_TOLERANCE = 0.003
# No float32 equals this value, so no contour passes through a pixel centre, where it could touch itself.
_CONTOUR_LEVEL = 0.5 + 1e-9


@dataclass(frozen=True)
class Outline:
    """A connected component of the foreground.

    Args:
        polygon: in (x, y) pixels, where (0, 0) is the top left corner of the top left pixel.
        class_index: the index of the most probable class, from 0.
        probabilities: of each class, averaged over the windows that the polygon covers.
    """

    polygon: Polygon
    class_index: int
    probabilities: np.ndarray


class ClassMap:
    """The class probabilities and the foreground fraction of each window, filled in by `record_rows`."""

    def __init__(self, grid: WindowGrid, class_count: int) -> None:
        self.grid = grid
        self.probabilities = np.zeros((*grid.shape, class_count), np.float32)
        self.foreground_fractions: np.ndarray = np.zeros(grid.shape, np.float32)

    def record_rows(self, rows: Iterable[TileRowPrediction], height: int, width: int) -> Iterator[np.ndarray]:
        """Record each row, and yield its band of foreground probabilities, cropped to `height` and `width`."""
        for index, row in enumerate(rows):
            self.probabilities[index] = row.class_probabilities
            self.foreground_fractions[index] = row.foreground_fractions
            yield 1 - row.mask_probabilities[0, : max(height - self.grid.tops[index], 0), :width]

    def trace_outlines(self, bands: Iterable[np.ndarray]) -> Iterator[Outline]:
        """Trace the bands that `record_rows` yields. Each outline is yielded as soon as it is complete."""
        min_area = (_MIN_POLYGON_SIZE * self.grid.window_size) ** 2
        for traced in trace_polygons(bands):
            if traced.area >= min_area:
                holes = [hole for hole in traced.interiors if Polygon(hole).area >= min_area]
                polygon = Polygon(traced.exterior, holes)
                probabilities = self._average_within(polygon)
                simplified = polygon.simplify(_SIMPLIFICATION_TOLERANCE * self.grid.window_size)
                yield Outline(simplified, int(probabilities.argmax()), probabilities)

    def _average_within(self, polygon: Polygon) -> np.ndarray:
        """Average the class probabilities of the windows whose centre is in `polygon` or whose cell has a vertex."""
        y_edges, x_edges = self.grid.cell_edges
        x, y = shapely.get_coordinates(polygon).T
        rows = np.searchsorted(y_edges[1:-1], y)
        columns = np.searchsorted(x_edges[1:-1], x)
        box = np.s_[rows.min() : rows.max() + 1, columns.min() : columns.max() + 1]
        offset = self.grid.window_size / 2
        is_covered = shapely.contains_xy(
            polygon, self.grid.lefts[box[1]] + offset, self.grid.tops[box[0], None] + offset
        )
        is_covered[rows - rows.min(), columns - columns.min()] = True
        return average_class_probabilities(
            self.probabilities[box][is_covered], self.foreground_fractions[box][is_covered]
        )


def outline_tissue(
    rgb: np.ndarray, inferer: TileInferer, network: nn.Module | Predictor, mpp: float | None = None
) -> list[Outline]:
    """Return the foreground components of a 2D image. `inferer.classes.names` has the names of their classes.

    Args:
        rgb: uint8, (H, W, 3).
        inferer: the bundle's inferer.
        network: the bundle's network with its weights, or a predictor from `inferer.create_predictor`.
        mpp: the image's microns per pixel. None uses `inferer.mpp`.
    """
    grid, rows = inferer.extract_windows(rgb, mpp or inferer.mpp)
    class_map = ClassMap(grid, len(inferer.classes.names))
    with inferer.open_predictor(network) as predictor:
        bands = class_map.record_rows(inferer.predict_rows(grid, rows, predictor), *rgb.shape[:2])
        return list(class_map.trace_outlines(bands))


def trace_polygons(bands: Iterable[np.ndarray]) -> Iterator[Polygon]:
    """Yield the regions above 0.5 of an image that arrives in bands of rows, as if it had been traced whole.

    Each band is traced together with the last row of the previous band, so polygons on both sides of the boundary
    share an edge exactly. Only regions that reach the latest row stay in memory.
    """
    open_regions: list[list[Polygon]] = []
    # The polygons that reach the latest row, each with the index of its region in `open_regions`.
    frontier: list[tuple[int, Polygon]] = []
    for polygons, bottom in _trace_bands(bands):
        frontier_polygons = np.array([polygon for _, polygon in frontier], object)
        frontier_indices, polygon_indices = shapely.STRtree(polygons).query(frontier_polygons, "intersects")
        nodes = [*open_regions, *([polygon] for polygon in polygons)]
        frontier_regions = np.array([region_index for region_index, _ in frontier], int)
        edges = (frontier_regions[frontier_indices], polygon_indices + len(open_regions))
        graph = coo_array((np.ones(len(polygon_indices)), edges), (len(nodes), len(nodes)))
        region_count, region_ids = connected_components(graph, directed=False)
        regions: list[list[Polygon]] = [[] for _ in range(region_count)]
        for region_id, node in zip(region_ids, nodes, strict=True):
            regions[region_id] += node

        new_polygons = zip(region_ids[len(open_regions) :], polygons, strict=True)
        at_bottom = [(region_id, polygon) for region_id, polygon in new_polygons if polygon.bounds[3] >= bottom]
        open_indices = {region_id: index for index, region_id in enumerate(dict(at_bottom))}
        open_regions = [regions[region_id] for region_id in open_indices]
        frontier = [(open_indices[region_id], polygon) for region_id, polygon in at_bottom]
        for region_id, region in enumerate(regions):
            if region_id not in open_indices:
                yield from region if len(region) == 1 else shapely.get_parts(shapely.union_all(region))


def _trace_bands(bands: Iterable[np.ndarray]) -> Iterator[tuple[list[Polygon], float]]:
    """Yield each band's polygons and the y of its last row. Zero padding closes contours at the image's edges."""
    last_row = None
    top = -0.5
    for band in bands:
        if band.size:
            rows = np.pad(band, ((1, 0), (1, 1)))
            rows[0] = 0 if last_row is None else last_row
            yield _trace_rows(rows, top), top + len(band)
            last_row = rows[-1]
            top += len(band)
    if last_row is not None:
        yield _trace_rows(np.pad(last_row[None], ((0, 1), (0, 0))), top), top + 1


def _trace_rows(rows: np.ndarray, top: float) -> list[Polygon]:
    # Most of a slide is background, so only the range of columns with foreground is traced.
    columns = np.flatnonzero(rows.max(0) > 0.5)
    if not len(columns):
        return []
    generator: Any = contourpy.contour_generator(z=rows[:, columns[0] - 1 : columns[-1] + 2], fill_type="OuterOffset")
    points, offsets = generator.filled(_CONTOUR_LEVEL, np.inf)
    origin = np.array((columns[0] - 1.5, top))
    rings = (np.split(xy + origin, ends[1:-1]) for xy, ends in zip(points, offsets, strict=True))
    return [Polygon(exterior, holes) for exterior, *holes in rings]
