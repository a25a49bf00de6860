"""Source image headers for derived DICOM objects, repaired in memory so that highdicom accepts them."""

import logging
import re
from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np

from hbformer_components.io.dicom.headers import Frame
from hbformer_components.io.entries import Entry, EntryOpener
from hbformer_components.io.source import Source

if TYPE_CHECKING:
    from pydicom import Dataset

logger = logging.getLogger(__name__)

_SOP_CLASSES_BY_MODALITY = {"CT": "1.2.840.10008.5.1.4.1.1.2", "MR": "1.2.840.10008.5.1.4.1.1.4"}
_SECONDARY_CAPTURE_SOP_CLASS = "1.2.840.10008.5.1.4.1.1.7"
_SHARED_UID_KEYWORDS = ("StudyInstanceUID", "SeriesInstanceUID", "FrameOfReferenceUID")
# Type 2 attributes must be present even if empty, but anonymisers often delete them.
_TYPE_2_KEYWORDS = (
    *("PatientID", "PatientName", "PatientBirthDate", "PatientSex"),
    *("AccessionNumber", "StudyID", "StudyDate", "StudyTime", "ReferringPhysicianName"),
)
_PATIENT_SEX_VALUES = ("M", "F", "O")
_ORTHONORMALITY_TOLERANCE = 1e-5
# A DS value has at most 16 characters.
_COSINE_DECIMALS = 10


def read_source_images(source: Source, frames: Sequence[Frame], *, default_thickness_mm: float) -> list["Dataset"]:
    """Read the header of each file of `frames`, and repair it. Call it inside `suppress_header_values`.

    Malformed values are removed, missing required attributes are added, and all frames get one image plane.

    Args:
        source: the series, for a warning.
        default_thickness_mm: the SliceThickness of a header that has none.
    """
    with EntryOpener() as opener:
        images = [_read_header(opener, entry) for entry in dict.fromkeys(frame.entry for frame in frames)]
    for image in images:
        _remove_malformed_values(image)
        # Text is copied into a file that has another character set.
        image.decode()
    has_uids = all(images[0].get(keyword) for keyword in _SHARED_UID_KEYWORDS)
    if not has_uids or not all(image.get("SOPInstanceUID") for image in images):
        logger.warning("%s: the UIDs are empty, so viewers may not link the DICOM SEG to the series", source.path)
    _add_missing_attributes(images, default_thickness_mm=default_thickness_mm)
    _unify_image_planes(images, frames[0])
    return images


def _read_header(opener: EntryOpener, entry: Entry) -> "Dataset":
    import pydicom

    with opener.open(entry) as file:
        return pydicom.dcmread(file, stop_before_pixels=True, force=True)


def _remove_malformed_values(dataset: "Dataset") -> None:
    """Delete private and unparsable elements, and empty invalid dates, times and sexes, at any depth."""
    for tag in list(dataset.keys()):
        try:
            element = None if tag.is_private else dataset[tag]
        except Exception:
            element = None
        if element is None or (element.VR in ("DS", "IS") and isinstance(element.value, str)):
            del dataset[tag]
        elif element.VR == "SQ":
            for item in element.value:
                _remove_malformed_values(item)
        elif element.VR in ("DA", "TM") and element.VM == 1:
            element.value = _normalize_date_or_time(str(element.value), value_representation=element.VR)
        elif element.keyword in _TYPE_2_KEYWORDS and element.VM > 1:
            element.value = ""
        elif element.keyword == "PatientSex":
            sex = str(element.value).strip().upper()
            element.value = sex if sex in _PATIENT_SEX_VALUES else ""


def _normalize_date_or_time(text: str, *, value_representation: str) -> str:
    """Return a valid DA or TM value for `text`, which may have separators such as 2020-01-02, or "" if it has none."""
    from pydicom.valuerep import DA, TM

    is_date = value_representation == "DA"
    digits = re.sub(r"^(\d{4})[-./](\d\d)[-./]", r"\1\2", text) if is_date else text.replace(":", "")
    try:
        (DA if is_date else TM)(digits)
    except ValueError:
        return ""
    return digits


def _add_missing_attributes(images: Sequence["Dataset"], *, default_thickness_mm: float) -> None:
    from pydicom.uid import ImplicitVRLittleEndian, generate_uid

    shared_uids = {keyword: images[0].get(keyword) or generate_uid() for keyword in _SHARED_UID_KEYWORDS}
    for image in images:
        image.file_meta.setdefault("TransferSyntaxUID", ImplicitVRLittleEndian)
        default_sop_class = _SOP_CLASSES_BY_MODALITY.get(image.get("Modality", ""), _SECONDARY_CAPTURE_SOP_CLASS)
        defaults = {
            "SOPInstanceUID": image.file_meta.get("MediaStorageSOPInstanceUID") or generate_uid(),
            "SOPClassUID": image.file_meta.get("MediaStorageSOPClassUID") or default_sop_class,
            "Modality": "OT",
            "SliceThickness": f"{default_thickness_mm:.6g}",
            **dict.fromkeys(_TYPE_2_KEYWORDS, ""),
        }
        missing = {keyword: value for keyword, value in defaults.items() if not image.get(keyword)}
        for keyword, value in (shared_uids | missing).items():
            setattr(image, keyword, value)


def _unify_image_planes(images: Sequence["Dataset"], frame: Frame) -> None:
    """Give all frames the orientation and pixel spacing of `frame`. highdicom requires them to be identical."""
    orientation = [f"{value:.{_COSINE_DECIMALS}f}" for value in _orthonormalize(frame.orientation)]
    for image in images:
        if "PerFrameFunctionalGroupsSequence" in image:
            shared_group = _share_functional_groups(image, frame.index)
            shared_group.PlaneOrientationSequence[0].ImageOrientationPatient = orientation
        else:
            image.ImageOrientationPatient = orientation
            image.PixelSpacing = images[0].PixelSpacing


def _share_functional_groups(image: "Dataset", frame_index: int) -> "Dataset":
    """Move one frame's plane orientation and pixel measures to the shared functional groups, and return those."""
    from pydicom import Dataset

    if not image.get("SharedFunctionalGroupsSequence"):
        image.SharedFunctionalGroupsSequence = [Dataset()]
    shared_group = image.SharedFunctionalGroupsSequence[0]
    frame_groups = image.PerFrameFunctionalGroupsSequence
    for keyword in ("PlaneOrientationSequence", "PixelMeasuresSequence"):
        if keyword in frame_groups[frame_index]:
            shared_group[keyword] = frame_groups[frame_index][keyword]
            for group in frame_groups:
                group.pop(keyword, None)
    return shared_group


def _orthonormalize(orientation: Sequence[float]) -> np.ndarray:
    """Return the orthonormal direction cosines nearest to `orientation`, which is kept if it is within tolerance."""
    cosines = np.reshape(orientation, (2, 3))
    if np.abs(cosines @ cosines.T - np.eye(2)).max() <= _ORTHONORMALITY_TOLERANCE:
        return cosines.ravel()
    left_vectors, _, right_vectors = np.linalg.svd(cosines, full_matrices=False)
    return (left_vectors @ right_vectors).ravel()
