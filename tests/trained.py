"""Copies of the shipped bundles, all with weights, and a real scan to run them on."""

import shutil

import torch
import torch.nn.functional as F
from monai.bundle import ConfigParser
from pydicom.data import get_testdata_file

from hbformer_components.bundle import Bundle, list_shipped_bundles
from hbformer_components.bundle.weights import get_half_state_dict, save_weights
from hbformer_components.io import read_scan
from tests.phantoms import save_nifti

NAMES = [bundle.name for bundle in list_shipped_bundles()]


def write_real_ct(path):
    """Write two copies of a real abdominal slice as a volume. Trained weights may predict nothing on a phantom."""
    scan = read_scan(get_testdata_file("explicit_VR-UN.dcm"))
    return save_nifti(path, scan.voxels[0].repeat(2, 2), scan.affine)


def create_trained_copy(name, parent):
    """Copy a shipped bundle. One without weights gets weights that are briefly trained to threshold intensities."""
    source = Bundle.find(name)
    bundle = Bundle(parent / source.name)
    shutil.copytree(source.root, bundle.root, ignore=shutil.ignore_patterns("previous"))
    if bundle.weights_path.exists():
        return bundle

    torch.manual_seed(0)
    config = bundle.read_config("inference")
    network = ConfigParser(config).get_parsed_content("network_def")
    optimizer = torch.optim.Adam(network.parameters(), 2e-3)
    for _ in range(16):
        x = F.interpolate(torch.rand(2, 1, 4, 4), 64, mode="bilinear")
        logits = network(x.expand(-1, config["network_def"]["in_channels"], -1, -1))
        optimizer.zero_grad()
        F.cross_entropy(logits, (x[:, 0] > 0.5).long()).backward()
        optimizer.step()
    save_weights(bundle, get_half_state_dict(network), {"validation": {}, "patients": {}})
    return bundle
