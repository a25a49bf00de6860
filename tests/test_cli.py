import json
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from hbformer_components import cli
from hbformer_components.bundle import Bundle, list_shipped_bundles
from hbformer_components.errors import describe_error
from tests.phantoms import create_phantom, create_threshold_bundle, edit_config, load_nifti, save_nifti, write_dataset

COMMANDS = ["segment", "train", "evaluate", "bundles", "score", "new", "study", "label", "export"]


def run_cli(*arguments):
    return cli.main(list(map(str, arguments)))


@pytest.mark.parametrize("command", COMMANDS)
def test_help_has_an_example_that_parses(command, capsys):
    with pytest.raises(SystemExit):
        run_cli(command, "--help")
    example = capsys.readouterr().out.partition("example:")[2].split()
    assert cli.create_parser().parse_args(example[1:]).command == command


@pytest.mark.parametrize("option", ["--prob", "--model_mpp=1"])
def test_each_option_has_one_spelling(option):
    with pytest.raises(SystemExit):
        cli.create_parser().parse_args(["segment", "ct.nii", "--bundle", "lits", "-o", "out", option])


def test_bundles_lists_modality_structures_scores_and_terms(capsys):
    assert run_cli("bundles") == 0
    blocks = {block.split()[0]: " ".join(block.split()) for block in capsys.readouterr().out.strip().split("\n\n")}
    assert list(blocks) == [bundle.name for bundle in list_shipped_bundles()]
    for text in ("modality: CT", "liver, tumour", "test_dice_liver", "non-commercial"):
        assert text in blocks["hbformer_lits_ct_segmentation"]
    assert "no weights" in blocks["hbformer_bladder_mri_segmentation"]


def test_train_applies_overlay_and_settings(tmp_path):
    bundle = create_threshold_bundle(tmp_path / "bundle")
    (tmp_path / "overlay.json").write_text(json.dumps({"seed": 5, "epochs": 3}))
    arguments = ["--bundle", bundle.root, "--data", write_dataset(tmp_path / "data"), "-o", tmp_path / "run"]
    assert run_cli("train", *arguments, "--overlay", tmp_path / "overlay.json", "--set", "epochs=1") == 0
    settings = json.loads((tmp_path / "run/run.json").read_text())["settings"]
    assert (settings["seed"], settings["epochs"]) == (5, 1)


def test_evaluate_saves_masks_and_averages_an_ensemble(tmp_path):
    bundle = create_threshold_bundle(tmp_path / "bundle")
    swapped = [create_threshold_bundle(tmp_path / name, intensities=(0.2, 0.5, 0.85)).root for name in "ab"]
    arguments = ["evaluate", "--bundle", bundle.root, "--data", write_dataset(tmp_path / "data", 2), "--no-report"]
    assert run_cli(*arguments, "-o", tmp_path / "plain") == 0
    assert not (tmp_path / "plain/masks").exists()
    assert run_cli(*arguments, "-o", tmp_path / "single", "--save-masks") == 0
    assert run_cli(*arguments, "-o", tmp_path / "ensemble", "--save-masks", "--ensemble", *swapped) == 0
    _, reference = create_phantom(1)
    assert np.array_equal(load_nifti(tmp_path / "single/masks/1_seg.nii.gz"), reference)
    assert np.array_equal(load_nifti(tmp_path / "ensemble/masks/1_seg.nii.gz"), np.array([0, 2, 1])[reference])


def test_describe_error_finds_the_cause_behind_wrappers():
    wrapper = RuntimeError("Failed to evaluate ConfigExpression")
    assert describe_error(wrapper) is None
    wrapper.__cause__ = OSError(28, "No space left on device", "out/mask.nii")
    assert describe_error(wrapper) == "out/mask.nii: No space left on device"


@pytest.mark.parametrize("signal_name", ["SIGINT", "SIGTERM"])
def test_signal_gives_one_line_and_runs_cleanup(signal_name):
    code = f"""
import signal, sys
from hbformer_components import cli
from hbformer_components.commands import bundles

def print_bundles():
    try:
        signal.raise_signal({getattr(signal, signal_name).value})
    finally:
        print("cleanup")

signal.signal(signal.SIGINT, signal.default_int_handler)
bundles.print_bundles = print_bundles
sys.argv = ["hbformer", "bundles"]
cli.run()
"""
    process = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert (process.returncode, process.stdout) == (130, "cleanup\n")
    assert len(process.stderr.splitlines()) == 1
    assert signal_name in process.stderr


@pytest.mark.parametrize(
    "setting", ["patient_table=patients.csv", "split_table=splits.csv", "patient_pattern=^\\d$", "test_patients=[4]"]
)
def test_run_is_evaluated_on_a_dataset_that_its_options_do_not_match(setting, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("patients.csv").write_text("case,patient\n" + "".join(f"{index},p{index}\n" for index in range(5)))
    Path("splits.csv").write_text("case,split\n" + "".join(f"{index},train\n" for index in range(5)))
    for role, array in zip(("images", "labels"), create_phantom(9), strict=True):
        save_nifti(tmp_path / "external" / role / "x9.nii", array)
    bundle = create_threshold_bundle(tmp_path / "bundle")
    options = ["--set", "epochs=1", setting]
    assert run_cli("train", "--bundle", bundle.root, "--data", "external", "-o", "rejected", *options) == 1
    assert (
        run_cli("train", "--bundle", bundle.root, "--data", write_dataset(tmp_path / "data"), "-o", "run", *options)
        == 0
    )
    assert run_cli("evaluate", "--bundle", "run", "--data", "external", "-o", "scores", "--no-report") == 0
    assert list(json.loads(Path("scores/patients.json").read_text())) == ["x9"]
    assert run_cli("train", "--bundle", "run", "--data", "external", "-o", "finetuned", "--set", "finetune=true") == 0


def test_bundles_of_one_name_cannot_overwrite_each_other(tmp_path):
    first, second = (create_threshold_bundle(tmp_path / fold / "run").root for fold in "01")
    arguments = ["segment", save_nifti(tmp_path / "ct.nii", create_phantom()[0]), "-o", tmp_path / "out"]
    assert run_cli(*arguments, "--bundle", first, "--bundle", second, "--overwrite") == 1
    assert not (tmp_path / "out").exists()


def test_mistyped_test_patients_in_a_run_bundle_are_an_error(tmp_path):
    arguments = ["train", "--data", write_dataset(tmp_path / "data"), "--set", "epochs=1"]
    assert (
        run_cli(*arguments, "--bundle", create_threshold_bundle(tmp_path / "bundle").root, "-o", tmp_path / "run") == 0
    )
    edit_config(Bundle(tmp_path / "run"), "train", test_patients=["typo"])
    assert run_cli(*arguments, "--bundle", tmp_path / "run", "-o", tmp_path / "second") == 1
