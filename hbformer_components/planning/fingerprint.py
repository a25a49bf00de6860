"""The dataset fingerprint: statistics of every case, and the problems that would stop training."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from scipy import ndimage
from tqdm import tqdm

from hbformer_components.data.cases import Case, CaseReader, read_pair
from hbformer_components.data.layouts.volumes import DatasetIndex
from hbformer_components.data.masks import find_values, format_value, map_values
from hbformer_components.data.value_tables import RESERVED_NAME_IDS, THRESHOLD_MASK_VALUES
from hbformer_components.errors import LabelError, UserError
from hbformer_components.io import Scan, convert_to_hounsfield, is_ct_scan
from hbformer_components.io.geometry import PLANE_DIRECTIONS, Plane, compute_slice_spacing_mm, view_as_slices
from hbformer_components.labels import MAX_LABEL_COUNT, Labels
from hbformer_components.morphology.components import find_components

FOREGROUND_LABELS = Labels(["foreground"])
# The value under which the foreground of an anti-aliased mask is counted.
FOREGROUND_VALUE = 255

_FOREGROUND_THRESHOLD = 128
# A 2D mask with more grey values than this is a binary mask with anti-aliased edges.
_MAX_GREY_LABEL_COUNT = 24
_MIN_EDGE_VALUE_COUNT = 4
# A plane has thick slices if their spacing exceeds the pixel spacing by this factor.
_THICK_SLICE_RATIO = 1.5
_MAX_NOISE_COMPONENT_VOXELS = 4
_INTENSITY_SAMPLE_COUNT = 2000


@dataclass(frozen=True)
class CaseStatistics:
    """The statistics of one case. Lengths are in millimetres if it has a spacing, else in pixels.

    Args:
        modality: the DICOM modality code, or `""` if the file states none.
        plane: the plane of the thick slices, else axial.
        shape: slices, rows and columns in that plane, as is `spacing`.
        diameters: by packed mask value, the diameter of each connected component that is not noise.
        foreground_intensities: a sample of the intensities under the mask.
    """

    case: Case
    channel_count: int
    is_2d_image: bool
    modality: str
    is_hounsfield: bool
    has_spacing: bool
    is_anti_aliased: bool
    plane: Plane
    shape: tuple[int, ...]
    spacing: tuple[float, ...]
    diameters: Mapping[int, list[float]]
    foreground_intensities: np.ndarray


@dataclass(frozen=True)
class DatasetFingerprint:
    """The statistics of the readable cases, and a message for each problem that would stop training."""

    index: DatasetIndex
    cases: list[CaseStatistics]
    problems: list[str]

    @property
    def values(self) -> list[int]:
        """The distinct packed mask values, without the background."""
        return sorted({value for statistics in self.cases for value in statistics.diameters})

    @property
    def is_anti_aliased(self) -> bool:
        return any(statistics.is_anti_aliased for statistics in self.cases)


def compute_dataset_fingerprint(index: DatasetIndex) -> DatasetFingerprint:
    """Read every case once.

    Raises:
        LabelError: as soon as the masks have more values than a bundle has ids.
    """
    cases = []
    problems = []
    values: set[int] = set()
    for case in tqdm(index.cases, "Checking", unit="case", delay=1, disable=None):
        try:
            cases.append(_compute_case_statistics(case))
        except _TooManyValuesError:
            raise
        except UserError as error:
            problems.append(str(error))
        else:
            values.update(cases[-1].diameters)
            _check_value_count(len(values), case)

    volumes = [statistics for statistics in cases if not statistics.is_2d_image]
    for expected_count, _ in Counter(statistics.channel_count for statistics in volumes).most_common(1):
        problems += [
            f"{statistics.case.images[0]}: has {statistics.channel_count} channels, expected {expected_count}"
            for statistics in volumes
            if statistics.channel_count != expected_count
        ]
    if cases and not values:
        problems.append("All masks are empty.")
    if any(statistics.is_anti_aliased for statistics in cases):
        problems += [
            f"{statistics.case.masks[0]}: the maximum value is {format_value(maximum)}, expected 1 or "
            f"{_FOREGROUND_THRESHOLD} to 255, because other masks are binary with anti-aliased edges"
            for statistics in cases
            if (maximum := max(statistics.diameters, default=1)) != 1 and not _FOREGROUND_THRESHOLD <= maximum <= 255
        ]
    return DatasetFingerprint(index, cases, problems)


class _TooManyValuesError(LabelError):
    pass


def _check_value_count(value_count: int, case: Case) -> None:
    if value_count > MAX_LABEL_COUNT:
        raise _TooManyValuesError(
            f"{case.masks[0]}: the masks up to this one have {value_count} values besides 0, but a bundle supports at "
            f"most {MAX_LABEL_COUNT} classes. Use one value for each class, not for each instance."
        )


def _has_anti_aliased_edges(stored: np.ndarray, values: Sequence[int]) -> bool:
    """Return whether a 2D mask, (C, X, Y, Z), with the sorted non-zero `values` is a binary one with smoothed edges."""
    if len(values) < _MIN_EDGE_VALUE_COUNT or not _FOREGROUND_THRESHOLD <= values[-1] <= 255:
        return False
    if len(values) > _MAX_GREY_LABEL_COUNT:
        return True
    # A class has an interior, and a value of a smoothed edge has none.
    grey = stored[0]
    is_interior = ndimage.minimum_filter(grey, (3, 3, 1)) == ndimage.maximum_filter(grey, (3, 3, 1))
    return set(np.unique(grey[is_interior]).tolist()) <= {0, values[-1]}


def _compute_case_statistics(case: Case) -> CaseStatistics:
    scan, stored = read_pair(case)
    values = [value for value in find_values(stored, case.masks[0]) if value]
    is_anti_aliased = scan.is_2d_image and not case.value_names and _has_anti_aliased_edges(stored, values)
    if is_anti_aliased:
        values = [FOREGROUND_VALUE]
        mask = CaseReader(FOREGROUND_LABELS, THRESHOLD_MASK_VALUES).convert_to_ids(stored, case)
    else:
        _check_value_count(len(values), case)
        if unnamed := [value for value in values if case.value_names and value not in case.value_names]:
            raise LabelError(f"{case.masks[0]}: contains value {format_value(unnamed[0])}, which has no name")
        reserved = [value for value in values if case.value_names.get(value, "").casefold() in RESERVED_NAME_IDS]
        values = [value for value in values if value not in reserved]
        table = dict.fromkeys([0, *reserved], 0) | {value: index for index, value in enumerate(values, 1)}
        mask = map_values(stored, table, case.masks)

    is_hounsfield = is_ct_scan(scan)
    if is_hounsfield:
        scan = convert_to_hounsfield(scan)
    plane = max(PLANE_DIRECTIONS, key=lambda plane: _compute_thickness_ratio(scan, plane))
    slices = view_as_slices(mask, scan.affine, plane)
    spacing = compute_slice_spacing_mm(scan.affine, plane).tolist()
    foreground = scan.voxels[0].T[mask.T > 0]
    return CaseStatistics(
        case=case,
        channel_count=len(scan.voxels),
        is_2d_image=scan.is_2d_image,
        modality=scan.modality,
        is_hounsfield=is_hounsfield,
        has_spacing=scan.has_spacing,
        is_anti_aliased=is_anti_aliased,
        plane=plane,
        shape=slices.shape,
        spacing=tuple(spacing),
        diameters={value: _compute_diameters(slices, index, spacing) for index, value in enumerate(values, 1)},
        foreground_intensities=foreground[:: max(1, len(foreground) // _INTENSITY_SAMPLE_COUNT)].copy(),
    )


def _compute_thickness_ratio(scan: Scan, plane: Plane) -> float:
    """Return the ratio of slice spacing to pixel spacing. Planes without thick slices tie, so that axial is chosen."""
    if len(view_as_slices(scan.voxels[0], scan.affine, plane)) == 1:
        return np.inf
    slice_spacing, *pixel_spacing = compute_slice_spacing_mm(scan.affine, plane)
    return max(slice_spacing / max(pixel_spacing), _THICK_SLICE_RATIO)


def _compute_diameters(slices: np.ndarray, label_id: int, spacing: list[float]) -> list[float]:
    return [
        component.compute_diameter(spacing, 0)
        for rank, component in enumerate(find_components(slices, [label_id]))
        if rank == 0 or component.voxels > _MAX_NOISE_COMPONENT_VOXELS
    ]
