"""Inference of a CT's intensity units from its header and its histogram, and conversion to Hounsfield units (HU)."""

from dataclasses import replace
from enum import Enum, auto

import numpy as np

from hbformer_components.errors import ConfigError, IncompatibleInputError
from hbformer_components.io.scan import Scan

UNITS_OPTIONS = ("hu", "hu+1024")

_OFFSET_HU = 1024
_MAX_SAMPLE_COUNT = 2**18

# No material is below `_MIN_HU`, even with noise. Scanners pad with values such as -2000 and -3024.
_MIN_HU = -1200
_MAX_HU = 4000
_AIR_HU = (-1100, -700)
# Between lung and fat, a CT has only partial-volume voxels.
_PARTIAL_VOLUME_HU = (-600, -200)
_MAX_FAT_HU = -20
_SOFT_TISSUE_HU = (-200, 300)
_ORGAN_HU = (-20, 180)
_MIN_BONE_HU = 500
# Where HU + 1024 has soft tissue, from -150 to 200 HU.
_OFFSET_TISSUE = (874, 1224)
_OFFSET_FAT = (874, 974)
_OFFSET_MUSCLE = (1034, 1124)
# Bins of 20 HU, centred on -20, 0, ..., 200 HU, for the peak of muscle and organs. The first two are its valley.
_ORGAN_BIN_EDGES_HU = np.arange(-30, 211, 20)

# A range of values is present if it has this fraction of the voxels.
_PRESENT_FRACTION = 0.005
# Bone, or any single value, has less than this fraction of the voxels in a CT of soft tissue.
_MINOR_FRACTION = 0.2
_DOMINANT_FRACTION = 0.6
_MIN_TISSUE_FRACTION = 0.05
_MAX_OUTLIER_FRACTION = 0.01
# The smallest ratio of a peak's height to that of the adjacent valley.
_MIN_PEAK_RATIO = 1.5


class _Encoding(Enum):
    HOUNSFIELD = auto()
    OFFSET = auto()
    POSSIBLY_OFFSET = auto()
    UNKNOWN = auto()


def convert_to_hounsfield(scan: Scan, units: str | None = None) -> Scan:
    """Return `scan` in Hounsfield units, with `units` set to "HU".

    The voxels are copied only if they have an offset, or if the declared padding would read as bone.

    Args:
        scan: a CT. It is returned as is if its `units` are "HU" already.
        units: "hu" or "hu+1024", the units of the stored values. None infers them from a subsample and the header.

    Raises:
        IncompatibleInputError: if `units` is None and the values are not unambiguously those of a CT.
        ConfigError: if `units` is invalid.
    """
    if units is not None and units not in UNITS_OPTIONS:
        raise ConfigError(f"units must be one of {', '.join(UNITS_OPTIONS)}, got {units!r}.")
    if scan.units == "HU":
        return scan
    offset = _OFFSET_HU if (units or _infer_units(scan)) == "hu+1024" else 0
    voxels = scan.voxels
    if offset:
        voxels = _subtract_offset(voxels)
    if scan.padding_range and scan.padding_range[0] - offset > _MIN_BONE_HU:
        voxels = np.where(_is_within(scan.voxels, scan.padding_range), np.int16(-_OFFSET_HU), voxels)
    return replace(scan, voxels=voxels, units="HU", padding_range=())


def is_ct_scan(scan: Scan) -> bool:
    """Return whether `scan` is a single-channel CT volume that `convert_to_hounsfield` accepts without `units`."""
    if scan.is_2d_image or len(scan.voxels) != 1 or scan.modality not in ("", "CT") or scan.derivation:
        return False
    return scan.units == "HU" or _classify_encoding(scan) in (_Encoding.HOUNSFIELD, _Encoding.OFFSET)


def _infer_units(scan: Scan) -> str:
    encoding = _classify_encoding(scan)
    if encoding is _Encoding.HOUNSFIELD:
        return "hu"
    if encoding is _Encoding.OFFSET:
        return "hu+1024"
    if encoding is _Encoding.POSSIBLY_OFFSET:
        raise IncompatibleInputError(
            "expected a CT in Hounsfield units, but its tissue values are near 1000. "
            "If it is a CT stored as HU + 1024, pass --units hu+1024."
        )
    values = _sample_values(scan)
    actual = f"values from {values.min():g} to {values.max():g}" if values.size else "no finite values"
    raise IncompatibleInputError(
        f"expected a CT in Hounsfield units, got {actual} without the histogram of a CT. "
        "If it is a CT, pass --units hu or --units hu+1024."
    )


