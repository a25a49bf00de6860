"""Training samples. Sample n depends only on n and the seed, which makes resuming and sharding exact."""

import itertools
import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import ignite.distributed as idist
import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset, Sampler
from tqdm import tqdm

from hbformer_components.data.cache import MASK_SCALE, CachedCase, cache_case
from hbformer_components.data.cases import Case, CaseReader, convert_to_case
from hbformer_components.data.preparation import CACHE_READ_ERRORS, CasePreparer
from hbformer_components.errors import LabelError, SplitError
from hbformer_components.transforms import ScanPreprocessor, Slicing
from hbformer_components.transforms.augmentation import PATCH_SCALE
from hbformer_components.transforms.sample_transform import SampleTransform

_CACHING_THREADS = 2
_MAX_LOADER_WORKERS = 4
# The largest offset of a foreground point from the crop's centre, and of the crop from the image, in crop sizes.
_FOREGROUND_JITTER = 0.3
_BORDER_JITTER = 0.1
# The probabilities that a stack's slice distance is 0, 1 or 2 times the case's. Scans differ, and some are one slice.
_CONTEXT_FACTOR_PROBABILITIES = (0.08, 0.77, 0.15)


class SliceDataset(Dataset):
    """Square patches from the slice cache, from which `SliceAugmentation` takes its crops.

    Any non-negative integer is a valid index. The length, which is that of an epoch, is the number of training slices.

    Args:
        data: the training cases.
        reader: reads the cases that the cache lacks.
        slicing: the bundle's preprocessing spec.
        seed: of the sampling and of `transform`.
        foreground_fraction: the fraction of samples that contain a foreground region. All structures are equally
            likely, and so are all lesions of a structure, whatever their size. The other samples are uniform.
        preprocessor: see `CasePreparer`. It runs before the cache.
        config: see `CasePreparer`.
        transform: see `SampleTransform`.
    """

    def __init__(
        self,
        data: Sequence[Case | Mapping[str, str]],
        reader: CaseReader,
        slicing: Slicing,
        seed: int = 0,
        foreground_fraction: float = 0.7,
        preprocessor: ScanPreprocessor | None = None,
        config: Mapping[str, Any] | None = None,
        transform: Any = None,
    ) -> None:
        if not data:
            raise SplitError("There are no training cases: every patient is in the validation or the test split.")
        self.data = [convert_to_case(item) for item in data]
        self.slicing = slicing
        self.seed = seed
        self.foreground_fraction = foreground_fraction
        self.preparer = CasePreparer(reader, preprocessor, config)
        self.transform = SampleTransform(transform) if transform else None
        # MONAI's transforms are not all thread-safe.
        thread_count = 1 if self.preparer.has_transforms else _CACHING_THREADS
        # The first process of each machine fills the cache while the others wait.
        with idist.one_rank_first(local=True), ThreadPoolExecutor(thread_count) as pool:
            cached_cases = pool.map(lambda case: cache_case(case, self.preparer, slicing), self.data)
            self.cached_cases = list(tqdm(cached_cases, "Preparing", len(data), unit="case", delay=1, disable=None))
        self._cumulative_slice_counts = np.cumsum([cached.slice_count for cached in self.cached_cases])
        regions_by_id = defaultdict(list)
        for cached in self.cached_cases:
            for label_id, points in zip(cached.region_ids, cached.region_points, strict=True):
                regions_by_id[int(label_id)].append((cached, points))
        if not regions_by_id:
            raise LabelError("The training masks contain only background. Check the masks and mask_values.")
        self._present_ids = list(regions_by_id)
        self._regions_by_structure = list(regions_by_id.values())

    def list_unannotated_names(self) -> list[str]:
        """Return the names of the bundle's structures that the masks do not annotate."""
        return self.preparer.list_unannotated_names(self.data, self._present_ids)

    def __len__(self) -> int:
        return int(self._cumulative_slice_counts[-1])

    def __getitem__(self, sample_number: int) -> dict[str, torch.Tensor]:
        """Return ``image``, (stack slices · C, S, S), and ``label``, (1, `MASK_SCALE` · S, `MASK_SCALE` · S)."""
        generator = np.random.default_rng((self.seed, sample_number))
        cached, slice_index, point = self._sample_location(generator)
        try:
            image, mask = cached.open_arrays()
        except CACHE_READ_ERRORS:
            image, mask = cache_case(cached.case, self.preparer, self.slicing).open_arrays()
        patch_size = round(self.slicing.crop_size * PATCH_SCALE)
        center = self._sample_patch_center(generator, np.array(image.shape[2:]), point)
        corner = np.rint(center - patch_size / 2).astype(int)

        step = cached.context_step * generator.choice([0, 1, 2], p=_CONTEXT_FACTOR_PROBABILITIES)
        step *= generator.choice([-1, 1])
        slice_indices = np.array([slice_index])
        stack_indices = self.slicing.get_stack_indices(slice_indices, int(step), cached.slice_count)[0]
        image_patch = _extract_padded_patch(image, stack_indices, corner, patch_size).flatten(0, 1)
        label_patch = _extract_padded_patch(mask, slice_indices, corner * MASK_SCALE, patch_size * MASK_SCALE)
        if self.transform is not None:
            image_patch, label_patch = self.transform(image_patch, label_patch, generator)
        return {"image": image_patch, "label": label_patch}

    def _sample_location(self, generator: np.random.Generator) -> tuple[CachedCase, int, np.ndarray | None]:
        """Return a case, a slice index, and the row and column of a foreground point or None."""
        if generator.random() < self.foreground_fraction:
            regions = self._regions_by_structure[generator.integers(len(self._regions_by_structure))]
            cached, points = regions[generator.integers(len(regions))]
            point = generator.choice(points)
            return cached, int(point[0]), point[1:]
        case_index = np.searchsorted(self._cumulative_slice_counts, generator.integers(len(self)), "right")
        cached = self.cached_cases[case_index]
        return cached, int(generator.integers(cached.slice_count)), None

    def _sample_patch_center(
        self, generator: np.random.Generator, image_size: np.ndarray, point: np.ndarray | None
    ) -> np.ndarray:
        crop_size = self.slicing.crop_size
        if point is None:
            center = generator.uniform(0, image_size)
        else:
            center = point + generator.uniform(-1, 1, 2) * _FOREGROUND_JITTER * crop_size
        max_offset = np.abs(image_size - crop_size) / 2 + _BORDER_JITTER * crop_size * generator.random(2)
        return np.clip(center, image_size / 2 - max_offset, image_size / 2 + max_offset)


