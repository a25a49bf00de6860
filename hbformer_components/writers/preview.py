"""The writer of the images that represent a result."""

import json

import numpy as np

from hbformer_components.io import IMAGE_2D_AFFINE, Scan
from hbformer_components.io.geometry import Plane
from hbformer_components.labels import Labels
from hbformer_components.reports import ScanViews, get_slices_per_scan, render_scan, write_preview
from hbformer_components.transforms.tiling import to_rgb
from hbformer_components.writers.base import PREVIEW_SUFFIX, VIEWS_SUFFIX, ScanResult, SlideResult, Writer


class PreviewWriter(Writer):
    """Writes `<name>_preview.png`, and `.views/<name>.json` with the slices that `report.html` shows.

    Args:
        window_hu: the display window of a volume. None takes it from the percentiles of each scan.
        plane: the plane in which a volume is shown.
        rgb: whether to convert 2D images to 8-bit RGB, as a histology bundle does.
    """

    def __init__(self, window_hu: tuple[float, float] | None = None, plane: Plane = "axial", rgb: bool = False) -> None:
        self.window_hu = window_hu
        self.plane = plane
        self.rgb = rgb

    def write(self, result: ScanResult) -> None:
        scan = result.prediction.scan
        mask = result.prediction.mask
        max_slices = get_slices_per_scan(result.scan_count)
        if self.rgb:
            views = _render_rgb(to_rgb(scan), mask[..., 0].T, result.labels, max_slices)
        else:
            views = render_scan(
                scan,
                mask,
                result.labels,
                window=None if scan.is_2d_image else self.window_hu,
                plane=self.plane,
                measurements=result.measurements,
                max_slices=max_slices,
            )
        _write_views(views, result)

    def write_slide(self, result: SlideResult) -> None:
        # This module needs the `slide` extra.
        from hbformer_components.writers.slide_files import create_colour_labels, draw_heat_map

        heat_map, colour_ids = draw_heat_map(result.stream)
        labels = create_colour_labels(result.stream.inferer.classes)
        _write_views(_render_rgb(heat_map, colour_ids, labels, get_slices_per_scan(result.scan_count)), result)


def _render_rgb(rgb: np.ndarray, ids: np.ndarray, labels: Labels, max_slices: int) -> ScanViews:
    """Render `rgb`, (height, width, 3), with the outlines of `ids`, (height, width)."""
    scan = Scan(rgb.T[..., None], IMAGE_2D_AFFINE, has_spacing=False, is_2d_image=True)
    return render_scan(scan, ids.T[..., None], labels, window=None, max_slices=max_slices)


def _write_views(views: ScanViews, result: ScanResult | SlideResult) -> None:
    write_preview(views, result.get_path(PREVIEW_SUFFIX))
    result.get_path(VIEWS_SUFFIX).write_text(json.dumps(views.to_json()), encoding="utf-8")
