import hashlib
import json
import os
import shutil

import numpy as np
import pytest
import torch

from hbformer_components.bundle import Bundle, list_shipped_bundles
from hbformer_components.bundle.provenance import read_provenance
from hbformer_components.bundle.weights import read_state_dict, save_weights
from hbformer_components.commands.study import command, run_study
from hbformer_components.commands.study.presets import read_preset
from hbformer_components.commands.study.state import assign_variant_directories
from hbformer_components.errors import ConfigError, StoredFileError, TrainingError
from hbformer_components.files import write_json
from hbformer_components.networks.baselines import BaselineNetwork
from tests.phantoms import create_tiny_bundle, load_nifti, save_nifti, write_dataset

TINY_NETWORK = {
    "_target_": "monai.networks.nets.SegResNet",
    "spatial_dims": 2,
    "blocks_down": [1],
    "blocks_up": [],
    "norm": "batch",
    "in_channels": 3,
    "out_channels": 3,
}


class Study:
    """A study on three phantoms. `steps` lists the workflows that the last call of `run` started."""

    def __init__(self, directory):
        self.bundle = create_tiny_bundle(directory / "bundle")
        for name in ("train", "inference"):
            write_json(self.bundle.get_config_path(name), self.bundle.read_config(name) | {"network_def": TINY_NETWORK})
        self.data = write_dataset(directory / "data", cases=3)
        self.output = directory / "study"
        self.preset_path = directory / "preset.json"
        write_json(self.preset_path, {"seeds": [1], "variants": {"Base": {}}})
        self.trained = Bundle(self.output / "base" / "fold0_seed1")
        self.scores_path = self.trained.root / "scores_test" / "patients.json"
        self.epoch_count = 1
        self.steps = []

    def run(self, *settings, cases="test"):
        self.steps.clear()
        settings = ["folds=2", f"epochs={self.epoch_count}", "learning_rate=0.02", 'test_patients=["2"]', *settings]
        preset = str(self.preset_path)
        return run_study(str(self.bundle.root), self.data, self.output, preset, cases=cases, settings=settings)


@pytest.fixture
def study(tmp_path, monkeypatch):
    study = Study(tmp_path)
    run_bundle = command.run_bundle

    def record_step(bundle, config_names, **options):
        study.steps.append(config_names[-1])
        return run_bundle(bundle, config_names, **options)

    monkeypatch.setattr(command, "run_bundle", record_step)
    return study


def test_interrupted_study_resumes(study, monkeypatch):
    variants = {"+aug": {"augmentation#zoom": 0.2}, "-aug": {"augmentation#zoom": 0}}
    write_json(study.preset_path, {"folds": [0, 1], "seeds": [1], "variants": variants})
    score_run = command._score_run

    def interrupt_second_variant(trained, *arguments):
        if trained.root.parent.name == "_aug_2":
            raise KeyboardInterrupt
        return score_run(trained, *arguments)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(command, "_score_run", interrupt_second_variant)
        study.run(cases="validation")
    comparison = study.run(cases="validation")
    assert study.steps == ["evaluate", "train", "evaluate", "train", "evaluate"]
    assert [(row.variant, row.runs) for row in comparison.variants] == [("+aug", 2), ("-aug", 2)]
    assert all("aug" in (study.output / f"table.{suffix}").read_text() for suffix in ("md", "csv", "tex"))
    assert not study.bundle.weights_path.exists()
    with pytest.raises(TrainingError, match="epochs"):
        study.run("epochs=4", cases="validation")


@pytest.mark.parametrize(("cases", "patients"), [("test", [2]), ("validation", [0, 1])])
def test_scores_follow_corrected_reference(study, cases, patients):
    study.epoch_count = 20
    study.run(cases=cases)
    scores_path = study.trained.root / f"scores_{cases}" / "patients.json"
    scores_before = json.loads(scores_path.read_bytes())
    study.run(cases=cases)
    assert study.steps == []

    (patient,) = scores_before
    assert int(patient) in patients
    mask_path = study.data / f"segmentation-{patient}.nii"
    status = mask_path.stat()
    save_nifti(mask_path, np.flip(load_nifti(mask_path), 0).copy())
    os.utime(mask_path, ns=(status.st_atime_ns, status.st_mtime_ns))
    study.run(cases=cases)
    assert study.steps == ["evaluate"]
    assert json.loads(scores_path.read_bytes()) != scores_before


def test_scores_follow_changed_weights(study):
    study.epoch_count = 20
    assert study.run().variants[0].mean.mean > 0
    state = {name: torch.zeros_like(tensor) for name, tensor in read_state_dict(study.trained.weights_path).items()}
    provenance = read_provenance(study.trained.weights_path)
    save_weights(study.trained, state, {key: value for key, value in provenance.items() if key != "sha256"})
    assert study.run().variants[0].mean.mean == 0


