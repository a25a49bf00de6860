"""Training from end to end."""

import json
import os
import shutil
import subprocess
import sys
import time
from functools import partial

import pytest
import torch

from hbformer_components import HBFormer, segment
from hbformer_components.bundle import Bundle
from hbformer_components.bundle.running import run_bundle
from hbformer_components.errors import ConfigError, OutputError, TrainingError, UserError, WeightsError
from tests.phantoms import create_tiny_bundle, write_dataset
from tests.training import have_equal_weights, read_checkpoint, read_history, train


@pytest.fixture
def hbformer_bundle(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return create_tiny_bundle(tmp_path / "bundle")


@pytest.mark.slow
def test_step_compiles_without_graph_breaks_and_gives_same_loss(hbformer_bundle, data, monkeypatch):
    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend="eager", fullgraph=True))
    eager, compiled = (train(hbformer_bundle, data, f"run_{flag}", epochs=1, compile=flag) for flag in (False, True))
    assert read_history(compiled)[0]["loss"] == pytest.approx(read_history(eager)[0]["loss"], rel=1e-3)


def test_run_directory_is_complete_bundle_with_overrides(bundle, data, tmp_path):
    run = train(bundle, data, epochs=2, report=True, **{"slicing#context": 0, "network_def#in_channels": 1})
    assert not bundle.weights_path.exists()
    assert run.read_config("metadata")["network_data_format"]["inputs"]["image"]["num_channels"] == 1
    assert all(tensor.dtype == torch.float16 for tensor in torch.load(run.weights_path).values())
    assert [row["epoch"] for row in read_history(run)] == [1, 2]
    assert any((run.root / "tensorboard").iterdir())
    assert (run.root / "report.html").exists()
    split = json.loads((run.root / "run.json").read_text())["split"]
    assert sorted([*split["train"], *split["validation"]]) == ["0", "1", "2"]
    assert str(data) not in (run.root / "models" / "provenance.json").read_text()

    segment(data / "volume-0.nii", run.root, tmp_path / "out", report=False)
    assert (tmp_path / "out" / "volume-0_seg.nii.gz").exists()


@pytest.mark.slow
def test_hbformer_learns_phantoms(hbformer_bundle, data):
    assert read_history(train(hbformer_bundle, data, epochs=25, val_interval=25))[-1]["val_score"] > 0.6


def test_evaluation_excludes_seen_patients(bundle, data, tmp_path):
    train(bundle, data)
    larger_dataset = write_dataset(tmp_path / "larger", cases=5)
    run_bundle(bundle, ["train", "evaluate"], dataset_dir=larger_dataset, output_dir="scores")
    summary = json.loads((tmp_path / "scores" / "summary.json").read_text())
    assert summary["left_out"] == ["0", "1", "2"]
    assert {row["case"] for row in summary["per_case"]} == {"3", "4"}


def test_time_limit_ends_run_with_validation(bundle, data):
    (row,) = read_history(train(bundle, data, epochs=50, val_interval=7, max_minutes=1e-9))
    assert "val_score" in row


def test_early_stopping_counts_validations(bundle, data):
    assert len(read_history(train(bundle, data, epochs=50, val_interval=2, patience=2, learning_rate=0.0))) == 6


def test_gradients_accumulate_over_batches(bundle, data):
    run = train(bundle, data, batch_size=2, accumulation_steps=3)
    # Eight batches form two groups of three and one of two.
    assert read_checkpoint(run)["optimizer"]["state"][0]["step"] == 3


def test_non_finite_loss_stops_run(bundle, data):
    with pytest.raises(TrainingError, match="learning_rate"):
        train(bundle, data, learning_rate=1e30)
    assert not bundle.weights_path.exists()


@pytest.mark.parametrize(
    ("options", "error_type", "parameter"),
    [
        ({"epoch": 1}, ConfigError, "'epochs'"),
        ({"epochs": "many"}, ConfigError, "epochs"),
        ({"augmentation#flip_up_down": "no"}, ConfigError, "augmentation#flip_up_down"),
        ({"augmentation": None}, ConfigError, "augmentation"),
        ({"epochs": 0}, ConfigError, "epochs"),
        ({"val_interval": 0}, ConfigError, "val_interval"),
        ({"fold": 5}, UserError, "fold"),
        ({"finetune": "true"}, WeightsError, "model.pt"),
        ({"slicing#context": 2}, ConfigError, "in_channels"),
        ({"name": "bundle"}, OutputError, "output_dir"),
    ],
)
def test_invalid_option_is_an_error(bundle, data, options, error_type, parameter):
    with pytest.raises(error_type, match=parameter):
        train(bundle, data, **options)


