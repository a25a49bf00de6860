import json

import numpy as np
import pytest
from PIL import Image

from hbformer_components.bundle import Bundle
from hbformer_components.bundle.entries import get_component_arguments
from hbformer_components.bundle.running import run_bundle
from hbformer_components.commands.new import create_bundle
from hbformer_components.data import CaseReader, find_cases
from hbformer_components.errors import ConfigError, DatasetError, LabelError, OutputError
from hbformer_components.io import read_scan, write_seg_nrrd
from hbformer_components.labels import IGNORE_ID, Labels
from tests.dicom_files import write_series
from tests.phantoms import AFFINE, create_phantom, load_nifti, save_nifti, write_dataset

QUICK_TRAINING = {"epochs": 1, "pretrained": None, "report": False}


def test_ct_with_non_consecutive_values(hbformer, tmp_path):
    for seed, dtype in enumerate((np.int16, np.float32, np.float64)):
        image, mask = create_phantom(seed)
        save_nifti(tmp_path / f"data/Images/s{seed}.nii", image.astype(dtype))
        save_nifti(tmp_path / f"data/Labels/s{seed}.nii.gz", np.array([0, 3, 7], dtype)[mask])
    save_nifti(tmp_path / "data/Images/unpaired.nii", image)
    status, output = hbformer("new", tmp_path / "new", "--data", tmp_path / "data")
    assert status == 0
    assert all(text in output for text in ("Patients: 3", "Modality: CT", "(value 7)", "unpaired.nii: no mask"))
    config = Bundle(tmp_path / "new").read_config("train")
    assert config["mask_values"] == {"3": 1, "7": 2}
    assert config["slicing"]["window_hu"] == [-100, 150]
    assert Bundle(tmp_path / "new").read_config("paper")["learning_rate"] == 0.01


def test_two_channel_mri_with_config_syntax_in_names_trains_and_segments(hbformer, tmp_path):
    names = ["$print(1/0)", "@tumour <script>"]
    for seed in range(2):
        image, mask = create_phantom(seed, (24, 20, 4))
        save_nifti(
            tmp_path / f"data/imagesTr/c_{seed}.nii", np.stack([image + 1000, 200 - image], -1), np.diag([1, 4, 1, 1.0])
        )
        save_nifti(tmp_path / f"data/labelsTr/c_{seed}.nii", mask, np.diag([1, 4, 1, 1.0]))
    (tmp_path / "data/dataset.json").write_text(json.dumps({"labels": dict(enumerate(["background", *names]))}))
    assert hbformer("new", tmp_path / "$new", "--data", tmp_path / "data")[0] == 0
    bundle = Bundle(tmp_path / "$new")
    slicing = bundle.read_config("inference")["slicing"]
    assert (slicing["window_hu"], slicing["channels"], slicing["plane"]) == (None, 2, "coronal")
    assert bundle.read_config("inference")["labels"]["lesions"] == [2]

    run_bundle(bundle, ["train"], output_dir=tmp_path / "run", **QUICK_TRAINING)
    assert (
        hbformer("segment", tmp_path / "data/imagesTr", "--bundle", bundle.root, "--output", tmp_path / "out")[0] == 0
    )
    assert load_nifti(tmp_path / "out/c_0_seg.nii.gz").shape == (24, 20, 4)
    assert [
        structure["name"] for structure in json.loads((tmp_path / "out/c_0.json").read_text())["structures"]
    ] == names
    assert "@tumour <script>" not in (tmp_path / "out/report.html").read_text()


