"""Comparison of an image's DICOM modality and derivation with the modality of a bundle."""

from hbformer_components.errors import IncompatibleInputError
from hbformer_components.io.scan import Derivation, Scan

# Messages use these names only, so that no text from a header reaches them.
_MODALITY_NAMES = {"CT": "CT", "MR": "MR", "PT": "PET", "NM": "nuclear medicine", "US": "ultrasound"}
_MODALITY_SYNONYMS = {"MRI": "MR", "PET": "PT"}
_DERIVATION_NAMES = {
    "projection": "a projection, such as a maximum intensity projection (MIP)",
    "map": "a map that is not in Hounsfield units, such as an iodine or perfusion map",
}


def check_modality(scan: Scan, modality: str | None) -> None:
    """Check that the header of `scan` does not contradict `modality`. Only DICOM headers state a modality.

    Args:
        modality: a DICOM code such as "CT" or "MR". None accepts every scan.

    Raises:
        IncompatibleInputError: if `scan` has another modality, or is a projection or a map.
    """
    if mismatch := describe_modality_mismatch(scan.modality, scan.derivation, expected_modality=modality):
        raise IncompatibleInputError(mismatch)


def describe_modality_mismatch(modality: str, derivation: Derivation, *, expected_modality: str | None) -> str:
    """Return why an image does not fit a bundle of `expected_modality`, or "" if it does."""
    if not expected_modality:
        return ""
    expected_code = _MODALITY_SYNONYMS.get(expected_modality.upper(), expected_modality.upper())
    expected_name = _MODALITY_NAMES.get(expected_code, expected_code)
    if modality and modality != expected_code:
        return f"the bundle expects modality {expected_name}, got {_MODALITY_NAMES.get(modality, 'another modality')}"
    if derivation:
        return f"the bundle expects {expected_name} slices, got {_DERIVATION_NAMES[derivation]}"
    return ""