def _extract_padded_patch(array: np.ndarray, slice_indices: np.ndarray, corner: np.ndarray, size: int) -> torch.Tensor:
    """Return a square of the given slices, with zeros where it lies outside `array`."""
    patch = np.zeros((len(slice_indices), *array.shape[1:-2], size, size), array.dtype)
    top, left = np.maximum(corner, 0)
    top_padding, left_padding = np.maximum(-corner, 0)
    content = array[slice_indices, ..., top : corner[0] + size, left : corner[1] + size]
    height, width = content.shape[-2:]
    patch[..., top_padding : top_padding + height, left_padding : left_padding + width] = content
    return torch.from_numpy(patch)


class InfiniteDistributedSampler(Sampler[int]):
    """Yields this process's sample numbers, after skipping its first `start_index` samples."""

    def __init__(self) -> None:
        self.start_index = 0
        self.rank = idist.get_rank()
        self.world_size = idist.get_world_size()

    def __iter__(self) -> Iterator[int]:
        return itertools.count(self.start_index * self.world_size + self.rank, self.world_size)


class SampleLoader(DataLoader):
    """An infinite stream of batches from a dataset that accepts any index, so that workers never restart.

    Its length is the number of steps in an epoch. For a GPU, workers fill pinned memory ahead of the step. On a CPU
    they would only compete with the step for cores.
    """

    sampler: InfiniteDistributedSampler
    batch_size: int

    def __init__(self, dataset: Dataset, batch_size: int, device: torch.device | str = "cpu") -> None:
        is_cuda = torch.device(device).type == "cuda"
        worker_count = min(_MAX_LOADER_WORKERS, torch.get_num_threads()) if is_cuda else 0
        sampler = InfiniteDistributedSampler()
        super().__init__(dataset, batch_size, sampler=sampler, num_workers=worker_count, pin_memory=is_cuda)

    def __len__(self) -> int:
        return math.ceil(len(self.dataset) / (self.batch_size * self.sampler.world_size))  # type: ignore[arg-type]

    def seek(self, batch_index: int) -> None:
        """Make the next iterator start at the batch `batch_index`."""
        self.sampler.start_index = batch_index * self.batch_size
