"""Segment a generated pyramidal slide, and compare the rate of tiles with the network's own.

python benchmarks/slide.py [--size 50000] [--mpp 0.5] [--tissue 0.3] [--bundle ebhi] [--device cuda]
"""

import argparse
import io
import itertools
import json
import math
import resource
import statistics
import tempfile
import time
from collections.abc import Iterator
from functools import lru_cache
from pathlib import Path

import numpy as np
import tifffile
import torch
from monai.bundle import ConfigParser
from PIL import Image, ImageDraw
from timing import describe_machine, time_interleaved

from hbformer_components import prepare_for_inference, segment
from hbformer_components.bundle import Bundle
from hbformer_components.inferers.tiles import BATCH_TILES
from hbformer_components.process import keep_freed_memory

TILE_SIZE = 256
TEXTURE_SIZE = 1024
DOWNSAMPLES = (1, 4, 16, 64)


def draw_mucosa(mpp: float) -> Image.Image:
    """Draw a seamlessly tileable square of crypts in stroma, at `mpp` micrometres per pixel."""
    rng = np.random.default_rng(0)
    image = Image.new("RGB", (TEXTURE_SIZE, TEXTURE_SIZE), (215, 160, 205))
    draw = ImageDraw.Draw(image)

    def draw_disc(x: float, y: float, microns: float, colour: tuple[int, int, int]) -> None:
        for dx, dy in itertools.product((-TEXTURE_SIZE, 0, TEXTURE_SIZE), repeat=2):
            draw.circle((x + dx, y + dy), microns / mpp / 2, colour)

    for x, y in rng.uniform(0, TEXTURE_SIZE, (round((TEXTURE_SIZE * mpp) ** 2 / 150), 2)):
        draw_disc(x, y, 6, (60, 25, 120))
    crypts_per_row = max(round(TEXTURE_SIZE * mpp / 130), 1)
    for grid_index in itertools.product(range(crypts_per_row), repeat=2):
        x, y = (np.array(grid_index) + rng.uniform(-0.08, 0.08, 2)) * TEXTURE_SIZE / crypts_per_row
        draw_disc(x, y, 98, (150, 85, 175))
        for angle in np.linspace(0, 2 * np.pi, 40, endpoint=False):
            draw_disc(x + 43 / mpp * np.cos(angle), y + 43 / mpp * np.sin(angle), 8, (55, 20, 125))
            draw_disc(x + 24 / mpp * np.cos(4 * angle), y + 24 / mpp * np.sin(4 * angle), 13, (205, 170, 225))
        draw_disc(x, y, 18, (235, 225, 240))
    return Image.fromarray((image + rng.normal(0, 8, (TEXTURE_SIZE, TEXTURE_SIZE, 3))).clip(0, 255).astype(np.uint8))


def iterate_level_tiles(texture: Image.Image, size: int, radius: float, downsample: int) -> Iterator[bytes]:
    """Yield the JPEG tiles of one pyramid level, which shows a disc of tissue centred on a blank background."""
    pattern = np.asarray(texture.reduce(downsample))

    @lru_cache(maxsize=64)
    def encode_tile(top: int, left: int, is_tissue: bytes) -> bytes:
        pixels = pattern.take(range(top, top + TILE_SIZE), 0, mode="wrap").take(
            range(left, left + TILE_SIZE), 1, mode="wrap"
        )
        pixels = np.where(np.frombuffer(is_tissue, bool).reshape(TILE_SIZE, TILE_SIZE, 1), pixels, np.uint8(243))
        Image.fromarray(pixels).save(buffer := io.BytesIO(), "jpeg", quality=80, subsampling="4:2:0")
        return buffer.getvalue()

    for top, left in itertools.product(range(0, size // downsample, TILE_SIZE), repeat=2):
        y, x = (np.arange(start, start + TILE_SIZE, dtype=np.float32) * downsample - size / 2 for start in (top, left))
        yield encode_tile(top % len(pattern), left % len(pattern), (y[:, None] ** 2 < radius**2 - x**2).tobytes())


def write_slide(path: Path, size: int, mpp: float, tissue_fraction: float) -> None:
    texture = draw_mucosa(mpp)
    radius = size * math.sqrt(tissue_fraction / math.pi)
    with tifffile.TiffWriter(path, bigtiff=True) as tiff:
        for downsample in DOWNSAMPLES:
            tiff.write(
                iterate_level_tiles(texture, size, radius, downsample),
                shape=(size // downsample, size // downsample, 3),
                dtype=np.uint8,
                tile=(TILE_SIZE, TILE_SIZE),
                compression="jpeg",
                photometric="ycbcr",
                subsampling=(2, 2),
                subfiletype=int(downsample > 1),
                resolution=(1e4 / mpp / downsample,) * 2,
                resolutionunit="centimeter",
                metadata=None,
            )


def measure_network_throughput(bundle: Bundle, device: str) -> float:
    """Return the prepared network's throughput in tiles per second, at the inferer's batch size."""
    config = bundle.read_config("inference")
    network = prepare_for_inference(ConfigParser(config).get_parsed_content("network_def"), device)
    size = config["tiling"]["input_size"]
    x = torch.rand(BATCH_TILES["cpu" if device == "cpu" else "gpu"], 3, size, size, device=device)
    return len(x) / time_interleaved({"network": lambda: network(x)}, 15)["network"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--size", type=int, default=50_000)
    parser.add_argument("--mpp", type=float, default=0.5)
    parser.add_argument("--tissue", type=float, default=0.3, help="the fraction of the slide that is tissue")
    parser.add_argument("--bundle", default="ebhi")
    parser.add_argument("--device", default="cpu")
    options = parser.parse_args()
    bundle = Bundle.find(options.bundle)
    print(describe_machine(options.device))
    if options.device == "cpu":
        keep_freed_memory()
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory, "slide.tif")
        output = Path(directory, "output")
        write_slide(path, options.size, options.mpp, options.tissue)
        initial_throughput = measure_network_throughput(bundle, options.device)
        start = time.perf_counter()
        segment(path, bundle.root, output, device=options.device)
        seconds = time.perf_counter() - start
        network_throughput = statistics.fmean((initial_throughput, measure_network_throughput(bundle, options.device)))
        tiles = json.loads((output / "slide.json").read_bytes())["tiles"]
    print(f"{options.size:,} × {options.size:,} pixels of {options.mpp} µm: {tiles:,} tiles in {seconds:.0f} s")
    print(f"  network alone  {network_throughput:7.1f} tiles/s")
    print(f"  whole slide    {tiles / seconds:7.1f} tiles/s, {tiles / seconds / network_throughput:.0%} of that")
    print(f"  peak memory    {resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9:7.2f} GB")


if __name__ == "__main__":
    main()
