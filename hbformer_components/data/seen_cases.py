"""The provenance entries that record training data, and the classification of cases against them.

`patients` maps a split to the name digests of all patients that the weights have seen. `training_sets` has one record
for each run that contributed to the weights. In a record, `train` and `validation` map a name digest to that patient's
image digests. Format 1 provenance has `patients` only.
"""

from collections.abc import Iterable, Mapping, Sequence
from functools import cache
from typing import Any, Literal

from tqdm import tqdm

from hbformer_components.data.cases import Case
from hbformer_components.data.digests import compute_image_digests, compute_name_digest, compute_patient_digest
from hbformer_components.data.patient_names import ACCESSION_NUMBER
from hbformer_components.data.public_datasets import PUBLIC_PATIENTS, find_public_patient

SeenStatus = Literal["train", "validation", "unseen", "unknown"]
TrainingSet = Mapping[str, Any]

# The provenance entries that identify patients. They must not appear in a model card or an export.
SEEN_CASE_KEYS = ("patients", "training_sets")

_SPLITS: tuple[SeenStatus, ...] = ("train", "validation")
_STATUS_PRECEDENCE: tuple[SeenStatus, ...] = ("train", "validation", "unknown", "unseen")


def record_seen_cases(
    cases_by_split: Mapping[str, Sequence[Case]], inherited_provenance: Mapping[str, Any] | None
) -> dict[str, Any]:
    """Return the provenance entries `SEEN_CASE_KEYS` for weights that were trained on `cases_by_split`.

    Args:
        cases_by_split: the cases of `"train"` and `"validation"`. Their images are read unless the digests are cached.
        inherited_provenance: the provenance of the starting weights. Pass `{}` for random or ImageNet weights, and None
            for trained weights that have no provenance.
    """
    record: dict[str, dict[str, list[str]]] = {split: {} for split in _SPLITS}
    for split in _SPLITS:
        for case in cases_by_split.get(split, ()):
            record[split].setdefault(compute_patient_digest(case), []).extend(compute_image_digests(case))
            if public_patient := find_public_patient(case):
                record[split].setdefault(compute_name_digest(*public_patient), [])

    # Provenance with a `sha256` describes trained weights, even if an export has removed its patients.
    inherited = {"sha256": None} if inherited_provenance is None else inherited_provenance
    records = _get_training_sets(inherited) if inherited.keys() & {"sha256", *SEEN_CASE_KEYS} else []
    if record not in records:
        records.append(record)
    patients = {split: sorted({digest for one in records for digest in one[split]}) for split in _SPLITS}
    return {"patients": patients, "training_sets": records}


def classify_cases(cases: Sequence[Case], provenance: Mapping[str, Any]) -> dict[str, SeenStatus]:
    """Return, by case name, whether the weights with `provenance` have seen the case's patient.

    Args:
        cases: the whole dataset. Its overlap with the training data decides whether patient names are comparable.
        provenance: of the weights; `{}` if there is none.

    Returns:
        `"train"` or `"validation"` if an image or a comparable name matches. `"unseen"` if nothing matches and the
        names are comparable with those of every training set. Otherwise `"unknown"`: nothing matches, but the case may
        be a converted copy of a training case.
    """
    records = _get_training_sets(provenance)
    image_digests: dict[str, set[str]] = {case.name: set() for case in cases}
    if any(images for record in records for split in _SPLITS for images in record[split].values()):
        for case in tqdm(cases, "Comparing with the training data", unit="case", delay=1, disable=None):
            image_digests[case.name].update(compute_image_digests(case))

    statuses: dict[str, list[SeenStatus]] = {case.patient: [] for case in cases}
    for record in records:
        for case, status in zip(cases, _classify_against_record(cases, image_digests, record), strict=True):
            statuses[case.patient].append(status)
    return {case.name: combine_statuses(statuses[case.patient]) for case in cases}


def combine_statuses(statuses: Iterable[SeenStatus]) -> SeenStatus:
    """Return the status for several training sets or ensemble members. It is `"unseen"` only if all are."""
    return min(statuses, key=_STATUS_PRECEDENCE.index)


def _get_training_sets(provenance: Mapping[str, Any]) -> list[TrainingSet]:
    """Return the records of `provenance`. For format 1, build one with no image digests and with its `cases` counts."""
    if records := provenance.get("training_sets"):
        return list(records)
    patients = provenance.get("patients", {})
    record: dict[str, Any] = {split: {digest: [] for digest in patients.get(split, ())} for split in _SPLITS}
    return [record | {"case_counts": provenance.get("cases", {})}]


def _classify_against_record(
    cases: Sequence[Case], image_digests: Mapping[str, set[str]], record: TrainingSet
) -> list[SeenStatus]:
    patients = {digest for split in _SPLITS for digest in record[split]}
    images = {split: {image for digests in record[split].values() for image in digests} for split in _SPLITS}
    is_same_dataset = _is_same_dataset(cases, image_digests, record)
    public_patients = patients & _get_public_digests()
    if "case_counts" in record:
        # Format 1 merges the patients of all runs, and its exports omit those that are not public.
        covers_private = is_same_dataset and not public_patients
        is_complete = len(record["train"]) == record["case_counts"].get("train")
        covers_public = is_same_dataset or (is_complete and bool(patients) and patients == public_patients)
    else:
        covers_private = is_same_dataset
        covers_public = is_same_dataset or (bool(patients) and patients == public_patients)

    statuses: list[SeenStatus] = []
    for case in cases:
        public_patient = find_public_patient(case)
        names = {compute_name_digest(*public_patient)} if public_patient else set()
        if is_same_dataset or case.collection or ACCESSION_NUMBER.search(case.patient):
            names.add(compute_patient_digest(case))
        for split in _SPLITS:
            if image_digests[case.name] & images[split] or names & record[split].keys():
                statuses.append(split)
                break
        else:
            is_covered = covers_public if public_patient else covers_private
            statuses.append("unseen" if is_covered else "unknown")
    return statuses


def _is_same_dataset(cases: Sequence[Case], image_digests: Mapping[str, set[str]], record: TrainingSet) -> bool:
    """Return whether a patient has both its recorded name and a recorded image. Format 1 compares the case count."""
    if "case_counts" in record:
        match_count = sum(any(compute_patient_digest(case) in record[split] for split in _SPLITS) for case in cases)
        return 0 < sum(record["case_counts"].values()) <= match_count
    return any(
        image_digests[case.name].intersection(record[split].get(compute_patient_digest(case), ()))
        for case in cases
        for split in _SPLITS
    )


@cache
def _get_public_digests() -> frozenset[str]:
    return frozenset(
        compute_name_digest(collection, patient)
        for collection, patients in PUBLIC_PATIENTS.items()
        for patient in patients
    )
