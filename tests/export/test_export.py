import ast
import json
import os
import re
import shutil
import zipfile
from pathlib import Path
from types import SimpleNamespace

import monai.bundle
import numpy as np
import onnxruntime
import pytest
import torch
import torch.nn.functional as F
from monai.bundle import ConfigParser
from monai.data import MetaTensor
from monai.transforms import Compose, LoadImage, Orientation
from PIL import Image

from hbformer_components import Segmenter, segment
from hbformer_components.bundle import Bundle
from hbformer_components.bundle.provenance import read_provenance
from hbformer_components.bundle.running import run_bundle
from hbformer_components.bundle.weights import load_network
from hbformer_components.commands.export import export_bundle
from hbformer_components.data.seen_cases import SEEN_CASE_KEYS
from hbformer_components.errors import ConfigError, OutputError
from hbformer_components.io import read_scan
from hbformer_components.transforms import create_spec
from hbformer_components.workflow import read_trained_flips
from tests.environments import create_environment, create_offline_variables, read_package_requirements, run_command
from tests.manual import read_code_blocks
from tests.phantoms import create_phantom, create_tiny_bundle, load_nifti, save_nifti
from tests.trained import write_real_ct

pytestmark = pytest.mark.filterwarnings("ignore:`torch.jit")


@pytest.fixture(scope="module")
def private_bundle(tmp_path_factory):
    """A bundle trained on data in which every patient id and path contains `secret`."""
    directory = tmp_path_factory.mktemp("secret_ward")
    for seed, patient in enumerate(("secret1", "secret2", "secret3")):
        for subdirectory, voxels in zip(("images", "labels"), create_phantom(seed), strict=True):
            save_nifti(directory / "data" / subdirectory / f"{patient}.nii", voxels)
    template = create_tiny_bundle(directory / "template")
    options = {"dataset_dir": str(directory / "data"), "test_patients": ["secret3"], "patient_pattern": r"secret\d"}
    template.get_config_path("train").write_text(json.dumps(template.read_config("train") | options))
    run_bundle(template, ["train"], output_dir=directory / "custom", epochs=1)
    bundle = Bundle(directory / "custom")
    bundle.get_config_path("monailabel_train").write_text(json.dumps(options))
    return bundle


@pytest.fixture(scope="module")
def private_export(private_bundle):
    output_directory = private_bundle.root.parent / "exported"
    return export_bundle(private_bundle.root, output_directory, url="https://host.invalid/models/", onnx=False)


def find_archive(exported):
    (archive_path,) = exported.root.parent.glob("*.zip")
    return archive_path


def read_embedded_config(exported):
    with zipfile.ZipFile(exported.weights_path.with_suffix(".ts")) as archive:
        return ConfigParser(json.loads(archive.read("model/extra/inference.json")))


def test_export_contains_no_user_data(private_bundle, private_export, request):
    provenance = read_provenance(private_bundle.weights_path)
    digests = set(re.findall("[0-9a-f]{16,}", json.dumps([provenance.get(key) for key in SEEN_CASE_KEYS])))
    assert len(digests) >= 2
    private_texts = ["secret_ward", "secret1", "secret2", "secret3", "secret\\", str(request.config.rootpath), *digests]
    with zipfile.ZipFile(find_archive(private_export)) as archive:
        files = {name.removeprefix("custom/"): archive.read(name) for name in archive.namelist() if name[-1] != "/"}
    assert [(name, text) for name in files for text in private_texts if text.encode() in files[name]] == []
    assert {name for name in files if not name.startswith(("configs/", "hbformer_components/"))} == {
        *("LICENSE", "large_files.yml", "requirements.txt", "docs/README.md", "docs/data_license.txt"),
        *("models/model.pt", "models/model.ts", "models/provenance.json"),
    }
    assert private_export.read_config("metadata")["eval_metrics"] == provenance["validation"] != {}


def test_requirements_keep_upper_bounds(private_export):
    requirements = (private_export.root / "requirements.txt").read_text().split()
    assert {line for line in read_package_requirements() if "<" in line} <= set(requirements)


