"""Tile-wise segmentation and classification of a 2D image of any size."""

import itertools
import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor, nn

from hbformer_components.backends.predictor import Predictor
from hbformer_components.errors import ConfigError
from hbformer_components.inferers.base import ScanInferer
from hbformer_components.inferers.prediction import Prediction
from hbformer_components.inferers.windows import RowBlender, WindowGrid
from hbformer_components.io import Scan
from hbformer_components.io.slides import MPP_RANGE
from hbformer_components.labels import Labels
from hbformer_components.transforms.tiling import Tiling, pad_by_reflection, resize_square, to_rgb

# Tiles per forward pass: few enough for a CPU's cache, and enough to saturate a GPU.
BATCH_TILES = {"cpu": 4, "gpu": 64}
_MIN_WINDOW_WEIGHT = 1e-3

WindowRow = Sequence[tuple[int, np.ndarray]]
"""The windows to process in one row: the column index and the uint8 pixels, (size, size, 3), of each."""


@dataclass(frozen=True)
class TileRowPrediction:
    """The result of one row of windows.

    Args:
        mask_probabilities: (ids, pixel rows, width), for the pixel rows that follow those of the previous result.
        class_probabilities: (columns, classes). It is 0 for skipped windows.
        foreground_fractions: (columns,), the mean foreground probability of each window.
    """

    mask_probabilities: np.ndarray
    class_probabilities: np.ndarray
    foreground_fractions: np.ndarray


def average_class_probabilities(class_probabilities: np.ndarray, foreground_fractions: np.ndarray) -> np.ndarray:
    """Average (..., classes) over windows, weighted by `foreground_fractions`, since glands determine the class."""
    weighted = class_probabilities * (foreground_fractions[..., None] + _MIN_WINDOW_WEIGHT)
    total = weighted.reshape(-1, class_probabilities.shape[-1]).sum(0)
    return total.astype(float) / total.sum(dtype=float)


