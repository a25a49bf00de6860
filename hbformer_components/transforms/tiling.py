"""The preprocessing spec of histology bundles: square RGB tiles."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch.nn.functional as F
from torch import Tensor

from hbformer_components.errors import ConfigError, IncompatibleInputError
from hbformer_components.io import Scan
from hbformer_components.transforms.specs import PreprocessingSpec

SMALLEST_TILE = 32
TILE_OVERLAP = 0.25


@dataclass(frozen=True)
class Tiling(PreprocessingSpec):
    """Cuts a 2D RGB image into square tiles.

    Args:
        tile_size: the edge length of a tile, in pixels of the training images.
        input_size: the edge length to which a tile is resized for the network.
    """

    tile_size: int = 224
    input_size: int = 224

    supports_slides = True
    channels = 3

    def __post_init__(self) -> None:
        for name, size in (("tile_size", self.tile_size), ("input_size", self.input_size)):
            if not isinstance(size, int) or size < SMALLEST_TILE:
                raise ConfigError(f"tiling#{name} must be an integer of at least {SMALLEST_TILE}, got {size!r}.")

    @property
    def input_shape(self) -> tuple[int, ...]:
        return self.channels, self.input_size, self.input_size

    def validate_scan(self, scan: Scan, units: str | None = None) -> Scan:
        _check_2d_image(scan, "The input")
        return scan

    def describe_steps(self, config: Mapping[str, Any]) -> list[str]:
        label_count = len(config["labels"]["names"]) + 1
        scale = f"{config['model_mpp']} microns per pixel" if config["model_mpp"] else "the training images' scale"
        return [
            f"Read the image as RGB at {scale}, and divide by 255.",
            f"Cut it into tiles of {self.tile_size} pixels that overlap by {TILE_OVERLAP:.0%}. "
            "Pad a smaller image by reflection.",
            f"Resize each tile bilinearly to {self.input_size} pixels, and run the network.",
            f"The first {label_count} channels are the mask logits: resize them to the tile, and take the argmax.",
            "The other channels are the class logits, equal at every pixel: take the softmax at any one pixel.",
        ]

    def update_data_format(self, data_format: dict[str, Any], config: Mapping[str, Any]) -> None:
        # MONAI Label reads `channel_def` as the mask's ids, so the class logits that follow are listed separately.
        pred = data_format["outputs"]["pred"]
        pred["classes"] = config["classes"]["names"]
        pred["num_channels"] = len(pred["channel_def"]) + len(pred["classes"])


def resize_square(batch: Tensor, size: int) -> Tensor:
    """Resize square images or logits, (B, C, S, S), to (B, C, size, size)."""
    if batch.shape[-1] == size:
        return batch
    return F.interpolate(batch, size, mode="bilinear", antialias=size < batch.shape[-1])


def pad_by_reflection(pixels: np.ndarray, size: int) -> np.ndarray:
    """Pad (H, W, C) at the bottom and on the right until both H and W are at least `size`."""
    padding = [(0, max(size - length, 0)) for length in pixels.shape[:2]]
    return np.pad(pixels, [*padding, (0, 0)], "symmetric") if min(pixels.shape[:2]) < size else pixels


def to_rgb(scan: Scan, source: object = "The input") -> np.ndarray:
    """Convert a 2D image to uint8 (H, W, 3). Other dtypes are scaled from 0–1, 0–255 or 0–65535, by their maximum.

    Raises:
        IncompatibleInputError: naming `source`, if `scan` is not one greyscale or colour 2D image.
    """
    _check_2d_image(scan, source)
    pixels = scan.voxels[:3, ..., 0].T
    if pixels.dtype != np.uint8:
        pixels = np.nan_to_num(pixels)
        white_level = 65535 if pixels.max() > 255 else 255 if pixels.max() > 1 else 1
        pixels = np.rint(pixels.clip(0, white_level) * (255 / white_level)).astype(np.uint8)
    return pixels if pixels.shape[2] == 3 else pixels.repeat(3, 2)


def _check_2d_image(scan: Scan, source: object) -> None:
    if not scan.is_2d_image or scan.voxels.shape[3] != 1 or len(scan.voxels) == 2:
        raise IncompatibleInputError(
            f"{source} has the shape {scan.voxels.shape[1:]} with {len(scan.voxels)} channel(s), "
            "but this bundle expects a 2D H&E image or a whole slide."
        )
