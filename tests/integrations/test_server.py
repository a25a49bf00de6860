"""MONAI Label servers on loopback. Each server takes long to start, so tests share them."""

import shutil
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from urllib.error import HTTPError
from xml.etree import ElementTree

import nibabel as nib
import numpy as np
import pytest
import shapely
import tifffile
import torch
from PIL import Image

from hbformer_components import segment
from hbformer_components.bundle import Bundle
from hbformer_components.bundle.directory import compute_file_digest
from hbformer_components.bundle.provenance import read_provenance
from tests.environments import run_command
from tests.format1.stored import extract_stored_files
from tests.phantoms import create_phantom, load_nifti, save_nifti
from tests.trained import NAMES, write_real_ct

pytestmark = pytest.mark.slow

# The slice axis comes first, and two axes are reversed.
REORIENTED_AFFINE = np.array([[0, 2.0, 0, -40], [0, 0, -2.0, 30], [-3.0, 0, 0, 9], [0, 0, 0, 1]])
FORMAT1_MODEL = "format1_lits"
EXPRESSION = "$1/0"


@dataclass
class Server:
    client: Any
    bundle: Bundle
    studies: Path


def create_reoriented_phantom():
    return [voxels.transpose(2, 0, 1) for voxels in create_phantom(shape=(96, 80, 4))]


def write_studies(directory):
    save_nifti(directory / "scan.nii.gz", create_reoriented_phantom()[0], REORIENTED_AFFINE)
    write_real_ct(directory / "ct.nii.gz")
    y, x = np.mgrid[:224, :264]
    glands = (np.sin(x / 23) * np.sin(y / 17) > 0.2)[..., None]
    Image.fromarray(np.where(glands, (95, 40, 130), (235, 170, 205)).astype(np.uint8)).save(directory / "tile.png")
    return directory


def write_swapped_mask(path):
    """Write the phantom's mask with the tumour as 1 and the liver as 2."""
    return save_nifti(path, np.array([0, 2, 1], np.uint8)[create_reoriented_phantom()[1]], REORIENTED_AFFINE)


def read_array(path):
    return np.asarray(Image.open(path)) if path.suffix == ".png" else load_nifti(path)


def compute_expected_mask(image_path, bundle, output_directory):
    segment(image_path, bundle.root, output_directory, report=False)
    return read_array(next(output_directory.glob("*_seg.*")))


def expect_status(status):
    return pytest.raises(HTTPError, check=lambda error: error.code == status)


@contextmanager
def restore_file(path):
    content = path.read_bytes()
    try:
        yield content
    finally:
        path.write_bytes(content)


@pytest.fixture(scope="module")
def stock_server(start_server, label_scripts_directory, trained, tmp_path_factory):
    """The stock app, started as docs/label.md shows, with every shipped bundle and a format 1 bundle."""
    directory = tmp_path_factory.mktemp("stock")
    main_module = ["-m", "monailabel.main"]
    download_options = ["apps", "--download", "--name", "monaibundle", "--output", directory]
    run_command(label_scripts_directory / "python", *main_module, *download_options)
    app = directory / "monaibundle"
    for name in NAMES:
        shutil.copytree(trained(name).root, app / "model" / name)
    format1_bundle = Bundle(app / "model" / FORMAT1_MODEL)
    shutil.copytree(extract_stored_files(directory / "format1") / "shipped" / trained("lits").name, format1_bundle.root)
    shutil.copyfile(trained("lits").weights_path, format1_bundle.weights_path)

    studies = write_studies(directory / "studies")
    options = ["--app", app, "--studies", studies, "--host", "127.0.0.1"]
    options += ["--uvicorn_app", "hbformer_components.integrations.monai_label.server:app"]
    options += ["--conf", "models", ",".join([*NAMES, FORMAT1_MODEL])]
    options += ["--conf", "zoo_source", "ngc", "--conf", "sam2", "false"]
    with start_server("python", *main_module, "start_server", *options, cwd=directory) as client:
        yield Server(client, format1_bundle, studies)


