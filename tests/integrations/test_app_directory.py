import json
import shutil

import pytest

from hbformer_components.bundle import Bundle
from hbformer_components.bundle.weights import archive_weights
from hbformer_components.errors import OutputError, WeightsError
from hbformer_components.integrations.monai_label.app_directory import create_app_directory


@pytest.fixture
def bundle(tmp_path):
    bundle = Bundle(tmp_path / "polyp detection, v2")
    shutil.copytree(Bundle.find("ebhi").root, bundle.root, ignore=shutil.ignore_patterns("models"))
    bundle.weights_path.parent.mkdir()
    bundle.weights_path.write_text("original")
    return bundle


def test_model_name_has_no_comma_or_task_keyword(bundle, tmp_path):
    assert create_app_directory(bundle, tmp_path / "app").name == "polyp_segmentation__v2"


def test_restart_keeps_fine_tuned_weights(bundle, tmp_path):
    served = create_app_directory(bundle, tmp_path / "app")
    archive_weights(served)
    served.weights_path.write_text("fine-tuned")
    assert create_app_directory(bundle, tmp_path / "app").weights_path.read_text() == "fine-tuned"


def test_copy_of_other_weights_is_rejected(bundle, tmp_path):
    create_app_directory(bundle, tmp_path / "app")
    bundle.weights_path.write_text("retrained")
    with pytest.raises(WeightsError, match="--app"):
        create_app_directory(bundle, tmp_path / "app")


def test_unrelated_directory_is_rejected(bundle, tmp_path):
    with pytest.raises(OutputError, match="--app"):
        create_app_directory(bundle, tmp_path)


def test_interrupted_copy_is_repeated(bundle, tmp_path):
    license_path = (bundle.root / "LICENSE").rename(tmp_path / "LICENSE")
    with pytest.raises(FileNotFoundError):
        create_app_directory(bundle, tmp_path / "app")
    assert not list((tmp_path / "app" / "model").iterdir())
    license_path.rename(bundle.root / "LICENSE")
    assert create_app_directory(bundle, tmp_path / "app").weights_path.read_text() == "original"


def test_format1_app_directory_is_migrated(format1_root, tmp_path):
    current = Bundle.find("ebhi")
    app_directory = tmp_path / "app"
    stored = Bundle(shutil.copytree(format1_root / "shipped" / current.name, app_directory / "model" / current.name))
    shutil.copyfile(current.weights_path, stored.weights_path)
    (app_directory / "main.py").write_text("from hbformer_components.label.pathology import TissueApp\n")
    config_path = stored.get_config_path("train")
    config_path.write_text(json.dumps(json.loads(config_path.read_bytes()) | {"batch_size": 3}))

    create_app_directory(current, app_directory)
    config = json.loads(config_path.read_bytes())
    assert config["batch_size"] == 3
    assert config["optimizer"] == current.read_config("train")["optimizer"]
    assert "integrations.monai_label.pathology" in (app_directory / "main.py").read_text()
