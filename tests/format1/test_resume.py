"""Runs that format 1 stored resume, or are recognised as finished."""

import csv
import hashlib
import json
import subprocess
import sys

import pytest

from hbformer_components.bundle import Bundle
from hbformer_components.cli import main
from tests.training import read_files, read_history

COMMON = {"pretrained": None, "val_interval": 1, "replace_weights": False, "report": False, "epochs": 2}
HISTOLOGY = {"batch_size": 4, "network_def#streams": ["resunet"], "tiling#tile_size": 64, "tiling#input_size": 64}


def list_case_files(root, run_name, case_name):
    if run_name.startswith("volume"):
        return [root / "volumes" / f"{role}-{case_name}.nii" for role in ("volume", "segmentation")]
    class_name, stem = case_name.split("/")
    return [root / "tiles" / class_name / role / f"{stem}.png" for role in ("image", "label")]


def relocate_run(root, run_name):
    """Recompute the run's `data` digest, which covers absolute paths, for the extracted files by format 1's formula."""
    path = root / run_name / "run.json"
    record = json.loads(path.read_text())
    stamps = []
    for split in ("train", "validation"):
        stamps.append([])
        for case_name, patient in record["split"][split].items():
            files = list_case_files(root, run_name, case_name)
            file_stamps = sorted((str(file), file.stat().st_size, file.stat().st_mtime_ns) for file in files)
            stamps[-1].append((patient, file_stamps))
    record["settings"]["data"] = hashlib.sha256(repr(stamps).encode()).hexdigest()
    path.write_text(json.dumps(record))
    return Bundle(root / run_name)


def get_source_and_options(root, run_name):
    if run_name == "volume_unfinished":
        return Bundle(root / "new_bundle"), COMMON
    if run_name == "volume_finished":
        return Bundle(root / "tiny_bundle"), COMMON | {
            "dataset_dir": str(root / "volumes"),
            "epochs": 30,
            "learning_rate": 0.02,
        }
    return Bundle.find("ebhi"), COMMON | HISTOLOGY | {"dataset_dir": str(root / "tiles")}


def run_hbformer_train(source, run, options):
    settings = [f"{key}={json.dumps(value)}" for key, value in options.items()]
    assert main(["train", "--bundle", str(source.root), "--output", str(run.root), "--set", *settings]) == 0


def run_monai_bundle(source, run, options):
    arguments = ["--config_file", str(source.get_config_path("train")), "--output_dir", str(run.root)]
    arguments += [f"--{key}={value if isinstance(value, str) else json.dumps(value)}" for key, value in options.items()]
    subprocess.run([sys.executable, "-m", "monai.bundle", "run", "training", *arguments], check=True)


@pytest.mark.parametrize("run_training", [run_hbformer_train, pytest.param(run_monai_bundle, marks=pytest.mark.slow)])
@pytest.mark.parametrize(
    "run_name", [pytest.param("volume_unfinished", marks=pytest.mark.slow), "histology_unfinished"]
)
def test_unfinished_run_resumes_to_stored_loss(format1_root, run_name, run_training):
    run = relocate_run(format1_root, run_name)
    source, options = get_source_and_options(format1_root, run_name)
    run_training(source, run, options)
    with (format1_root / f"{run_name}_resumed.csv").open() as file:
        expected_rows = list(csv.DictReader(file))
    for key, tolerance in (("loss", 0.02), ("learning_rate", 1e-9)):
        expected = [float(row[key]) for row in expected_rows]
        assert [row[key] for row in read_history(run)] == pytest.approx(expected, rel=tolerance)
    assert (run.root / "result.json").exists()


@pytest.mark.parametrize("run_name", ["volume_finished", "histology_finished"])
def test_finished_run_is_unchanged(format1_root, run_name):
    run = relocate_run(format1_root, run_name)
    expected = read_files(run.root)
    source, options = get_source_and_options(format1_root, run_name)
    run_hbformer_train(source, run, options)
    assert read_files(run.root) == expected
