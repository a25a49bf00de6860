import json

import nibabel as nib
import numpy as np
import pytest

from hbformer_components.bundle import Bundle
from hbformer_components.data import PatientSplit, find_cases
from hbformer_components.data.digests import compute_image_digests, compute_patient_digest
from hbformer_components.data.seen_cases import classify_cases, record_seen_cases
from hbformer_components.errors import SplitError
from hbformer_components.evaluation.selection import select_cases

NAMES = ["case_1", "case_2", "case_3", "case_4"]


def read_shipped_provenance(name):
    return json.loads(Bundle.find(name).weights_path.with_name("provenance.json").read_text())


def get_statuses(data, provenance):
    return list(classify_cases(find_cases(data).cases, provenance).values())


def record_dataset(data, inherited):
    cases = find_cases(data).cases
    entries = record_seen_cases({"train": cases[:2], "validation": cases[2:3]}, inherited)
    return json.loads(json.dumps({"sha256": "0", "cases": {"train": 2, "validation": 1}, **entries}))


@pytest.fixture
def data(write_cases):
    return write_cases(NAMES)


@pytest.fixture
def provenance(data):
    return record_dataset(data, {})


def test_held_out_cases_of_the_training_dataset_are_unseen(data, provenance):
    assert get_statuses(data, provenance) == ["train", "train", "validation", "unseen"]
    assert "case_" not in json.dumps(provenance)


def test_renamed_recompressed_and_reoriented_copy_is_recognised(write_cases, provenance):
    copy = write_cases(["x7_a", "x7_b", "x8_a"], "images/{}.nii.gz", directory="copy", seeds=[0, 8, 9])
    image = nib.load(copy / "images/x7_a.nii.gz").as_reoriented([[1, -1], [0, 1], [2, -1]])
    nib.save(nib.Nifti1Image(image.get_fdata(), image.affine), copy / "images/x7_a.nii.gz")
    assert get_statuses(copy, provenance) == ["train", "train", "unknown"]


def test_unrelated_case_with_a_training_name_is_not_excluded(write_cases, provenance):
    other = write_cases(["case_1", "copy_9"], directory="other", seeds=[7, 1])
    assert get_statuses(other, provenance) == ["unknown", "train"]


def test_new_scan_of_a_training_patient_is_recognised_by_name(write_cases, data, provenance):
    write_cases(["case_1"], seeds=[9])
    assert get_statuses(data, provenance)[0] == "train"


def test_image_digest_follows_the_file(write_cases, data):
    case = find_cases(data).cases[0]
    digests = compute_image_digests(case)
    assert compute_image_digests(case) == digests
    nib.save(nib.Nifti1Image(np.zeros((2, 2, 2), np.int16), np.eye(4)), case.images[0])
    assert compute_image_digests(case) == []


@pytest.mark.parametrize("removed_keys", [("patients", "training_sets"), ("patients", "training_sets", "cases")])
def test_nothing_is_unseen_without_a_record(data, provenance, removed_keys):
    exported = {key: value for key, value in provenance.items() if key not in removed_keys}
    assert set(get_statuses(data, exported)) == {"unknown"}


@pytest.mark.parametrize("inherited", [None, {"sha256": "1"}, read_shipped_provenance("lits")])
def test_starting_weights_from_other_data_make_held_out_cases_unknown(data, inherited):
    provenance = record_dataset(data, inherited)
    assert get_statuses(data, provenance) == ["train", "train", "validation", "unknown"]
    assert set(provenance["patients"]["train"]) >= set((inherited or {}).get("patients", {}).get("train", ()))


def test_format1_names_apply_only_to_the_training_dataset(write_cases, data):
    digests = [compute_patient_digest(case) for case in find_cases(data).cases]
    provenance = {
        "cases": {"train": 2, "validation": 1},
        "patients": {"train": digests[:2], "validation": digests[2:3]},
    }
    assert get_statuses(data, provenance) == ["train", "train", "validation", "unseen"]
    assert get_statuses(write_cases(["case_1"], directory="other", seeds=[7]), provenance) == ["unknown"]


@pytest.mark.parametrize(
    ("bundle", "numbers", "image", "mask", "expected_statuses"),
    [
        ("lits", [3, 120], "volume-{}.nii", "segmentation-{}.nii", ["train", "unseen"]),
        ("lits", [3, 120], "imagesTr/liver_{}.nii", "labelsTr/liver_{}.nii", ["train", "unseen"]),
        ("lits", [3, 120], "images/case_{}.nii", "labels/case_{}.nii", ["unknown", "unknown"]),
        ("synapse", [5, 38], "imagesTr/img{:04}_0000.nii", "labelsTr/img{:04}.nii", ["train", "unseen"]),
        ("synapse", [5, 38], "imagesTr/ABD_{:03}_0000.nii", "labelsTr/ABD_{:03}.nii", ["train", "unseen"]),
        ("synapse", [5, 38], "images/{:04}.nii", "labels/{:04}.nii", ["unknown", "unknown"]),
    ],
)
def test_shipped_weights_recognise_public_patients(write_cases, bundle, numbers, image, mask, expected_statuses):
    assert get_statuses(write_cases(numbers, image, mask), read_shipped_provenance(bundle)) == expected_statuses


def test_case_is_seen_if_any_ensemble_member_has_seen_it(write_cases):
    split = PatientSplit(str(write_cases([3, 120], "volume-{}.nii", "segmentation-{}.nii")))
    bundle_root = str(Bundle.find("synapse").root)
    assert select_cases(split, bundle_root).left_out == []
    assert select_cases(split, bundle_root, ensemble="lits").left_out == ["3"]


def test_selection_states_whether_its_cases_are_unseen(write_cases):
    bundle_root = str(Bundle.find("lits").root)
    lits = PatientSplit(str(write_cases([3, 120], "volume-{}.nii", "segmentation-{}.nii")))
    assert select_cases(lits, bundle_root).describe() == {"left_out": ["3"], "unseen": True, "notice": ""}
    assert not select_cases(lits, bundle_root, "all").describe()["unseen"]
    other = select_cases(PatientSplit(str(write_cases(NAMES, directory="other"))), bundle_root)
    assert (len(other.cases), other.describe()["unseen"]) == (4, False)
    training_data = write_cases([3], "volume-{}.nii", "segmentation-{}.nii", directory="training")
    with pytest.raises(SplitError):
        select_cases(PatientSplit(str(training_data)), bundle_root)