@pytest.fixture(scope="module")
def liver_server(start_server, trained, tmp_path_factory):
    """`hbformer label` with the LiTS bundle."""
    directory = tmp_path_factory.mktemp("liver")
    bundle = trained("lits")
    studies = write_studies(directory / "studies")
    with start_server("hbformer", "label", "--bundle", bundle.root, "--studies", "studies", cwd=directory) as client:
        yield Server(client, Bundle(directory / "label_app" / "model" / bundle.name), studies)


@pytest.fixture(params=["stock_server", "liver_server"])
def server(request):
    return request.getfixturevalue(request.param)


def test_config_syntax_is_rejected_at_every_endpoint(server, tmp_path):
    client = server.client
    model = server.bundle.name
    mask_path = write_swapped_mask(tmp_path / "label.nii.gz")
    for value in (EXPRESSION, [{"_target_": "Compose"}]):
        for path, body in {
            f"/train/{model}?run_sync=true": {"max_epochs": value},
            "/train/": {model: {"max_epochs": value}},
            f"/batch/infer/{model}": {"device": value},
            f"/infer/wsi/{model}?image=tile": {"params": {"device": value}},
            "/scoring/": {"dice": {"device": value}},
            "/activelearning/random": {"client_id": value},
        }.items():
            with expect_status(400):
                client.post_json(path, body)
        for method, path, fields in (
            ("POST", f"/infer/{model}?image=scan", {"params": {"result_dtype": value}}),
            ("POST", f"/infer/wsi_v2/{model}?image=tile", {"wsi": {"params": {"mpp": value}}}),
            ("PUT", "/datastore/label?image=scan", {"label": mask_path, "params": {"label_info": [{"name": value}]}}),
            ("PUT", "/datastore/image/info?image=scan", {"info": {"name": value}}),
        ):
            with expect_status(400):
                client.send_form(method, path, **fields)
    with expect_status(400):
        client.send_form("POST", f"/infer/{model}?image={EXPRESSION}", params={})
    with expect_status(400):
        client.send_request("POST", f"/infer/{model}?image=scan", b"params=%7B%22device%22:%22%241/0%22%7D")
    assert "ZeroDivisionError" not in client.log_path.read_text()


def test_options_that_name_files_are_rejected(server):
    model = server.bundle.name
    for path, body in (
        (f"/train/{model}", {"learning_rate": 1}),
        (f"/train/{model}", {"tracking": "settings.json"}),
        ("/train/", {model: {"model_filename": "previous/1/model.pt"}}),
        ("/scoring/dice", {"bundle_path": "model"}),
        (f"/batch/infer/{model}", {"label_tag": "final"}),
    ):
        with expect_status(400):
            server.client.post_json(path, body)
    with expect_status(403):
        server.client.send_form("PUT", f"/model/{model}", file=server.studies / "tile.png")


def test_foreign_origin_is_rejected_before_any_effect(server):
    client = server.client
    path = f"/infer/{server.bundle.name}?image=scan&output=json"
    options = {"save_label": True, "label_tag": "draft"}
    saved_path = server.studies / "labels" / "draft" / "scan.nii.gz"
    for origin in ("https://site.invalid", "null", "http://localhost.site.invalid", ""):
        with expect_status(403):
            client.send_form("POST", path, {"Origin": origin}, params=options)
    with expect_status(400):
        client.send_request("GET", "/info/", headers={"Host": "site.invalid"})
    assert not saved_path.exists()

    client.send_form("POST", path, {"Origin": "http://localhost:3000"}, params=options)
    assert saved_path.exists()
    response = client.send_request("GET", "/info/", headers={"Origin": "http://localhost:3000"})
    assert response.headers["access-control-allow-origin"] == "http://localhost:3000"


def test_guards_leave_other_endpoints_usable(server):
    assert server.client.get_json("/openapi.json")["paths"]
    assert server.client.get_json("/datastore/?output=all")["objects"].keys() == {"ct", "scan", "tile"}
    assert b'"id"' in server.client.post_json("/activelearning/random", {"client_id": "user-xyz"})
    assert b"session_id" in server.client.send_form("PUT", "/session/", files=server.studies / "scan.nii.gz")


