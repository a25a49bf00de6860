"""Parsing of a DICOM header into frames: geometry, rescaling and series identity. Patient attributes are not read."""

import re
from dataclasses import dataclass, field
from typing import IO, TYPE_CHECKING, Any

import numpy as np

from hbformer_components.errors import InputError
from hbformer_components.io import limits
from hbformer_components.io.dicom.image_types import (
    check_is_slice,
    classify_derivation,
    create_missing_geometry_error,
    get_modality,
)
from hbformer_components.io.dicom.privacy import suppress_header_values
from hbformer_components.io.entries import Entry
from hbformer_components.io.scan import Derivation

if TYPE_CHECKING:
    from pydicom import Dataset

_PREAMBLE_BYTES = 128
_PREFIX = b"DICM"
# The first tag of a file with no preamble: a group length, or one of the first elements of group 0008.
_FIRST_TAG = re.compile(rb"[\x02\x08]\0\0\0(UL\x04\0|\x04\0\0\0)|\x08\0[\x05\x08\x12\x16]\0")
# The allowed deviation from 1 of the norm of the cross product of the row and column direction cosines.
_ORTHONORMALITY_TOLERANCE = 0.02
_DATE_TIME_PREFIXES = ("Acquisition", "Series", "Study", "Content")


@dataclass(frozen=True)
class SeriesKey:
    """The attributes that all frames of a series share. An anonymiser may have emptied any of them."""

    uid: str
    study_uid: str
    frame_of_reference_uid: str
    number: int | None
    modality: str
    derivation: Derivation


@dataclass(frozen=True)
class Frame:
    """One slice: a single-frame file, or frame `index` of a multi-frame file. Coordinates are LPS.

    Args:
        acquisition: distinguishes the phases or echoes of one series.
        acquisition_time: the digits of YYYYMMDDHHMMSS as far as the header has them. It is for sorting only.
        size: the number of columns and of rows.
        spacing_mm: between columns and between rows.
        orientation: the row and column direction cosines, as in ImageOrientationPatient.
        thickness_mm: 0 if the header states none.
        padding_range: the lowest and highest stored value that is padding, or empty.
        inversion_sum: for MONOCHROME1, the sum of the lowest and highest storable value. None for MONOCHROME2.
    """

    entry: Entry
    index: int
    series: SeriesKey
    acquisition: str
    acquisition_time: str = field(repr=False)
    size: tuple[int, int]
    spacing_mm: tuple[float, ...]
    orientation: tuple[float, ...]
    position_mm: tuple[float, ...]
    thickness_mm: float
    slope: float
    intercept: float
    padding_range: tuple[int, ...]
    inversion_sum: int | None

    @property
    def normal(self) -> np.ndarray:
        """The unit normal of the image plane."""
        normal = np.cross(self.orientation[:3], self.orientation[3:])
        return normal / np.linalg.norm(normal)


def has_dicom_signature(file: IO[bytes]) -> bool:
    """Return whether `file` has the DICOM prefix or, as in old exports, starts with a tag."""
    start = file.read(_PREAMBLE_BYTES + len(_PREFIX))
    file.seek(0)
    return start[_PREAMBLE_BYTES:] == _PREFIX or bool(_FIRST_TAG.match(start))


def read_frames(file: IO[bytes], entry: Entry, byte_count: int) -> list[Frame]:
    """Read the frames of a DICOM file from its header.

    Args:
        file: the open `entry`.
        byte_count: the size of the file.

    Raises:
        NotAVolumeError: for a localizer, a report, a screen capture and the like.
        InputError: for a CT or MR image whose header is damaged or lacks its geometry.
    """
    import pydicom

    with suppress_header_values(InputError, "the DICOM header is truncated or damaged"):
        header = pydicom.dcmread(file, stop_before_pixels=True, force=True)
        check_is_slice(header)
        frame_count = int(header.get("NumberOfFrames") or 1)
        limits.check_shape((header.Columns, header.Rows, frame_count))
        limits.check_dicom_size(byte_count, header.Columns * header.Rows * frame_count)
        if frame_count > 1 and len(header.get("PerFrameFunctionalGroupsSequence", ())) != frame_count:
            raise create_missing_geometry_error(header)
        return [_parse_frame(header, index, entry) for index in range(frame_count)]


class _FrameAttributes:
    """Looks up a frame's attributes in its per-frame functional groups, the shared groups, then the dataset."""

    def __init__(self, header: "Dataset", index: int) -> None:
        self._header = header
        self._groups = [
            *header.get("PerFrameFunctionalGroupsSequence", [])[index : index + 1],
            *header.get("SharedFunctionalGroupsSequence", []),
        ]

    def get_value(self, sequence: str, keyword: str, default: Any = "") -> Any:
        items = [group.get(sequence)[0] for group in self._groups if group.get(sequence)]
        values = (dataset.get(keyword) for dataset in [*items, self._header])
        return next((value for value in values if value not in (None, "")), default)

    def get_numbers(self, sequence: str, keyword: str, default: Any = ()) -> tuple[float, ...]:
        return tuple(np.array(self.get_value(sequence, keyword, default), float).ravel().tolist())


