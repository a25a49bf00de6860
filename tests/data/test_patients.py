import re
import shutil

import numpy as np
import pytest

from hbformer_components.data import find_cases
from hbformer_components.data.patient_names import infer_patients
from hbformer_components.errors import SplitError
from tests.dicom_files import write_series
from tests.phantoms import save_nifti

SITE_NAMES = [f"site{site}_p{patient}" for site in (1, 2) for patient in range(1, 11)]


@pytest.mark.parametrize(
    ("names", "expected_patients"),
    [
        (["12-IM1", "12-IM2", "2-IM1"], ["12", "12", "2"]),
        (["patient1_frame1", "patient1_frame9", "patient2_frame1"], ["patient1", "patient1", "patient2"]),
        (["case5_slice0", "case5_slice1"], ["case5", "case5"]),
        (["p1/001", "p1/002", "p2/001"], ["p1", "p1", "p2"]),
        (["p1_visit1", "p1_visit2", "p2_visit1"], ["p1", "p1", "p2"]),
        (["sub-01_ses-1_T1w", "sub-01_ses-2_T1w", "sub-02_ses-1_T1w"], ["sub-01", "sub-01", "sub-02"]),
        (["GT21-1-400-001", "GT21-2-400-001", "GTGT22-1-400-001"], ["GT21", "GT21", "GTGT22"]),
        ([f"{name}/{number}" for name in "abcde" for number in (1, 2)], list("aabbccddee")),
        (["anna/slice1", "anna/slice2", "bo/slice1"], ["anna", "anna", "bo"]),
        (["anna_slice_1", "anna_slice_2", "bo_slice_1"], ["anna", "anna", "bo"]),
        (["T1_slice1", "T1_slice2", "T2_slice1"], ["T1", "T1", "T2"]),
        (["arterial/p1", "arterial/p2", "venous/p1", "venous/p2"], ["p1", "p2", "p1", "p2"]),
        (["t1/p1", "t1/p2", "t1/p3", "t2/p1"], ["p1", "p2", "p3", "p1"]),
        (["day0/mouse1", "day0/mouse2", "day7/mouse1"], ["mouse1", "mouse2", "mouse1"]),
        (["a/GT2100276-1", "b/GT2100276-2", "b/GT2100277-1"], ["a/GT2100276", "a/GT2100276", "b/GT2100277"]),
        (["pre_001", "post_001", "pre_002"], ["001", "001", "002"]),
        (["anna_art", "anna_ven", "bo_art"], ["anna", "anna", "bo"]),
        (["anna/baseline", "anna/followup", "bo/baseline"], ["anna", "anna", "bo"]),
        (["anna/visit1", "anna/visit2", "bo/visit1"], ["anna", "anna", "bo"]),
        (["P1_a", "p1_b", "p2_a"], ["P1", "P1", "p2"]),
        (["site1/p1_a", "site1/p1_b", "site2/p1_a", "site2/p2_a"], ["site1/p1", "site1/p1", "site2/p1", "site2/p2"]),
    ],
)
def test_patients_are_inferred_from_names(names, expected_patients):
    assert infer_patients(names) == expected_patients


@pytest.mark.parametrize(
    "names",
    [
        ["liver_1", "liver_2"],
        ["BraTS2021_001", "BraTS2021_002"],
        ["benign_1", "benign_2", "malignant_1", "malignant_2"],
        ["hospitalA/p1", "hospitalA/p2", "hospitalB/p1"],
        ["train/1", "train/2", "train/3", "test/1"],
        ["train/anna", "train/bo", "test/cy", "test/di"],
        ["ct_anna", "ct_bo", "ct_cy"],
        ["anna_smith", "bo_smith", "cy_jones", "di_lee", "ed_wu"],
        ["t1", "t2", "t3"],
        ["good", "short", "s1"],
        SITE_NAMES,
    ],
)
def test_each_case_is_its_own_patient(names):
    assert infer_patients(names) == names


