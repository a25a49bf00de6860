"""Synthetic CT scans with known masks, and bundles that run on them in seconds."""

import json
import shutil

import nibabel as nib
import numpy as np
import torch
from torch import nn

from hbformer_components.bundle import Bundle

AFFINE = np.diag([-2.0, -2.0, 3.0, 1.0])


def create_phantom(seed=0, shape=(48, 40, 8)):
    """Return the image and mask of a body in air, with an off-centre liver (1) around a darker tumour (2)."""
    random = np.random.default_rng(seed)
    x, y, z = np.meshgrid(*(np.linspace(-1, 1, length) for length in shape), indexing="ij")
    cx, cy = random.uniform((-0.35, -0.2), (-0.15, 0))
    mask = ((x - cx) ** 2 + (y - cy) ** 2 + (z / 4) ** 2 < 0.2).astype(np.uint8)
    mask[(x - cx) ** 2 + (y - cy) ** 2 + (z / 4) ** 2 < 0.035] = 2
    image = np.where(x**2 + y**2 < 0.85, np.array([0, 130, 60])[mask] + random.normal(0, 5, shape), -1000)
    return image.astype(np.int16), mask


def save_nifti(path, voxels, affine=AFFINE):
    path.parent.mkdir(parents=True, exist_ok=True)
    nib.save(nib.Nifti1Image(voxels, affine), path)
    return path


def load_nifti(path):
    return np.asarray(nib.load(path).dataobj)


def write_dataset(directory, cases=5):
    """Write phantoms in LiTS's layout."""
    for seed in range(cases):
        image, mask = create_phantom(seed)
        save_nifti(directory / f"volume-{seed}.nii", image)
        save_nifti(directory / f"segmentation-{seed}.nii", mask)
    return directory


def create_tiny_bundle(directory):
    """Write the liver bundle without weights, configured to train on phantoms."""
    shutil.copytree(Bundle.find("lits").root, directory, ignore=shutil.ignore_patterns("models"))
    bundle = Bundle(directory)
    for name in ("train", "inference"):
        config = bundle.read_config(name)
        config["slicing"] |= {"spacing_mm": 2.0, "slice_size": 48, "crop_size": 48}
        if name == "train":
            config |= {"pretrained": None, "epochs": 2, "val_interval": 1, "batch_size": 4, "report": False}
        bundle.get_config_path(name).write_text(json.dumps(config))
    return bundle


class NearestIntensityNetwork(nn.Module):
    """Assigns each pixel of the middle slice the class whose windowed intensity is nearest."""

    def __init__(self, intensities=(0.2, 0.85, 0.5)):
        super().__init__()
        self.intensities = nn.Parameter(torch.tensor(intensities).view(1, -1, 1, 1))

    def forward(self, x):
        return -40 * (x[:, x.shape[1] // 2, None] - self.intensities).abs()


def edit_config(bundle, name, **entries):
    """Replace top-level entries of one of the bundle's config files."""
    bundle.get_config_path(name).write_text(json.dumps(bundle.read_config(name) | entries))


def create_threshold_bundle(directory, **network_arguments):
    """Write a liver bundle whose weights segment the phantoms exactly."""
    bundle = create_tiny_bundle(directory)
    for name in ("train", "inference"):
        edit_config(bundle, name, network_def={"_target_": "tests.phantoms.NearestIntensityNetwork"})
    bundle.weights_path.parent.mkdir()
    torch.save(NearestIntensityNetwork(**network_arguments).state_dict(), bundle.weights_path)
    return bundle
