"""Classification of a DICOM object by its SOP class, Modality, ImageType and RescaleType."""

import re
from collections.abc import Iterable
from typing import TYPE_CHECKING

from hbformer_components.errors import InputError
from hbformer_components.io.scan import Derivation

if TYPE_CHECKING:
    from pydicom import Dataset

_STORAGE_UID_PREFIX = "1.2.840.10008.5.1.4.1.1."
_MODALITIES_BY_SOP_CLASS = {
    **{_STORAGE_UID_PREFIX + suffix: "CT" for suffix in ("2", "2.1", "2.2")},
    **{_STORAGE_UID_PREFIX + suffix: "MR" for suffix in ("4", "4.1", "4.4")},
}
_DICOMDIR_SOP_CLASS = "1.2.840.10008.1.3.10"
_PARAMETRIC_MAP_SOP_CLASS = _STORAGE_UID_PREFIX + "30"
# "Other", "secondary capture" and "workstation", which converters write for any modality.
_UNSPECIFIC_MODALITIES = ("", "OT", "SC", "WSD")

_DESCRIPTIONS_BY_MODALITY = {
    "SR": "a structured report, such as a dose report",
    "SEG": "a segmentation",
    "RTDOSE": "a radiotherapy dose",
    "RTSTRUCT": "a radiotherapy structure set",
    "RTPLAN": "a radiotherapy plan",
    "PR": "a presentation state",
    "KO": "a key object selection",
    "DOC": "a document",
    "SM": "a microscopy slide",
}
_DESCRIPTIONS_BY_IMAGE_TYPE = {
    "LOCALIZER": "a localizer (scout)",
    "SCREEN SAVE|DOSE_INFO": "a screen capture, such as a dose report",
    "SURVIEW|SUMMARY": "an exam summary",
    "MOSAIC": "a Siemens mosaic, which must be converted to NIfTI first",
}

# Defined terms of PS3.3 C.8.2.1.1.1 and C.8.16, and vendors' terms. They match whole words, with `_` as a space.
_PROJECTION_TERMS = re.compile(r"\b(MIP|MINIP|MAX IP|MIN IP|PROJECTION IMAGE|VRT|VOLUME RENDER)\b")
_MAP_TERMS = re.compile(
    r"\b(IODINE|MAT (SPECIFIC|FRACTIONAL|MODIFIED)|MATERIAL DENSITY|GSI MD|EFF ATOMIC NUM|Z ?EFF|ELECTRON DENSITY"
    r"|R?CB[FV]|R?MTT|TTP|TMAX|SUBTRACTION)\b|\bDERIVED\b.*\bPERFUSION\b"
)
# GDCM and the programs that use it write "US" (unspecified) for Hounsfield units.
_HOUNSFIELD_RESCALE_TYPES = re.compile(r"|US|UNSPECIFIED|HU|H\.U\.|HOUNSFIELD.*")


class NotAVolumeError(InputError):
    """A valid DICOM file is not a slice of a volume. The message describes what it is."""


def get_modality(header: "Dataset") -> str:
    """Return the Modality, or that of the SOP class if it is unspecific, or "" if both are."""
    modality = str(header.get("Modality") or "").strip().upper()
    if modality in _UNSPECIFIC_MODALITIES:
        return _MODALITIES_BY_SOP_CLASS.get(_get_sop_class(header), "")
    return modality


def check_is_slice(header: "Dataset") -> None:
    """Check that `header` describes a monochrome cross-sectional image.

    Raises:
        NotAVolumeError: for a localizer, a report, a screen capture and the like.
        InputError: for a CT or MR header that lacks the image dimensions.
    """
    sop_class = _get_sop_class(header)
    if sop_class == _DICOMDIR_SOP_CLASS or "DirectoryRecordSequence" in header:
        raise NotAVolumeError("the index of a DICOM disc")
    if description := _DESCRIPTIONS_BY_MODALITY.get(get_modality(header)):
        raise NotAVolumeError(description)
    image_type = str(header.get("ImageType", "")).upper()
    for pattern, description in _DESCRIPTIONS_BY_IMAGE_TYPE.items():
        if re.search(pattern, image_type):
            raise NotAVolumeError(description)
    if not all(header.get(keyword) for keyword in ("Rows", "Columns", "BitsAllocated")):
        # A truncated file may end before or inside its SOPClassUID.
        if any(uid.startswith(sop_class) for uid in _MODALITIES_BY_SOP_CLASS):
            raise InputError("the DICOM header is truncated or damaged")
        raise NotAVolumeError("a DICOM file without an image")
    if not str(header.get("PhotometricInterpretation") or "MONOCHROME").startswith("MONOCHROME"):
        raise NotAVolumeError("a colour image")


def create_missing_geometry_error(header: "Dataset") -> InputError:
    """Return the error for an image without a usable position: a failure for a primary CT or MR, else a skip."""
    if _get_sop_class(header) in _MODALITIES_BY_SOP_CLASS and "SECONDARY" not in str(header.get("ImageType", "")):
        return InputError("the DICOM header lacks a usable position, orientation or pixel spacing")
    return NotAVolumeError("an image with no patient position, such as a screen capture or a radiograph")


def classify_derivation(header: "Dataset", *, frame_terms: Iterable[object], rescale_type: str) -> Derivation:
    """Return whether a frame is a projection, a CT map whose values are not attenuation, or neither.

    DERIVED and SECONDARY alone mean neither: anonymisers and reformatting write them for ordinary slices.

    Args:
        frame_terms: the frame's FrameType and VolumeBasedCalculationTechnique.
        rescale_type: the frame's RescaleType.
    """
    terms = " ".join(re.findall("[A-Z0-9]+", str([*frame_terms, header.get("ImageType")]).upper()))
    if _PROJECTION_TERMS.search(terms):
        return "projection"
    if get_modality(header) != "CT":
        return ""
    is_hounsfield = _HOUNSFIELD_RESCALE_TYPES.fullmatch(rescale_type.strip().upper())
    is_map = _get_sop_class(header) == _PARAMETRIC_MAP_SOP_CLASS or _MAP_TERMS.search(terms)
    return "map" if is_map or not is_hounsfield else ""


def _get_sop_class(header: "Dataset") -> str:
    return str(header.get("SOPClassUID") or header.file_meta.get("MediaStorageSOPClassUID") or "")
