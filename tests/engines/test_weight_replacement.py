"""When a run replaces the weights of the bundle that it trains."""

import errno
import json
import shutil

import numpy as np
import pytest
import torch

from hbformer_components.bundle import Bundle
from hbformer_components.bundle.directory import compute_file_digest
from hbformer_components.bundle.provenance import get_provenance_path, read_provenance
from hbformer_components.bundle.running import run_bundle
from hbformer_components.bundle.terms import DATA_LICENSE_PATH, RELEASED_WEIGHTS
from hbformer_components.errors import ConfigError
from tests.phantoms import create_phantom, create_threshold_bundle, edit_config, load_nifti, save_nifti, write_dataset
from tests.training import CONVERGING_OPTIONS, read_history, train

LITS = Bundle.find("lits")
UNTRAINED = {"learning_rate": 0.0}


def has_weights_of(bundle, run):
    return bundle.weights_path.read_bytes() == run.weights_path.read_bytes()


def mark_as_released(bundle, monkeypatch):
    terms = RELEASED_WEIGHTS[compute_file_digest(LITS.weights_path)]
    monkeypatch.setitem(RELEASED_WEIGHTS, compute_file_digest(bundle.weights_path), terms)


def write_liver_only_dataset(directory):
    for path in write_dataset(directory, 3).glob("segmentation-*"):
        save_nifti(path.with_name("edited.nii"), np.minimum(load_nifti(path), 1)).replace(path)
    return directory


def create_label_overlay(bundle, data):
    """Return the overrides with which MONAI Label trains on one scan."""
    loader = {
        "_target_": "CheckpointLoader",
        "load_path": str(bundle.weights_path),
        "load_dict": {"model": "$@network"},
        "strict": False,
    }
    return {
        "train#handlers": [loader, *bundle.read_config("train")["train"]["handlers"]],
        "train#dataset#data": [{"image": str(data / "volume-0.nii"), "label": str(data / "segmentation-0.nii")}],
        "validate#dataset#data": [],
    }


def test_only_strictly_better_weights_replace_and_previous_are_archived(bundle, data):
    poor = train(bundle, data, "poor", **UNTRAINED)
    assert has_weights_of(bundle, poor)
    card = "# Modèle\r\n".encode("cp1252")
    bundle.card_path.write_bytes(card)
    good = train(bundle, data, "good", **CONVERGING_OPTIONS)
    assert has_weights_of(bundle, good)
    note, _, remainder = bundle.card_path.read_bytes().partition(b"\n\n")
    assert b"earlier weights" in note
    assert remainder == card

    train(bundle, data, "worse")
    tied = train(bundle, data, "tied", finetune=True, **UNTRAINED)
    assert not json.loads((tied.root / "result.json").read_text())["replaced_weights"]
    assert read_history(tied)[0]["val_score"] > 0.5
    assert read_provenance(bundle.weights_path) == read_provenance(good.weights_path)
    archived = [path.read_bytes() for path in bundle.root.glob("models/previous/*/model.pt")]
    assert archived == [poor.weights_path.read_bytes()]


def test_released_weights_are_replaced_only_on_request(bundle, data, monkeypatch):
    poor = train(bundle, data, "poor", **UNTRAINED)
    mark_as_released(bundle, monkeypatch)
    good = train(bundle, data, "good", **CONVERGING_OPTIONS)
    assert has_weights_of(bundle, poor)
    train(bundle, data, "good", **CONVERGING_OPTIONS, replace_weights="always")
    assert has_weights_of(bundle, good)
    assert json.loads((good.root / "result.json").read_text())["replaced_weights"]
    with pytest.raises(ConfigError, match="replace_weights"):
        train(bundle, data, "other", replace_weights="sometimes")


@pytest.mark.slow
def test_copy_of_shipped_bundle_keeps_weights_and_passes_on_terms_only_with_them(data, tmp_path):
    bundle = Bundle(shutil.copytree(LITS.root, tmp_path / "bundle"))
    options = {"epochs": 1, "batch_size": 1, "pretrained": None, "report": False, "fold": None}
    scratch = train(bundle, data, "scratch", max_minutes=1e-9, **options)
    finetuned = train(bundle, data, "finetuned", max_minutes=1e-9, finetune=True, **options)
    assert has_weights_of(bundle, LITS)
    for run, expected in ((scratch, False), (finetuned, True)):
        assert ("CC BY-NC-ND" in (run.root / DATA_LICENSE_PATH).read_text()) == expected
        assert ("LiTS" in run.read_config("metadata")["data_source"]) == expected
        assert ("LiTS" in str(read_provenance(run.weights_path)["terms"])) == expected


def test_stated_terms_follow_the_dataset_and_the_weights(bundle, data, tmp_path):
    edit_config(bundle, "train", dataset_dir=str(data))
    (bundle.root / DATA_LICENSE_PATH).write_text("For our hospital only.")
    other_data = write_dataset(tmp_path / "other", 2)
    runs = [train(bundle, data), train(bundle, other_data, "tuned", finetune=True), train(bundle, other_data, "new")]
    assert ["our hospital" in (run.root / DATA_LICENSE_PATH).read_text() for run in runs] == [True, True, False]