def test_nested_overrides_accept_json_constants_and_stored_text_stays(hbformer_bundle, data, tmp_path):
    options = {"max_minutes": 1e-9, "network_def#effn": "false", "slicing#spacing_mm": "null"}
    run = train(hbformer_bundle, data, **options)
    config = run.read_config("inference")
    assert config["slicing"]["spacing_mm"] is None
    assert config["network_def"]["effn"] is False
    assert read_checkpoint(run)["network"].keys() == HBFormer(3, 3, effn=False).state_dict().keys()

    # An earlier release stored the text "false", which is truthy, and so trained the default network.
    torch.save(HBFormer(3, 3).state_dict(), run.weights_path)
    for name in ("train", "inference"):
        config = run.read_config(name)
        config["network_def"]["effn"] = "false"
        run.get_config_path(name).write_text(json.dumps(config))
    run_bundle(run, ["inference"], dataset_dir=data / "volume-0.nii", output_dir=tmp_path / "out", report=False)
    assert (tmp_path / "out" / "volume-0_seg.nii.gz").is_file()


@pytest.mark.slow
def test_paper_recipe_trains(hbformer_bundle, data):
    options = {"epochs": 1, "batch_size": 8, "slicing#slice_size": 64, "slicing#crop_size": 64}
    run = train(hbformer_bundle, data, configs=["train", "paper"], **options)
    assert run.read_config("inference")["network_def"]["size"] == "paper"
    assert read_checkpoint(run)["optimizer"]["param_groups"][0]["momentum"] == 0.98
    shutil.rmtree(run.root)


def create_monai_arguments(bundle, data, configs=("train",)):
    files = str([str(bundle.get_config_path(name)) for name in configs])
    return ["-m", "monai.bundle", "run", "training", "--config_file", files, "--dataset_dir", str(data)]


@pytest.mark.slow
def test_killed_run_resumes_to_same_weights(hbformer_bundle, data, tmp_path):
    options = ["--epochs", "6", "--batch_size", "2", "--accumulation_steps", "3"]
    command = [sys.executable, *create_monai_arguments(hbformer_bundle, data), *options]
    subprocess.run([*command, "--output_dir", "whole", "--replace_weights", "false"], check=True)
    assert not hbformer_bundle.weights_path.exists()

    run = Bundle(tmp_path / "runs" / "bundle_1")
    # The first kill is within an epoch, and the second during the write of a checkpoint.
    for pattern in ("models/model.pt", ".partial-*checkpoint.pt"):
        process = subprocess.Popen(command)
        while process.poll() is None and not any(run.root.glob(pattern)):
            time.sleep(0.002)
        process.kill()
        assert process.wait() != 0
    log = subprocess.run(command, check=True, capture_output=True, text=True).stderr
    assert "Resuming" in log
    whole = Bundle(tmp_path / "whole")
    assert have_equal_weights(run, whole)
    assert hbformer_bundle.weights_path.read_bytes() == whole.weights_path.read_bytes()
    assert not any(run.root.rglob(".partial-*"))


@pytest.mark.slow
def test_two_processes_agree_and_validate_each_case_once(hbformer_bundle, tmp_path):
    bundle = hbformer_bundle
    data = write_dataset(tmp_path / "data", cases=6)
    previous = train(bundle, data, "previous", folds=2, max_minutes=1e-9, learning_rate=0.0)
    outcome = "(@network.state_dict(), list(@validate#evaluator.data_loader))"
    dump = f"$torch.save({outcome}, 'rank%d.pt' % torch.distributed.get_rank())"
    bundle.get_config_path("dump").write_text(json.dumps({"run": ["$@train#trainer.run()", dump]}))
    launcher = [sys.executable, "-m", "torch.distributed.run", "--nproc_per_node", "2", "--master_addr", "127.0.0.1"]
    options = ["--folds", "2", "--device", "cpu", "--accumulation_steps", "2"]
    arguments = create_monai_arguments(bundle, data, ["train", "multi_gpu_train", "dump"])
    subprocess.run([*launcher, *arguments, *options], check=True, env=os.environ | {"GLOO_SOCKET_IFNAME": "lo"})

    (first, first_cases), (second, second_cases) = (torch.load(tmp_path / f"rank{rank}.pt") for rank in (0, 1))
    torch.testing.assert_close(first, second, rtol=0, atol=0)
    assert sorted(first_cases + second_cases) == [0, 1, 2]
    (run,) = map(Bundle, (tmp_path / "runs").iterdir())
    assert [row["epoch"] for row in read_history(run)] == [1, 2]
    assert len({path.name.split(".")[-2] for path in (run.root / "tensorboard").iterdir()}) == 1
    assert bundle.weights_path.read_bytes() in (run.weights_path.read_bytes(), previous.weights_path.read_bytes())

    run_bundle(run, ["train", "evaluate"], dataset_dir=data, output_dir="scores", cases="validation")
    single_process_score = json.loads((tmp_path / "scores" / "summary.json").read_text())["mean"]["dice"]["mean"]
    assert single_process_score == pytest.approx(run.read_config("metadata")["eval_metrics"]["score"], abs=0.01)