def test_rgb_images_with_anti_aliased_masks_train_and_segment(hbformer, tmp_path):
    gradient = np.tile(np.linspace(0, 255, 60).astype(np.uint8), (40, 1))
    for directory, pixels in (("images", np.stack([gradient, gradient // 2, 255 - gradient], -1)), ("masks", gradient)):
        (tmp_path / "data" / directory).mkdir(parents=True)
        for name in "abc":
            Image.fromarray(pixels).save(tmp_path / "data" / directory / f"{name}.png")
    assert "2D images, 3 channel" in hbformer("new", tmp_path / "new", "--data", tmp_path / "data")[1]
    run_bundle(Bundle(tmp_path / "new"), ["train"], output_dir=tmp_path / "run", **QUICK_TRAINING)
    hbformer("segment", tmp_path / "data/images/a.png", "--bundle", tmp_path / "run", "--output", tmp_path / "out")
    assert Image.open(tmp_path / "out/a_seg.png").size == (60, 40)


def test_all_problems_are_printed_at_once_and_nothing_is_written(hbformer, tmp_path):
    image, mask = create_phantom()
    for name, stored in (("valid", mask), ("cropped", mask[1:]), ("interpolated", mask / 3), ("truncated", mask)):
        save_nifti(tmp_path / f"data/images/{name}.nii", image)
        save_nifti(tmp_path / f"data/labels/{name}.nii", stored)
    (tmp_path / "data/images/truncated.nii").write_bytes(b"")
    status, output = hbformer("new", tmp_path / "new", "--data", tmp_path / "data")
    assert status == 1
    assert all(f"{name}.nii: " in output for name in ("cropped", "interpolated", "truncated"))
    assert not (tmp_path / "new").exists()


def test_like_starts_from_a_bundle_with_other_classes(hbformer, tmp_path, caplog):
    data = write_dataset(tmp_path / "data", cases=2)
    assert hbformer("new", tmp_path / "new", "--data", data, "--like", "synapse")[0] == 0
    bundle = Bundle(tmp_path / "new")
    assert "there are no weights" in hbformer("segment", data, "--bundle", bundle.root, "--output", tmp_path / "out")[1]
    run_bundle(bundle, ["train"], output_dir=tmp_path / "run", **QUICK_TRAINING)
    assert "New tensors: head.classify.weight, head.classify.bias." in caplog.text


@pytest.mark.parametrize(("like", "message"), [("bladder", "no weights"), ("ct", "ct")])
def test_invalid_like_is_an_error(hbformer, tmp_path, like, message):
    assert message in hbformer("new", tmp_path / "new", "--data", tmp_path, "--like", like)[1]


def create_reader(bundle):
    config = bundle.read_config("train")
    return CaseReader(Labels(**get_component_arguments(config["labels"])), config["mask_values"])


def save_2d_case(data, name, mask):
    for directory in ("images", "masks"):
        (data / directory).mkdir(parents=True, exist_ok=True)
        Image.fromarray(mask.astype(np.uint8)).save(data / directory / f"{name}.png")


def test_binary_masks_keep_their_foreground_beside_an_anti_aliased_mask(tmp_path):
    gradient = np.tile(np.arange(256), (8, 1))
    save_2d_case(tmp_path / "data", "a", gradient)
    save_2d_case(tmp_path / "data", "b", gradient >= 128)
    reader = create_reader(create_bundle(tmp_path / "new", tmp_path / "data"))
    for case in find_cases(tmp_path / "data").cases:
        np.testing.assert_array_equal(reader(case).mask[..., 0].T, gradient >= 128)
    save_2d_case(tmp_path / "data", "c", gradient // 100)
    with pytest.raises(DatasetError):
        create_bundle(tmp_path / "other", tmp_path / "data")


def test_bilinearly_resized_mask_with_few_grey_values_is_binary(tmp_path):
    square = np.pad(np.full((8, 8), 255, np.uint8), 4)
    resized = np.array(Image.fromarray(square).resize((32, 32), Image.Resampling.BILINEAR))
    save_2d_case(tmp_path / "data", "a", resized)
    save_2d_case(tmp_path / "data", "b", resized >= 128)
    reader = create_reader(create_bundle(tmp_path / "new", tmp_path / "data"))
    for case in find_cases(tmp_path / "data").cases:
        np.testing.assert_array_equal(reader(case).mask[..., 0].T, resized >= 128)


def write_nnunet_dataset(data, labels):
    image, mask = create_phantom()
    mask[:4] = 3
    mask[-4:] = 4
    save_nifti(data / "imagesTr/a_0000.nii", image)
    save_nifti(data / "labelsTr/a.nii", mask)
    (data / "dataset.json").write_text(json.dumps({"labels": {"background": 0, **labels, "ignore": 4}}))
    return mask


def test_nnunet_regions_become_nested_structures(tmp_path):
    regions = {"kidney": [1, 2, 3], "masses": [2, 3], "tumor": 2, "all": [1, 2, 3]}
    mask = write_nnunet_dataset(tmp_path / "data", regions)
    reader = create_reader(create_bundle(tmp_path / "new", tmp_path / "data"))
    assert reader.labels.names == ("kidney", "tumor", "masses", "all")
    assert reader.labels.contains == {"1": [2, 3], "3": [2], "4": [1, 2, 3]}
    (case,) = find_cases(tmp_path / "data").cases
    np.testing.assert_array_equal(reader(case).mask, np.where(mask == 4, IGNORE_ID, mask))


def test_regions_that_are_not_nested_are_an_error(tmp_path):
    write_nnunet_dataset(tmp_path / "data", {"first": [1, 2], "second": [2, 3]})
    with pytest.raises(LabelError, match="second"):
        create_bundle(tmp_path / "new", tmp_path / "data")


def test_segment_names_define_the_structures(tmp_path):
    image, mask = create_phantom()
    for name, values, segments in (("a", [0, 1, 2], ["HER2+", "HER2-"]), ("b", [0, 2, 1], ["her2-", "her2+"])):
        scan = read_scan(save_nifti(tmp_path / f"data/images/{name}.nii", image))
        path = tmp_path / f"data/labels/{name}.seg.nrrd"
        write_seg_nrrd(np.array(values, np.uint8)[mask], scan, Labels(segments), path)
    reader = create_reader(create_bundle(tmp_path / "new", tmp_path / "data"))
    assert reader.labels.names == ("HER2+", "her2-")
    for case in find_cases(tmp_path / "data").cases:
        np.testing.assert_array_equal(reader(case).mask, mask)


def test_300_mask_values_are_rejected(tmp_path):
    for directory in ("images", "labels"):
        save_nifti(tmp_path / f"data/{directory}/a.nii", np.arange(1, 301, dtype=np.int16).reshape(10, 10, 3))
    with pytest.raises(LabelError, match="300"):
        create_bundle(tmp_path / "new", tmp_path / "data")


def test_300_class_directories_are_rejected(tmp_path):
    for index in range(300):
        save_2d_case(tmp_path / "data" / f"class{index}", "a", np.ones((2, 2)))
    with pytest.raises(ConfigError, match="300"):
        create_bundle(tmp_path / "new", tmp_path / "data", like="ebhi")


@pytest.mark.parametrize("like", [None, "lits"])
def test_data_terms_are_only_those_of_the_starting_weights(tmp_path, like):
    bundle = create_bundle(tmp_path / "new", write_dataset(tmp_path / "data", 1), like)
    lines = (bundle.root / "docs/data_license.txt").read_text().splitlines()
    assert {line.startswith("> ") for line in lines if "LiTS" in line} == ({True} if like else set())
    assert "LiTS" not in bundle.get_config_path("metadata").read_text()


def test_existing_files_are_not_replaced(tmp_path):
    data = write_dataset(tmp_path / "data", 1)
    with pytest.raises(OutputError):
        create_bundle(data, data)


@pytest.mark.parametrize(("header_modality", "expected_modality"), [("CT", "CT"), ("MR", "MR"), ("PT", None)])
def test_modality_follows_the_headers(tmp_path, capsys, header_modality, expected_modality):
    image, mask = create_phantom()
    write_series(tmp_path / "data/images/a", image, AFFINE, Modality=header_modality)
    save_nifti(tmp_path / "data/labels/a.nii", mask)
    bundle = create_bundle(tmp_path / "new", tmp_path / "data")
    assert [bundle.read_config(name)["slicing"]["modality"] for name in ("train", "inference")] == [
        expected_modality
    ] * 2
    assert bundle.read_config("metadata")["network_data_format"]["inputs"]["image"]["modality"] == (
        expected_modality or "n/a"
    )
    assert f"hbformer train --bundle {bundle.root} --data {tmp_path / 'data'} --output " in capsys.readouterr().out
