"""The fingerprint of a dataset in class directories."""

import itertools
from collections import Counter
from dataclasses import dataclass
from statistics import median_low

from tqdm import tqdm

from hbformer_components.data.cases import CaseReader, read_pair
from hbformer_components.data.layouts.class_directories import TileCase
from hbformer_components.data.layouts.volumes import DatasetIndex
from hbformer_components.errors import LabelError, UserError
from hbformer_components.labels import Labels, is_same_name
from hbformer_components.transforms.tiling import SMALLEST_TILE, to_rgb


@dataclass(frozen=True)
class TileDatasetFingerprint:
    """The number of images in each class, the smaller dimension of each image, and a message for each problem."""

    class_counts: Counter[str]
    image_sizes: list[int]
    problems: list[str]

    @property
    def tile_size(self) -> int:
        """The median image size: a typical image is one tile, as in EBHI-Seg."""
        return max(median_low(self.image_sizes), SMALLEST_TILE)

    def sort_class_names(self, template_classes: Labels) -> list[str]:
        """Return the class names, those of `template_classes` first and in its order, so that its weights still fit."""
        last_id = len(template_classes.names) + 1
        return sorted(self.class_counts, key=lambda name: (template_classes.find_id(name) or last_id, name))


def compute_tile_fingerprint(index: DatasetIndex, reader: CaseReader) -> TileDatasetFingerprint:
    """Read every image and mask as training does.

    Raises:
        ConfigError: before any image is read, if there are more classes than a bundle supports.
    """
    class_counts = Counter(case.class_name for case in index.cases if isinstance(case, TileCase))
    classes = Labels(list(class_counts))
    problems = [
        f"The directories {first!r} and {second!r} name the same class. Merge or rename them."
        for first, second in itertools.combinations(classes.names, 2)
        if is_same_name(first, second)
    ]
    if len(class_counts) < 2:
        problems.append(f"Classification needs at least 2 class directories, found {len(class_counts)}.")

    image_sizes = []
    for case in tqdm(index.cases, "Checking", unit="image", delay=1, disable=None):
        try:
            scan, values = read_pair(case)
            image_sizes.append(min(to_rgb(scan, case.images[0]).shape[:2]))
            if not reader.convert_to_ids(values, case).any() and values.any():
                raise LabelError(f"{case.masks[0]}: the maximum value is {values.max()}, expected 1 or 128 to 255")
        except UserError as error:
            problems.append(str(error))
    return TileDatasetFingerprint(class_counts, image_sizes, problems)
