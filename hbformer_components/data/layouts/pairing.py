"""Pairing of images with masks by their paths, for datasets that do not list their pairs."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from hbformer_components.data.segment_names import DATASTORE_FILE_NAME
from hbformer_components.io.dicom.headers import has_dicom_signature
from hbformer_components.io.directories import walk_directory
from hbformer_components.io.source import split_file_name

_IMAGE_WORDS = "images?|imgs?|volumes?|vols?|scans?|imaging"
_MASK_WORDS = "labels?|masks?|segmentations?|segs?|gts?|annotations?|ground.?truths?"
_ROLE_WORD = re.compile(
    f"(?<![a-z])(?:(?P<mask>{_MASK_WORDS})|{_IMAGE_WORDS})(?P<split>tr|ts|val?)?(?![a-z])", re.IGNORECASE
)
_SPLIT_SUFFIXES = {"tr": "train", "ts": "test", "va": "validation", "val": "validation"}
# Matches `test`, `TestSet`, `val_2`, `testA` and `Training Batch 1`, but not `testis` or `test_retest`.
_SPLIT_DIRECTORY = re.compile(
    r"(?:(?P<train>train(?:ing)?)|(?P<validation>val(?:id(?:ation)?)?)|(?P<test>test(?:ing)?|hold.?out|held.?out))"
    r"(?:[-_. ]*(?:(?:data)?set|data|batch|cases|split|part|\d+))*(?:[-_. ][a-z]|(?-i:[A-Z]))?",
    re.IGNORECASE,
)
_CHANNEL_SUFFIX = re.compile(r"_000\d$")
_WHOLE_PATH = slice(None)
_FILE_STEM = slice(-1, None)
_DIRECTORIES = slice(None, -1)


@dataclass(frozen=True)
class Pair:
    """An image and its mask. `key` is the part of the path that they share, without role words such as `images`."""

    key: str
    images: tuple[Path, ...]
    mask: Path
    split: str | None = None


@dataclass(frozen=True)
class _File:
    path: Path
    keys: tuple[str, ...]
    split: str | None
    is_mask: bool

    @property
    def directory_key(self) -> str:
        return _join_keys(self.keys[_DIRECTORIES]).casefold()


def get_natural_sort_key(text: str | Path) -> list[str | int]:
    """Return a sort key that orders `slice2` before `slice10`."""
    return [int(part) if index % 2 else part.casefold() for index, part in enumerate(re.split(r"(\d+)", str(text)))]


def get_stem_key(name: str) -> str:
    """Return a file name without its suffix and role words: `img0001.nii.gz` and `label0001.nii` both give `0001`."""
    return re.sub(r"[-_. ]{2,}", "_", _ROLE_WORD.sub("", split_file_name(name)[0])).strip("-_. ")


def get_path_keys(root: Path, file: Path) -> tuple[str, ...]:
    """Return the directories of `file` that can name a case (`p1` and `volume-1`, not `imagesTr`), and its stem."""
    directories = file.relative_to(root).parent.parts
    keys = (key for directory in directories if (key := get_stem_key(directory)) == directory or key.isdigit())
    return (*keys, get_stem_key(file.name))


def parse_split_directory(name: str) -> str | None:
    """Return the split that a directory name states: `test`, `test_images` and `imagesTs` all give `"test"`."""
    role = _ROLE_WORD.search(name)
    if role and role["split"]:
        return _SPLIT_SUFFIXES[role["split"].lower()]
    match = _SPLIT_DIRECTORY.fullmatch(get_stem_key(name))
    return match.lastgroup if match else None


def remove_split_directories(name: str) -> str:
    """Return a case's or patient's name without its split directories: `train/p1` gives `p1`."""
    *directories, stem = name.split("/")
    return "/".join([*(directory for directory in directories if not parse_split_directory(directory)), stem])


def find_stated_split(root: Path, file: Path) -> str | None:
    """Return the split that the innermost split directory between `root` and `file` states.

    `imagesTr` does not override an outer directory: `test/imagesTr` holds test cases.
    """
    splits = [split for name in file.relative_to(root).parent.parts if (split := parse_split_directory(name))]
    held_out_splits = [split for split in splits if split != "train"]
    return (held_out_splits or splits)[-1] if splits else None


def list_files(root: Path) -> Iterator[Path]:
    """Yield the volumes and 2D images under `root`. A directory of DICOM files is one item."""
    # strict=False, because the lost+found directory of a mounted disk is readable only by root.
    for directory, files in walk_directory(root, strict=False):
        formats = {file: split_file_name(file.name)[1] for file in files}
        yield from (file for file, file_format in formats.items() if file_format not in (None, "dicom"))
        if any(formats[file] == "dicom" or (formats[file] is None and is_dicom_file(file)) for file in files):
            yield directory


def is_dicom_file(path: Path) -> bool:
    if path.name.upper() == "DICOMDIR" or not path.is_file():
        return False
    with path.open("rb") as file:
        return has_dicom_signature(file)


def is_monai_label_prediction(path: Path) -> bool:
    """Return whether `path` is a mask that MONAI Label stored under a tag other than `final`, the submitted masks."""
    tag_directory = path.parent
    if tag_directory.parent.name != "labels" or tag_directory.name == "final":
        return False
    return tag_directory.name == "original" or (tag_directory.parent.parent / DATASTORE_FILE_NAME).is_file()


def pair_files(root: Path, paths: Iterable[Path]) -> tuple[list[Pair], list[str]]:
    """Pair the images and masks among `paths`, which are under `root`.

    Returns:
        The pairs in natural order of their unique keys, and a message for each file that is not used.
    """
    paths = list(paths)
    predictions = dict.fromkeys(filter(is_monai_label_prediction, paths))
    files = _classify_files(root, [path for path in paths if path not in predictions])
    directories = _DirectoryContents(files)
    unpaired = dict.fromkeys(files)
    pairs = []
    for key_part in (_WHOLE_PATH, _FILE_STEM, _DIRECTORIES):
        for per_split in (True, False):
            for images, mask in _find_candidates(unpaired, key_part, per_split):
                if _is_consistent_pair(images[0], mask, key_part, directories):
                    image_paths = tuple(sorted(image.path for image in images))
                    split = images[0].split or mask.split
                    pairs.append(Pair(_join_keys(mask.keys[key_part]), image_paths, mask.path, split))
                    for file in (*images, mask):
                        del unpaired[file]

    messages = [f"{file.path}: no mask" for file in unpaired if not file.is_mask]
    messages += [f"{file.path}: no image" for file in unpaired if file.is_mask]
    messages += [f"{path}: a prediction of MONAI Label, not a submitted mask" for path in predictions]
    return sorted(make_keys_unique(pairs), key=lambda pair: get_natural_sort_key(pair.key)), messages


def make_keys_unique(pairs: Sequence[Pair]) -> list[Pair]:
    """Prefix all keys with their split if splits repeat a key, as `imagesTr/case_1` and `imagesTs/case_1` do."""
    if len({pair.key for pair in pairs}) == len({(pair.key, pair.split) for pair in pairs}):
        return list(pairs)
    return [replace(pair, key=_join_keys([pair.split or "train", pair.key])) for pair in pairs]


class _DirectoryContents:
    """The numbers of images and of masks with each directory key."""

    def __init__(self, files: Iterable[_File]) -> None:
        self.image_counts: dict[str, int] = defaultdict(int)
        self.mask_counts: dict[str, int] = defaultdict(int)
        for file in files:
            (self.mask_counts if file.is_mask else self.image_counts)[file.directory_key] += 1


def _classify_files(root: Path, paths: Sequence[Path]) -> list[_File]:
    directory_roles = [_is_in_mask_directory(root, path) for path in paths]
    # If masks have their own directories, a file in `images` is an image even if its name is GT2001837.
    has_mask_directories = any(directory_roles)
    files = []
    for path, is_mask in zip(paths, directory_roles, strict=True):
        if is_mask is None or not has_mask_directories:
            is_mask = any(word["mask"] for word in _ROLE_WORD.finditer(split_file_name(path.name)[0]))
        files.append(_File(path, get_path_keys(root, path), find_stated_split(root, path), is_mask))
    return files


def _is_in_mask_directory(root: Path, path: Path) -> bool | None:
    """Return whether the innermost directory with a role word holds masks, or None if no directory has a role word."""
    roles = [word["mask"] for name in path.relative_to(root).parent.parts for word in _ROLE_WORD.finditer(name)]
    return bool(roles[-1]) if roles else None


def _find_candidates(files: Iterable[_File], key_part: slice, per_split: bool) -> list[tuple[list[_File], _File]]:
    """Return each mask that is the only one with its key, together with the one image (or its channels) of that key."""
    images: dict[tuple[str | None, str], list[_File]] = defaultdict(list)
    masks: dict[tuple[str | None, str], list[_File]] = defaultdict(list)
    for file in files:
        key = _join_keys(file.keys[key_part]).casefold()
        (masks if file.is_mask else images)[file.split if per_split else None, key].append(file)
    # nnU-Net stores the channels of `case` as `case_0000`, `case_0001` and so on.
    for (split, key), channels in list(images.items()):
        if (split, key) not in masks and _CHANNEL_SUFFIX.search(key):
            images[split, _CHANNEL_SUFFIX.sub("", key)].extend(channels)

    candidates = []
    for (split, key), key_masks in masks.items():
        key_images = images[split, key]
        are_channels = all(re.search(r"_\d{4}$", split_file_name(image.path.name)[0]) for image in key_images)
        if key and len(key_masks) == 1 and key_images and (len(key_images) == 1 or are_channels):
            candidates.append((key_images, key_masks[0]))
    return candidates


def _is_consistent_pair(image: _File, mask: _File, key_part: slice, directories: _DirectoryContents) -> bool:
    """Return whether the path parts outside `key_part` allow `image` and `mask` to be one case."""
    if image.split and mask.split and image.split != mask.split:
        return False
    if key_part == _FILE_STEM and image.directory_key != mask.directory_key:
        are_case_directories = (
            directories.mask_counts[image.directory_key] and directories.image_counts[mask.directory_key]
        )
        return not are_case_directories and not _differ_only_in_numbers(image.directory_key, mask.directory_key)
    if key_part == _DIRECTORIES and image.keys[-1] and mask.keys[-1]:
        is_only_mask = directories.mask_counts[mask.directory_key] == 1
        image_stem = _CHANNEL_SUFFIX.sub("", image.keys[-1])
        return is_only_mask and not _differ_only_in_numbers(image_stem, mask.keys[-1])
    return True


def _differ_only_in_numbers(first: str, second: str) -> bool:
    """Return True for `p7` and `p9`, and False for `p7` and `p007`."""
    first_parts = get_natural_sort_key(first)
    second_parts = get_natural_sort_key(second)
    return first_parts != second_parts and first_parts[::2] == second_parts[::2]


def _join_keys(keys: Iterable[str]) -> str:
    return "/".join(filter(None, keys))