def test_damaged_files_are_rebuilt(study):
    expected = study.run()
    for path, content in (
        (study.scores_path, ""),
        (study.scores_path.with_name("study.json"), "{"),
        (study.trained.root / "study.json", ""),
        (study.trained.root / "result.json", ""),
        (study.trained.weights_path, ""),
        (study.output / "variants.json", '{"directories": 1}'),
    ):
        path.write_text(content)
        assert study.run() == expected
        assert path.read_bytes() != content.encode()


def test_edited_scores_do_not_enter_table(study):
    expected = study.run()
    write_json(study.scores_path, {"2": {"liver": 0.99}})
    assert study.run() == expected


def test_edited_table_is_kept(study):
    study.run()
    (study.output / "table.md").write_text("edited")
    study.run()
    assert (study.output / "table.md").read_text() == "edited"


def test_newer_state_format_is_rejected(study):
    write_json(study.output / "variants.json", {"format": 99})
    with pytest.raises(StoredFileError, match="99"):
        study.run()


def test_variant_directories_are_distinct_and_stable(tmp_path):
    directories = assign_variant_directories(tmp_path, ["MFF decoder, FFN", "+aug", "-aug", "+Aug"])
    assert [path.name for path in directories.values()] == ["mff_decoder_ffn", "_aug", "_aug_2", "_aug_3"]
    assert assign_variant_directories(tmp_path, ["-aug"])["-aug"] == directories["-aug"]


def compute_format1_data_digest(directory, split):
    def get_stamps(name):
        paths = [directory / f"{prefix}-{name}.nii" for prefix in ("segmentation", "volume")]
        return [(str(path), path.stat().st_size, path.stat().st_mtime_ns) for path in paths]

    stamps = [[(patient, get_stamps(name)) for name, patient in cases.items()] for cases in split.values()]
    return hashlib.sha256(repr(stamps).encode()).hexdigest()


def test_format1_study_resumes_without_retraining(format1_root, tmp_path):
    trained = Bundle(tmp_path / "study" / "base_model" / "fold0_seed3407")
    shutil.copytree(format1_root / "volume_finished", trained.root)
    # The stored run differs from a study's run in val_interval, and in the paths of the extracted data.
    run_record = json.loads((trained.root / "run.json").read_bytes())
    run_record["settings"]["val_interval"] = 10**9
    run_record["settings"]["data"] = compute_format1_data_digest(format1_root / "volumes", run_record["split"])
    write_json(trained.root / "run.json", run_record)
    write_json(trained.root / "scores_validation" / "patients.json", {"outdated": {"liver": 1.0}})
    write_json(tmp_path / "preset.json", {"variants": {"Base model": {}}})
    weights = trained.weights_path.read_bytes()

    arguments = (str(format1_root / "tiny_bundle"), format1_root / "volumes", tmp_path / "study")
    comparison = run_study(*arguments, str(tmp_path / "preset.json"), settings=["epochs=30", "learning_rate=0.02"])
    assert 0 < comparison.variants[0].structures["liver"].mean < 1
    assert trained.weights_path.read_bytes() == weights


def test_presets_of_format1_bundles_are_migrated(format1_root):
    for bundle in list_shipped_bundles():
        stored = Bundle(format1_root / "shipped" / bundle.name)
        for name in json.loads((stored.root / "studies.json").read_bytes()):
            assert read_preset(stored, name) == read_preset(bundle, name)


@pytest.mark.parametrize(
    "content",
    [
        [],
        {},
        {"variants": ["a"]},
        {"variants": {"a": 1}},
        {"variants": {"": {}}},
        {"variants": {"a": {"output_dir": "x"}}},
        {"variants": {"a": {"finetune": True}}},
        {"variants": {"a": {}}, "seed": [1]},
        {"variants": {"a": {}}, "seeds": 1},
        {"variants": {"a": {}}, "seeds": [None]},
        {"variants": {"a": {}}, "folds": "01"},
        {"variants": {"a": {}}, "folds": [0.5]},
    ],
)
def test_invalid_preset_is_rejected(tmp_path, content):
    write_json(tmp_path / "preset.json", content)
    with pytest.raises(ConfigError):
        run_study("lits", tmp_path, tmp_path / "study", str(tmp_path / "preset.json"))
    assert not (tmp_path / "study").exists()


def test_unknown_preset_error_lists_presets(hbformer, tmp_path):
    status, message = hbformer("study", "--bundle", "lits", "--data", tmp_path, "--output", tmp_path, "--preset", "x")
    assert status == 1
    assert "paper, ablation, peers" in message


@pytest.mark.parametrize("architecture", ["unet", "dynunet", "swin_unetr"])
@torch.no_grad()
def test_baseline_networks_accept_any_size(architecture):
    assert BaselineNetwork(3, 2, architecture)(torch.rand(1, 3, 21, 30)).shape == (1, 2, 21, 30)
