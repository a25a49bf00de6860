"""A grid of overlapping windows over a 2D image, and row-wise blending of their results."""

import math
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from hbformer_components.transforms.tiling import TILE_OVERLAP


@dataclass(frozen=True)
class WindowGrid:
    """Square windows over an image of at least one window. The last of each row and column ends at the edge."""

    height: int
    width: int
    window_size: int

    @classmethod
    def create_regular(cls, height: int, width: int, window_size: int) -> "WindowGrid":
        """Return a grid whose windows are all one stride apart, extending the image as far as that requires."""
        stride = cls(window_size, window_size, window_size).stride
        height, width = (
            window_size + math.ceil(max(length - window_size, 0) / stride) * stride for length in (height, width)
        )
        return cls(height, width, window_size)

    @property
    def stride(self) -> int:
        return round(self.window_size * (1 - TILE_OVERLAP))

    @cached_property
    def tops(self) -> np.ndarray:
        return self._compute_starts(self.height)

    @cached_property
    def lefts(self) -> np.ndarray:
        return self._compute_starts(self.width)

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.tops), len(self.lefts)

    def _compute_starts(self, length: int) -> np.ndarray:
        return np.append(np.arange(0, length - self.window_size, self.stride), length - self.window_size)

    @cached_property
    def cell_edges(self) -> tuple[np.ndarray, np.ndarray]:
        """The y and x edges of the cells. A cell contains the pixels that are nearest to one window's centre."""
        y_edges, x_edges = (
            np.concatenate([[0], (starts[:-1] + starts[1:] + self.window_size) / 2, [length]])
            for starts, length in ((self.tops, self.height), (self.lefts, self.width))
        )
        return y_edges, x_edges


class RowBlender:
    """Accumulates the probabilities of one row of windows, with weights that fall linearly toward a window's edges.

    Pixels that no window covers are background.
    """

    def __init__(self, grid: WindowGrid, channels: int) -> None:
        self.grid = grid
        self._row_index = 0
        size = grid.window_size
        ramp = np.minimum(np.arange(size), np.arange(size)[::-1]).astype(np.float32) + 0.5
        ramp = ramp.clip(max=size - grid.stride)
        self._weights = np.outer(ramp, ramp)
        self._sums = np.zeros((channels, size, grid.width), np.float32)

    def add_window(self, column: int, probabilities: np.ndarray) -> None:
        """Add a window of the current row, (channels, window_size, window_size)."""
        left = self.grid.lefts[column]
        self._sums[..., left : left + self.grid.window_size] += probabilities * self._weights

    def finish_row(self) -> np.ndarray:
        """Advance to the next row, and return the pixel rows that no later window covers, (channels, rows, width)."""
        tops = self.grid.tops
        size = self.grid.window_size
        row_count = tops[self._row_index + 1] - tops[self._row_index] if self._row_index + 1 < len(tops) else size
        finished = self._sums[:, :row_count].copy()
        finished[0] += 1e-6
        finished /= finished.sum(0)
        self._sums[:, : size - row_count] = self._sums[:, row_count:]
        self._sums[:, size - row_count :] = 0
        self._row_index += 1
        return finished
