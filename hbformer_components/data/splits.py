"""Splitting of a dataset by patient."""

import difflib
import logging
from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from hbformer_components.data.cases import Case
from hbformer_components.data.digests import compute_text_digest
from hbformer_components.data.layouts.class_directories import find_tiles
from hbformer_components.data.layouts.pairing import remove_split_directories
from hbformer_components.data.layouts.volumes import DatasetIndex, find_cases
from hbformer_components.data.patients import check_matches
from hbformer_components.data.public_datasets import SYNAPSE_TEST_PATIENTS, find_public_patient
from hbformer_components.data.tables import normalize_table_key, read_table
from hbformer_components.errors import ConfigError, SplitError, UnmatchedOptionError

logger = logging.getLogger(__name__)

_SPLIT_NAMES = {
    "train": "train",
    "training": "train",
    "val": "validation",
    "valid": "validation",
    "validation": "validation",
    "test": "test",
    "testing": "test",
}
# A patient with cases in several stated splits is assigned to the last of these.
_SPLIT_ORDER = ("train", "validation", "test")
# The colorectal paper holds out this fraction of the images for validation, and as much for testing.
_RANDOM_HOLD_OUT_FRACTION = 0.15
_MAX_LISTED_PATIENTS = 5


def select_validation_patients(patients: Collection[str], fold: int, folds: int) -> set[str]:
    """Return the patients of one fold. The result depends only on their names, not on a seed or their order."""
    if folds < 2 or not 0 <= fold < folds:
        raise ConfigError(f"folds must be at least 2, and fold from 0 to folds - 1, got fold={fold}, folds={folds}.")
    return set(sorted(patients, key=compute_text_digest)[fold::folds]) if len(patients) > 1 else set()


@dataclass(frozen=True)
class PatientSplit:
    """The training, validation and test cases of a dataset. The dataset is indexed on first access.

    Args:
        dataset_dir: the dataset's directory or datalist.
        fold: the validation fold, unless the dataset or `split_table` states validation patients. None trains on all
            folds.
        folds: the number of folds.
        split_table: a CSV file with the columns ``case``, which names a patient, and ``split``: train, validation or
            test. It must list every patient, and replaces the split that the dataset states.
        test_patients: patients to exclude from training and validation, in addition to the dataset's test cases. Each
            must match a patient, except the 12 ids of the standard Synapse split.
        patient_pattern: see `find_cases`.
        patient_table: see `find_cases`.
        inherited_options: the names of the options above that an earlier run set for its own dataset. Each is ignored
            if it matches no case of this dataset.
    """

    dataset_dir: str | None
    fold: int | None = 0
    folds: int = 5
    split_table: str | None = None
    test_patients: Sequence[str | int] | str | int | None = ()
    patient_pattern: str | None = None
    patient_table: str | None = None
    inherited_options: Sequence[str] = ()

    @cached_property
    def cases(self) -> list[Case]:
        try:
            return self._find_cases()
        except UnmatchedOptionError as error:
            return self._drop_inherited_option(error).cases

    def _drop_inherited_option(self, error: UnmatchedOptionError) -> "PatientSplit":
        if error.option_name not in self.inherited_options:
            raise error
        logger.info("Ignoring the bundle's %s, which matches no case of this dataset.", error.option_name)
        changes: dict[str, Any] = {error.option_name: None}
        return replace(self, **changes)

    def _find_cases(self) -> list[Case]:
        if self.dataset_dir is None:
            raise ConfigError("dataset_dir is not set. Give the dataset's directory with --dataset_dir.")
        index = self._index_dataset(str(self.dataset_dir))
        for message in index.left_out:
            logger.warning("Left out %s", message)
        patient_count = len({case.patient for case in index.cases})
        logger.info("Found %d cases of %d patients (%s).", len(index.cases), patient_count, index.layout)
        return index.cases

    @property
    def train(self) -> list[Case]:
        return self._get_cases("train")

    @property
    def validation(self) -> list[Case]:
        return self._get_cases("validation")

    @property
    def test(self) -> list[Case]:
        return self._get_cases("test")

    def _index_dataset(self, dataset_dir: str) -> DatasetIndex:
        return find_cases(dataset_dir, self.patient_pattern, self.patient_table)

    def _get_cases(self, split: str) -> list[Case]:
        return [case for case in self.cases if self._patient_splits[case.patient] == split]

    @cached_property
    def _patient_splits(self) -> dict[str, str]:
        try:
            return self._assign_splits()
        except UnmatchedOptionError as error:
            return self._drop_inherited_option(error)._patient_splits

    def _assign_splits(self) -> dict[str, str]:
        listed_patients, standard_patients = _match_test_patients(self.test_patients, self.cases)
        if self.split_table:
            splits = _read_split_table(Path(str(self.split_table)).expanduser(), self.cases)
            if conflicts := [patient for patient in listed_patients if splits[patient] != "test"]:
                raise SplitError(
                    f"test_patients lists {_format_patients(conflicts)}, but split_table={self.split_table} does not "
                    "assign them to test. Correct one of the two."
                )
            stated_patients = standard_patients | {case.patient for case in self.cases if case.split == "test"}
            if conflicts := [patient for patient in stated_patients if splits[patient] != "test"]:
                logger.warning("split_table moves %s out of the dataset's test split.", _format_patients(conflicts))
        else:
            splits = _get_stated_splits(self.cases) | dict.fromkeys(listed_patients | standard_patients, "test")
        if "validation" not in splits.values() and self.fold is not None:
            candidates = [patient for patient, split in splits.items() if split == "train"]
            splits |= dict.fromkeys(select_validation_patients(candidates, self.fold, self.folds), "validation")
        return splits


