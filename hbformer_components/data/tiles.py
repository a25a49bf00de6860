"""Reading labelled 2D tissue images, and sampling training tiles from them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import ignite.distributed as idist
import numpy as np
import torch
from torch.utils.data import Dataset
from tqdm import tqdm

from hbformer_components.data.cases import Case, CaseReader, convert_to_case
from hbformer_components.data.digests import get_cache_directory
from hbformer_components.data.layouts.class_directories import TileCase
from hbformer_components.data.preparation import CACHE_READ_ERRORS, CasePreparer, get_file_stamps, write_array
from hbformer_components.errors import LabelError, SplitError
from hbformer_components.labels import Labels
from hbformer_components.transforms import ScanPreprocessor
from hbformer_components.transforms.sample_transform import SampleTransform
from hbformer_components.transforms.tiling import Tiling, pad_by_reflection, to_rgb

NO_CLASS = -1
_UINT8_MAX = 255


def get_class_index(case: Case, classes: Labels) -> int:
    """Return the zero-based index of a case's class, or `NO_CLASS` for a case with a mask only, as in MONAI Label."""
    if not isinstance(case, TileCase):
        return NO_CLASS
    if (class_id := classes.find_id(case.class_name)) is None:
        raise LabelError(
            f"The class directory {case.class_name!r} is none of the bundle's classes ({', '.join(classes.names)}). "
            "Create a bundle for other classes with `hbformer new --like ebhi`."
        )
    return class_id - 1


@dataclass(frozen=True)
class TileReader(CaseReader):
    """Also accepts masks that contain the ids themselves, as MONAI Label's do. A threshold at 128 would empty them."""

    def convert_to_ids(self, values: np.ndarray, case: Case) -> np.ndarray:
        contains_ids = values.max() <= len(self.labels.ids)
        return CaseReader(self.labels, None if contains_ids else self.mask_values).convert_to_ids(values, case)


class TileDataset(Dataset):
    """Tiles for `TileAugmentation`. Any non-negative integer is a valid index, and an epoch has one sample per image.

    Args:
        data: the training cases. Each is decoded once, into the cache. An image larger than a tile gives random crops.
        reader: reads the cases that the cache lacks.
        classes: the bundle's tissue classes.
        tiling: the bundle's preprocessing spec.
        seed: of the sampling and of `transform`.
        oversampling: from 0, where all images are equally likely, to 1, where all classes are.
        preprocessor: see `CasePreparer`. It runs before the cache.
        config: see `CasePreparer`.
        transform: see `SampleTransform`.
    """

    def __init__(
        self,
        data: Sequence[Case | Mapping[str, str]],
        reader: CaseReader,
        classes: Labels,
        tiling: Tiling,
        seed: int = 0,
        oversampling: float = 0.0,
        preprocessor: ScanPreprocessor | None = None,
        config: Mapping[str, Any] | None = None,
        transform: Any = None,
    ) -> None:
        if not data:
            raise SplitError("There are no training images: every patient is in the validation or the test split.")
        self.data = [convert_to_case(item) for item in data]
        self.classes = classes
        self.tile_size = tiling.tile_size
        self.seed = seed
        self.preparer = CasePreparer(reader, preprocessor, config)
        self.transform = SampleTransform(transform) if transform else None
        self.class_indices = np.array([get_class_index(case, classes) for case in self.data])
        self._class_counts = np.array([np.sum(self.class_indices == index) for index in range(len(classes.names))])
        self._cumulative_weights = self._compute_case_weights(oversampling).cumsum()
        self.cache_paths = [self._get_cache_path(case) for case in self.data]
        self._present_ids: set[int] = set()
        with idist.one_rank_first(local=True):
            for index in tqdm(range(len(self.data)), "Preparing", unit="image", delay=1, disable=None):
                mask = self._open_case(index)[..., 3]
                self._present_ids |= {one for one in set(reader.labels.ids) - self._present_ids if one in mask}

    def list_unannotated_names(self) -> list[str]:
        """Return the names of the structures that the masks do not annotate, and of the classes that have no image."""
        names = self.preparer.list_unannotated_names(self.data, self._present_ids)
        if self._class_counts.any():
            names += [name for name, count in zip(self.classes.names, self._class_counts, strict=True) if not count]
        return names

    def compute_class_weights(self, power: float) -> list[float]:
        """Return loss weights that are proportional to the class sizes to the `-power`, and average 1 over samples."""
        sampling_weights = np.diff(self._cumulative_weights, prepend=0)
        mean_weight = np.average(self._compute_case_weights(power), weights=sampling_weights)
        return (self._class_counts.clip(1) ** -float(power) / mean_weight).tolist()

    def __len__(self) -> int:
        return len(self.data)

    def __getitem__(self, sample_number: int) -> dict[str, torch.Tensor]:
        """Return ``image``, (3, S, S) from 0 to 255, ``label``, uint8 (1, S, S), and the index ``class``."""
        generator = np.random.default_rng((self.seed, sample_number))
        index = int(np.searchsorted(self._cumulative_weights, generator.random() * self._cumulative_weights[-1]))
        size = self.tile_size
        pixels = pad_by_reflection(self._open_case(index), size)
        top, left = (generator.integers(length - size + 1) for length in pixels.shape[:2])
        tile = torch.from_numpy(pixels[top : top + size, left : left + size].transpose(2, 0, 1).copy())
        image, label = tile.split((3, 1))
        if self.transform is not None:
            image, label = self.transform(image / _UINT8_MAX, label, generator)
            image = image * _UINT8_MAX
        return {"image": image, "label": label, "class": torch.tensor(self.class_indices[index])}

    def _compute_case_weights(self, power: float) -> np.ndarray:
        class_sizes = self._class_counts.clip(1)[self.class_indices]
        return np.where(self.class_indices == NO_CLASS, 1, class_sizes ** -float(power))

    def _get_cache_path(self, case: Case) -> Path:
        return get_cache_directory() / "tiles" / f"{self.preparer.compute_cache_key(case, get_file_stamps(case))}.npy"

    def _open_case(self, index: int) -> np.ndarray:
        """Map a case into memory as uint8 (H, W, 4), with RGB and the ids. A missing or truncated file is written."""
        path = self.cache_paths[index]
        try:
            return np.load(path, mmap_mode="r")
        except CACHE_READ_ERRORS:
            path.parent.mkdir(0o700, parents=True, exist_ok=True)
        case = self.data[index]
        labelled = self.preparer.read_case(case)
        write_array(path, np.dstack((to_rgb(labelled.scan, case.images[0]), labelled.mask[..., 0].T)))
        return np.load(path, mmap_mode="r")
