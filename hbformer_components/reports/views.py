"""Selection and rendering of the slices that represent a scan in a report."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from hbformer_components.io.geometry import (
    PLANE_DIRECTIONS,
    Plane,
    compute_slice_spacing_mm,
    select_slice_plane,
    view_as_slices,
)
from hbformer_components.io.scan import Scan
from hbformer_components.labels import Labels
from hbformer_components.metrics.lesions import score_lesions
from hbformer_components.morphology.measurements import Measurements, find_axial_axis, measure_mask
from hbformer_components.morphology.voxels import LabelStatistics, compute_label_statistics
from hbformer_components.reports.drawing import Layers, draw_layers

MAX_SLICES = 32
_MIN_SLICES = 4
_SLICES_PER_REPORT = 2000
_MAX_CLOSE_UPS = 12
_SLICE_PX = 512
_SMALL_SLICE_PX = 384
_CLOSE_UP_PX = 192
_MIN_CLOSE_UP_SPAN = 40.0
_WINDOW_PERCENTILES = (0.5, 99.5)
_MAX_MAGNIFICATION = 4
_OPPOSITE = dict(zip("RASLPI", "LPIRAS", strict=True))


@dataclass(frozen=True)
class View:
    """A slice or a close-up. `slice_number` counts from 1 in the order of `view_as_slices`."""

    slice_number: int
    layers: Layers
    caption: str = ""


@dataclass(frozen=True)
class ScanViews:
    """The encoded images of one scan. The fields are the format of `.views/<name>.json`.

    Args:
        plane: the anatomical plane. Like `letters`, it is None for a scan without patient coordinates.
        letters: the patient's directions at the top, right, bottom and left of a slice.
        size: the width and height of each of `slices`.
        start: the index in `slices` of the first one shown.
        legend: the id and name of each structure that is in the scan.
        lesions: the lesion count. The first few lesions have `close_ups`.
    """

    plane: str | None
    letters: str | None
    size: Sequence[int]
    slice_count: int
    slices: Sequence[View]
    start: int
    legend: Sequence[tuple[int, str]]
    lesions: int
    close_ups: Sequence[View]

    def to_json(self) -> dict[str, Any]:
        return asdict(self)

    def limit_slices(self, max_slices: int) -> "ScanViews":
        """Return these views with at most `max_slices` slices, among them the first one shown and the close-ups'."""
        if len(self.slices) <= max_slices:
            return self
        close_ups = self.close_ups[: max_slices - 1]
        start_number = self.slices[self.start].slice_number
        numbers = {start_number, *(view.slice_number for view in close_ups)}
        indices = np.linspace(0, len(self.slices), max_slices - len(numbers) + 2)[1:-1].astype(int)
        numbers.update(self.slices[index].slice_number for index in indices)
        slices = [view for view in self.slices if view.slice_number in numbers]
        start = [view.slice_number for view in slices].index(start_number)
        return replace(self, slices=slices, start=start, close_ups=close_ups)

    @classmethod
    def from_json(cls, content: Mapping[str, Any]) -> "ScanViews":
        def parse_views(key: str) -> list[View]:
            return [View(**{**view, "layers": Layers(**view["layers"])}) for view in content[key]]

        legend = [tuple(item) for item in content["legend"]]
        return cls(
            **{**content, "slices": parse_views("slices"), "close_ups": parse_views("close_ups"), "legend": legend}
        )


class _Lesion(NamedTuple):
    caption: str
    centre: Sequence[float]
    diameter: float