@pytest.mark.parametrize(
    ("names", "patient_counts"),
    [
        (["sharp/p1", "sharp/p2", "smooth/p1", "smooth/p2"], [4, 2]),
        (["anna_1", "anna_2", "anna_3", "bo_1", "bo_2", "bo_3"], [6, 3]),
        (["anna_x", "anna_y", "bo_x", "bo_y"], [4, 2]),
        (["center1_001", "center1_002", "center2_003"], [2, 3]),
        (["2019_patient1", "2019_patient2", "2020_patient3"], [2, 3]),
        ([f"{year}_{year % 100}{number}" for year in (2021, 2022) for number in range(5)], [2, 10]),
        (["rater1/001", "rater1/002", "rater1/003", "rater2/001"], [2, 3]),
        (["train/p1", "train/p2", "test/p2", "test/p3"], [4, 3]),
    ],
)
def test_ambiguous_names_are_an_error_with_a_pattern_for_each_grouping(write_cases, names, patient_counts):
    data = write_cases(names)
    with pytest.raises(SplitError, match="patient_pattern") as error:
        find_cases(data)
    patterns = re.findall(r"pattern '(.*?)'", str(error.value))
    assert [len({case.patient for case in find_cases(data, pattern).cases}) for pattern in patterns] == patient_counts


@pytest.mark.parametrize("seed", range(10))
def test_acquisitions_of_one_patient_are_never_separated_silently(seed):
    random = np.random.default_rng(seed)
    template = random.choice(["{word}/p{number}", "{word}_{number:03}", "p{number}_{word}", "case{number}/{word}"])
    words = random.choice(["arterial", "venous", "pre", "post", "sharp", "smooth"], 2, replace=False)
    numbers = random.choice(99, random.integers(2, 9), replace=False)
    names = [template.format(word=word, number=number) for word in words for number in numbers]
    try:
        patients = infer_patients(names)
    except SplitError:
        assert {"sharp", "smooth"} & set(words)
    else:
        assert patients[: len(numbers)] == patients[len(numbers) :]
        assert len(set(patients)) == len(numbers)


def test_patient_table_is_case_insensitive(write_cases, tmp_path):
    data = write_cases(["001_a", "002_b", "003_c"])
    rows = ["1_A.nii;Anna 1", "2_b;anna\xa01", "3_c;Bo"]
    table = tmp_path / "patients.csv"
    table.write_text("\r\n".join(["My patients", "", "Case; Patient", *rows, ";"]), encoding="utf-8-sig")
    assert [case.patient for case in find_cases(data, patient_table=table).cases] == ["Anna 1", "Anna 1", "Bo"]
    table.write_text("\n".join(["case;patient", *rows[1:]]))
    with pytest.raises(SplitError, match="001_a"):
        find_cases(data, patient_table=table)


@pytest.mark.parametrize(
    ("names", "patient_ids", "expected_patients"),
    [
        (["s1", "s2", "s3"], ["MRN7", "MRN8", "MRN7"], ["s1", "s2", "s1"]),
        (["s1", "s2", "s3"], ["MRN7", "Anonymous", "Anonymous"], ["s1", "s2", "s3"]),
        (["s1", "s2", "s3"], ["STUDY", "STUDY", "STUDY"], ["s1", "s2", "s3"]),
        (["a_1", "a_2", "b_1"], ["MRN7", "MRN7", "MRN8"], ["a_1", "a_1", "b_1"]),
    ],
)
@pytest.mark.parametrize("is_zipped", [False, True])
def test_dicom_patient_id_groups_cases(tmp_path, names, patient_ids, expected_patients, is_zipped):
    voxels = np.zeros((2, 2, 2), np.int16)
    for name, patient_id in zip(names, patient_ids, strict=True):
        directory = tmp_path / "images" / name
        write_series(directory, voxels, PatientID=patient_id)
        save_nifti(tmp_path / "labels" / f"{name}.nii", voxels)
        if is_zipped:
            shutil.make_archive(str(directory), "zip", directory)
            shutil.rmtree(directory)
    assert [case.patient for case in find_cases(tmp_path).cases] == expected_patients
