"""Whole-slide images through OpenSlide."""

import math
from contextlib import AbstractContextManager
from pathlib import Path

import numpy as np
from PIL import Image

from hbformer_components.errors import InputError, MissingDependencyError, wrap_read_errors
from hbformer_components.io.source import Source, split_file_name

# The plausible microns per pixel of a light microscope's image of tissue, with a wide margin.
MPP_RANGE = (0.05, 20.0)
MAX_SLIDE_MM = 200
# A pyramid level may be this much coarser than requested. It is several times cheaper to read than the next finer.
_LEVEL_TOLERANCE = 1.05
_MAX_READ_SIZE = 2048


def is_slide(source: Source) -> bool:
    """Return whether `source` has a slide scanner's suffix or is a tiled TIFF."""
    if source.path.suffix.lower() not in (".tif", ".tiff") or not source.path.is_file():
        return split_file_name(source.path.name)[1] == "slide"
    import tifffile

    with wrap_read_errors(source.path), tifffile.TiffFile(source.path) as tiff:
        return tiff.pages.first.is_tiled


class Slide(AbstractContextManager):
    """An open slide of `width` by `height` pixels of `mpp` microns at level 0. Reading is thread-safe.

    Args:
        path: the slide's file.
        mpp: microns per pixel. It overrides the file's value.

    Raises:
        InputError: if the file cannot be opened, or its scale is missing or implausible.
        MissingDependencyError: if OpenSlide is not installed.
    """

    def __init__(self, path: Path, mpp: float | None = None) -> None:
        try:
            import openslide
        except ImportError as error:
            raise MissingDependencyError(
                f"{path}: slides require OpenSlide: pip install openslide-python openslide-bin"
            ) from error
        self.path = path
        with wrap_read_errors(path):
            if not path.is_file():
                raise InputError("a slide cannot be read from a zip. Extract the zip first.")
            self._slide = openslide.OpenSlide(path)
            self.width, self.height = self._slide.dimensions
            self.mpp = mpp or float(self._slide.properties.get(openslide.PROPERTY_NAME_MPP_X, 0))
            # Converters write 72 dpi when the resolution is unknown.
            if not MPP_RANGE[0] <= self.mpp <= MPP_RANGE[1]:
                raise InputError(
                    f"microns per pixel must be from {MPP_RANGE[0]:g} to {MPP_RANGE[1]:g}, got {self.mpp:g}. "
                    "Set them with --mpp, such as --mpp 0.5 for 20×."
                )
            extent_mm = max(self.width, self.height) * self.mpp / 1000
            if extent_mm > MAX_SLIDE_MM:
                raise InputError(
                    f"the extent of {extent_mm:,.0f} mm exceeds the limit of {MAX_SLIDE_MM} mm. Check --mpp."
                )

    def __exit__(self, *_: object) -> None:
        self._slide.close()

    def read_region(self, left: float, top: float, width: int, height: int, downsample: float) -> np.ndarray:
        """Read a region of the slide at a reduced resolution.

        Args:
            left, top, width, height: the region, in pixels of the slide after downsampling.
            downsample: the reduction factor relative to level 0.

        Returns:
            uint8 RGB, (height, width, 3). Pixels outside the slide are white.
        """
        level = self._slide.get_best_level_for_downsample(downsample * _LEVEL_TOLERANCE)
        level_downsample = self._slide.level_downsamples[level]
        scale = downsample / level_downsample
        if max(width, height) > 1 and max(width, height) * scale > _MAX_READ_SIZE:
            return self._read_halves(left, top, width, height, downsample)
        level_x = math.floor(left * scale)
        level_y = math.floor(top * scale)
        box = (
            left * scale - level_x,
            top * scale - level_y,
            (left + width) * scale - level_x,
            (top + height) * scale - level_y,
        )
        location = (round(level_x * level_downsample), round(level_y * level_downsample))
        with wrap_read_errors(self.path):
            region = self._slide.read_region(location, level, (math.ceil(box[2]), math.ceil(box[3])))
        image = Image.new("RGB", region.size, "white")
        image.paste(region, mask=region)
        return np.asarray(image.resize((width, height), Image.Resampling.HAMMING, box, reducing_gap=1))

    def _read_halves(self, left: float, top: float, width: int, height: int, downsample: float) -> np.ndarray:
        """Read a region in two halves, which bounds memory if no pyramid level is near `downsample`."""
        if width > height:
            halves = [(left, top, width // 2, height), (left + width // 2, top, width - width // 2, height)]
        else:
            halves = [(left, top, width, height // 2), (left, top + height // 2, width, height - height // 2)]
        return np.concatenate([self.read_region(*half, downsample) for half in halves], axis=1 if width > height else 0)
