import json

import numpy as np
import pytest

from hbformer_components.bundle import Bundle
from hbformer_components.data import PatientSplit, TileSplit
from hbformer_components.data.splits import select_validation_patients
from hbformer_components.errors import SplitError

SYNAPSE_TEST_PATIENTS = Bundle.find("synapse").read_config("train")["test_patients"]


@pytest.fixture
def data(write_cases):
    return str(write_cases([f"{patient:03}_visit{visit}" for patient in (1, 2, 3, 4, 5, 12) for visit in (1, 2)]))


def get_patients(cases):
    return {case.patient for case in cases}


@pytest.mark.parametrize("seed", range(20))
def test_folds_partition_the_patients_evenly_in_any_order(seed):
    random = np.random.default_rng(seed)
    patients = [f"p{number}" for number in random.choice(999, random.integers(2, 60), replace=False)]
    fold_count = random.integers(2, 8)
    folds = [select_validation_patients(patients, fold, fold_count) for fold in range(fold_count)]
    assert sorted(patient for fold in folds for patient in fold) == sorted(patients)
    assert np.ptp([len(fold) for fold in folds]) <= 1
    assert select_validation_patients(patients[::-1], 0, fold_count) == folds[0]


@pytest.mark.parametrize(
    ("run", "split_type", "dataset", "pattern"),
    [("volume_unfinished", PatientSplit, "volumes", None), ("histology_unfinished", TileSplit, "tiles", "^[^-]+")],
)
def test_format1_runs_keep_their_split(format1_root, run, split_type, dataset, pattern):
    stored = json.loads((format1_root / run / "run.json").read_text())["split"]
    split = split_type(str(format1_root / dataset), patient_pattern=pattern)
    for name, patients in stored.items():
        assert {case.name: case.patient for case in getattr(split, name)} == patients


def test_each_patient_is_in_one_split(data):
    split = PatientSplit(data, test_patients=["002"])
    assert [len(cases) for cases in (split.train, split.validation, split.test)] == [8, 2, 2]
    assert get_patients(split.test) == {"002"}
    assert not get_patients(split.train) & get_patients(split.validation)


@pytest.mark.parametrize(
    ("image", "mask", "directories"),
    [
        ("images{}/c_{{}}_0000.nii", "labels{}/c_{{}}.nii", ("Tr", "Val", "Ts")),
        ("{}/images/c{{}}.nii", "{}/labels/c{{}}.nii", ("train", "val", "test")),
        ("images/{}/c{{}}.nii", "masks/{}/c{{}}.nii", ("Training", "Validation", "TestSet")),
        ("{}_images/c{{}}.nii", "{}_masks/c{{}}.nii", ("train", "valid", "test")),
        ("{}/c{{}}/ct.nii", "{}/c{{}}/mask.nii", ("train", "val", "testing")),
    ],
)
@pytest.mark.parametrize("numbers", [([1, 2, 3], [4, 5], [6]), ([1, 2, 3], [1, 2], [1])])
def test_directories_state_the_split(write_cases, image, mask, directories, numbers):
    for directory, own_numbers in zip(directories, numbers, strict=True):
        data = write_cases(own_numbers, image.format(directory), mask.format(directory))
    split = PatientSplit(str(data))
    assert len({case.name for case in split.cases}) == 6
    for cases, directory, own_numbers in zip(
        (split.train, split.validation, split.test), directories, numbers, strict=True
    ):
        assert [(case.images, case.masks) for case in cases] == [
            ((data / image.format(directory).format(number),), (data / mask.format(directory).format(number),))
            for number in own_numbers
        ]


@pytest.mark.parametrize("template", ["{split}/{name}", "{name}/{split}"])
def test_directories_state_the_split_of_tiles(write_cases, template):
    for split, names in (("train", ["GT1-1", "GT2-1"]), ("test", ["GT3-1"])):
        for class_name in ("Normal", "Polyp"):
            directory = template.format(split=split, name=class_name)
            data = write_cases(names, f"{directory}/image/{{}}.nii", f"{directory}/label/{{}}.nii")
    split = TileSplit(str(data), patient_pattern="^[^-]+")
    assert [(case.class_name, case.patient) for case in split.test] == [("Normal", "GT3"), ("Polyp", "GT3")]
    with pytest.raises(SplitError, match="split_by"):
        _ = TileSplit(str(data), split_by="random").train


@pytest.mark.parametrize(
    ("test_patients", "expected_patients"),
    [("12", {"012"}), (12, {"012"}), ([3], {"003"}), ("1, 002", {"001", "002"}), (None, set())],
)
def test_test_patients_accepts_text_and_numbers(data, test_patients, expected_patients):
    assert get_patients(PatientSplit(data, test_patients=test_patients).test) == expected_patients


def test_test_patients_ignores_letter_case(write_cases):
    split = PatientSplit(str(write_cases(["Pat1", "Pat2", "Pat3"])), test_patients="pat1")
    assert get_patients(split.test) == {"Pat1"}


@pytest.mark.parametrize("known_ids", [[], ["001"], SYNAPSE_TEST_PATIENTS])
@pytest.mark.parametrize("unknown_id", ["0O2", "0040"])
def test_unmatched_test_patient_is_an_error(data, known_ids, unknown_id):
    with pytest.raises(SplitError, match=unknown_id):
        _ = PatientSplit(data, test_patients=[*known_ids, unknown_id]).train


@pytest.mark.parametrize(
    ("image", "mask", "expected_patients"),
    [
        ("img{:04}.nii", "label{:04}.nii", {"0001"}),
        ("imagesTr/ABD_{:03}_0000.nii", "labelsTr/ABD_{:03}.nii", {"ABD_001"}),
        ("images/{}.nii", "labels/{}.nii", set()),
    ],
)
def test_standard_synapse_split_applies_to_subsets_and_not_to_other_data(write_cases, image, mask, expected_patients):
    split = PatientSplit(str(write_cases([1, 5, 6], image, mask)), test_patients=SYNAPSE_TEST_PATIENTS)
    assert get_patients(split.test) == expected_patients


def test_split_table_assigns_the_splits(data, tmp_path):
    table = tmp_path / "split.csv"
    table.write_text("case,split\n1,Test\n2,val\n" + "".join(f"00{number},train\n" for number in range(3, 13)))
    split = PatientSplit(data, split_table=str(table), test_patients=["001"])
    assert (get_patients(split.test), get_patients(split.validation), len(split.train)) == ({"001"}, {"002"}, 8)
    with pytest.raises(SplitError, match="003"):
        _ = PatientSplit(data, split_table=str(table), test_patients=["003"]).train
