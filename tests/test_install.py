"""Installing as a user does, outside the checkout."""

import shutil
import sys
import zipfile
from pathlib import Path

import imagecodecs
import numpy as np
import pydicom
import pytest
from pydicom.data import get_testdata_file

from tests.environments import create_environment, create_offline_variables, read_package_requirements, run_command
from tests.phantoms import create_phantom, load_nifti, save_nifti, write_dataset

ROOT = Path(__file__).parents[1]


@pytest.fixture(scope="module")
def source(trained, tmp_path_factory):
    """A git repository of the working tree, in which the liver bundle has current and previous weights."""
    directory = tmp_path_factory.mktemp("source")
    for name in ("setup.cfg", "pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, directory)
    for name in ("hbformer_components", "bundles"):
        shutil.copytree(ROOT / name, directory / name, ignore=shutil.ignore_patterns("__pycache__", "previous"))
    models_directory = directory / "bundles" / trained("lits").name / "models"
    for destination in (models_directory, models_directory / "previous" / "1"):
        shutil.copytree(trained("lits").weights_path.parent, destination, dirs_exist_ok=True)
    identity = ["-c", "user.name=Test", "-c", "user.email=test@site.invalid"]
    for command in (["init"], ["add", "."], [*identity, "commit", "--message", "Test"]):
        run_command("git", *command, cwd=directory)
    return directory


@pytest.fixture(scope="module")
def wheel(source, tmp_path_factory):
    directory = tmp_path_factory.mktemp("dist")
    run_command(sys.executable, "-m", "pip", "wheel", "--no-deps", "--wheel-dir", directory, source)
    return next(directory.glob("*.whl"))


def list_files(directory):
    return {path.relative_to(directory).as_posix() for path in directory.rglob("*") if path.is_file()}


def read_modification_times(directory):
    return {name: (directory / name).stat().st_mtime_ns for name in list_files(directory)}


def write_compressed_ct(directory):
    """Write one phantom slice as a JPEG-LS DICOM file, and return its shape."""
    pixels = np.ascontiguousarray(create_phantom()[0].max(axis=2).T.astype(np.int16))
    dataset = pydicom.dcmread(get_testdata_file("CT_small.dcm"))
    dataset.Rows, dataset.Columns = pixels.shape
    dataset.RescaleIntercept = 0
    dataset.file_meta.TransferSyntaxUID = pydicom.uid.JPEGLSLossless
    dataset.PixelData = pydicom.encaps.encapsulate([imagecodecs.jpegls_encode(pixels.view(np.uint16))])
    dataset.save_as(directory / "slice.dcm")
    return pixels.shape


def test_demo_installs_no_test_tools(tmp_path):
    commands = run_command("make", "--dry-run", "demo", f"VENV={tmp_path / 'venv'}", cwd=ROOT)
    assert ".[demo]" in commands
    assert ".[test]" not in commands


@pytest.mark.slow
def test_wheel_contains_package_and_bundles_without_previous_weights(source, wheel):
    bundle_files = {f"shipped/{name}" for name in list_files(source / "bundles") if "/previous/" not in name}
    members = [name.partition("/") for name in zipfile.ZipFile(wheel).namelist()]
    actual = {name for top_level, _, name in members if top_level == "hbformer_components"}
    assert actual == bundle_files | list_files(source / "hbformer_components")


@pytest.mark.slow
@pytest.mark.parametrize("origin", ["wheel", "git"])
def test_installed_package_runs_offline_and_is_not_modified(origin, source, wheel, tmp_path):
    scripts = create_environment(tmp_path / "env", read_package_requirements())
    install_arguments = ["--no-index", wheel] if origin == "wheel" else [f"git+{source.as_uri()}"]
    run_command(scripts / "python", "-m", "pip", "install", "--only-binary=:all:", *install_arguments, cwd=tmp_path)
    (package,) = scripts.parent.glob("lib/*/site-packages/hbformer_components")
    # pyjpegls needs a compiler, pylibjpeg-libjpeg is GPL, and itk takes 1.5 GB.
    assert not [name for name in ("jpeg_ls", "libjpeg", "itk") if (package.parent / name).exists()]
    modification_times = read_modification_times(package)
    options = {"cwd": tmp_path, "env": create_offline_variables(tmp_path / "offline")}
    save_nifti(tmp_path / "scan.nii.gz", create_phantom()[0])
    row_count, column_count = write_compressed_ct(tmp_path)
    write_dataset(tmp_path / "data", cases=2)

    run_command(
        scripts / "hbformer", "segment", "scan.nii.gz", "slice.dcm", "--bundle", "lits", "--output", "out", **options
    )
    assert load_nifti(tmp_path / "out" / "scan_seg.nii.gz").shape == create_phantom()[0].shape
    assert load_nifti(tmp_path / "out" / "slice_seg.nii.gz").shape == (column_count, row_count, 1)
    run_command(scripts / "hbformer", "new", "mine", "--data", "data", "--like", "lits", **options)
    assert (tmp_path / "mine" / "models" / "start" / "model.pt").exists()
    if origin == "wheel":
        (config,) = package.glob("shipped/*lits*/configs/train.json")
        training = ["--config_file", config, "--dataset_dir", "data", "--epochs", "1", "--finetune", "true"]
        run_command(
            scripts / "python", "-m", "monai.bundle", "run", "training", *training, "--batch_size", "2", **options
        )
    assert read_modification_times(package) == modification_times
