"""Writing masks as DICOM Segmentation objects through highdicom. They carry the source's patient attributes."""

from collections.abc import Sequence
from io import BytesIO
from pathlib import Path
from typing import Any

import numpy as np

from hbformer_components import __version__
from hbformer_components.errors import MissingDependencyError, OutputError
from hbformer_components.files import write_atomically
from hbformer_components.io.dicom.codes import get_segment_codes
from hbformer_components.io.dicom.grid import compute_series_grid
from hbformer_components.io.dicom.headers import Frame
from hbformer_components.io.dicom.privacy import suppress_header_values
from hbformer_components.io.dicom.source_images import read_source_images
from hbformer_components.io.geometry import AFFINE_TOLERANCE_MM
from hbformer_components.io.reading import resolve_source
from hbformer_components.io.scan import Scan
from hbformer_components.io.source import Source
from hbformer_components.io.writing import check_mask
from hbformer_components.labels import Labels, get_label_colour

_PRODUCT_NAME = "HBFormer bundles"
_SERIES_NUMBER_OFFSET = 1000
_SERIES_NUMBER_MODULUS = 10**6
_MAX_LONG_STRING_LENGTH = 64
_UTF8_CHARACTER_SET = "ISO_IR 192"


def write_dicom_seg(
    mask: np.ndarray,
    scan: Scan,
    source: Source | Path | str,
    labels: Labels,
    path: Path,
    algorithm: str = "HBFormer",
    version: str = __version__,
) -> None:
    """Write `mask` as a binary segmentation of a DICOM series. Segment numbers are the label ids.

    Each frame lies on a source slice and references it. If the series was resampled for its non-uniform spacing, a
    frame is the nearest slice of `mask`.

    Args:
        mask: uint8 label ids, (X, Y, Z).
        scan: the image that was read from `source`.
        algorithm: the model's name, such as a bundle's.
        version: the model's version.

    Raises:
        OutputError: if `source` is not a DICOM series, or highdicom rejects its headers.
        MissingDependencyError: if highdicom is not installed.
    """
    try:
        import highdicom
    except ImportError as error:
        raise MissingDependencyError("DICOM SEG requires highdicom: pip install 'highdicom>=0.28'") from error

    source = resolve_source(source)
    if not source.frames:
        raise OutputError(f"{source.path}: DICOM SEG requires a DICOM series as its source")
    check_mask(mask, scan)
    grid = compute_series_grid(source.frames)
    if grid.shape != mask.shape or not np.allclose(grid.affine, scan.affine, atol=AFFINE_TOLERANCE_MM):
        raise ValueError(f"The scan is not on the grid of {source.path}.")
    frames = [duplicates[0] for duplicates in grid.frames_by_position]
    mask_slices = mask.T if grid.is_uniform else mask.T[grid.slice_indices.round().astype(int)]
    slice_spacing_mm = abs(np.linalg.det(grid.affine)) / np.prod(frames[0].spacing_mm)

    with suppress_header_values(OutputError, f"{source.path}: the series' headers are not valid for a DICOM SEG"):
        images = read_source_images(source, frames, default_thickness_mm=slice_spacing_mm)
        if "PerFrameFunctionalGroupsSequence" in images[0]:
            if len(images) > 1:
                raise OutputError(
                    f"{source.path}: DICOM SEG is not supported for a series of several multi-frame files"
                )
            mask_slices = _order_by_frame_index(mask_slices, frames, frame_count=int(images[0].NumberOfFrames))
        segmentation = highdicom.seg.Segmentation(
            source_images=images,
            pixel_array=mask_slices,
            segmentation_type=highdicom.seg.SegmentationTypeValues.BINARY,
            segment_descriptions=[
                _create_segment_description(labels, label_id, algorithm=algorithm, version=version)
                for label_id in labels.ids
            ],
            series_instance_uid=highdicom.UID(),
            series_number=_SERIES_NUMBER_OFFSET + (frames[0].series.number or 0) % _SERIES_NUMBER_MODULUS,
            sop_instance_uid=highdicom.UID(),
            instance_number=1,
            manufacturer=_PRODUCT_NAME,
            manufacturer_model_name=_PRODUCT_NAME,
            software_versions=__version__,
            device_serial_number="none",
            series_description=_format_long_string(f"{algorithm} (research use)"),
            content_label="SEGMENTATION",
            specific_character_set=_UTF8_CHARACTER_SET,
        )
        # pydicom would re-raise a failed write, such as on a full disk, without its errno.
        encoded = BytesIO()
        segmentation.save_as(encoded)
    with write_atomically(path) as partial_path:
        partial_path.write_bytes(encoded.getbuffer())


def _order_by_frame_index(mask_slices: np.ndarray, frames: Sequence[Frame], *, frame_count: int) -> np.ndarray:
    """Reorder `mask_slices`, (len(frames), row, column), as the frames of their multi-frame file."""
    ordered = np.zeros((frame_count, *mask_slices.shape[1:]), mask_slices.dtype)
    ordered[[frame.index for frame in frames]] = mask_slices
    return ordered


def _create_segment_description(labels: Labels, label_id: int, *, algorithm: str, version: str) -> Any:
    import highdicom
    from pydicom.sr.codedict import codes

    name = labels.get_name(label_id)
    segment_codes = get_segment_codes(name, is_lesion=label_id in labels.lesions, model_name=algorithm)
    description = highdicom.seg.SegmentDescription(
        segment_number=label_id,
        segment_label=_format_long_string(name),
        segmented_property_category=segment_codes.category,
        segmented_property_type=segment_codes.property_type,
        algorithm_type=highdicom.seg.SegmentAlgorithmTypeValues.AUTOMATIC,
        algorithm_identification=highdicom.AlgorithmIdentificationSequence(
            name=_format_long_string(algorithm),
            family=codes.DCM.ArtificialIntelligence,
            version=_format_long_string(version),
        ),
        display_color=highdicom.color.CIELabColor.from_rgb(*get_label_colour(label_id)),
    )
    if segment_codes.laterality:
        modifier = highdicom.sr.CodedConcept.from_code(segment_codes.laterality)
        description.SegmentedPropertyTypeCodeSequence[0].SegmentedPropertyTypeModifierCodeSequence = [modifier]
    return description


def _format_long_string(text: str) -> str:
    """Return `text` as a valid LO value: at most 64 characters, without the backslash that separates values."""
    return " ".join(text.replace("\\", "/").split())[:_MAX_LONG_STRING_LENGTH]