def _classify_encoding(scan: Scan) -> _Encoding:
    sample = _sample_values(scan)
    values = sample[sample >= _MIN_HU]
    if not values.size:
        return _Encoding.UNKNOWN
    is_padded = any(bound < _MIN_HU for bound in scan.padding_range) or _has_clipped_minimum(sample, below=_MIN_HU)
    is_declared_ct = scan.modality == "CT"

    if _has_air_peak(values):
        # The peak is either bone, or offset tissue in a scan that is padded with a value such as -1024.
        offset_tissue_fraction = _compute_fraction(values[values > values.min()], _OFFSET_TISSUE)
        if _has_offset_tissue_peak(values) and (
            offset_tissue_fraction > _MINOR_FRACTION or _has_offset_fat_and_muscle(values)
        ):
            return _Encoding.POSSIBLY_OFFSET
    elif _has_offset_tissue_peak(values) and not _is_windowed(values):
        return _Encoding.OFFSET if is_padded or is_declared_ct else _Encoding.POSSIBLY_OFFSET
    elif _has_dense_mode(values) and not _is_windowed(values):
        return _Encoding.POSSIBLY_OFFSET

    # An intercept that was applied twice moves air below `_MIN_HU`, and soft tissue to the value of air.
    has_values_below_air = np.mean(sample < _MIN_HU) >= _PRESENT_FRACTION
    if has_values_below_air and _compute_fraction(values, _SOFT_TISSUE_HU) < _MAX_OUTLIER_FRACTION:
        return _Encoding.UNKNOWN
    is_hounsfield = _is_plausible_ct(values) if is_declared_ct else _has_ct_histogram(values, is_padded=is_padded)
    return _Encoding.HOUNSFIELD if is_hounsfield else _Encoding.UNKNOWN


def _is_plausible_ct(values: np.ndarray) -> bool:
    """Return whether `values`, whose header says CT, can be Hounsfield units. A crop need not have fat or air."""
    if _has_fat_or_air(values):
        return True
    # An export that is windowed to 0–255 has a background of exactly 0.
    has_zero_background = values.min() == 0 and np.mean(values == 0) > _MINOR_FRACTION
    return not has_zero_background and _compute_soft_tissue_fraction(values) >= _DOMINANT_FRACTION


def _has_ct_histogram(values: np.ndarray, *, is_padded: bool) -> bool:
    """Return whether `values` alone identify Hounsfield units: soft tissue with air, padding, a window or fat."""
    if np.mean(values > _MAX_HU) >= _MAX_OUTLIER_FRACTION:
        return False
    soft_tissue_fraction = _compute_soft_tissue_fraction(values)
    if _has_air_peak(values):
        return soft_tissue_fraction >= _MINOR_FRACTION
    if soft_tissue_fraction < _DOMINANT_FRACTION:
        return False
    return is_padded or _is_windowed(values) or (_has_fat_or_air(values) and _has_organ_peak(values))


def _sample_values(scan: Scan) -> np.ndarray:
    """Return a regular subsample of the finite voxels that are not declared as padding, as a float32 vector."""
    voxels = scan.voxels
    while voxels.size > _MAX_SAMPLE_COUNT:
        longest_axis = int(np.argmax(voxels.shape))
        voxels = voxels[(slice(None),) * longest_axis + (slice(None, None, 2),)]
    values = voxels.astype(np.float32).ravel()
    values = values[np.isfinite(values)]
    # Scanners also declare the value of air as padding. It stays in the sample as evidence of the units.
    if not scan.padding_range or _AIR_HU[0] <= scan.padding_range[1] <= _AIR_HU[1]:
        return values
    return values[~_is_within(values, scan.padding_range)]


def _has_air_peak(values: np.ndarray) -> bool:
    """Return whether air or lung forms a peak. The negative noise of a PET or an MR decays away from 0 instead."""
    air_fraction = _compute_fraction(values, _AIR_HU)
    return air_fraction >= max(_PRESENT_FRACTION, _MIN_PEAK_RATIO * _compute_fraction(values, _PARTIAL_VOLUME_HU))


