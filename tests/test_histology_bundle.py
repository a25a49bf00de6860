"""The colorectal bundle from end to end, with a one-stream network and synthetic tissue."""

import json
import shutil

import numpy as np
import pytest
import torch
from PIL import Image

from hbformer_components.bundle import MODEL_KEYS, Bundle
from hbformer_components.bundle.running import run_bundle
from hbformer_components.cli import main
from tests.tissue import draw_tissue, write_dataset, write_slide

EBHI = Bundle.find("ebhi")
QUICK_OPTIONS = {"pretrained": None, "replace_weights": False, "batch_size": 6, "stain": 0.2, "learning_rate": 0.003}
SMALL_MODEL = {"network_def#streams": ["resunet"], "tiling#tile_size": 64, "tiling#input_size": 64}


def read_json(path):
    return json.loads(path.read_bytes())


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return write_dataset(tmp_path_factory.mktemp("data"), patients=15)


@pytest.fixture(scope="module")
def run(data, tmp_path_factory):
    run_directory = tmp_path_factory.mktemp("run")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("HBFORMER_CACHE", str(tmp_path_factory.mktemp("cache")))
        run_bundle(
            EBHI,
            ["train"],
            dataset_dir=data,
            output_dir=run_directory,
            epochs=12,
            val_interval=6,
            **QUICK_OPTIONS,
            **SMALL_MODEL,
        )
    return Bundle(run_directory)


def test_configs_and_metadata_describe_same_model():
    train, inference, metadata = map(EBHI.read_config, ("train", "inference", "metadata"))
    assert [train.get(key) for key in MODEL_KEYS] == [inference.get(key) for key in MODEL_KEYS]
    assert metadata["network_data_format"]["outputs"]["pred"]["classes"] == train["classes"]["names"]
    assert metadata["preprocessing"].items() <= train["tiling"].items()


@pytest.mark.slow
def test_training_learns_both_tasks_and_evaluation_reports_them(run, data, tmp_path):
    assert torch.load(run.weights_path)["classifier.temperature"] != 1
    run_bundle(run, ["train", "evaluate"], dataset_dir=data, output_dir=tmp_path)
    patients = read_json(tmp_path / "patients.json")
    assert len(patients) == 3
    assert all(scores["Dice"] > 0.9 and scores["Accuracy"] == 1 for scores in patients.values())
    assert read_json(tmp_path / "classification.json")["macro"]["f1"] == 1
    assert (tmp_path / "report.html").read_text().count('<figure class="side-by-side">') == 6


@pytest.mark.slow
def test_slide_without_pixel_size_does_not_stop_other_inputs(run, tmp_path):
    rgb = draw_tissue((150, 100), [("Adenocarcinoma", 90, 40, 18)])
    output = tmp_path / "out"
    Image.fromarray(rgb).save(tmp_path / "a.png")
    write_slide(tmp_path / "b.tif", rgb, mpp=None)
    write_slide(tmp_path / "c.tif", rgb.repeat(3, 0).repeat(3, 1))
    assert main(["segment", str(tmp_path), "--bundle", str(run.root), "--output", str(output)]) == 1
    result = read_json(output / "a.json")
    assert result["class"] == "Adenocarcinoma"
    assert sum(result["probabilities"].values()) == pytest.approx(1)
    assert np.mean(np.array(Image.open(output / "a_seg.png")) == (rgb[..., 1] < 100)) > 0.98
    assert "--mpp" in read_json(output / "manifest.json")["scans"]["b"]["error"]
    assert len(read_json(output / "c.geojson")["features"]) == 1
    assert "unvalidated" in (output / "report.html").read_text()


@pytest.mark.slow
def test_bundle_for_other_classes_starts_from_template_weights(run, tmp_path):
    data = write_dataset(tmp_path / "data", names=["$<b>benign", "adenocarcinoma"], side=80)
    assert main(["new", str(tmp_path / "own"), "--data", str(data), "--like", str(run.root)]) == 0
    own = Bundle(tmp_path / "own")
    tuned = Bundle(tmp_path / "tuned")
    assert own.read_config("inference")["tiling"]["tile_size"] == 80
    # Two steps are too few for a warm-up, so the full learning rate would degrade the starting weights.
    run_bundle(own, ["train"], output_dir=tuned.root, epochs=1, **QUICK_OPTIONS | {"learning_rate": 0.0003})
    assert tuned.read_config("metadata")["eval_metrics"]["dice_foreground"] > 0.95
    run_bundle(tuned, ["inference"], dataset_dir=data / "adenocarcinoma/image", output_dir=tmp_path / "out")
    assert list(read_json(tmp_path / "out/GT0-1-400-001.json")["probabilities"]) == ["adenocarcinoma", "$<b>benign"]
    assert "<b>benign" not in (tmp_path / "out/report.html").read_text()


@pytest.mark.slow
def test_new_lists_masks_that_would_read_as_empty(run, data, tmp_path, capsys):
    copy = shutil.copytree(data, tmp_path / "data")
    Image.fromarray(2 * np.eye(64, dtype=np.uint8)).save(copy / "Normal/label/GT3-1-400-001.png")
    assert main(["new", str(tmp_path / "own"), "--data", str(copy), "--like", str(run.root)]) == 1
    assert "GT3-1-400-001.png" in capsys.readouterr().out


@pytest.mark.slow
def test_paper_recipe_trains_and_run_keeps_random_split(data, tmp_path):
    run_bundle(
        EBHI,
        ["train", "paper"],
        dataset_dir=data,
        output_dir=tmp_path / "run",
        epochs=1,
        **QUICK_OPTIONS,
        **SMALL_MODEL,
    )
    run_bundle(
        Bundle(tmp_path / "run"), ["train", "evaluate"], dataset_dir=data, output_dir=tmp_path / "scores", cases="test"
    )
    assert len(read_json(tmp_path / "scores/patients.json")) == 4
