"""Datasets in the layout of EBHI-Seg: a directory for each class, with that class's images and masks."""

from dataclasses import dataclass, replace
from pathlib import Path

from hbformer_components.data.cases import Case
from hbformer_components.data.layouts.pairing import (
    list_files,
    pair_files,
    parse_split_directory,
    remove_split_directories,
)
from hbformer_components.data.layouts.volumes import DatasetIndex
from hbformer_components.data.patients import find_patients
from hbformer_components.errors import DatasetError
from hbformer_components.io.directories import is_hidden
from hbformer_components.io.source import split_file_name


@dataclass(frozen=True)
class TileCase(Case):
    """A 2D image and its mask, with the name of its class directory."""

    class_name: str = ""


def find_tiles(
    data: Path | str, patient_pattern: str | None = None, patient_table: Path | str | None = None
) -> DatasetIndex:
    """Find the labelled images in class directories. Each is named ``<class>/<file>``, because file names can repeat.

    Args:
        patient_pattern: as for `find_cases`, but on the name without class and split. Patients are upper-cased.
        patient_table: as for `find_cases`.

    Raises:
        DatasetError: if there is no labelled image, or the patients are ambiguous.
    """
    root = Path(data).expanduser().absolute()
    if not root.is_dir():
        raise DatasetError(f"{root}: no such directory")
    tiles, left_out = _index_class_directories(root)
    if not tiles:
        raise DatasetError(
            f"{root}: found no class directories, expected CLASS/image/NAME.png and CLASS/label/NAME.png."
        )
    named_tiles = (
        [replace(tile, name=remove_split_directories(tile.name)) for tile in tiles] if patient_pattern else tiles
    )
    patients = find_patients(named_tiles, patient_pattern, patient_table, [tile.class_name for tile in tiles])
    cases: list[Case] = [
        replace(tile, name=f"{tile.class_name}/{tile.name}", patient=patient.upper())
        for tile, patient in zip(tiles, patients, strict=True)
    ]
    return DatasetIndex("class directories", cases, left_out)


def _index_class_directories(root: Path) -> tuple[list[TileCase], list[str]]:
    directories = [path for path in sorted(root.iterdir()) if path.is_dir() and not is_hidden(path.name)]
    tiles = []
    left_out = []
    for directory in directories:
        split = parse_split_directory(directory.name)
        # Class directories can be inside split directories, or inside the one directory of an unpacked download.
        if split or len(directories) == 1:
            inner_tiles, unused = _index_class_directories(directory)
            if split:
                inner_tiles = [replace(tile, name=f"{directory.name}/{tile.name}", split=split) for tile in inner_tiles]
            if inner_tiles:
                tiles += inner_tiles
                left_out += unused
                continue
        pairs, unused = pair_files(directory, list_files(directory))
        for pair in pairs:
            name = "/".join([*pair.key.split("/")[:-1], split_file_name(pair.images[0].name)[0]])
            tiles.append(TileCase(name, name, pair.images, (pair.mask,), split=pair.split, class_name=directory.name))
        left_out += unused
    return tiles, left_out