def _has_clipped_minimum(values: np.ndarray, *, below: float) -> bool:
    """Return whether the minimum is under `below` and repeats, as padding and the lower end of a window do."""
    minimum = values.min()
    return bool(minimum < below and np.sum(values == minimum) > max(1, _PRESENT_FRACTION * values.size))


def _has_offset_tissue_peak(values: np.ndarray) -> bool:
    """Return whether the values in the range of bone are concentrated where HU + 1024 has its soft tissue."""
    dense_values = values[values > _MIN_BONE_HU]
    is_present = dense_values.size >= _PRESENT_FRACTION * values.size
    return is_present and _compute_fraction(dense_values, _OFFSET_TISSUE) >= _DOMINANT_FRACTION


def _has_offset_fat_and_muscle(values: np.ndarray) -> bool:
    """Return whether both fat and muscle of HU + 1024 are present. This holds however much air surrounds the body."""
    dense_values = values[values > _MIN_BONE_HU]
    return all(
        _compute_fraction(dense_values, bounds) >= _MIN_TISSUE_FRACTION for bounds in (_OFFSET_FAT, _OFFSET_MUSCLE)
    )


def _has_dense_mode(values: np.ndarray) -> bool:
    """Return whether there are more values near 1000 than below. The histogram of bone falls as density rises."""
    lower, upper = _OFFSET_TISSUE
    valley_fraction = _compute_fraction(values, (2 * lower - upper, lower))
    return _compute_fraction(values, _OFFSET_TISSUE) >= max(_PRESENT_FRACTION, _MIN_PEAK_RATIO * valley_fraction)


def _has_fat_or_air(values: np.ndarray) -> bool:
    return bool(np.mean(values < _MAX_FAT_HU) >= _PRESENT_FRACTION)


def _is_windowed(values: np.ndarray) -> bool:
    """Return whether `values` are clipped to a window with a negative lower end, and most others are organs."""
    if not _has_clipped_minimum(values, below=_MAX_FAT_HU):
        return False
    organ_fraction = _compute_fraction(values[(values > _MAX_FAT_HU) & (values < values.max())], _ORGAN_HU)
    return organ_fraction >= _DOMINANT_FRACTION


def _has_organ_peak(values: np.ndarray) -> bool:
    """Return whether muscle and organs form a peak above 0. A PET or an MR has its background there, or no peak."""
    tissue_values = values[values > _ORGAN_BIN_EDGES_HU[0]]
    counts = np.histogram(tissue_values, _ORGAN_BIN_EDGES_HU)[0]
    valley_counts, organ_counts = np.split(counts, [2])
    is_peak = organ_counts.max() > max(valley_counts.max(), _MIN_PEAK_RATIO * valley_counts.min())
    return bool(is_peak and _compute_fraction(tissue_values, _ORGAN_HU) >= _DOMINANT_FRACTION)


def _compute_soft_tissue_fraction(values: np.ndarray) -> float:
    """Return the fraction of soft tissue among the values above air and above the minimum, which may be clipped."""
    tissue_values = values[(values >= _SOFT_TISSUE_HU[0]) & (values > values.min())]
    if not tissue_values.size:
        return float(values.max() <= _SOFT_TISSUE_HU[1])
    return _compute_fraction(tissue_values, _SOFT_TISSUE_HU)


def _subtract_offset(voxels: np.ndarray) -> np.ndarray:
    if voxels.dtype.kind == "f":
        return voxels - voxels.dtype.type(_OFFSET_HU)
    int16_range = np.iinfo(np.int16)
    fits_int16 = int(voxels.min()) - _OFFSET_HU >= int16_range.min and int(voxels.max()) <= int16_range.max
    return np.subtract(voxels, _OFFSET_HU, dtype=np.int16 if fits_int16 else np.float32, casting="unsafe")


def _is_within(values: np.ndarray, bounds: tuple[float, ...]) -> np.ndarray:
    return (values >= bounds[0]) & (values <= bounds[1])


def _compute_fraction(values: np.ndarray, bounds: tuple[float, ...]) -> float:
    return float(np.mean(_is_within(values, bounds))) if values.size else 0.0
