"""SNOMED CT codes for label names, from DICOM's context groups for segmentations."""

import re
from dataclasses import dataclass
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from pydicom.sr.coding import Code

_TUMOUR_WORDS = {"tumour", "tumours", "tumor", "tumors", "cancer", "neoplasm"}
_SYNONYMS = {"bladderwall": "bladder", "urinarybladder": "bladder", "oesophagus": "esophagus"}


@dataclass(frozen=True)
class SegmentCodes:
    """The coded attributes of a DICOM segment description."""

    category: "Code"
    property_type: "Code"
    laterality: "Code | None" = None


def get_segment_codes(name: str, *, is_lesion: bool, model_name: str = "") -> SegmentCodes:
    """Return the codes of a label. A `name` that CID 7192 does not list is coded as tissue, or as a lesion.

    Args:
        model_name: determines the organ of a label that is named only "wall".
    """
    from pydicom.sr.codedict import codes

    words = re.findall(r"[^\W_]+", name.casefold())
    if _TUMOUR_WORDS.intersection(words):
        return SegmentCodes(codes.SCT.MorphologicallyAbnormalStructure, codes.SCT.Neoplasm)
    if is_lesion:
        return SegmentCodes(codes.SCT.MorphologicallyAbnormalStructure, codes.SCT.Lesion)

    lateralities = {"left": codes.SCT.Left, "right": codes.SCT.Right}
    laterality = next((lateralities[word] for word in words if word in lateralities), None)
    structure = "".join(word for word in words if word not in lateralities)
    if structure == "wall" and "bladder" in model_name.casefold():
        structure = "bladder"
    codes_by_structure = {keyword.casefold(): code for keyword, code in codes.CID7192.concepts.items()}
    if code := codes_by_structure.get(_SYNONYMS.get(structure, structure)):
        return SegmentCodes(codes.SCT.AnatomicalStructure, code, laterality)
    return SegmentCodes(codes.SCT.Tissue, codes.SCT.Tissue)