def test_large_files_match_their_hashes(private_export):
    entries = ConfigParser.load_config_file(private_export.root / "large_files.yml")["large_files"]
    expected_urls = [f"https://host.invalid/models/model.{suffix}" for suffix in ("pt", "ts")]
    assert [entry["url"] for entry in entries] == expected_urls
    monai.bundle.download_large_files(str(private_export.root))


def test_rejected_export_leaves_no_files(private_bundle, tmp_path):
    bundle = Bundle(shutil.copytree(private_bundle.root, tmp_path / "custom"))
    bundle.get_config_path("evaluate").write_text(json.dumps({"atlas": "/ward/smith.nii"}))
    with pytest.raises(ConfigError, match="/ward/smith.nii"):
        export_bundle(bundle.root, tmp_path / "exported", onnx=False)
    assert not list((tmp_path / "exported").iterdir())


def test_export_does_not_overwrite(private_bundle):
    with pytest.raises(OutputError):
        export_bundle(private_bundle.root, private_bundle.root.parent)


def test_exported_code_has_zoo_python_syntax(private_export):
    paths = list(private_export.root.rglob("*.py"))
    assert paths
    for path in paths:
        ast.parse(path.read_bytes(), path, feature_version=(3, 11))


def test_exported_code_compiles_on_zoo_python(private_export):
    """`feature_version` does not reject every newer construct, such as nested quotes in f-strings."""
    pyenv_root = Path(os.environ.get("PYENV_ROOT", Path.home() / ".pyenv"))
    interpreter = next(pyenv_root.glob("versions/3.11*/bin/python"), None) or shutil.which("python3.11")
    if interpreter is None:
        pytest.skip("Python 3.11 is not installed")
    code = "import pathlib; [compile(p.read_bytes(), p, 'exec') for p in pathlib.Path().rglob('*.py')]"
    run_command(interpreter, "-I", "-c", code, cwd=private_export.root)


def test_export_keeps_trained_flips_of_format1_run(format1_root, tmp_path):
    run_path = format1_root / "volume_finished" / "run.json"
    run_record = json.loads(run_path.read_bytes())
    run_record["settings"]["augmentation"]["flip_up_down"] = True
    run_path.write_text(json.dumps(run_record))
    exported = export_bundle(run_path.parent, tmp_path / "exported", onnx=False)
    assert read_trained_flips(str(exported.root)) == ["up_down"]
    assert read_embedded_config(exported).get_parsed_content("inferer#trained_flips") == ["up_down"]


def test_format1_bundle_is_migrated_and_runs(format1_root, tmp_path):
    source = Bundle(format1_root / "volume_finished")
    exported = export_bundle(source.root, tmp_path / "exported", onnx=False)
    for name in ("train", "inference", "evaluate"):
        assert json.loads(exported.get_config_path(name).read_bytes()) == exported.read_config(name)
    segment(
        format1_root / "volumes" / "volume-0.nii", exported.root, tmp_path / "masks", precision="fp32", report=False
    )
    expected = load_nifti(format1_root / "segmentations" / "volume-0_seg.nii.gz")
    assert expected.any()
    np.testing.assert_array_equal(load_nifti(tmp_path / "masks" / "volume-0_seg.nii.gz"), expected)


@pytest.fixture(scope="module")
def exported(trained, tmp_path_factory, request):
    return export_bundle(trained(request.param).root, tmp_path_factory.mktemp("export"))


def load_real_images(bundle, request):
    config = bundle.read_config("inference")
    if "classes" in config:
        paths = sorted(request.getfixturevalue("real_data").glob("ebhi_sample/**/image/*.png"))[::8]
        x = torch.from_numpy(np.stack([Image.open(path).convert("RGB") for path in paths])).permute(0, 3, 1, 2) / 255
    else:
        scan = read_scan(write_real_ct(request.getfixturevalue("tmp_path") / "ct.nii"))
        stack = ConfigParser(config).get_parsed_content("slicing").extract_slices(scan).read(np.array([0, 0, 1]))[:, 0]
        x = torch.stack([stack.roll(10 * i, 2) for i in range(5)])
    return F.interpolate(x, create_spec(config).input_shape[1:], mode="bilinear")