def test_damaged_weights_are_not_served(server, tmp_path):
    model = server.bundle.name
    with restore_file(server.bundle.weights_path) as content:
        offset = len(content) // 2
        server.bundle.weights_path.write_bytes(content[:offset] + bytes(4096) + content[offset + 4096 :])
        with expect_status(500):
            server.client.run_inference(model, "scan", tmp_path / "mask.nii.gz")
        with expect_status(500):
            server.client.post_json(f"/train/{model}", {})


def test_mismatched_weights_are_not_served(liver_server, tmp_path):
    weights_path = liver_server.bundle.weights_path
    arguments = (liver_server.bundle.name, "scan", tmp_path / "mask.nii.gz")
    with restore_file(weights_path):
        state = torch.load(weights_path)
        torch.save({name.replace("head.", "other."): tensor for name, tensor in state.items()}, weights_path)
        with expect_status(500):
            liver_server.client.run_inference(*arguments)
    assert load_nifti(liver_server.client.run_inference(*arguments)).shape == (4, 96, 80)


@pytest.mark.parametrize("name", NAMES)
def test_stock_app_mask_equals_segment_mask(stock_server, trained, name, tmp_path):
    client = stock_server.client
    config = trained(name).read_config("inference")
    info = client.get_json("/info/")
    assert name in info["trainers"]
    assert info["models"][name]["type"] == "segmentation"
    assert info["models"][name]["labels"] == {label: i for i, label in enumerate(config["labels"]["names"], 1)}
    for file_name in ["tile.png"] if "classes" in config else ["tile.png", "scan.nii.gz"]:
        image_id = file_name.partition(".")[0]
        served_path = client.run_inference(name, image_id, tmp_path / file_name)
        expected = compute_expected_mask(stock_server.studies / file_name, trained(name), tmp_path / image_id)
        np.testing.assert_array_equal(read_array(served_path), expected)


def test_stock_app_mask_has_input_affine(stock_server, trained, tmp_path):
    served_path = stock_server.client.run_inference(trained("bladder").name, "scan", tmp_path / "mask.nii.gz")
    assert len(np.unique(load_nifti(served_path))) > 1
    np.testing.assert_allclose(nib.load(served_path).affine, REORIENTED_AFFINE, atol=1e-4)


def test_format1_bundle_infers_and_trains_in_stock_app(stock_server, trained, tmp_path):
    client = stock_server.client
    served_mask = load_nifti(client.run_inference(FORMAT1_MODEL, "ct", tmp_path / "mask.nii.gz"))
    expected = compute_expected_mask(stock_server.studies / "ct.nii.gz", trained("lits"), tmp_path / "expected")
    assert expected.any()
    np.testing.assert_array_equal(served_mask, expected)

    client.submit_mask("scan", write_swapped_mask(tmp_path / "label.nii.gz"), ["tumour", "liver"])
    assert client.run_training(FORMAT1_MODEL, **client.get_slicer_training_options(FORMAT1_MODEL)) == "DONE"
    started_from = read_provenance(stock_server.bundle.weights_path)["started_from"]
    assert started_from == compute_file_digest(trained("lits").weights_path)


def test_label_command_prints_server_address(liver_server):
    assert f"http://127.0.0.1:{liver_server.client.port}" in liver_server.client.log_path.read_text()


