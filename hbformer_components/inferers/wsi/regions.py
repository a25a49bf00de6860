"""Outlining the tissue in one rectangle of a slide or a 2D image."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import cast

import numpy as np
from shapely.affinity import translate
from torch import nn

from hbformer_components.errors import InputError
from hbformer_components.inferers.outlines import Outline, outline_tissue
from hbformer_components.inferers.tiles import TileInferer
from hbformer_components.inferers.wsi.inferer import WholeSlideInferer
from hbformer_components.io import read_scan
from hbformer_components.io.reading import resolve_source
from hbformer_components.io.slides import Slide, is_slide
from hbformer_components.transforms.tiling import to_rgb


@dataclass(frozen=True)
class _SlideRegion:
    """A rectangle of a slide, in level-0 pixels, with the reading interface of `Slide`."""

    slide: Slide
    left: int
    top: int
    width: int
    height: int

    @property
    def mpp(self) -> float:
        return self.slide.mpp

    def read_region(self, left: int, top: int, width: int, height: int, downsample: float) -> np.ndarray:
        return self.slide.read_region(
            left + self.left / downsample, top + self.top / downsample, width, height, downsample
        )


def outline_region(
    path: Path,
    location: Sequence[int],
    size: Sequence[int],
    inferer: TileInferer,
    network: nn.Module,
    mpp: float | None = None,
) -> list[Outline]:
    """Return the foreground components in a rectangle, in the level-0 pixels of the whole image.

    Args:
        location: the rectangle's left and top.
        size: its width and height, where 0 extends to the image's edge.
        mpp: the image's microns per pixel. None uses `inferer.mpp`, or else the value in a slide's header.

    Raises:
        InputError: if the rectangle lies outside the image.
    """
    if is_slide(resolve_source(path)):
        with Slide(path, mpp or inferer.mpp) as slide:
            left, top, right, bottom = _clip_region(location, size, (slide.width, slide.height), path)
            region = _SlideRegion(slide, left, top, right - left, bottom - top)
            with inferer.open_predictor(network) as predictor:
                outlines = list(WholeSlideInferer(cast(Slide, region), inferer, predictor).iterate_outlines())
    else:
        rgb = to_rgb(read_scan(path), path)
        left, top, right, bottom = _clip_region(location, size, rgb.shape[1::-1], path)
        outlines = outline_tissue(rgb[top:bottom, left:right], inferer, network, mpp)
    return [replace(outline, polygon=translate(outline.polygon, left, top)) for outline in outlines]


def _clip_region(location: Sequence[int], size: Sequence[int], image_size: Sequence[int], path: Path) -> list[int]:
    start = np.maximum(location, 0)
    end = np.minimum(np.where(size, np.add(location, size), image_size), image_size)
    if (end <= start).any():
        raise InputError(f"{path}: the region at {list(location)} lies outside its {list(image_size)} pixels")
    return [*start.tolist(), *end.tolist()]