class TileInferer(ScanInferer):
    """Segments and classifies a 2D image in overlapping tiles.

    Args:
        tiling: the bundle's preprocessing spec.
        labels: the structures of the mask.
        classes: the tissue classes.
        flips: the flips to average over, of ``"left_right"``, ``"up_down"`` and ``"transpose"``. None uses
            `trained_flips` for a single tile, and no flips for a larger image.
        mpp: the input's microns per pixel. None assumes that a 2D image has the model's scale.
        model_mpp: the microns per pixel of the training images.
        ensemble: further networks, whose logits are averaged.
        precision: see `Predictor`.
        trained_flips: see `ScanInferer`.
    """

    def __init__(
        self,
        tiling: Tiling,
        labels: Labels,
        classes: Labels,
        flips: Sequence[str] | None = None,
        mpp: float | None = None,
        model_mpp: float | None = None,
        ensemble: Sequence[nn.Module] = (),
        precision: str = "auto",
        trained_flips: Sequence[str] | None = None,
    ) -> None:
        default_flips = self.supported_flips if trained_flips is None else trained_flips
        super().__init__(default_flips if flips is None else flips, trained_flips, ensemble, precision)
        self.flips_large_images = flips is not None
        self.tiling = tiling
        self.labels = labels
        self.classes = classes
        self.mpp = mpp
        self.model_mpp = model_mpp
        for name, value in (("mpp", mpp), ("model_mpp", model_mpp)):
            if value is not None and not (isinstance(value, int | float) and MPP_RANGE[0] <= value <= MPP_RANGE[1]):
                raise ConfigError(
                    f"{name} must be from {MPP_RANGE[0]} to {MPP_RANGE[1]} microns per pixel, got {value!r}."
                )

    def create_predictor(self, network: nn.Module) -> Predictor:
        # Averaging logits keeps the classifier's one temperature valid for any number of views.
        return Predictor(network, ensemble=self.ensemble, precision=self.precision, flips=self.flips, output="logits")

    def compute_downsample(self, mpp: float | None) -> float:
        """Return how many pixels of `mpp` microns span one pixel of the model."""
        if mpp is None:
            return 1.0
        if self.model_mpp is None:
            raise ConfigError(f"model_mpp is null, so an input of {mpp} microns per pixel cannot be scaled. Set it.")
        return self.model_mpp / mpp

    def predict(self, scan: Scan, predictor: Predictor) -> Prediction:
        rgb = to_rgb(scan)
        masks, class_probabilities, foreground_fractions = [], [], []
        for row in self.predict_rows(*self.extract_windows(rgb, self.mpp), predictor):
            masks.append(row.mask_probabilities.argmax(0).astype(np.uint8))
            class_probabilities.append(row.class_probabilities)
            foreground_fractions.append(row.foreground_fractions)
        mask = np.concatenate(masks)[: rgb.shape[0], : rgb.shape[1]]
        probabilities = average_class_probabilities(np.stack(class_probabilities), np.stack(foreground_fractions))
        by_name = dict(zip(self.classes.names, probabilities.tolist(), strict=True))
        return Prediction(scan, mask.T[..., None], class_probabilities=by_name)

    def extract_windows(self, rgb: np.ndarray, mpp: float | None) -> tuple[WindowGrid, Iterator[WindowRow]]:
        """Cover `rgb`, uint8 (H, W, 3), with windows that have the physical size of a tile."""
        size = max(round(self.tiling.tile_size * self.compute_downsample(mpp)), 2)
        rgb = pad_by_reflection(rgb, size)
        grid = WindowGrid(rgb.shape[0], rgb.shape[1], size)
        return grid, ([*enumerate(rgb[y : y + size, x : x + size] for x in grid.lefts)] for y in grid.tops)

    def predict_rows(
        self, grid: WindowGrid, rows: Iterable[WindowRow], predictor: Predictor
    ) -> Iterator[TileRowPrediction]:
        """Yield the result of each row of windows. Memory use does not depend on the row count."""
        row_count, column_count = grid.shape
        windows = self._predict_windows(rows, predictor, self.flips_large_images or grid.shape == (1, 1))
        blender = RowBlender(grid, len(self.labels.ids) + 1)
        window = next(windows, None)
        for row_index in range(row_count):
            class_probabilities = np.zeros((column_count, len(self.classes.names)), np.float32)
            foreground_fractions = np.zeros(column_count, np.float32)
            while window and window[0] == row_index:
                _, column, mask_probabilities, class_probabilities[column] = window
                blender.add_window(column, mask_probabilities)
                foreground_fractions[column] = 1 - mask_probabilities[0].mean()
                window = next(windows, None)
            yield TileRowPrediction(blender.finish_row(), class_probabilities, foreground_fractions)

    def _predict_windows(
        self, rows: Iterable[WindowRow], predictor: Predictor, use_flips: bool
    ) -> Iterator[tuple[int, int, np.ndarray, np.ndarray]]:
        """Yield each window's row, column, mask probabilities and class probabilities. Batches span rows."""
        view_count = len(predictor.views) if use_flips else 1
        batch_size = math.ceil(BATCH_TILES["cpu" if predictor.device.type == "cpu" else "gpu"] / view_count)
        windows = ((row_index, *window) for row_index, row in enumerate(rows) for window in row)
        while batch := list(itertools.islice(windows, batch_size)):
            row_indices, columns, pixels = zip(*batch, strict=True)
            results = self._predict_batch(torch.from_numpy(np.stack(pixels)).to(predictor.device), predictor, use_flips)
            yield from zip(row_indices, columns, *results, strict=True)

    @torch.inference_mode()
    def _predict_batch(self, pixels: Tensor, predictor: Predictor, use_flips: bool) -> tuple[np.ndarray, np.ndarray]:
        """Map uint8 (B, S, S, 3) to mask probabilities, (B, ids, S, S), and class probabilities, (B, classes)."""
        logits = predictor(resize_square(pixels.permute(0, 3, 1, 2) / 255, self.tiling.input_size), use_flips)
        id_count = len(self.labels.ids) + 1
        mask_probabilities = resize_square(logits[:, :id_count].contiguous(), pixels.shape[1]).softmax(1)
        return mask_probabilities.cpu().numpy(), logits[:, id_count:, 0, 0].softmax(1).cpu().numpy()