def get_slices_per_scan(scan_count: int) -> int:
    """Return the `max_slices` that keeps a report of `scan_count` scans small enough to open."""
    return min(MAX_SLICES, max(_MIN_SLICES, _SLICES_PER_REPORT // max(scan_count, 1)))


def render_scan(
    scan: Scan,
    mask: np.ndarray,
    labels: Labels,
    *,
    window: tuple[float, float] | None,
    plane: Plane = "axial",
    reference: np.ndarray | None = None,
    measurements: Measurements | None = None,
    max_slices: int = MAX_SLICES,
) -> ScanViews:
    """Draw slices through the structures of `mask`, and a close-up of each lesion, in radiological orientation.

    Args:
        mask: (X, Y, Z) ids on the grid of `scan`, as is `reference`.
        window: the intensities shown as black and as white, or None to take them from the scan's percentiles.
        plane: for a volume. A single slice is shown in its own plane.
        reference: shaded under the outlines. The close-ups then show missed lesions first, then false positives.
        measurements: those of `mask`, if already computed.
        max_slices: also limits the close-ups. At four or fewer, the slices are drawn smaller too.
    """
    plane = select_slice_plane(mask, scan.affine, plane)
    is_colour = scan.is_2d_image and len(scan.voxels) == 3
    pixels = view_as_slices(scan.voxels if is_colour else scan.voxels[:1], scan.affine, plane)
    masks = [view_as_slices(ids, scan.affine, plane) for ids in (mask, reference) if ids is not None]
    statistics = [compute_label_statistics(ids) for ids in masks]
    # From here on, sizes are (width, height), as in Pillow.
    pixel_size = compute_slice_spacing_mm(scan.affine, plane)[:0:-1] if scan.has_spacing else np.ones(2)
    grid = np.array(masks[0].shape[:0:-1])

    if reference is None:
        lesions = _list_measured_lesions(measurements or measure_mask(scan, mask, labels))
    else:
        lesions = _list_scored_lesions(scan, mask, reference, labels)
    close_up_lesions = lesions[: min(_MAX_CLOSE_UPS, max_slices)]
    positions = [_locate_in_view(lesion.centre, scan, plane) for lesion in close_up_lesions]
    indices = _select_slices(
        statistics, labels, len(masks[0]), [int(position[0]) for position in positions], max_slices
    )
    display_window = window or (
        (0, 255) if is_colour and pixels.dtype == np.uint8 else _compute_percentile_window(pixels, indices)
    )

    def draw_view(index: int, size: Sequence[int], region: Any = None, caption: str = "") -> View:
        reference_slice = None if reference is None else masks[1][index]
        options = {"window": display_window, "size": tuple(size), "region": region}
        return View(
            index + 1, draw_layers(pixels[:, index], masks[0][index], reference_slice, labels, **options), caption
        )

    def draw_close_up(lesion: _Lesion, position: np.ndarray) -> View:
        span = np.minimum(max(_MIN_CLOSE_UP_SPAN, 2 * lesion.diameter) / pixel_size, grid)
        corner = np.clip(position[:0:-1] + 0.5 - span / 2, 0, grid - span)
        region = (*corner.tolist(), *np.minimum(corner + span, grid).tolist())
        return draw_view(int(position[0]), _scale_to_fit(span * pixel_size, _CLOSE_UP_PX), region, lesion.caption)

    longest_px = _SLICE_PX if max_slices > _MIN_SLICES else _SMALL_SLICE_PX
    size = _scale_to_fit(grid * pixel_size, min(longest_px, _MAX_MAGNIFICATION * int(grid.max())))
    _, down, right = tuple(PLANE_DIRECTIONS[plane])
    has_geometry = scan.has_spacing and not scan.is_2d_image
    start = (
        int(positions[0][0])
        if positions
        else max(indices, key=lambda index: _rank_slice([ids[index] for ids in masks]))
    )
    return ScanViews(
        plane=plane if has_geometry else None,
        letters=_OPPOSITE[down] + right + down + _OPPOSITE[right] if has_geometry else None,
        size=size,
        slice_count=len(masks[0]),
        slices=[draw_view(index, size) for index in indices],
        start=indices.index(start),
        legend=[
            (i, labels.get_name(i))
            for i in labels.ids
            if any(item.count_voxels(labels.get_member_ids(i)) for item in statistics)
        ],
        lesions=len(lesions),
        close_ups=[
            draw_close_up(lesion, position) for lesion, position in zip(close_up_lesions, positions, strict=True)
        ],
    )


def _list_measured_lesions(measurements: Measurements) -> list[_Lesion]:
    lesions = []
    for lesion in measurements.lesions:
        diameter = lesion.diameter_mm or lesion.diameter_px or 0.0
        caption = f"{lesion.number}. {lesion.name}, {diameter:.1f} {measurements.unit}"
        lesions.append(_Lesion(caption, lesion.centre_index, diameter))
    return lesions


def _list_scored_lesions(scan: Scan, mask: np.ndarray, reference: np.ndarray, labels: Labels) -> list[_Lesion]:
    spacing = scan.spacing_mm or [1.0] * 3
    unit = "mm" if scan.has_spacing else "px"
    scores = score_lesions(mask, reference, labels, spacing, find_axial_axis(scan.affine, mask.shape))
    scores.sort(key=lambda score: ("missed", "false positive", "found").index(score.outcome))
    return [
        _Lesion(
            f"{score.outcome.capitalize()}: {labels.get_name(score.label_id)}, {score.diameter:.1f} {unit}",
            score.centre,
            score.diameter,
        )
        for score in scores
    ]


def _locate_in_view(centre: Sequence[float], scan: Scan, plane: Plane) -> np.ndarray:
    """Return the slice, row and column at which `view_as_slices` shows the voxel nearest to `centre`."""
    # One line of voxels for each axis, marked at the centre's index, so that `view_as_slices` alone decides the order.
    lines = np.ix_(*(np.arange(size) for size in scan.voxels.shape[1:]))
    marked = (line == round(index) for line, index in zip(lines, centre, strict=True))
    return np.sum([np.argwhere(view_as_slices(line, scan.affine, plane))[0] for line in marked], axis=0)


def _select_slices(
    statistics: Sequence[LabelStatistics], labels: Labels, slice_count: int, required: list[int], limit: int
) -> list[int]:
    """Return the `required` indices and others, up to `limit` in all, spaced evenly over the structures or the scan."""
    spans = [box[0] for item in statistics if (box := item.get_bounding_box(labels.ids))]
    if slice_count <= limit or not spans:
        spans = [slice(0, slice_count)]
    first = min(span.start for span in spans)
    stop = max(span.stop for span in spans)
    remaining_count = limit - len(set(required))
    positions = first + (np.arange(remaining_count) + 0.5) * (stop - first) / max(remaining_count, 1)
    return list(range(first, stop)) if stop - first <= limit else sorted({*required, *positions.astype(int).tolist()})


def _rank_slice(masks: Sequence[np.ndarray]) -> tuple[int, ...]:
    """Return a sort key: the slice's error count against a reference, its structure count, and its foreground area."""
    samples = [ids[::4, ::4] for ids in masks]
    return int(np.sum(samples[0] != samples[-1])), len(np.unique(samples[-1])), int(np.count_nonzero(samples[-1]))


def _compute_percentile_window(pixels: np.ndarray, indices: list[int]) -> tuple[float, float]:
    sample = pixels[:, indices, ::4, ::4].astype(np.float32)
    finite = sample[np.isfinite(sample)]
    low, high = np.percentile(finite, _WINDOW_PERCENTILES).tolist() if finite.size else (0.0, 1.0)
    return low, high


def _scale_to_fit(extent: np.ndarray, longest_px: int) -> list[int]:
    return [max(1, round(length * longest_px / extent.max())) for length in extent.tolist()]
