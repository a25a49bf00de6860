"""Identification of the patients of LiTS and BTCV (Synapse) under the names that their distributions use."""

import re
from collections.abc import Mapping

from hbformer_components.data.cases import Case
from hbformer_components.io.source import split_file_name
from hbformer_components.labels import Labels

PUBLIC_PATIENTS = {
    "lits": tuple(str(number) for number in range(201)),
    "synapse": tuple(f"{number:04}" for number in range(1, 81)),
}
# The test split of TransUNet, which the Synapse bundle lists as its default `test_patients`.
SYNAPSE_TEST_PATIENTS = ("0001", "0002", "0003", "0004", "0008", "0022", "0025", "0029", "0032", "0035", "0036", "0038")

_REQUIRED_STRUCTURES = {"lits": ("liver",), "synapse": ("liver", "spleen", "pancreas")}
# Image file stems in the `imagesTr` directory of the Decathlon and of nnU-Net.
_IMAGE_STEMS = {
    "lits": re.compile(r"(?:liver_|volume-)(0|[1-9]\d*)(?:_0000)?"),
    "synapse": re.compile(r"(?:img0|ABD_|BTCV_0?)(\d{3})(?:_0000)?"),
}


def is_collection_compatible(collection: str, value_names: Mapping[int, str]) -> bool:
    """Return whether a dataset whose mask values have `value_names` can be a copy of `collection`."""
    names = [Labels([name]) for name in value_names.values()]
    return not names or all(
        any(name.find_id(structure) for name in names) for structure in _REQUIRED_STRUCTURES[collection]
    )


def find_public_patient(case: Case) -> tuple[str, str] | None:
    """Return the collection and the patient id of `case`, such as `("lits", "5")`, or None for other data."""
    if case.collection:
        return case.collection, case.name
    if case.images[0].parent.name not in ("imagesTr", "imagesTs", "imagesVal"):
        return None
    for collection, pattern in _IMAGE_STEMS.items():
        match = pattern.fullmatch(split_file_name(case.images[0].name)[0])
        if match and is_collection_compatible(collection, case.value_names):
            patient = match[1].zfill(len(PUBLIC_PATIENTS[collection][0]))
            if patient in PUBLIC_PATIENTS[collection]:
                return collection, patient
    return None
