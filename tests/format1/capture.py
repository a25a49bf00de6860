"""Write `stored.tar.xz`: the files that users stored with format 1.

This script runs only against commit b0cc3cd, from the root of a checkout of that commit:

    PYTHONPATH=. python capture.py TEST_DATA_DIRECTORY OUTPUT.tar.xz

Large tensors are replaced by periodic ones of the same shape, so that the archive stays small.
"""

import json
import os
import shutil
import sys
import tarfile
import tempfile
from pathlib import Path
from unittest import mock

import torch
from pydicom.data import get_testdata_file

from hbformer_components import segment
from hbformer_components.bundle import Bundle, shipped_bundles
from hbformer_components.commands.new import new
from hbformer_components.commands.running import run_bundle
from hbformer_components.engines import Checkpoints
from tests import phantoms
from tests.histology import tissue

MODIFICATION_TIME = 1_700_000_000
TINY_NETWORK = {
    "_target_": "monai.networks.nets.SegResNet",
    "spatial_dims": 2,
    "init_filters": 8,
    "blocks_down": [1],
    "blocks_up": [],
    "norm": "batch",
    "in_channels": 3,
    "out_channels": 3,
}
COMMON = {"pretrained": None, "val_interval": 1, "replace_weights": False, "report": False}
HISTOLOGY = {"batch_size": 4, "network_def#streams": ["resunet"], "tiling#tile_size": 64, "tiling#input_size": 64}
save_tensors, save_checkpoint = torch.save, Checkpoints._save


def make_periodic(value):
    if isinstance(value, dict):
        return {key: make_periodic(item) for key, item in value.items()}
    if isinstance(value, torch.Tensor) and value.numel() > 7:
        return value.flatten()[:7].repeat(value.numel() // 7 + 1)[: value.numel()].clone().view(value.shape)
    return value


def save_periodic(content, file):
    save_tensors(make_periodic(content), file)


def save_and_interrupt(self, trainer):
    save_checkpoint(self, trainer)
    raise KeyboardInterrupt


def train_until_interrupted(bundle, output_directory, **options):
    """Stop after the first epoch, then resume a copy to record the loss that the second epoch must give."""
    with mock.patch.object(Checkpoints, "_save", save_and_interrupt):
        try:
            run_bundle(bundle, ["train"], output_dir=output_directory, **options)
        except KeyboardInterrupt:
            shutil.copytree(output_directory, resumed := output_directory.with_name("resumed"))
    run_bundle(bundle, ["train"], output_dir=resumed, **options)
    shutil.move(resumed / "history.csv", output_directory.with_name(f"{output_directory.name}_resumed.csv"))
    shutil.rmtree(resumed)


def capture_runs(root):
    volumes, tiles = phantoms.write_dataset(root / "volumes"), tissue.write_dataset(root / "tiles")
    for path in root.rglob("*"):
        os.utime(path, (MODIFICATION_TIME, MODIFICATION_TIME))
    for bundle in shipped_bundles():
        shutil.copytree(bundle.root, root / "shipped" / bundle.name, ignore=shutil.ignore_patterns("model.pt", "*.md"))
    created, histology = new(root / "new_bundle", volumes), Bundle.find("ebhi")
    tiny = phantoms.tiny_bundle(root / "tiny_bundle")
    for name in ("train", "inference"):
        tiny.config_path(name).write_text(json.dumps(tiny.config(name) | {"network_def": TINY_NETWORK}))
    run_bundle(
        tiny,
        ["train"],
        dataset_dir=volumes,
        output_dir=root / "volume_finished",
        epochs=30,
        learning_rate=0.02,
        **COMMON,
    )
    with mock.patch.object(torch, "save", save_periodic):
        train_until_interrupted(created, root / "volume_unfinished", epochs=2, **COMMON)
        options = {"dataset_dir": tiles, "epochs": 2, **COMMON, **HISTOLOGY}
        train_until_interrupted(histology, root / "histology_unfinished", **options)
        run_bundle(histology, ["train"], output_dir=root / "histology_finished", **options)
    scans = [volumes / "volume-0.nii", volumes / "volume-1.nii"]
    segment(scans, root / "volume_finished", root / "segmentations", formats=["nrrd"], precision="fp32")


def capture_reference_masks(root, test_data):
    scans = [get_testdata_file("explicit_VR-UN.dcm"), test_data / "ct_3mm" / "example_ct.nii.gz"]
    tile = test_data / "ebhi_sample" / "Adenocarcinoma" / "image" / "GT2001837-1-400-001.png"
    for name, inputs in (("synapse", scans), ("lits", scans), ("ebhi", [tile])):
        segment(inputs, name, root / "reference" / name, precision="fp32", report=False)
        (root / "reference" / name / "manifest.json").unlink()


def write_archive(root, path):
    for directory in root.glob("*/tensorboard"):
        shutil.rmtree(directory)
    for file in root.rglob("*.json"):
        file.write_text(file.read_text().replace(str(root), "{root}"))
    with tarfile.open(path, "w:xz") as archive:
        archive.add(root, ".")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        os.environ["HBFORMER_CACHE"] = f"{scratch}/cache"
        capture_runs(Path(scratch, "root"))
        capture_reference_masks(Path(scratch, "root"), Path(sys.argv[1]))
        write_archive(Path(scratch, "root"), Path(sys.argv[2]))
