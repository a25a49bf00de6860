import codecs

import pytest

from hbformer_components.bundle import list_shipped_bundles
from hbformer_components.bundle.running import initialize_bundle
from hbformer_components.errors import ConfigError
from tests.phantoms import create_threshold_bundle, edit_config


@pytest.fixture
def bundle(tmp_path):
    return create_threshold_bundle(tmp_path / "bundle")


def resolve_entry(bundle, configs, entry_id="resolved_config", **overrides):
    with initialize_bundle(bundle, configs, overrides) as parser:
        return parser.get_parsed_content(entry_id)


@pytest.mark.parametrize("configs", [["inference"], ["train"], ["train", "paper"], ["train", "paper", "evaluate"]])
@pytest.mark.parametrize("shipped", list_shipped_bundles(), ids=lambda bundle: bundle.name)
def test_shipped_configs_are_valid(shipped, configs):
    assert resolve_entry(shipped, configs)["labels"] == shipped.read_config("inference")["labels"]


@pytest.mark.parametrize("entry_id", ["epoch", "train#preprocesing", "validate#postprocessing", "flips"])
def test_override_without_effect_is_rejected(bundle, entry_id):
    with pytest.raises(ConfigError, match=f"'{entry_id}'"):
        resolve_entry(bundle, ["train"], **{entry_id: 1})


def test_file_entry_without_effect_is_rejected(bundle):
    train = bundle.read_config("train")["train"]
    edit_config(bundle, "train", train=train | {"transforms": {"_target_": "RandFlipd", "keys": "image"}})
    with pytest.raises(ConfigError, match="'train#transforms'"):
        resolve_entry(bundle, ["train"])


def test_option_of_a_replaced_component_may_remain_but_not_be_set(bundle):
    edit_config(bundle, "train", gamma=3, loss={"_target_": "DiceFocalLoss", "gamma": "@gamma"})
    assert resolve_entry(bundle, ["train"], "loss").focal.gamma == 3
    with pytest.raises(ConfigError, match="'pixel_loss'"):
        resolve_entry(bundle, ["train"], pixel_loss="focal")


@pytest.mark.parametrize(
    ("overrides", "name"),
    [
        ({"slicing#crop_sise": 1}, "crop_sise"),
        ({"slicng#crop_size": 1}, "slicng"),
        ({"slicing#_target_": "Slicer"}, "Slicer"),
    ],
)
def test_unknown_argument_or_class_is_a_config_error(bundle, overrides, name):
    with pytest.raises(ConfigError, match=name):
        resolve_entry(bundle, ["inference"], "slicing", **overrides)


@pytest.mark.parametrize("configs", [["inference"], ["train"]])
def test_train_and_inference_must_agree_on_the_model(bundle, configs):
    edit_config(bundle, "inference", slicing=bundle.read_config("inference")["slicing"] | {"window_hu": [0, 1]})
    with pytest.raises(ConfigError, match="slicing"):
        resolve_entry(bundle, configs)


def test_training_inherits_the_transforms_of_inference(bundle):
    edit_config(
        bundle, "inference", axis=1, preprocessing={"_target_": "Flipd", "keys": "image", "spatial_axis": "@axis"}
    )
    assert resolve_entry(bundle, ["train"], "preprocessing").flipper.spatial_axis == 1


def test_text_overrides_stay_text(bundle, tmp_path):
    assert resolve_entry(bundle, ["train"], "patient_pattern", patient_pattern="$1/0").strip() == "$1/0"
    assert str(resolve_entry(bundle, ["train"], "dataset_dir", dataset_dir=tmp_path / "a#1")) == str(tmp_path / "a#1")


def test_config_with_byte_order_mark_is_read_and_truncated_one_is_named(bundle):
    path = bundle.get_config_path("inference")
    content = path.read_bytes()
    path.write_bytes(codecs.BOM_UTF8 + content)
    assert resolve_entry(bundle, ["inference"], "labels").names == ("liver", "tumour")
    path.write_bytes(content[:99])
    with pytest.raises(ConfigError, match="inference.json"):
        resolve_entry(bundle, ["inference"])


@pytest.mark.parametrize("overrides", [{"device": "cuda:99"}, {"device": "gpu"}, {"seed": None}, {"epochs": "many"}])
def test_invalid_value_is_a_config_error(bundle, overrides):
    with pytest.raises(ConfigError, match=next(iter(overrides))):
        resolve_entry(bundle, ["train"], **overrides)
