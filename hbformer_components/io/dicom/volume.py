"""Reading the voxels of a DICOM series."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from functools import lru_cache, partial
from io import BytesIO

import numpy as np

from hbformer_components.errors import InputError
from hbformer_components.io import limits
from hbformer_components.io.dicom.decoding import decode_pixels
from hbformer_components.io.dicom.grid import SeriesGrid, compute_series_grid
from hbformer_components.io.dicom.headers import Frame
from hbformer_components.io.dicom.privacy import suppress_header_values
from hbformer_components.io.entries import Entry, EntryOpener
from hbformer_components.io.hounsfield import is_ct_scan
from hbformer_components.io.scan import Scan
from hbformer_components.io.values import concatenate_chunks, rescale_values


def read_series(frames: Sequence[Frame]) -> Scan:
    """Read `frames`, which are sorted along their normal, as a scan of shape (1, column, row, slice).

    MONOCHROME1 is inverted, unless it is a CT whose rescaled values are Hounsfield units as they are stored.
    """
    if frames[0].inversion_sum is not None and frames[0].series.modality == "CT":
        scan = _read_frames(frames)
        # Without a modality, only the histogram decides.
        if is_ct_scan(replace(scan, modality="")):
            return scan
    return _read_frames([_invert_monochrome1(frame) for frame in frames])


def _invert_monochrome1(frame: Frame) -> Frame:
    """Return `frame` with the rescaling that maps each stored value to `inversion_sum - value` first."""
    if frame.inversion_sum is None:
        return frame
    return replace(frame, slope=-frame.slope, intercept=frame.intercept + frame.slope * frame.inversion_sum)


def _read_frames(frames: Sequence[Frame]) -> Scan:
    grid = compute_series_grid(frames)
    with EntryOpener() as opener:
        slices = _iterate_slices(grid, opener)
        if not grid.is_uniform:
            slices = _resample_slices(slices, grid.slice_indices)
        voxels = concatenate_chunks(slices, grid.shape)
    first = frames[0]
    return Scan(
        voxels[None],
        grid.affine,
        note=grid.note,
        modality=first.series.modality,
        derivation=first.series.derivation,
        padding_range=tuple(sorted(value * first.slope + first.intercept for value in first.padding_range)),
    )


def _iterate_slices(grid: SeriesGrid, opener: EntryOpener) -> Iterator[np.ndarray]:
    """Yield the rescaled (row, column) pixels at each position of `grid`."""
    # The frames of a multi-frame file are decoded together.
    decode_entry = lru_cache(maxsize=2)(partial(_decode_entry, opener))

    def read_pixels(frame: Frame) -> np.ndarray:
        return rescale_values(decode_entry(frame.entry)[frame.index], frame.slope, frame.intercept)

    for first, *duplicates in grid.frames_by_position:
        pixels = read_pixels(first)
        for duplicate in duplicates:
            if not np.array_equal(read_pixels(duplicate), pixels):
                raise InputError(_describe_conflict(grid, first, duplicate))
        yield pixels


def _decode_entry(opener: EntryOpener, entry: Entry) -> np.ndarray:
    """Return the stored values of a file as (frame, row, column)."""
    import pydicom

    message = f"the pixel data of {entry.display_path.name} is truncated, damaged or in an unsupported transfer syntax"
    with suppress_header_values(InputError, message):
        with opener.open(entry) as file:
            # A backward seek in a zip member decompresses it again from its start.
            dataset = pydicom.dcmread(BytesIO(file.read()) if entry.member else file, force=True)
        dataset.file_meta.setdefault("TransferSyntaxUID", pydicom.uid.ImplicitVRLittleEndian)
        return decode_pixels(dataset).reshape(-1, dataset.Rows, dataset.Columns)


def _describe_conflict(grid: SeriesGrid, first: Frame, duplicate: Frame) -> str:
    time_point_count = min(map(len, grid.frames_by_position))
    if time_point_count > 1:
        shape = limits.format_shape((*grid.shape, time_point_count))
        return f"expected a 3D volume, got a 4D series of {shape}. Export one phase or time point."
    file_names = f"{first.entry.display_path.name} and {duplicate.entry.display_path.name}"
    position = ", ".join(f"{value:.6g}" for value in first.position_mm)
    return f"{file_names} have different pixels at the same position, ({position}) mm"


def _resample_slices(slices: Iterable[np.ndarray], slice_indices: np.ndarray) -> Iterator[np.ndarray]:
    """Interpolate linearly at every integer index between `slices`, which lie at the fractional `slice_indices`."""
    indexed_slices = zip(slice_indices, slices, strict=True)
    lower_index, lower_slice = next(indexed_slices)
    yield lower_slice
    for upper_index, upper_slice in indexed_slices:
        dtype = np.result_type(lower_slice, upper_slice)
        for index in range(int(lower_index) + 1, int(upper_index) + 1):
            weight = (index - lower_index) / (upper_index - lower_index)
            interpolated = (1 - weight) * lower_slice + weight * upper_slice
            yield (interpolated if dtype.kind == "f" else interpolated.round()).astype(dtype)
        lower_index = upper_index
        lower_slice = upper_slice