@dataclass(frozen=True)
class TileSplit(PatientSplit):
    """The split of a dataset in class directories.

    Args:
        split_by: ``"case"`` keeps each patient in one split. ``"random"`` is the colorectal paper's 70/15/15 split of
            the images, each of which then counts as a patient. `fold` is its seed.
    """

    split_by: str = "case"

    def _index_dataset(self, dataset_dir: str) -> DatasetIndex:
        if self.split_by not in ("case", "random"):
            raise ConfigError(f"split_by must be 'case' or 'random', got {self.split_by!r}.")
        if self.split_by == "case":
            return find_tiles(dataset_dir, self.patient_pattern, self.patient_table)
        index = find_tiles(dataset_dir, patient_pattern=".+")
        if self.split_table or self.test_patients or any(case.split in ("validation", "test") for case in index.cases):
            raise SplitError(
                "split_by='random' accepts no split_table, no test_patients and no validation or test "
                "directories. Set split_by='case'."
            )
        names = sorted((case.name for case in index.cases), key=lambda name: compute_text_digest(f"{self.fold}/{name}"))
        count = round(_RANDOM_HOLD_OUT_FRACTION * len(names))
        splits = dict.fromkeys(names[:count], "test") | dict.fromkeys(names[count : 2 * count], "validation")
        cases = [replace(case, patient=case.name, split=splits.get(case.name)) for case in index.cases]
        return replace(index, cases=cases)


def _get_stated_splits(cases: Sequence[Case]) -> dict[str, str]:
    splits = defaultdict(set)
    for case in cases:
        splits[case.patient].add(case.split or "train")
    if divided := [patient for patient, patient_splits in splits.items() if len(patient_splits) > 1]:
        logger.warning(
            "The dataset has cases of %s in several splits. All cases of such a patient are held out.",
            _format_patients(divided),
        )
    return {patient: max(patient_splits, key=_SPLIT_ORDER.index) for patient, patient_splits in splits.items()}


def _read_split_table(path: Path, cases: Sequence[Case]) -> dict[str, str]:
    table = read_table(path, "case", "split")
    names = {
        patient: table.get(normalize_table_key(patient), "") for patient in sorted({case.patient for case in cases})
    }
    check_matches(names, "split_table", f"{path}: no row for the patient")
    splits = {}
    for patient, name in names.items():
        if name.casefold() not in _SPLIT_NAMES:
            raise SplitError(f"{path}: the split of {patient!r} must be train, validation or test, got {name!r}.")
        splits[patient] = _SPLIT_NAMES[name.casefold()]
    return splits


def _match_test_patients(
    test_patients: Sequence[str | int] | str | int | None, cases: Sequence[Case]
) -> tuple[set[str], set[str]]:
    """Return the patients that the user's ids match, and those that the standard Synapse split matches.

    The Synapse bundle lists the standard split by default, and is also trained on subsets of BTCV and on other data.
    Those 12 ids may therefore match no patient.

    Raises:
        SplitError: if any other id matches no patient or several.
    """
    patients = {case.patient for case in cases}
    if isinstance(test_patients, str) and test_patients not in patients:
        ids = [part.strip() for part in test_patients.split(",") if part.strip()]
    elif isinstance(test_patients, str | int | float):
        ids = [str(test_patients)]
    else:
        ids = [str(patient_id) for patient_id in test_patients or ()]

    standard_patients = set()
    if set(SYNAPSE_TEST_PATIENTS) <= set(ids):
        ids = [patient_id for patient_id in ids if patient_id not in SYNAPSE_TEST_PATIENTS]
        public_patients = {("synapse", patient_id) for patient_id in SYNAPSE_TEST_PATIENTS}
        standard_patients = patients.intersection(SYNAPSE_TEST_PATIENTS)
        standard_patients |= {case.patient for case in cases if find_public_patient(case) in public_patients}

    patients_by_key = defaultdict(set)
    for patient in patients:
        for name in (patient, remove_split_directories(patient)):
            patients_by_key[normalize_table_key(name)].add(patient)
    matches = {
        patient_id: {patient_id} if patient_id in patients else patients_by_key[normalize_table_key(patient_id)]
        for patient_id in ids
    }
    if unmatched := [patient_id for patient_id, patient_matches in matches.items() if len(patient_matches) != 1]:
        examples = difflib.get_close_matches(unmatched[0], patients, _MAX_LISTED_PATIENTS, cutoff=0)
        message = (
            f"test_patients has ids that do not match exactly one patient: {', '.join(map(repr, unmatched))}. "
            f"The most similar patients are {_format_patients(examples)}."
        )
        raise SplitError(message) if any(matches.values()) else UnmatchedOptionError(message, "test_patients")
    return set().union(*matches.values()), standard_patients


def _format_patients(patients: Collection[str]) -> str:
    listed = ", ".join(map(repr, sorted(patients)[:_MAX_LISTED_PATIENTS]))
    remaining_count = len(patients) - _MAX_LISTED_PATIENTS
    return f"{listed} and {remaining_count} more" if remaining_count > 0 else listed
