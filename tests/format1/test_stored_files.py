"""What users stored with format 1 opens in this release."""

import json
import shutil
import subprocess
import sys

import numpy as np
import pytest
from PIL import Image
from pydicom.data import get_testdata_file

from hbformer_components import Segmenter, segment
from hbformer_components.bundle import Bundle, list_shipped_bundles
from hbformer_components.bundle.comparison import normalize_config
from hbformer_components.bundle.migration import migrate_config
from hbformer_components.bundle.running import run_bundle
from hbformer_components.errors import StoredFileError
from tests.phantoms import load_nifti


def test_migrated_configs_equal_the_shipped_ones(format1_root):
    for bundle in list_shipped_bundles():
        stored = Bundle(format1_root / "shipped" / bundle.name)
        for name in stored.list_config_names():
            migrated = stored.read_config(name)
            assert normalize_config(migrated) == normalize_config(bundle.read_config(name)), (bundle.name, name)
            assert migrate_config(migrated) == migrated


def test_newer_config_format_is_refused():
    with pytest.raises(StoredFileError, match="config_format"):
        migrate_config({"config_format": 3})


def test_finished_run_reproduces_its_stored_mask(format1_root, tmp_path):
    segment(format1_root / "volumes/volume-0.nii", format1_root / "volume_finished", tmp_path / "out", precision="fp32")
    expected = load_nifti(format1_root / "segmentations/volume-0_seg.nii.gz")
    assert set(np.unique(expected)) == {0, 1, 2}
    assert np.array_equal(load_nifti(tmp_path / "out/volume-0_seg.nii.gz"), expected)


@pytest.mark.parametrize(("run_name", "data_name"), [("volume_finished", "volumes"), ("histology_finished", "tiles")])
def test_finished_run_is_evaluated(format1_root, tmp_path, run_name, data_name):
    options = {"dataset_dir": format1_root / data_name, "output_dir": tmp_path / "scores", "report": False}
    run_bundle(Bundle(format1_root / run_name), ["train", "evaluate"], cases="validation", **options)
    stored_split = json.loads((format1_root / run_name / "run.json").read_text())["split"]
    patients = json.loads((tmp_path / "scores/patients.json").read_text())
    assert set(patients) == set(stored_split["validation"].values())


def test_stored_bundle_joins_an_ensemble_with_a_current_one(format1_root):
    current = Bundle.find("lits")
    stored = Bundle(format1_root / "shipped" / current.name)
    shutil.copyfile(current.weights_path, stored.weights_path)
    with Segmenter("lits", ensemble=[stored.root]) as segmenter:
        mask = segmenter(get_testdata_file("explicit_VR-UN.dcm")).mask
    assert np.mean(mask == load_nifti(format1_root / "reference/lits/explicit_VR-UN_seg.nii.gz")) > 0.999


@pytest.mark.parametrize("name", ["synapse", "lits"])
def test_shipped_weights_reproduce_the_reference_slice(format1_root, name):
    mask = Segmenter(name, precision="fp32")(get_testdata_file("explicit_VR-UN.dcm")).mask
    assert np.mean(mask == load_nifti(format1_root / f"reference/{name}/explicit_VR-UN_seg.nii.gz")) > 0.99999


def test_shipped_weights_reproduce_the_reference_tile(format1_root, real_data):
    name = "GT2001837-1-400-001"
    result = Segmenter("ebhi", precision="fp32")(real_data / f"ebhi_sample/Adenocarcinoma/image/{name}.png")
    expected = json.loads((format1_root / f"reference/ebhi/{name}.json").read_text())
    assert np.mean(result.mask == np.array(Image.open(format1_root / f"reference/ebhi/{name}_seg.png"))) > 0.9999
    assert result.measurements["probabilities"] == pytest.approx(expected["probabilities"], abs=1e-4)


@pytest.mark.slow
def test_stored_bundle_runs_under_monai_bundle_run(format1_root, tmp_path):
    configs = format1_root / "volume_finished/configs"
    command = [sys.executable, "-m", "monai.bundle", "run"]
    data_options = ["--dataset_dir", format1_root / "volumes/volume-0.nii", "--output_dir", tmp_path / "out"]
    subprocess.run([*command, "inference", "--config_file", configs / "inference.json", *data_options], check=True)
    expected = load_nifti(format1_root / "segmentations/volume-0_seg.nii.gz")
    assert np.mean(load_nifti(tmp_path / "out/volume-0_seg.nii.gz") == expected) > 0.999

    config_files = str([str(configs / "train.json"), str(configs / "evaluate.json")])
    data_options = ["--dataset_dir", format1_root / "volumes", "--output_dir", tmp_path / "scores"]
    subprocess.run([*command, "evaluating", "--config_file", config_files, *data_options], check=True)
    assert len(json.loads((tmp_path / "scores/patients.json").read_text())) == 1
