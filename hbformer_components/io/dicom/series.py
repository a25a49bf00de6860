"""Grouping of DICOM frames into volumes. File names and InstanceNumber are not used."""

from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import replace

import numpy as np

from hbformer_components.io.dicom.headers import Frame

# Two frames that are closer than this along the normal are at the same position.
POSITION_TOLERANCE_MM = 0.01
# Scanners round direction cosines and PixelSpacing differently from slice to slice.
_PLANE_TOLERANCE = 1e-3
# Spacing is regular if the largest gap is below this multiple of the smallest.
_MAX_REGULAR_GAP_RATIO = 1.25
# Up to this fraction of frames at repeated positions is attributed to duplicated files.
_MAX_DUPLICATE_FRACTION = 0.2
_MIN_OVERLAP_FRACTION = 0.5


def group_series(frames: Iterable[Frame]) -> list[list[Frame]]:
    """Group `frames` into volumes, ordered by acquisition time and SeriesNumber, each sorted along its normal."""
    volumes = _group_by(frames, _get_series_identity)
    for split in (_split_by_plane, _split_by_directory, _split_by_field_of_view, _split_by_acquisition):
        volumes = [group for volume in volumes for group in split(volume)]
    volumes.sort(key=_get_sort_key)
    return list(map(_sort_by_position, volumes))


def compute_slice_positions_mm(frames: Sequence[Frame]) -> np.ndarray:
    """Return the position of each frame along the normal of the first."""
    return np.array([frame.position_mm for frame in frames]) @ frames[0].normal


def find_auxiliary_images(volumes: Sequence[Sequence[Frame]]) -> set[Frame]:
    """Find the single-frame `volumes` that are not scans.

    These are unmarked localizers and key images in a study that has a volume, and the views of a rotating projection.
    """

    def get_study_key(frame: Frame) -> Hashable:
        return frame.series.study_uid or frame.entry.display_path.parent

    studies_with_volume = {get_study_key(volume[0]) for volume in volumes if len(volume) > 1}
    single_frames = [volume[0] for volume in volumes if len(volume) == 1]
    views = {(frame.series.uid, frame.orientation) for frame in single_frames}
    view_counts = Counter(uid for uid, _ in views if uid)
    return {
        frame
        for frame in single_frames
        if get_study_key(frame) in studies_with_volume or view_counts[frame.series.uid] > 1
    }


def _get_series_identity(frame: Frame) -> Hashable:
    # Some anonymisers give each file its own FrameOfReferenceUID, so it is ignored if there is a SeriesInstanceUID.
    series = replace(frame.series, frame_of_reference_uid="") if frame.series.uid else frame.series
    return series, frame.size


def _get_sort_key(volume: list[Frame]) -> tuple:
    acquisition_time = min(frame.acquisition_time for frame in volume)
    return acquisition_time, volume[0].series.number or 0, min(frame.entry for frame in volume)


def _sort_by_position(frames: list[Frame]) -> list[Frame]:
    positions_mm = compute_slice_positions_mm(frames).tolist()
    return [frames[index] for index in sorted(range(len(frames)), key=positions_mm.__getitem__)]


def _group_by(frames: Iterable[Frame], key: Callable[[Frame], Hashable]) -> list[list[Frame]]:
    groups = defaultdict(list)
    for frame in frames:
        groups[key(frame)].append(frame)
    return list(groups.values())


def _split_by_plane(frames: list[Frame]) -> list[list[Frame]]:
    """Separate frames whose orientation or pixel spacing differs by more than `_PLANE_TOLERANCE`."""
    planes = np.array([frame.orientation + frame.spacing_mm for frame in frames])
    groups = []
    remaining = np.arange(len(frames))
    while len(remaining):
        is_same_plane = np.abs(planes[remaining] - planes[remaining[0]]).max(axis=1) <= _PLANE_TOLERANCE
        groups.append([frames[index] for index in remaining[is_same_plane]])
        remaining = remaining[~is_same_plane]
    return groups


def _split_by_directory(frames: list[Frame]) -> list[list[Frame]]:
    """Separate directories that hold copies, or patients with equal or empty UIDs, but not parts of one series."""
    if _has_regular_spacing(frames):
        return [frames]
    groups = _group_by(frames, lambda frame: frame.entry.display_path.parent)
    has_no_uids = not (frames[0].series.uid or frames[0].series.frame_of_reference_uid)
    are_complete = _are_overlapping(groups) and all(map(_has_regular_spacing, groups))
    return groups if has_no_uids or are_complete or _has_repeated_positions(frames) else [frames]


def _split_by_field_of_view(frames: list[Frame]) -> list[list[Frame]]:
    """Separate stacks with different in-plane origins. Gantry tilt also shifts origins, but without overlap."""
    direction_cosines = np.reshape(frames[0].orientation, (2, 3))
    origin_mm = np.array(frames[0].position_mm)

    def get_in_plane_origin_mm(frame: Frame) -> Hashable:
        offset_mm: np.ndarray = direction_cosines @ (frame.position_mm - origin_mm)
        return tuple(offset_mm.round().tolist())

    groups = _group_by(frames, get_in_plane_origin_mm)
    return groups if _are_overlapping(groups) else [frames]


def _split_by_acquisition(frames: list[Frame]) -> list[list[Frame]]:
    """Separate phases and reconstructions of the same anatomy, but not interleaved or consecutive acquisitions."""
    groups = _group_by(frames, lambda frame: (frame.acquisition, round(frame.thickness_mm, 2)))
    return groups if _are_overlapping(groups) and not _has_regular_spacing(frames) else [frames]


def _are_overlapping(groups: list[list[Frame]]) -> bool:
    """Return whether the range that all `groups` cover exceeds `_MIN_OVERLAP_FRACTION` of the shortest group."""
    ranges_mm = np.array([(min(positions), max(positions)) for positions in map(compute_slice_positions_mm, groups)])
    overlap_mm = ranges_mm[:, 1].min() - ranges_mm[:, 0].max()
    return bool(overlap_mm > _MIN_OVERLAP_FRACTION * np.ptp(ranges_mm, axis=1).min() > 0)


def _has_repeated_positions(frames: list[Frame]) -> bool:
    return bool((_compute_gaps_mm(frames) < POSITION_TOLERANCE_MM).sum() > _MAX_DUPLICATE_FRACTION * len(frames))


def _has_regular_spacing(frames: list[Frame]) -> bool:
    if _has_repeated_positions(frames):
        return False
    gaps_mm = _compute_gaps_mm(frames)
    gaps_mm = gaps_mm[gaps_mm >= POSITION_TOLERANCE_MM]
    return len(gaps_mm) == 0 or gaps_mm.max() < _MAX_REGULAR_GAP_RATIO * gaps_mm.min()


def _compute_gaps_mm(frames: list[Frame]) -> np.ndarray:
    positions_mm: np.ndarray = np.sort(compute_slice_positions_mm(frames))
    return np.diff(positions_mm)
