"""Choosing, protecting and resuming a run's directory."""

import errno
import json
import logging
import os
from contextlib import ExitStack
from pathlib import Path

import pytest
import torch

from hbformer_components.bundle.provenance import get_provenance_path, read_provenance
from hbformer_components.bundle.running import initialize_bundle
from hbformer_components.cli import main
from hbformer_components.errors import OutputError, StoredFileError, TrainingError
from tests.phantoms import write_dataset
from tests.training import interrupt_training, overwrite_block, read_checkpoint, read_files, read_history, train


def claim_directory(stack, bundle, data, **options):
    parser = stack.enter_context(initialize_bundle(bundle, ["train"], {"dataset_dir": data, **options}))
    run = parser.get_parsed_content("training_run")
    stack.callback(run.release_directory)
    return run.directory.path


def test_concurrent_runs_get_distinct_directories(bundle, data):
    with ExitStack() as stack:
        paths = [claim_directory(stack, bundle, data, fold=fold) for fold in (0, 1, 1)]
        assert [path.name for path in paths] == ["bundle_1", "bundle_2", "bundle_3"]
        with pytest.raises(OutputError):
            train(bundle, data, "runs/bundle_1")


def test_default_directory_resumes_only_equal_unfinished_run(bundle, data, tmp_path):
    interrupt_training(bundle, data, None, epochs=2)
    for seed in (1, 3407, 3407):
        train(bundle, data, None, epochs=2, seed=seed)
    seeds = [json.loads(path.read_text())["settings"]["seed"] for path in sorted(tmp_path.glob("runs/*/run.json"))]
    assert seeds == [3407, 1, 3407]
    assert len(list(tmp_path.glob("runs/*/result.json"))) == 3


@pytest.mark.parametrize("name", ["LICENSE", "docs/README.md", "configs/metadata.json"])
def test_non_empty_directory_is_refused(bundle, data, tmp_path, name):
    path = tmp_path / "run" / name
    path.parent.mkdir(parents=True)
    path.write_text("mine")
    with pytest.raises(OutputError):
        train(bundle, data)
    assert read_files(tmp_path / "run") == {name: b"mine"}


def test_finished_run_without_checkpoint_is_refused(bundle, data):
    run = train(bundle, data)
    (run.root / "checkpoint.pt").unlink()
    expected = read_files(run.root)
    with pytest.raises(OutputError):
        train(bundle, data, seed=1)
    assert read_files(run.root) == expected


def test_run_that_stopped_in_first_epoch_restarts_with_other_settings(bundle, data):
    run = interrupt_training(bundle, data, at_epoch=1)
    (run.root / "train.log").touch()
    assert len(read_history(train(bundle, data, epochs=2))) == 2


def test_refused_resume_names_both_values(bundle, tmp_path):
    data = write_dataset(tmp_path / "data", 3)
    train(bundle, data)
    with pytest.raises(TrainingError, match=r"epochs is 2 \(checkpoint: 1\); augmentation#zoom is 0.1 \(.*0.35\)"):
        train(bundle, data, epochs=2, **{"augmentation#zoom": 0.1})
    with pytest.raises(TrainingError, match="resume"):
        train(bundle, data, resume=False)
    os.utime(data / "segmentation-0.nii", (1, 1))
    with pytest.raises(TrainingError, match="data"):
        train(bundle, data)


def test_finished_run_keeps_edits_and_rebuilds_damaged_files(bundle, data):
    run = train(bundle, data)
    run.card_path.write_text("My card")
    expected = read_files(run.root)
    for path in (
        run.root / "run.json",
        run.root / "result.json",
        run.get_config_path("inference"),
        run.weights_path,
        get_provenance_path(run.weights_path),
    ):
        os.truncate(path, path.stat().st_size // 2)
        train(bundle, data)
        assert read_files(run.root) == expected, path.name


@pytest.mark.parametrize("damage", [overwrite_block, lambda path: os.truncate(path, 1000)])
def test_damaged_checkpoint_is_an_error(bundle, data, damage):
    run = interrupt_training(bundle, data, epochs=2)
    damage(run.root / "checkpoint.pt")
    with pytest.raises(StoredFileError, match="checkpoint.pt"):
        train(bundle, data, epochs=2)


def test_newer_formats_are_refused(bundle, data):
    run = train(bundle, data)
    for name in ("run.json", "result.json", "models/provenance.json"):
        content = (run.root / name).read_text()
        (run.root / name).write_text(json.dumps(json.loads(content) | {"format": 99}))
        with pytest.raises(StoredFileError, match=name):
            train(bundle, data)
        (run.root / name).write_text(content)
    torch.save(read_checkpoint(run) | {"format": 99}, run.root / "checkpoint.pt")
    with pytest.raises(StoredFileError, match="checkpoint.pt"):
        train(bundle, data)


def test_damaged_provenance_is_an_error(bundle, data):
    train(bundle, data)
    os.truncate(get_provenance_path(bundle.weights_path), 10)
    with pytest.raises(StoredFileError, match="provenance.json"):
        read_provenance(bundle.weights_path)


@pytest.mark.parametrize(
    ("error", "expected_status"), [(OSError(errno.ENOSPC, "No space left on device"), 1), (KeyboardInterrupt(), 130)]
)
def test_failed_save_gives_one_line_and_no_partial_file(bundle, data, monkeypatch, capsys, error, expected_status):
    run = interrupt_training(bundle, data, epochs=2)

    def write_partially(path, content):
        path.touch()
        raise error

    monkeypatch.setattr(Path, "write_bytes", write_partially)
    capsys.readouterr()
    paths = ["--bundle", str(bundle.root), "--data", str(data), "--output", str(run.root)]
    assert main(["train", *paths, "--set", "epochs=2"]) == expected_status
    assert capsys.readouterr().err.splitlines()[-1].startswith("Error: ")
    assert not any(run.root.rglob(".partial-*"))
    assert read_checkpoint(run)["epoch"] == 1


def test_first_step_is_logged_without_a_terminal(bundle, data, caplog):
    caplog.set_level(logging.INFO, "hbformer_components")
    train(bundle, data)
    assert "step 1/4" in caplog.text
