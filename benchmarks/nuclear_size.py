"""Estimate the microns per pixel of labelled H&E images from the small round nuclei between their glands.

python benchmarks/nuclear_size.py EBHI-SEG [--split-table SPLIT.csv]
"""

import argparse

import numpy as np
from scipy import ndimage

from hbformer_components.data import TileReader, TileSplit
from hbformer_components.labels import Labels
from hbformer_components.transforms.tiling import to_rgb

# Assumed diameters of a lymphocyte's or a plasma cell's nucleus in a paraffin section.
NUCLEUS_MICRONS = (5.0, 5.5, 6.0)
ZOOM = 4


def measure_nuclei(rgb: np.ndarray, is_stroma: np.ndarray) -> list[tuple[float, float]]:
    """Return the width and height in pixels of each round, isolated dark blob, at half its depth in the red channel."""
    red = ndimage.zoom(rgb[..., 0].astype(np.float32), ZOOM, order=3, grid_mode=True, mode="nearest")
    is_stroma = ndimage.binary_erosion(is_stroma, iterations=3).repeat(ZOOM, 0).repeat(ZOOM, 1)
    if is_stroma.mean() < 0.1:
        return []
    blob_ids, _ = ndimage.label(red < np.percentile(red[is_stroma], (2, 60)).mean())
    sizes = []
    for indices in ndimage.value_indices(blob_ids, ignore_value=0).values():
        if len(indices[0]) >= 4 * ZOOM**2 and is_stroma[indices].all():
            covariance = np.cov(indices)
            minor_axis, major_axis = 4 * np.sqrt(np.linalg.eigvalsh(covariance))
            # Exclude touching nuclei, which do not fill their ellipse, and fibroblast nuclei, which are elongated.
            if major_axis < 1.7 * minor_axis and len(indices[0]) > 0.95 * np.pi / 4 * minor_axis * major_axis:
                height, width = 4 * np.sqrt(covariance.diagonal()) / ZOOM
                sizes.append((width, height))
    return sizes


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data")
    parser.add_argument("--split-table")
    options = parser.parse_args()
    split = TileSplit(options.data, split_table=options.split_table, patient_pattern="^[^-]+")
    reader = TileReader(Labels(["foreground"]), {"0-127": 0, "128-255": 1})
    images = [reader(case) for case in split.train if case.name.startswith(("Normal/", "Polyp/"))]
    sizes = np.array([size for tile in images for size in measure_nuclei(to_rgb(tile.scan), tile.mask[..., 0].T == 0)])
    width, height = np.median(sizes, 0)
    diameter = np.median(np.sqrt(sizes.prod(1)))
    print(f"{len(sizes)} nuclei in {len(images)} images: {diameter:.2f} px ({width:.2f} wide, {height:.2f} high)")
    for microns in NUCLEUS_MICRONS:
        print(f"  at {microns} µm a nucleus: {microns / diameter:.2f} µm per pixel")


if __name__ == "__main__":
    main()