def test_weights_are_not_compared_on_their_training_patients(bundle, data):
    poor = train(bundle, data, "poor", fold=1, **UNTRAINED)
    good = train(bundle, data, "good", fold=0, **CONVERGING_OPTIONS)
    assert read_history(good)[-1]["val_score"] > read_history(poor)[-1]["val_score"]
    assert has_weights_of(bundle, poor)


def test_run_without_validation_cases_keeps_previous_weights(bundle, data):
    poor = train(bundle, data, "poor", **UNTRAINED)
    train(bundle, data, "unvalidated", fold=None)
    assert has_weights_of(bundle, poor)


def test_comparison_needs_every_structure(bundle, tmp_path):
    data = write_dataset(tmp_path / "data", 3)
    poor = train(bundle, data, "poor", **UNTRAINED)
    (patient,) = json.loads((poor.root / "run.json").read_text())["split"]["validation"]
    save_nifti(data / f"segmentation-{patient}.nii", np.minimum(create_phantom(int(patient))[1], 1))
    train(bundle, data, "good", **CONVERGING_OPTIONS)
    assert has_weights_of(bundle, poor)


def test_unannotated_structure_keeps_previous_weights(bundle, data, tmp_path, caplog):
    poor = train(bundle, data, "poor", **UNTRAINED)
    liver_only = write_liver_only_dataset(tmp_path / "liver_only")
    train(bundle, liver_only, "partial", **CONVERGING_OPTIONS)
    assert any(record.levelname == "WARNING" and "tumour" in record.message for record in caplog.records)
    train(bundle, None, "label", create_label_overlay(bundle, liver_only))
    assert has_weights_of(bundle, poor)


def test_monai_label_run_replaces_released_weights_without_validation(bundle, data, monkeypatch):
    first = train(bundle, data, "first")
    mark_as_released(bundle, monkeypatch)
    run = train(bundle, None, "label", create_label_overlay(bundle, data))
    assert has_weights_of(bundle, run)
    assert read_provenance(bundle.weights_path)["started_from"] == compute_file_digest(first.weights_path)
    assert (bundle.root / "models/previous/1/model.pt").read_bytes() == first.weights_path.read_bytes()
    assert "LiTS" in (bundle.root / DATA_LICENSE_PATH).read_text()


def test_monai_label_run_keeps_weights_that_validate_better(data, tmp_path):
    bundle = create_threshold_bundle(tmp_path / "served")
    previous_weights = bundle.weights_path.read_bytes()
    overlay = create_label_overlay(bundle, data)
    overlay["validate#dataset#data"] = [
        {"image": str(data / "volume-1.nii"), "label": str(data / "segmentation-1.nii")}
    ]
    run = train(bundle, None, "label", overlay, learning_rate=20.0, epochs=1)
    assert read_provenance(run.weights_path)["validation"]["score"] < 0.9
    assert bundle.weights_path.read_bytes() == previous_weights


def test_stock_checkpoint_loader_gives_starting_weights(bundle, data, tmp_path):
    first = train(bundle, data, "first", seed=1, replace_weights=False)
    torch.save({"model": torch.load(first.weights_path)}, tmp_path / "start.pt")
    loader = {"_target_": "CheckpointLoader", "load_path": "start.pt", "load_dict": {"model": "@network"}}
    run = train(bundle, data, overlay={"+train#handlers": [loader]}, **UNTRAINED)
    assert has_weights_of(run, first)
    assert read_provenance(run.weights_path)["started_from"] == compute_file_digest(tmp_path / "start.pt")


def test_read_only_bundle_does_not_fail_the_run(bundle, data, monkeypatch):
    make_directory = type(bundle.root).mkdir

    # File modes do not restrict the root user, which CI runs as.
    def deny_bundle(path, *arguments, **options):
        if path.is_relative_to(bundle.root):
            raise PermissionError(errno.EACCES, "Permission denied", str(path))
        make_directory(path, *arguments, **options)

    monkeypatch.setattr(type(bundle.root), "mkdir", deny_bundle)
    run = train(bundle, data)
    assert not json.loads((run.root / "result.json").read_text())["replaced_weights"]
    assert get_provenance_path(run.weights_path).exists()


def test_run_bundle_keeps_tables_and_flips(bundle, data, tmp_path, monkeypatch):
    (tmp_path / "patients.csv").write_text("case,patient\n0,anna\n1,ben\n2,cleo\n")
    (tmp_path / "splits.csv").write_text("case,split\nanna,train\nben,validation\ncleo,test\n")
    options = {"patient_table": "patients.csv", "split_table": "splits.csv", "augmentation#flip_up_down": True}
    run = train(bundle, data, units="hu", **options)
    assert read_provenance(run.weights_path)["flips"] == ["up_down"]
    assert run.read_config("train")["augmentation"]["flip_up_down"]
    assert run.read_config("inference")["units"] == "hu"
    monkeypatch.chdir(run.root)
    run_bundle(run, ["train", "evaluate"], dataset_dir=data, output_dir=tmp_path / "scores", cases="test")
    assert list(json.loads((tmp_path / "scores/patients.json").read_text())) == ["cleo"]
