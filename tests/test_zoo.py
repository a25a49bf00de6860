"""The requirements of MONAI's tools and of the model zoo, for every shipped bundle."""

import json
import shutil

import monai.bundle
import numpy as np
import onnxruntime
import pytest
import torch
from packaging.requirements import Requirement
from PIL import Image

from hbformer_components.bundle import Bundle
from hbformer_components.bundle.weights import load_network
from tests.environments import read_package_requirements
from tests.trained import NAMES

for_each_bundle = pytest.mark.parametrize("name", NAMES)


@pytest.fixture(autouse=True)
def _keep_logging_config(monkeypatch):
    """Loading a bundle would apply its logging.conf to this process, and so to later tests."""
    monkeypatch.setattr("monai.bundle.workflows.fileConfig", lambda *_, **__: None)


def create_data_overrides(directory):
    """Write one case, and return the config overrides that train and validate on it."""
    Image.effect_noise((64, 64), 50).save(directory / "image.png")
    Image.new("L", (64, 64), 1).save(directory / "label.png")
    cases = [{key: str(directory / f"{key}.png") for key in ("image", "label")}]
    return {"train#dataset#data": cases, "validate#dataset#data": cases}


def get_config_arguments(bundle):
    return {
        "config_file": str(bundle.get_config_path("inference")),
        "meta_file": str(bundle.get_config_path("metadata")),
    }


@for_each_bundle
def test_metadata_matches_schema(name, real_data):
    bundle = Bundle.find(name)
    monai.bundle.verify_metadata(str(bundle.get_config_path("metadata")), real_data / "meta_schema_20240725.json")
    metadata = bundle.read_config("metadata")
    assert metadata["version"] in metadata["changelog"]


@for_each_bundle
def test_metadata_lists_package_requirements(name):
    expected = {Requirement(line).name for line in read_package_requirements()}
    assert expected == {"monai", "torch", *Bundle.find(name).read_config("metadata")["required_packages_version"]}


@for_each_bundle
def test_configs_are_indented_by_four(name):
    for path in Bundle.find(name).root.glob("configs/*.json"):
        text = path.read_text("utf-8")
        assert text == json.dumps(json.loads(text), indent=4, ensure_ascii=False) + "\n", path


@for_each_bundle
@pytest.mark.filterwarnings("ignore:`torch.jit")
def test_monai_tools_accept_bundle(name, trained, tmp_path):
    bundle = trained(name)
    config_arguments = get_config_arguments(bundle)
    monai.bundle.verify_net_in_out("network_def", **config_arguments, device="cpu")
    # `check_properties` builds the trainer, which requires a case.
    for workflow_type, overrides in (("inference", {}), ("train", create_data_overrides(tmp_path))):
        config_path = str(bundle.get_config_path(workflow_type))
        workflow = monai.bundle.ConfigWorkflow(config_path, workflow_type=workflow_type, **overrides)
        workflow.initialize()
        assert workflow.check_properties() == []

    monai.bundle.ckpt_export(filepath=str(tmp_path / "model.ts"), **config_arguments, bundle_root=str(bundle.root))
    loaded = monai.bundle.load(bundle.name, bundle_dir=bundle.root.parent, device="cpu")
    x = torch.rand(2, bundle.read_config("inference")["network_def"]["in_channels"], 40, 56)
    for network in (loaded, torch.jit.load(tmp_path / "model.ts")):
        torch.testing.assert_close(network.eval()(x), load_network(bundle)(x), atol=1e-3, rtol=1e-3)


@pytest.mark.parametrize("name", ["lits", "ebhi"])
@torch.no_grad()
def test_monai_loads_format1_bundle(name, format1_root):
    current = Bundle.find(name)
    bundle = Bundle(format1_root / "shipped" / current.name)
    shutil.copyfile(current.weights_path, bundle.weights_path)
    loaded = monai.bundle.load(bundle.name, bundle_dir=bundle.root.parent, device="cpu")
    x = torch.rand(1, 3, 64, 64)
    torch.testing.assert_close(loaded.eval()(x), load_network(current)(x))


@pytest.mark.slow
@torch.no_grad()
def test_monai_onnx_export_has_trained_input_shape(tmp_path):
    bundle = Bundle.find("lits")
    onnx_path = tmp_path / "model.onnx"
    monai.bundle.onnx_export("network_def", str(onnx_path), str(bundle.weights_path), **get_config_arguments(bundle))
    session = onnxruntime.InferenceSession(onnx_path)
    x = torch.rand(1, 3, 256, 256)
    (logits,) = session.run(None, {session.get_inputs()[0].name: x.numpy()})
    np.testing.assert_allclose(logits, load_network(bundle)(x), atol=1e-3, rtol=1e-3)