@pytest.mark.slow
@pytest.mark.parametrize("exported", ["ebhi", "synapse"], indirect=True)
@torch.no_grad()
def test_torchscript_and_onnx_match_pytorch_on_real_images(exported, request):
    x = load_real_images(exported, request)
    network = load_network(exported)
    scripted = torch.jit.load(exported.weights_path.with_suffix(".ts"))
    session = onnxruntime.InferenceSession(exported.weights_path.with_suffix(".onnx"))
    for batch in (x[:1], x):
        expected = network(batch)
        torch.testing.assert_close(scripted(batch), expected, atol=1e-3, rtol=1e-3)
        np.testing.assert_allclose(session.run(None, {"image": batch.numpy()})[0], expected, atol=1e-3, rtol=1e-3)
    torch.testing.assert_close(scripted(x[:1, :, :70, :99]), network(x[:1, :, :70, :99]), atol=1e-3, rtol=1e-3)
    assert json.loads(session.get_modelmeta().custom_metadata_map["metadata.json"]) == exported.read_config("metadata")
    assert bytes(request.config.rootpath) not in exported.weights_path.with_suffix(".onnx").read_bytes()


@pytest.mark.slow
@pytest.mark.parametrize("exported", ["synapse"], indirect=True)
def test_manual_onnx_example_agrees_with_segmenter(exported, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "exported").symlink_to(exported.root.parent)
    scan = write_real_ct(tmp_path / "ct.nii.gz")
    variables = {}
    exec(read_code_blocks("export.md", "python")[0], variables)
    expected = Segmenter("synapse")(Orientation("SPL")(LoadImage(ensure_channel_first=True)(scan))).mask
    assert np.mean((np.asarray(variables["mask"]) == expected)[expected > 0]) > 0.85


@pytest.mark.slow
@pytest.mark.parametrize("exported", ["synapse"], indirect=True)
def test_downloaded_bundle_runs_without_installed_package(exported, trained, tmp_path):
    url = find_archive(exported).as_uri()
    monai.bundle.download(exported.name, url=url, bundle_dir=tmp_path / "zoo", progress=False)
    directory = tmp_path / "zoo" / exported.name
    scan = write_real_ct(tmp_path / "scan.nii.gz")
    python = create_environment(tmp_path / "env", (directory / "requirements.txt").read_text().split()) / "python"
    variables = create_offline_variables(tmp_path / "offline")
    code = "import importlib.util; assert not importlib.util.find_spec('hbformer_components')"
    run_command(python, "-c", code, cwd=tmp_path, env=variables)
    options = ["--config_file", "configs/inference.json", "--dataset_dir", scan, "--output_dir", tmp_path / "actual"]
    run_command(python, "-m", "monai.bundle", "run", "inference", *options, cwd=directory, env=variables)

    segment(scan, trained("synapse").root, tmp_path / "expected")
    expected = load_nifti(tmp_path / "expected" / "scan_seg.nii.gz")
    assert expected.any()
    np.testing.assert_array_equal(load_nifti(tmp_path / "actual" / "scan_seg.nii.gz"), expected)


@pytest.mark.slow
@pytest.mark.parametrize("exported", ["synapse"], indirect=True)
def test_torchscript_file_runs_with_monai_deploy_steps(exported, trained, tmp_path):
    """Deploy reads the config from the file, drops `LoadImaged`, and passes a volume that has no channel axis."""
    path = exported.weights_path.with_suffix(".ts")
    parser = read_embedded_config(exported)
    scan = read_scan(source := write_real_ct(tmp_path / "scan.nii.gz"))
    image = MetaTensor(scan.voxels[0], torch.from_numpy(scan.affine), meta={"original_channel_dim": "no_channel"})
    image = Compose(parser.get_parsed_content("preprocessing").transforms[1:])({"image": image})["image"]
    model = SimpleNamespace(predictor=torch.jit.load(path))
    pred = parser.get_parsed_content("inferer")(inputs=image[None], network=model)
    mask = parser.get_parsed_content("postprocessing")({"pred": pred[0]})["pred"]

    segment(source, trained("synapse").root, tmp_path / "out", report=False)
    expected = load_nifti(tmp_path / "out" / "scan_seg.nii.gz")
    assert mask.shape == (1, *expected.shape)
    assert expected.any()
    assert np.mean(mask[0].numpy() == expected) > 0.995
