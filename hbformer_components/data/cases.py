"""Labelled cases on disk, and their readers."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np

from hbformer_components.data import transunet
from hbformer_components.data.masks import align_mask, find_values, map_values
from hbformer_components.data.segment_names import read_value_names
from hbformer_components.data.value_tables import THRESHOLD_MASK_VALUES, build_value_table, parse_mask_values
from hbformer_components.errors import LabelError
from hbformer_components.io import Scan, read_channels, read_mask
from hbformer_components.io.source import split_file_name
from hbformer_components.labels import Labels


@dataclass(frozen=True)
class Case:
    """An image and its reference mask.

    Args:
        name: unique within its dataset.
        patient: cases with the same patient are in the same split.
        images: one file or DICOM directory; a file for each channel of a volume; or a file for each slice of a stack.
        masks: one file, or a file for each slice of a stack.
        collection: `"synapse"` or `"lits"` for a case in the original layout of that dataset.
        split: `"train"`, `"validation"` or `"test"`, if the dataset states it.
        value_names: the dataset's names of the mask values.
        regions: for each region of an nnU-Net dataset, the mask values that it consists of.
        has_per_file_values: the values are positions in a viewer's segment list, so only their names are meaningful.
        has_assumed_names: `value_names` are inferred from the file names, and no description confirms them.
    """

    name: str
    patient: str
    images: tuple[Path, ...]
    masks: tuple[Path, ...]
    collection: str = ""
    split: str | None = None
    value_names: Mapping[int, str] = field(default_factory=dict)
    regions: Mapping[str, Sequence[int]] = field(default_factory=dict)
    has_per_file_values: bool = False
    has_assumed_names: bool = False


def convert_to_case(item: Case | Mapping[str, str]) -> Case:
    """Convert an entry of a MONAI datalist, which MONAI Label passes, to a `Case`."""
    if isinstance(item, Case):
        return item
    image_path = Path(item["image"])
    mask_path = Path(item["label"])
    name = split_file_name(image_path.name)[0]
    value_names = read_value_names(mask_path)
    return Case(name, name, (image_path,), (mask_path,), value_names=value_names, has_per_file_values=bool(value_names))


@dataclass(frozen=True)
class LabelledScan:
    """A case in memory. `mask` holds the bundle's ids or `IGNORE_ID`, as uint8 (X, Y, Z) on the grid of `scan`."""

    case: Case
    scan: Scan
    mask: np.ndarray


def read_pair(case: Case) -> tuple[Scan, np.ndarray]:
    """Read the image of `case`, and its mask on the image's grid with the values as stored, (C, X, Y, Z)."""
    if case.images[0].suffix in transunet.SUFFIXES:
        return transunet.read_pair(case.images)
    images = [read_channels(path) for path in case.images]
    scan = images[0]
    if scan.is_2d_image and len(case.masks) == len(images):
        scan = stack_images_2d(images, case.images)
    elif len(images) > 1:
        channels = [align_mask(image, scan, path) for image, path in zip(images, case.images, strict=True)]
        scan = replace(scan, voxels=np.concatenate(channels))
    mask = stack_images_2d([read_mask(path) for path in case.masks], case.masks)
    # Some LiTS masks match their volume voxel by voxel, but have a different affine.
    return scan, align_mask(mask, scan, case.masks[0], trust_indices=case.collection == "lits")


def stack_images_2d(images: Sequence[Scan], paths: Sequence[Path]) -> Scan:
    """Stack 2D images along Z. A single image or volume is returned unchanged; grey images are broadcast to RGB."""
    if len(images) == 1:
        return images[0]
    expected_size = images[0].voxels.shape[1:3]
    for image, path in zip(images, paths, strict=True):
        if (size := image.voxels.shape[1:3]) != expected_size:
            raise LabelError(
                f"{path}: the size is {size} pixels, expected {expected_size} as in the rest of its stack."
            )
    slices = np.broadcast_arrays(*(image.voxels[..., 0].transpose(0, 2, 1) for image in images))
    return replace(images[0], voxels=np.stack(slices, 1).transpose(0, 3, 2, 1))


@dataclass(frozen=True)
class CaseReader:
    """Read cases, and convert their mask values to a bundle's ids.

    Args:
        labels: the bundle's structures. Values that the dataset names are matched with them by name.
        mask_values: ids keyed by value (``"128"``), range (``"128-255"``), colour (``"255,0,0"``) or value name
            (``"lesion"``). With None, unnamed values are ids.
    """

    labels: Labels
    mask_values: Mapping[str, int] | None = None

    def __post_init__(self) -> None:
        parse_mask_values(self.mask_values, self.labels)

    def __call__(self, case: Case) -> LabelledScan:
        scan, values = read_pair(case)
        if case.collection == "synapse" and case.has_assumed_names:
            _check_raw_btcv_values(values, case.masks[0])
        return LabelledScan(case, scan, self.convert_to_ids(values, case))

    def build_value_table(self, case: Case) -> dict[int, int]:
        """Return the id of each packed mask value of `case`."""
        return build_value_table(self.labels, self.mask_values, case.value_names, case.has_per_file_values)

    def find_annotated_ids(self, case: Case) -> set[int]:
        """Return the ids that the value names of `case` cover, or all ids if its values have no names."""
        if not case.value_names:
            return set(self.labels.ids)
        table = self.build_value_table(case)
        named_ids = {table.get(value) for value in case.value_names}
        return {
            label_id
            for label_id in self.labels.ids
            if label_id in named_ids or self.labels.get_name(label_id) in case.regions
        }

    def convert_to_ids(self, values: np.ndarray, case: Case) -> np.ndarray:
        """Convert the stored (C, X, Y, Z) mask of `case` to uint8 ids, (X, Y, Z)."""
        table = self.build_value_table(case)
        mask = map_values(values, table, case.masks, case.value_names)
        if not case.value_names and self._is_threshold(table):
            # A threshold at 128 would empty a 0/1 mask, and a dataset can mix those with anti-aliased masks.
            file_count = len(case.masks)
            files = zip(np.array_split(values, file_count, -1), np.array_split(mask, file_count, -1), strict=True)
            for stored, ids in files:
                if stored.max() == 1:
                    ids[...] = stored[0]
        return mask

    def _is_threshold(self, table: Mapping[int, int]) -> bool:
        return parse_mask_values(THRESHOLD_MASK_VALUES, self.labels)[0].items() <= table.items()


def _check_raw_btcv_values(values: np.ndarray, path: Path) -> None:
    organ_count = len(transunet.STRUCTURE_NAMES)
    if values.max() == organ_count and len(find_values(values, path)) == organ_count + 1:
        raise LabelError(
            f"{path}: the file name is that of raw BTCV (13 values), but the values are 1 to {organ_count}, as "
            "in a converted copy. Name the values in the labels entry of a dataset.json."
        )


class CaseDataset:
    """Whole cases for validation and evaluation, sorted by patient."""

    def __init__(self, data: Sequence[Case | Mapping[str, str]], reader: CaseReader) -> None:
        self.data = sorted(map(convert_to_case, data), key=lambda case: case.patient)
        self.reader = reader

    def __len__(self) -> int:
        return len(self.data)

    def __getitem__(self, index: int) -> LabelledScan:
        return self.reader(self.data[index])