def test_training_on_one_scan_updates_served_weights(liver_server, trained, tmp_path):
    client = liver_server.client
    served = liver_server.bundle
    original_digest = compute_file_digest(served.weights_path)
    mask_before = load_nifti(client.run_inference(served.name, "ct", tmp_path / "before.nii.gz"))
    mask_path = write_swapped_mask(tmp_path / "label.nii.gz")

    client.submit_mask("scan", mask_path, ["Segment_1", "liver"])
    assert client.run_training(served.name) == "ERROR"
    assert "'Segment_1'" in client.log_path.read_text()
    assert compute_file_digest(served.weights_path) == original_digest

    client.submit_mask("scan", mask_path, ["tumour", "liver"])
    for number, options in enumerate((client.get_slicer_training_options(served.name), {"val_split": 0}), 1):
        previous_digest = compute_file_digest(served.weights_path)
        assert client.run_training(served.name, **options) == "DONE"
        assert read_provenance(served.weights_path)["started_from"] == previous_digest
        assert compute_file_digest(served.root / "models" / "previous" / str(number) / "model.pt") == previous_digest
    mask_after = load_nifti(client.run_inference(served.name, "ct", tmp_path / "after.nii.gz"))
    expected = compute_expected_mask(liver_server.studies / "ct.nii.gz", served, tmp_path / "expected")
    np.testing.assert_array_equal(mask_after, expected)
    assert (mask_after != mask_before).any()

    (cached_mask_path,) = client.log_path.parent.rglob("mask.npy")
    cached_mask = np.load(cached_mask_path)
    assert np.sum(cached_mask == 1) > 2 * np.sum(cached_mask == 2) > 0
    assert compute_file_digest(trained("lits").weights_path) == original_digest
    assert len(list(served.root.parents[1].glob("runs/*/result.json"))) == 2


def parse_polygons(xml):
    """Return the (class name, polygon) pairs of an ASAP annotation file."""
    polygons = []
    for annotation in ElementTree.fromstring(xml).iter("Annotation"):
        points = [(float(point.get("X")), float(point.get("Y"))) for point in annotation.iter("Coordinate")]
        polygons.append((annotation.get("Name"), shapely.Polygon(points)))
    return polygons


def test_histology_bundle_returns_polygons_and_trains(start_server, trained, real_data, tmp_path):
    bundle = trained("ebhi")
    studies = write_studies(tmp_path / "studies")
    config = bundle.read_config("inference")
    tile_path = studies / "tile.png"
    shutil.copyfile(min(real_data.glob("ebhi_sample/**/Low-grade IN/image/*.png")), tile_path)
    # The slide holds the tile at half the model's pixel size, on a white background.
    upsampled_tile = read_array(tile_path).repeat(2, 0).repeat(2, 1)
    slide = np.pad(upsampled_tile, ((300, 300), (500, 500), (0, 0)), constant_values=255)
    tifffile.imwrite(studies / "slide.tif", slide, tile=(256, 256))
    mask = compute_expected_mask(tile_path, bundle, tmp_path / "expected")

    with start_server("hbformer", "label", "--bundle", bundle.root, "--studies", studies, cwd=tmp_path) as client:
        assert client.get_json("/info/")["models"][bundle.name]["pathology"]
        whole_image = {"location": [0, 0], "size": [0, 0]}
        tile_xml = client.send_form("POST", f"/infer/wsi_v2/{bundle.name}?output=asap", file=tile_path, wsi=whole_image)
        tile_polygons = parse_polygons(tile_xml)
        region = {"location": [500, 300], "size": [448, 448], "tile_size": [128, 128]}
        region["params"] = {"mpp": config["model_mpp"] / 2}
        slide_polygons = parse_polygons(client.post_json(f"/infer/wsi/{bundle.name}?output=asap&image=slide", region))

        assert {name for name, _ in tile_polygons + slide_polygons} <= set(config["classes"]["names"])
        y, x = np.indices(mask.shape) + 0.5
        for polygons, points in ((tile_polygons, (x, y)), (slide_polygons, (2 * x + 500, 2 * y + 300))):
            is_covered = np.any([shapely.contains_xy(polygon, *points) for _, polygon in polygons], 0)
            assert is_covered[mask > 0].mean() > 0.8
        assert all(shapely.box(499, 299, 949, 749).contains(polygon) for _, polygon in slide_polygons)

        Image.fromarray(mask).save(tmp_path / "label.png")
        client.submit_mask("tile", tmp_path / "label.png", ["foreground"])
        assert client.run_training(bundle.name, **client.get_slicer_training_options(bundle.name)) == "DONE"
    provenance = read_provenance(tmp_path / "label_app" / "model" / bundle.name / "models" / "model.pt")
    assert provenance["started_from"] == compute_file_digest(bundle.weights_path)
