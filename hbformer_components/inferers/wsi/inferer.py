"""Streaming a whole slide through a network at the model's scale, skipping windows without tissue."""

import math
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import shapely
import torch
from PIL import Image
from scipy import ndimage
from tqdm import tqdm

from hbformer_components.backends.predictor import Predictor
from hbformer_components.inferers.outlines import ClassMap, Outline
from hbformer_components.inferers.tiles import TileInferer, WindowRow
from hbformer_components.inferers.windows import WindowGrid
from hbformer_components.io.slides import Slide

_OVERVIEW_MPP = 10.0
_MAX_OVERVIEW_SIZE = 4096
# Both stains absorb green most. A pixel is stained if the mean of red and blue exceeds green by this much.
_MIN_STAIN_CONTRAST = 8
# The stained fraction of a pixel's neighbourhood from which it is tissue. This bridges small lumens and drops dust.
_MIN_STAINED_FRACTION = 0.35
_NEIGHBOURHOOD_SIGMA_PX = 1.5


def detect_tissue(overview: np.ndarray) -> np.ndarray:
    """Map a low-resolution H&E image, (H, W, 3), to a smooth float32 map, (H, W), that exceeds 0.5 on tissue."""
    red, green, blue = np.moveaxis(overview, 2, 0)
    is_stained = red.astype(np.int16) + blue - green - green > 2 * _MIN_STAIN_CONTRAST
    stained_fraction = ndimage.gaussian_filter(is_stained.astype(np.float32), _NEIGHBOURHOOD_SIGMA_PX)
    return np.minimum(stained_fraction * (0.5 / _MIN_STAINED_FRACTION), 1)


class WholeSlideInferer:
    """One pass over a slide. `class_map` is complete once `iterate_outlines` is exhausted.

    Attributes:
        downsample: the level-0 pixels per pixel of `grid`.
        overview: the slide at low resolution, (H, W, 3).
        tissue_map: the result of `detect_tissue` on `overview`.
        overview_downsample: the pixels of `grid` per pixel of `overview`.
        tissue_fractions: of each window's cell. Windows with 0 are skipped.
    """

    def __init__(self, slide: Slide, inferer: TileInferer, predictor: Predictor) -> None:
        self.slide = slide
        self.inferer = inferer
        self.predictor = predictor
        self.downsample = inferer.compute_downsample(slide.mpp)
        self.size = [max(math.floor(length / self.downsample), 1) for length in (slide.height, slide.width)]
        self.grid = WindowGrid.create_regular(self.size[0], self.size[1], inferer.tiling.tile_size)
        self.class_map = ClassMap(self.grid, len(inferer.classes.names))

        grid_mpp = slide.mpp * self.downsample
        self.overview_downsample = max(_OVERVIEW_MPP / grid_mpp, max(self.size) / _MAX_OVERVIEW_SIZE)
        height, width = (math.ceil(length / self.overview_downsample) for length in self.size)
        self.overview = slide.read_region(0, 0, width, height, self.downsample * self.overview_downsample)
        self.tissue_map = detect_tissue(self.overview)
        cells = np.ravel_multi_index(self.get_overview_cell_indices(), self.grid.shape)
        cell_count = math.prod(self.grid.shape)
        tissue_pixels = np.bincount(cells[self.tissue_map > 0.5], minlength=cell_count)
        all_pixels = np.bincount(cells.ravel(), minlength=cell_count)
        self.tissue_fractions = (tissue_pixels / all_pixels.clip(1)).reshape(self.grid.shape)

    def get_overview_cell_indices(self) -> tuple[np.ndarray, ...]:
        """Return an index that expands an array over the windows to one over the pixels of `overview`."""
        centres = ((np.arange(length) + 0.5) * self.overview_downsample for length in self.tissue_map.shape)
        axes = zip(self.grid.cell_edges, centres, strict=True)
        return np.ix_(*(np.searchsorted(edges[1:-1], axis_centres) for edges, axis_centres in axes))

    def iterate_outlines(self) -> Iterator[Outline]:
        """Run the network, and yield each foreground component in level-0 pixels."""
        # On a CPU, concurrent reading stalls the network's threads, which synchronize after every layer.
        rows = self._read_rows(prefetch=self.predictor.device.type != "cpu")
        bands = self.class_map.record_rows(self.inferer.predict_rows(self.grid, rows, self.predictor), *self.size)
        for outline in self.class_map.trace_outlines(self._restrict_to_tissue(bands)):
            yield replace(outline, polygon=shapely.transform(outline.polygon, lambda xy: xy * self.downsample))
        self.class_map.foreground_fractions = np.minimum(self.class_map.foreground_fractions, self.tissue_fractions)

    def _restrict_to_tissue(self, bands: Iterator[np.ndarray]) -> Iterator[np.ndarray]:
        """Limit each band by `tissue_map`, because the network can classify bare glass as the lumen of a gland."""
        tissue_map = Image.fromarray(self.tissue_map)
        scale = self.overview_downsample
        for top, band in zip(self.grid.tops, bands, strict=True):
            if band.any():
                box = (0, top / scale, band.shape[1] / scale, (top + len(band)) / scale)
                band = np.minimum(band, np.asarray(tissue_map.resize(band.shape[::-1], Image.Resampling.BILINEAR, box)))
            yield band

    def _read_rows(self, prefetch: bool) -> Iterator[WindowRow]:
        """Yield the windows with tissue. They overlap, so each is assembled from four blocks that are read once."""
        stride = self.grid.stride
        size = self.grid.window_size
        tissue_columns = [np.flatnonzero(row).tolist() for row in self.tissue_fractions]
        blocks: dict[tuple[int, int], Future] = {}
        progress = tqdm(total=sum(map(len, tissue_columns)), unit="tile", delay=2, leave=False, disable=None)
        with progress, ThreadPoolExecutor(torch.get_num_threads()) as pool:

            def request_blocks(row: int, column: int) -> list[list[Future]]:
                for y, x in {(row + i, column + j) for i in (0, 1) for j in (0, 1)} - blocks.keys():
                    blocks[y, x] = pool.submit(
                        self.slide.read_region, x * stride, y * stride, stride, stride, self.downsample
                    )
                return [[blocks[row + i, column + j] for j in (0, 1)] for i in (0, 1)]

            for row, columns in enumerate(tissue_columns):
                requests = [request_blocks(row, column) for column in columns]
                if prefetch and row + 1 < len(tissue_columns):
                    for column in tissue_columns[row + 1]:
                        request_blocks(row + 1, column)
                windows = (_assemble_blocks(request)[:size, :size] for request in requests)
                yield list(zip(columns, windows, strict=True))
                progress.update(len(columns))
                for key in [key for key in blocks if key[0] <= row]:
                    del blocks[key]


def _assemble_blocks(blocks: list[list[Future]]) -> np.ndarray:
    return np.vstack([np.hstack([block.result() for block in row]) for row in blocks])
