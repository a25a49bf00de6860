"""Discovery of the cases of a dataset of volumes or 2D slices."""

import re
from collections import defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from PIL import UnidentifiedImageError

from hbformer_components.data import transunet
from hbformer_components.data.cases import Case
from hbformer_components.data.layouts.descriptions import read_description
from hbformer_components.data.layouts.pairing import (
    Pair,
    find_stated_split,
    get_natural_sort_key,
    get_path_keys,
    is_monai_label_prediction,
    list_files,
    make_keys_unique,
    pair_files,
)
from hbformer_components.data.patients import find_patients
from hbformer_components.data.public_datasets import is_collection_compatible
from hbformer_components.data.segment_names import read_value_names
from hbformer_components.errors import DatasetError, InputError
from hbformer_components.io.images_2d import open_image_2d
from hbformer_components.io.source import split_file_name

BTCV_NAMES = (
    *("spleen", "right kidney", "left kidney", "gallbladder", "esophagus", "liver", "stomach", "aorta"),
    *("inferior vena cava", "portal and splenic veins", "pancreas", "right adrenal gland", "left adrenal gland"),
)
# Layout name, collection, a pattern for "IMAGE_FILE MASK_FILE" that captures the patient, and the value names.
_PUBLIC_LAYOUTS = (
    ("BTCV", "synapse", r"(?:img|label)(\d{4})\.nii.* label\1\.nii.*", dict(enumerate(BTCV_NAMES, 1))),
    ("LiTS", "lits", r"(?:volume|segmentation)-(\d+)\.nii.* segmentation-\1\.nii.*", {1: "liver", 2: "tumour"}),
)


@dataclass(frozen=True)
class DatasetIndex:
    """The name of a dataset's layout, its cases, and a message for each file that is not used."""

    layout: str
    cases: list[Case]
    left_out: list[str] = field(default_factory=list)


def find_cases(
    data: Path | str,
    patient_pattern: str | None = None,
    patient_table: Path | str | None = None,
    allow_masks_only: bool = False,
) -> DatasetIndex:
    """Find the labelled cases in a directory or a MONAI datalist.

    Args:
        patient_pattern: a regular expression whose first group, searched in a case's name, is its patient.
        patient_table: a CSV file with the columns ``case`` and ``patient``.
        allow_masks_only: if `data` has no pairs, treat each file as a mask that is also its own image.

    Raises:
        DatasetError: if there is no labelled case, or the patients are ambiguous.
    """
    data = Path(data).expanduser().absolute()
    if not data.exists():
        raise DatasetError(f"{data}: no such file or directory")
    description_path = data if data.suffix.lower() == ".json" else data / "dataset.json"
    if description_path.is_file():
        index = _index_description(description_path)
    else:
        index = _index_transunet(data) or _index_pairs(data)
    if allow_masks_only and not index.cases:
        index = _index_masks(data)
    if not index.cases:
        example = f" ({index.left_out[0]})" if index.left_out else ""
        raise DatasetError(f"{data}: found no image with a mask{example}. Use directories named images and labels.")
    index = _identify_public_layout(index)
    cases = _add_segment_names(index.cases)
    patients = find_patients(cases, patient_pattern, patient_table)
    cases = [replace(case, patient=patient) for case, patient in zip(cases, patients, strict=True)]
    return replace(index, cases=_stack_2d_cases(cases))


def _create_case(pair: Pair) -> Case:
    return Case(pair.key, pair.key, pair.images, (pair.mask,), split=pair.split)


def _index_description(path: Path) -> DatasetIndex:
    description = read_description(path)
    cases = [
        replace(_create_case(pair), value_names=description.value_names, regions=description.regions)
        for pair in description.pairs
    ]
    return DatasetIndex(path.name, cases, description.left_out)


