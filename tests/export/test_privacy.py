import json
import shutil

import pytest

from hbformer_components.bundle import Bundle, list_shipped_bundles
from hbformer_components.bundle.provenance import get_provenance_path, read_provenance
from hbformer_components.errors import ConfigError
from hbformer_components.export.privacy import sanitize_config, sanitize_provenance
from hbformer_components.export.zoo import write_zoo_bundle
from hbformer_components.files import write_json

TRAINED_BUNDLES = [bundle for bundle in list_shipped_bundles() if bundle.weights_path.exists()]


@pytest.fixture
def bundle(tmp_path, monkeypatch):
    """A copy of the LiTS bundle in a checkout, where it counts as a shipped bundle."""
    monkeypatch.setattr("hbformer_components.export.zoo._write_code", lambda *_: None)
    original = Bundle.find("lits")
    copy = Bundle(shutil.copytree(original.root, tmp_path / "bundles" / original.name))
    monkeypatch.setattr("hbformer_components.bundle.directory._PACKAGE_ROOT", tmp_path / "hbformer_components")
    return copy


def update_config(bundle, name, entries):
    write_json(bundle.get_config_path(name), bundle.read_config(name) | entries)


def read_exported_text(bundle, directory):
    write_zoo_bundle(bundle, directory)
    return "".join(path.read_text("utf-8") for path in directory.rglob("*.*") if path.suffix != ".pt")


@pytest.mark.parametrize("shipped", TRAINED_BUNDLES, ids=lambda shipped: shipped.name)
def test_released_values_are_kept(shipped, tmp_path):
    for path in shipped.root.glob("configs/*.json"):
        assert sanitize_config(shipped, path.stem) == shipped.read_config(path.stem)
    exported = write_zoo_bundle(shipped, tmp_path / "exported")
    assert read_provenance(exported.weights_path) == read_provenance(shipped.weights_path)
    assert shipped.card_path.read_text("utf-8") in exported.card_path.read_text("utf-8")


@pytest.mark.parametrize(
    ("name", "entries"),
    [
        ("train", {"test_patients": ["smith"]}),
        ("train", {"test_patients": "$['smith']"}),
        ("train", {"output_dir": "runs/smith"}),
        ("train", {"split": {"test_patients": ["smith"], "patient_pattern": "smith|jones"}}),
        ("train", {"start_weights": "../smith/model.pt", "pretrained": "smith"}),
        ("evaluate", {"split#test_patients": ["smith"], "split::patient_table": "smith.csv"}),
        ("evaluate", {"output_dir": "$@bundle_root + '/smith'"}),
        ("inference", {"ensemble": ["smith"], "output_dir": "smith", "evaluator#output_dir": "smith"}),
    ],
)
def test_private_options_are_reset_at_any_depth(bundle, tmp_path, name, entries):
    update_config(bundle, name, entries)
    assert "smith" not in read_exported_text(bundle, tmp_path / "exported")


def test_nested_option_is_reset_to_reference(bundle):
    update_config(bundle, "evaluate", {"split#test_patients": ["smith"], "output_dir": "smith"})
    config = sanitize_config(bundle, "evaluate")
    assert config["split#test_patients"] == "@test_patients"
    assert config["output_dir"] == "evaluation"


def test_digests_of_edited_shipped_provenance_are_removed(bundle, tmp_path):
    provenance = read_provenance(bundle.weights_path)
    provenance["patients"]["train"].append("a" * 16)
    provenance["unknown_entry"] = "b" * 16
    write_json(get_provenance_path(bundle.weights_path), provenance)
    bundle.card_path.write_text(f"```yaml\nunknown_entry: {'b' * 16}\nepoch: 5\n```\n")
    text = read_exported_text(bundle, tmp_path / "exported")
    assert "a" * 16 not in text
    assert "b" * 16 not in text
    assert "epoch: 5" in text
    assert "patients" not in sanitize_provenance(provenance)


@pytest.mark.parametrize(
    ("name", "entries"),
    [
        ("evaluate", {"validate#dataset#data": [{"image": "smith"}]}),
        ("evaluate", {"validate#dataset#data": "$[c for c in @split.cases if c.patient != 'smith']"}),
        ("train", {"held_out": ["smith"], "test_patients": "@held_out"}),
        ("train", {"table": "$open('/ward/smith')"}),
        ("train", {"atlas": "ward/smith.nii.gz"}),
        ("inference", {"atlas": "C:\\ward\\smith"}),
        ("metadata", {"description": "Trained in ~/ward"}),
        ("metadata", {"description": "It fails on Jones_1."}),
    ],
)
def test_unremovable_entry_is_rejected(bundle, tmp_path, name, entries):
    (bundle.root / "run.json").write_text(json.dumps({"split": {"train": {"jones_art": "jones"}}}))
    update_config(bundle, name, entries)
    with pytest.raises(ConfigError, match=f"{name}.json"):
        write_zoo_bundle(bundle, tmp_path / "exported")


def test_path_in_provenance_terms_is_rejected(bundle, tmp_path):
    terms = [{"source": "/ward/scans", "terms": "Unknown."}]
    write_json(get_provenance_path(bundle.weights_path), read_provenance(bundle.weights_path) | {"terms": terms})
    with pytest.raises(ConfigError, match="provenance.json"):
        write_zoo_bundle(bundle, tmp_path / "exported")


@pytest.mark.parametrize("text", ["Trained on /ward/scans.", "It fails on `jones`."])
def test_path_or_patient_id_in_card_is_rejected(bundle, tmp_path, text):
    update_config(bundle, "train", {"test_patients": ["jones"]})
    bundle.card_path.write_text(text)
    with pytest.raises(ConfigError, match="README.md"):
        write_zoo_bundle(bundle, tmp_path / "exported")
