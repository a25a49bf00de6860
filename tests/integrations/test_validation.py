import pytest

from hbformer_components.errors import ConfigError
from hbformer_components.integrations.monai_label.validation import (
    check_literal,
    check_prediction_tag,
    check_task_options,
    check_training_options,
    check_url_parameter,
)

DEVICES = ["NVIDIA H100:0", "NVIDIA H100:1"]
OFFERED_OPTIONS = {
    "device": DEVICES,
    "pretrained": True,
    "max_epochs": 50,
    "val_split": 0.2,
    "multi_gpu": True,
    "gpus": "all",
    "tracking": ["None", "mlflow"],
    "tracking_uri": "",
    "tracking_experiment_name": "",
    "run_id": "",
    "model_filename": ["model.pt"],
    "displayed_rate": 0.1,
}


@pytest.mark.parametrize("syntax", ["$1/0", "@network", "%train.json", {"_target_": "Compose"}, {"$1/0": 1}])
def test_config_syntax_is_rejected_at_any_depth(syntax):
    for value in (syntax, [1, [syntax]], {"label_info": [{"name": syntax}]}):
        with pytest.raises(ConfigError):
            check_literal("body", value)


def test_literals_are_accepted():
    check_literal("body", {"client_id": "a@b", "names": ["fat 5%", " %fat", None, 1.5, True]})


@pytest.mark.parametrize("device", [*DEVICES, DEVICES, "cpu", "cuda:1"])
def test_offered_training_options_are_accepted(device):
    defaults = {key: value[0] if isinstance(value, list) else value for key, value in OFFERED_OPTIONS.items()}
    check_training_options(defaults | {"device": device, "client_id": "user", "val_split": 0}, OFFERED_OPTIONS)


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("max_epochs", "5"),
        ("max_epochs", True),
        ("max_epochs", 0),
        ("val_split", 1),
        ("val_split", float("nan")),
        ("pretrained", False),
        ("device", "cuda:2"),
        ("device", []),
        ("gpus", "0 1"),
        ("run_id", "--config_file"),
        ("tracking", "settings.json"),
        ("tracking", ["None", "settings.json"]),
        ("tracking_uri", "elsewhere"),
        ("tracking_experiment_name", "../runs"),
        ("model_filename", "previous/1/model.pt"),
        ("displayed_rate", "fast"),
        ("bundle_path", "code"),
        ("model", "other"),
        ("train#trainer#max_epochs", 1),
    ],
)
def test_invalid_training_option_is_rejected(key, value):
    with pytest.raises(ConfigError, match=key):
        check_training_options({key: value}, OFFERED_OPTIONS)


def test_viewer_inference_options_are_accepted():
    options = {"result_extension": ".seg.nrrd", "result_dtype": "uint8", "foreground": [[1, 2]], "images": ["a", "b"]}
    check_task_options(options | {"device": DEVICES[0], "label_tag": "original", "save_label": True}, DEVICES)


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("bundle_path", "code"),
        ("image", "other"),
        ("images", ["../other"]),
        ("label_tag", "../other"),
        ("model_filename", "../other.pt"),
        ("result_extension", "/other.nii"),
        ("result_dtype", {"a": 1}),
        ("device", "meta"),
    ],
)
def test_invalid_task_option_is_rejected(key, value):
    with pytest.raises(ConfigError, match=key):
        check_task_options({key: value}, DEVICES)


def test_prediction_cannot_use_submitted_tag():
    check_prediction_tag({"label_tag": "original"})
    with pytest.raises(ConfigError, match="label_tag"):
        check_prediction_tag({"label_tag": "Final"})


@pytest.mark.parametrize("value", ["..", "../scan", "/scan", "a\\b", "C:scan"])
def test_image_id_cannot_name_directory(value):
    with pytest.raises(ConfigError, match="image"):
        check_url_parameter("image", value)


@pytest.mark.parametrize("image_id", ["", "1.2.840", "@home", "$5 scan"])
def test_image_id_can_be_any_file_name(image_id):
    check_url_parameter("image", image_id)