def _index_transunet(root: Path) -> DatasetIndex | None:
    files = defaultdict(list)
    for directory, pattern, split in (("train_npz", "case*.npz", None), ("test_vol_h5", "case*.h5", "test")):
        for file in sorted((root.parent if root.name == directory else root).glob(f"**/{directory}/{pattern}")):
            files[re.split("[_.]", file.name)[0].removeprefix("case"), split].append(file)
    cases = []
    for (name, split), group in files.items():
        paths = tuple(sorted(group, key=get_natural_sort_key))
        cases.append(Case(name, name, paths, paths, "synapse", split, transunet.VALUE_NAMES))
    return DatasetIndex("TransUNet", cases) if cases else None


def _index_pairs(root: Path) -> DatasetIndex:
    pairs, left_out = pair_files(root, list_files(root))
    return DatasetIndex("images and masks", [_create_case(pair) for pair in pairs], left_out)


def _index_masks(data: Path) -> DatasetIndex:
    root = data.parent if data.is_file() else data
    files = [data] if data.is_file() else list(list_files(data))
    pairs = [
        Pair(
            "/".join(filter(None, get_path_keys(root, file))) or file.name, (file,), file, find_stated_split(root, file)
        )
        for file in files
        if file.parent == root or not is_monai_label_prediction(file)
    ]
    pairs = sorted(make_keys_unique(pairs), key=lambda pair: get_natural_sort_key(pair.key))
    return DatasetIndex("masks", [_create_case(pair) for pair in pairs])


def _identify_public_layout(index: DatasetIndex) -> DatasetIndex:
    """Identify raw BTCV and LiTS by their file names. Value names from a description take precedence."""
    for layout, collection, pattern, default_names in _PUBLIC_LAYOUTS:
        matches = [
            match
            for case in index.cases
            if (match := re.fullmatch(pattern, f"{case.images[0].name} {case.masks[0].name}", re.IGNORECASE))
        ]
        described_names = index.cases[0].value_names
        has_unique_ids = len({match[1] for match in matches}) == len(index.cases)
        if has_unique_ids and is_collection_compatible(collection, described_names):
            cases = [
                replace(
                    case,
                    name=match[1],
                    collection=collection,
                    value_names=described_names or default_names,
                    has_assumed_names=not described_names,
                )
                for case, match in zip(index.cases, matches, strict=True)
            ]
            return DatasetIndex(layout, cases, index.left_out)
    return index


def _add_segment_names(cases: Sequence[Case]) -> list[Case]:
    """Replace the value names of each case whose mask has segment names."""
    segment_names = [read_value_names(case.masks[0]) for case in cases]
    named_values = {item for names in segment_names for item in names.items()}
    is_consistent = len(named_values) == len(dict(named_values))
    return [
        replace(case, value_names=names, has_per_file_values=not is_consistent) if names else case
        for case, names in zip(cases, segment_names, strict=True)
    ]


def _stack_2d_cases(cases: Sequence[Case]) -> list[Case]:
    """Merge the 2D cases of each patient, split and image size into one case, which is scored as a whole."""
    stacks: dict[Hashable, list[Case]] = defaultdict(list)
    for case in cases:
        if len(case.images) == 1 and split_file_name(case.images[0].name)[1] == "image_2d":
            stacks[case.patient, case.split, _read_image_size(case.images[0]), *case.value_names.items()].append(case)
        else:
            stacks[id(case)].append(case)
    names = {case.name for case in cases}
    stacked_cases = []
    for stack in stacks.values():
        case = stack[0]
        if len(stack) > 1:
            name = case.name if case.patient in names else case.patient
            names.add(name)
            images = tuple(member.images[0] for member in stack)
            masks = tuple(member.masks[0] for member in stack)
            case = replace(case, name=name, images=images, masks=masks)
        stacked_cases.append(case)
    return stacked_cases


def _read_image_size(path: Path) -> tuple[int, int] | None:
    """Return the size in pixels, or None for a damaged file, whose error is reported when its case is read.

    Raises:
        InputError: if the image exceeds the size limit.
    """
    try:
        with open_image_2d(path) as image:
            return image.size
    except OSError:
        return None
    except InputError as error:
        if isinstance(error.__cause__, UnidentifiedImageError):
            return None
        raise InputError(f"{path}: {error}") from error
