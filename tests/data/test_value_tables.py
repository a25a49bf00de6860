import json

import numpy as np
import pytest
from PIL import Image

from hbformer_components.data import CaseReader, find_cases
from hbformer_components.errors import ConfigError, LabelError
from hbformer_components.labels import IGNORE_ID, Labels, exclude_ignored_voxels
from tests.phantoms import save_nifti

LABELS = Labels(["liver", "tumour"])


@pytest.fixture
def read_ids(tmp_path):
    """Return a function that gives the ids of the stored values 0, 1, ... of a dataset with a `labels` entry."""

    def read(description, mask_values=None, labels=LABELS, value_count=3, files=("images/a", "labels/a")):
        for file in files:
            save_nifti(tmp_path / f"{file}.nii", np.arange(value_count, dtype=np.uint8).reshape(-1, 1, 1))
        (tmp_path / "dataset.json").write_text(json.dumps({"labels": description}))
        (case,) = find_cases(tmp_path).cases
        return CaseReader(labels, mask_values)(case).mask.ravel().tolist()

    return read


@pytest.mark.parametrize("name", ["kidney", "Vessel"])
def test_unmatched_value_name_is_an_error(read_ids, name):
    with pytest.raises(LabelError, match=name):
        read_ids({1: name, 2: "Tumour"})


@pytest.mark.parametrize(
    ("description", "mask_values", "expected_ids"),
    [
        ({1: "liver", 2: "cancer"}, None, [0, 1, 2]),
        ({1: "Vessel", 2: "Tumour"}, {"vessel": 0}, [0, 0, 2]),
        ({1: "Vessel", 2: "Tumour"}, {"1": 1, "2": 2}, [0, 1, 2]),
        ({1: "lesion", 2: "Tumour"}, {"lesion": 2}, [0, 2, 2]),
        ({1: "liver", 2: "Tumour"}, {"tumour": 1}, [0, 1, 1]),
        ({1: "tumour", 2: "liver"}, {"1": 1, "2": 2}, [0, 2, 1]),
        ({}, {"1": 255, "2": 1}, [0, IGNORE_ID, 1]),
    ],
)
def test_values_are_mapped_by_name_synonym_or_mask_values(read_ids, description, mask_values, expected_ids):
    assert read_ids(description, mask_values) == expected_ids


def test_extra_structures_are_background_if_the_names_cover_the_bundle(read_ids):
    assert read_ids({1: "spleen", 2: "tumour", 3: "liver"}, value_count=4) == [0, 0, 2, 1]


def test_mask_values_that_contradict_a_name_are_an_error(read_ids):
    with pytest.raises(LabelError, match="mask_values"):
        read_ids({1: "vessel", 2: "liver"}, {"1": 1, "2": 2})


def test_mask_values_for_other_data_do_not_map_named_values(read_ids):
    with pytest.raises(LabelError, match="kidney"):
        read_ids({1: "kidney", 2: "tumour"}, {"1": 1, "2": 2, "128": 1, "255": 2}, Labels(["wall", "tumour"]))


def test_two_names_for_one_structure_are_an_error(read_ids):
    with pytest.raises(LabelError, match="Tumor"):
        read_ids({1: "Tumor", 2: "tumour"})


def test_similar_names_keep_their_own_ids(read_ids):
    labels = Labels(["Gleason 4+3", "Gleason 3+4"])
    assert read_ids({1: "Gleason 3+4", 2: "Gleason 4+3"}, labels=labels) == [0, 2, 1]


@pytest.mark.parametrize("files", [("img0001", "label0001"), ("volume-1", "segmentation-1")])
def test_description_takes_precedence_over_public_file_names(read_ids, files):
    assert read_ids({1: "tumour", 2: "liver"}, files=files) == [0, 2, 1]


def test_nnunet_ignore_label_and_regions(read_ids):
    description = {"background": 0, "tumor": 1, "liver": [1, 2], "ignore": 3}
    assert read_ids(description, value_count=4) == [0, 2, 1, IGNORE_ID]


def test_format1_bundle_with_default_names_reads_its_regions(read_ids):
    description = {"background": 0, "kidney": [1, 2], "mass": 2}
    assert read_ids(description, labels=Labels(["label 1", "label 2"])) == [0, 1, 2]


@pytest.mark.parametrize(
    "mask_values", [{"1-4294967295": 1}, {"5-1": 1}, {"1,2": 1}, {"300,0,0": 1}, {"": 1}, {"1": 3}, {"1": "liver"}, [1]]
)
def test_invalid_mask_values_are_rejected_before_reading(mask_values):
    with pytest.raises(ConfigError, match="mask_values"):
        CaseReader(LABELS, mask_values)


def test_threshold_keeps_the_foreground_of_binary_slices(tmp_path):
    for name, row in (("7_slice1", [0, 1, 127, 128]), ("7_slice2", [0, 1, 1, 0])):
        for directory in ("images", "labels"):
            (tmp_path / directory).mkdir(exist_ok=True)
            Image.fromarray(np.array([row], np.uint8)).save(tmp_path / directory / f"{name}.png")
    (case,) = find_cases(tmp_path).cases
    mask = CaseReader(Labels(["foreground"]), {"1-127": 0, "128-255": 1})(case).mask
    assert mask[:, 0].T.tolist() == [[0, 0, 0, 1], [0, 1, 1, 0]]


def test_exclude_ignored_voxels_does_not_change_its_inputs():
    pred = np.array([1, 1, 2], np.uint8)
    reference = np.array([1, IGNORE_ID, 0], np.uint8)
    results = exclude_ignored_voxels(pred, reference)
    assert [(mask.tolist(), mask.dtype) for mask in results] == [([1, 0, 2], np.uint8), ([1, 0, 0], np.uint8)]
    assert (pred.tolist(), reference.tolist()) == ([1, 1, 2], [1, IGNORE_ID, 0])
