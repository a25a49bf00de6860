"""The slice cache: each case is preprocessed once into files that training maps into memory."""

import zipfile
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch

from hbformer_components.data.cases import Case
from hbformer_components.data.digests import get_cache_directory
from hbformer_components.data.preparation import (
    CACHE_READ_ERRORS,
    CasePreparer,
    compute_key,
    get_file_stamps,
    write_array,
)
from hbformer_components.errors import prefix_input_errors
from hbformer_components.files import write_atomically
from hbformer_components.labels import Labels
from hbformer_components.morphology.components import find_components
from hbformer_components.morphology.voxels import compute_label_statistics
from hbformer_components.transforms import Slicing

# Masks have this multiple of the image's resolution, so that augmentation does not round a small outline twice.
MASK_SCALE = 2
POINTS_PER_REGION = 64
_SLAB_SIZE = 16


@dataclass(frozen=True)
class CachedCase:
    """One case in the cache. A foreground region is one lesion, or all voxels of another structure.

    Args:
        case: the source of the files.
        directory: contains `image.npy`, (slices, C, H, W) from 0 to 1, and `mask.npy`, (slices, 2H, 2W).
        slice_count: the length of both arrays.
        context_step: the distance in slices between the members of a 2.5D stack.
        region_ids: the label id of each foreground region.
        region_points: voxels of each region, (regions, points, 3) as slice, row and column of the image.
    """

    case: Case
    directory: Path
    slice_count: int
    context_step: int
    region_ids: np.ndarray
    region_points: np.ndarray

    def open_arrays(self) -> tuple[np.ndarray, np.ndarray]:
        """Map the image and the mask into memory."""
        return np.load(self.directory / "image.npy", mmap_mode="r"), np.load(self.directory / "mask.npy", mmap_mode="r")


def cache_case(case: Case, preparer: CasePreparer, slicing: Slicing) -> CachedCase:
    """Return `case` from the cache. It is written first if its files are missing, truncated or outdated."""
    directory = get_cache_directory() / "slices" / preparer.compute_cache_key(case, slicing)
    index_path = directory / f"index-{compute_key(get_file_stamps(case))}.npz"
    try:
        return _read_case(case, index_path)
    except (*CACHE_READ_ERRORS, zipfile.BadZipFile):
        directory.mkdir(0o700, parents=True, exist_ok=True)
    for stale_path in set(directory.glob("index-*")) - {index_path}:
        stale_path.unlink(missing_ok=True)
    _write_case(case, preparer, slicing, index_path)
    return _read_case(case, index_path)


def _read_case(case: Case, index_path: Path) -> CachedCase:
    with index_path.open("rb") as file, np.load(file) as index:
        slice_count = int(index["slices"])
        cached = CachedCase(case, index_path.parent, slice_count, int(index["step"]), index["ids"], index["points"])
    cached.open_arrays()
    return cached


def _write_case(case: Case, preparer: CasePreparer, slicing: Slicing, index_path: Path) -> None:
    """Write the index last, so that it marks the arrays as current."""
    labelled = preparer.read_case(case)
    with prefix_input_errors(case.images[0]):
        stack = slicing.extract_slices(labelled.scan)
    mask = stack.crop(labelled.mask)
    slabs = np.split(np.arange(len(stack)), range(_SLAB_SIZE, len(stack), _SLAB_SIZE))
    write_array(index_path.with_name("image.npy"), torch.cat([stack.read(slab).half() for slab in slabs]).numpy())
    rows = _compute_nearest_indices(mask.shape[1], stack.size[0] * MASK_SCALE)
    columns = _compute_nearest_indices(mask.shape[2], stack.size[1] * MASK_SCALE)
    write_array(index_path.with_name("mask.npy"), np.stack([plane[rows][:, columns] for plane in mask]))

    region_ids, points = _sample_region_points(mask, preparer.reader.labels)
    points = ((points + 0.5) * (len(stack), *stack.size) / mask.shape).astype(np.int32)
    with write_atomically(index_path) as partial_path:
        np.savez(partial_path, slices=len(stack), step=stack.context_step, ids=region_ids, points=points)


def _compute_nearest_indices(source_length: int, target_length: int) -> np.ndarray:
    return ((np.arange(target_length) + 0.5) * source_length / target_length).astype(np.intp)


def _sample_region_points(mask: np.ndarray, labels: Labels) -> tuple[np.ndarray, np.ndarray]:
    """Return the label id of each foreground region, and random voxel indices in it, (regions, points, 3)."""
    generator = np.random.default_rng(0)
    statistics = compute_label_statistics(mask)
    region_ids = []
    points = []
    for label_id in labels.ids:
        if (label_box := statistics.get_bounding_box([label_id])) is None:
            continue
        regions = [(label_box, mask[label_box] == label_id)]
        if label_id in labels.lesions:
            regions = [(lesion.box, lesion.mask) for lesion in find_components(mask, [label_id])]
        for box, region_mask in regions:
            flat_indices = generator.choice(np.flatnonzero(region_mask), POINTS_PER_REGION)
            indices = np.stack(np.unravel_index(flat_indices, region_mask.shape), 1)
            region_ids.append(label_id)
            points.append(indices + [axis_slice.start for axis_slice in box])
    return np.array(region_ids, int), np.array(points).reshape(-1, POINTS_PER_REGION, 3)
