"""Synthetic tissue images with known masks and classes, and a network that predicts them exactly."""

import numpy as np
import tifffile
import torch
from PIL import Image, ImageDraw
from torch import nn

from hbformer_components.inferers import TileInferer
from hbformer_components.labels import Labels
from hbformer_components.transforms import Tiling

GLASS, STROMA = (244, 244, 244), (230, 190, 220)
GLANDS = {"Normal": (190, 40, 120), "Adenocarcinoma": (60, 40, 190)}
LABELS, CLASSES = Labels(["foreground"]), Labels(list(GLANDS))


class ColourNetwork(nn.Module):
    """Predicts foreground where the green channel is dark, and the class of the predominant gland colour."""

    def __init__(self):
        super().__init__()
        self.gain = nn.Parameter(torch.tensor(20.0))

    def forward(self, x):
        mask = self.gain * (0.45 - x[:, 1:2])
        blue = ((x[:, 2:] - x[:, :1]) * (mask > 0)).sum((2, 3), keepdim=True).sign().expand_as(mask)
        return torch.cat((0 * mask, mask, -2 * blue, 2 * blue), 1)


def create_tile_inferer(input_size=64, **options):
    return TileInferer(Tiling(64, input_size), LABELS, CLASSES, precision="fp32", **{"model_mpp": 2.0, **options})


def draw_tissue(size, glands, tissue=None):
    """Return a (width, height) image with round glands, each (class, x, y, radius), in the box of stroma `tissue`."""
    image = Image.new("RGB", size, GLASS)
    draw = ImageDraw.Draw(image)
    draw.rectangle(tissue or (0, 0, *size), STROMA)
    for name, x, y, radius in glands:
        draw.ellipse((x - radius, y - radius, x + radius - 1, y + radius - 1), GLANDS[name])
    return np.array(image)


def write_slide(path, rgb, mpp=0.5, levels=(1, 4)):
    with tifffile.TiffWriter(path) as tiff:
        for step in levels:
            scale = {"resolution": (1e4 / mpp / step,) * 2, "resolutionunit": "centimeter"} if mpp else {}
            level = np.asarray(Image.fromarray(rgb).reduce(step))
            tiff.write(level, tile=(128, 128), compression="zlib", subfiletype=int(step > 1), metadata=None, **scale)
    return path


def write_dataset(directory, patients=6, names=GLANDS, side=64):
    """Write EBHI's layout, with anti-aliased masks. Each patient has an image of the same name in each class."""
    random = np.random.default_rng(0)
    for name, colour in zip(names, GLANDS, strict=True):
        for patient in range(patients):
            rgb = draw_tissue((side, side), [(colour, *random.integers(20, side - 20, 2), 16)])
            mask = np.where(rgb[..., 1] < 100, 254, 3).astype(np.uint8)
            for role, pixels in (("image", rgb), ("label", mask)):
                (directory / name / role).mkdir(parents=True, exist_ok=True)
                Image.fromarray(pixels).save(directory / name / role / f"GT{patient}-1-400-001.png")
    return directory