def _parse_frame(header: "Dataset", index: int, entry: Entry) -> Frame:
    attributes = _FrameAttributes(header, index)
    position = attributes.get_numbers("PlanePositionSequence", "ImagePositionPatient")
    orientation = attributes.get_numbers("PlaneOrientationSequence", "ImageOrientationPatient")
    spacing = attributes.get_numbers("PixelMeasuresSequence", "PixelSpacing")
    if not _is_valid_geometry(position, orientation, spacing):
        raise create_missing_geometry_error(header)
    if header.get("ModalityLUTSequence"):
        raise InputError("ModalityLUTSequence is not supported. Convert the series to NIfTI.")
    return Frame(
        entry=entry,
        index=index,
        series=_parse_series_key(header, attributes),
        acquisition=f"{header.get('AcquisitionNumber')}/{header.get('EchoNumbers')}",
        acquisition_time=_parse_acquisition_time(header),
        size=(header.Columns, header.Rows),
        spacing_mm=spacing[::-1],
        orientation=orientation,
        position_mm=position,
        thickness_mm=abs(attributes.get_numbers("PixelMeasuresSequence", "SliceThickness", 0)[0]),
        slope=attributes.get_numbers("PixelValueTransformationSequence", "RescaleSlope", 1)[0] or 1.0,
        intercept=attributes.get_numbers("PixelValueTransformationSequence", "RescaleIntercept", 0)[0],
        padding_range=_parse_padding_range(header),
        inversion_sum=_compute_inversion_sum(header),
    )


def _is_valid_geometry(position: tuple[float, ...], orientation: tuple[float, ...], spacing: tuple[float, ...]) -> bool:
    if (len(position), len(orientation), len(spacing)) != (3, 6, 2):
        return False
    cross_product_norm = np.linalg.norm(np.cross(orientation[:3], orientation[3:]))
    is_orthonormal = abs(cross_product_norm - 1) < _ORTHONORMALITY_TOLERANCE
    return bool(is_orthonormal and np.isfinite(position + spacing).all() and min(spacing) > 0)


def _parse_series_key(header: "Dataset", attributes: _FrameAttributes) -> SeriesKey:
    frame_terms = [
        attributes.get_value(sequence, keyword)
        for sequence in ("CTImageFrameTypeSequence", "MRImageFrameTypeSequence")
        for keyword in ("FrameType", "VolumeBasedCalculationTechnique")
    ]
    rescale_type = str(attributes.get_value("PixelValueTransformationSequence", "RescaleType"))
    number = header.get("SeriesNumber")
    return SeriesKey(
        uid=str(header.get("SeriesInstanceUID") or ""),
        study_uid=str(header.get("StudyInstanceUID") or ""),
        frame_of_reference_uid=str(header.get("FrameOfReferenceUID") or ""),
        number=int(number) if isinstance(number, int) else None,
        modality=get_modality(header),
        derivation=classify_derivation(header, frame_terms=frame_terms, rescale_type=rescale_type),
    )


def _parse_acquisition_time(header: "Dataset") -> str:
    def get_digits(keyword: str) -> str:
        return re.sub(r"\D", "", str(header.get(keyword) or ""))

    if date_time := get_digits("AcquisitionDateTime"):
        return date_time[: len("YYYYMMDDHHMMSS")]
    date = next(filter(None, (get_digits(f"{prefix}Date") for prefix in _DATE_TIME_PREFIXES)), "")
    time = next(filter(None, (get_digits(f"{prefix}Time") for prefix in _DATE_TIME_PREFIXES)), "")
    return date + time[: len("HHMMSS")]


def _compute_inversion_sum(header: "Dataset") -> int | None:
    if header.get("PhotometricInterpretation") != "MONOCHROME1":
        return None
    return -1 if header.get("PixelRepresentation") else 2 ** (header.get("BitsStored") or header.BitsAllocated) - 1


def _parse_padding_range(header: "Dataset") -> tuple[int, ...]:
    """Return PixelPaddingValue and PixelPaddingRangeLimit in ascending order, with the signedness of the pixels."""
    try:
        value = header.get("PixelPaddingValue")
        limit = header.get("PixelPaddingRangeLimit")
    except Exception:
        # These attributes are optional, so a malformed one does not make the image unreadable.
        return ()
    if not isinstance(value, int):
        return ()
    bounds = np.array([value, limit if isinstance(limit, int) else value])
    # Writers confuse the value representations US and SS, so that -2000 appears as 63536.
    return tuple(sorted(bounds.astype(np.int16 if header.get("PixelRepresentation") else np.uint16).tolist()))
