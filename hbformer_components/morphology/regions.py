"""Finding and ranking the suspicious regions of a whole-slide image."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from scipy import ndimage

# A window with a smaller gland fraction is not classified.
MIN_FOREGROUND_FRACTION = 0.1
_PROBABILITY_THRESHOLD = 0.5


@dataclass(frozen=True)
class Region:
    """8-connected windows whose suspicious classes sum to a probability above 0.5. Coordinates are level-0 pixels.

    Args:
        class_name: the most probable suspicious class.
        peak_probability: the largest sum of those classes' probabilities in one window, at (`peak_x`, `peak_y`).
        area_mm2: the area of its foreground.
    """

    rank: int
    class_name: str
    peak_probability: float
    mean_probability: float
    area_mm2: float
    peak_x: int
    peak_y: int
    x: int
    y: int
    width: int
    height: int


def rank_regions(
    probabilities: np.ndarray, names: Sequence[str], foreground: np.ndarray, edges: Sequence[np.ndarray], mpp: float
) -> list[Region]:
    """Return the suspicious regions in descending order of peak probability.

    Args:
        probabilities: (rows, columns, classes), each window's probabilities of the suspicious classes only.
        names: the names of those classes.
        foreground: (rows, columns), each window's foreground fraction.
        edges: the boundaries of the windows' grid cells in pixels: (rows + 1,) along y, then (columns + 1,) along x.
        mpp: the pixel size in micrometres.
    """
    scores = np.where(foreground >= MIN_FOREGROUND_FRACTION, probabilities.sum(2, dtype=float), 0)
    region_ids, _ = ndimage.label(scores > _PROBABILITY_THRESHOLD, np.ones((3, 3)))
    y_edges, x_edges = edges
    areas_mm2 = foreground * np.outer(np.diff(y_edges), np.diff(x_edges)) * (mpp / 1000) ** 2
    cells_by_region = sorted(
        ndimage.value_indices(region_ids, ignore_value=0).values(), key=lambda cells: -scores[cells].max()
    )

    def create_region(rank: int, rows: np.ndarray, columns: np.ndarray) -> Region:
        region_scores = scores[rows, columns]
        peak_row = rows[region_scores.argmax()]
        peak_column = columns[region_scores.argmax()]
        return Region(
            rank,
            names[probabilities[rows, columns].sum(0).argmax()],
            peak_probability=round(float(region_scores.max()), 4),
            mean_probability=round(float(region_scores.mean()), 4),
            area_mm2=round(float(areas_mm2[rows, columns].sum()), 4),
            peak_x=round(x_edges[peak_column : peak_column + 2].mean()),
            peak_y=round(y_edges[peak_row : peak_row + 2].mean()),
            x=round(x_edges[columns.min()]),
            y=round(y_edges[rows.min()]),
            width=round(x_edges[columns.max() + 1]) - round(x_edges[columns.min()]),
            height=round(y_edges[rows.max() + 1]) - round(y_edges[rows.min()]),
        )

    return [create_region(rank, *cells) for rank, cells in enumerate(cells_by_region, 1)]
