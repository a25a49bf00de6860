"""Predicted masks from any model: pairing them with reference cases by name, and reading them."""

import logging
import re
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from hbformer_components.data import transunet
from hbformer_components.data.cases import Case, CaseReader, LabelledScan, stack_images_2d
from hbformer_components.data.layouts.pairing import get_path_keys, list_files
from hbformer_components.data.masks import align_mask, find_values
from hbformer_components.data.segment_names import read_value_names
from hbformer_components.errors import DatasetError, LabelError
from hbformer_components.io import Scan, read_mask
from hbformer_components.labels import IGNORE_ID
from hbformer_components.writers.manifest import read_manifest

logger = logging.getLogger(__name__)

PredictionFiles = Mapping[str, Sequence[Path | None]]

_NOT_A_MASK = re.compile(r".*(_prob\..*|_preview\.png|_seg\.seg\.nrrd)")
_IGNORED_NAME_PARTS = re.compile(r"(?<![a-z])(pred(iction)?s?|case|npy)(?![a-z])|(?<=.)_0000$")


def read_manifest_entries(pred: Path) -> dict[Path, dict[str, Any]]:
    """Return the manifest entry, with its name as `result`, of each file that `segment` wrote in or beside `pred`."""
    directory = pred if pred.is_dir() else pred.parent
    entries = read_manifest(directory)
    return {
        directory / name: entry | {"result": result} for result, entry in entries.items() for name in entry["outputs"]
    }


def pair_predictions(
    pred: Path,
    cases: Sequence[Case],
    ref: Path,
    manifest_entries: Mapping[Path, Mapping[str, Any]],
    weights_digest: str | None,
) -> PredictionFiles:
    """Return, by case name, the prediction file for each of the case's mask files, or None where there is none.

    Args:
        manifest_entries: from `read_manifest_entries`.
        weights_digest: if these weights wrote masks in `pred`, the masks of other weights are not used.

    Raises:
        DatasetError: if no prediction matches a reference, or if two match the same one.
    """
    if not pred.exists():
        raise DatasetError(f"{pred}: no such file or directory")
    if pred.is_file() and len(cases) == 1 and len(cases[0].masks) == 1:
        return {cases[0].name: [pred]}
    root = pred if pred.is_dir() else pred.parent
    files = [pred]
    if pred.is_dir():
        files = [file for file in list_files(pred) if file.is_file() and not _NOT_A_MASK.match(file.name)]
    digests = {file: manifest_entries[file]["weights_sha256"] for file in files if file in manifest_entries}
    if weights_digest in digests.values():
        files = [file for file in files if digests.get(file, weights_digest) == weights_digest]
    files_by_key = defaultdict(set)
    for file in files:
        name = file.name
        if entry := manifest_entries.get(file):
            # The second result for a scan has the bundle's name appended to the scan's.
            name = name.replace(entry["result"], entry.get("scan", entry["result"]), 1)
        for key in _get_match_keys(root, file.with_name(name)):
            files_by_key[key].add(file)

    reference_keys = [
        (case.name, list(dict.fromkeys(_get_match_keys(ref, mask) + _get_match_keys(ref, case.images[index]))))
        for case in cases
        for index, mask in enumerate(_get_reference_files(case))
    ]
    key_counts = Counter(key for _, keys in reference_keys for key in keys)
    paired = defaultdict(list)
    for name, keys in reference_keys:
        matches = next((sorted(files_by_key[key]) for key in keys if key_counts[key] == 1 and key in files_by_key), [])
        if len(matches) > 1:
            raise DatasetError(
                f"The case {name!r} has two predictions, {matches[0]} and {matches[1]}. Remove one or, if two "
                "bundles wrote them, select one with --bundle."
            )
        paired[name].append(matches[0] if matches else None)
    used_files = {file for case_files in paired.values() for file in case_files}
    if used_files == {None}:
        raise DatasetError(f"{pred}: no file name matches that of a reference, such as {cases[0].masks[0].name}.")
    for file in sorted(set(files) - used_files):
        logger.warning("Left out %s: no reference", file)
    return paired


def _get_match_keys(root: Path, file: Path) -> list[str]:
    """Return keys from the path, the stem and the directories of `file`, without role words and channel number."""
    parts = get_path_keys(root if file.is_relative_to(root) else file.parent, file)
    names = ("_".join(parts), parts[-1], "_".join(parts[:-1]))
    keys = (re.sub(r"[\W_]+", "_", _IGNORED_NAME_PARTS.sub("", name.casefold())).strip("_") for name in names)
    return [key for key in keys if key]


def _get_reference_files(case: Case) -> Sequence[Path]:
    """TransUNet stores a volume as a file per slice, but its prediction is one file."""
    if case.masks[0].suffix in transunet.SUFFIXES:
        return [case.masks[0].with_name(f"{case.name}.nii")]
    return case.masks


def read_mask_values(path: Path) -> set[int]:
    """Return the packed values of a mask file, without 0."""
    return set(find_values(read_mask(path).voxels, path)) - {0}


def infer_prediction_numbering(cases: Sequence[Case], files: PredictionFiles, reader: CaseReader) -> str:
    """Return `"ids"` if the predictions hold the bundle's ids, or `"reference"` if they are numbered as the references.

    Raises:
        LabelError: if both are possible and give different structures.
    """
    label_ids = set(reader.labels.ids)
    tables = [reader.build_value_table(case) for case in cases]
    if all(table.get(label_id) == label_id for table in tables for label_id in label_ids):
        return "reference"

    conflict = None
    fits_reference = True
    for case, table in zip(cases, tables, strict=True):
        for file in filter(None, files[case.name]):
            if read_value_names(file):
                continue
            values = sorted(read_mask_values(file))
            if not label_ids.issuperset(values):
                return "reference"
            if not table.keys() >= set(values):
                fits_reference = False
            elif values:
                ids = reader.convert_to_ids(np.reshape(values, (1, -1, 1, 1)), replace(case, masks=(file,)))
                conflict = file if ids.ravel().tolist() != values else conflict
    if not fits_reference or conflict is None:
        return "ids"
    # A model with the 13 values of BTCV would predict some above Synapse's 8 ids.
    reference_files = (path for case in cases for path in case.masks if path.suffix not in transunet.SUFFIXES)
    if reader.mask_values is None and any(read_mask_values(path) - label_ids for path in reference_files):
        return "ids"
    raise LabelError(
        f"{conflict}: the values can be the bundle's ids or be numbered as in the references, and the two differ. "
        "Give --pred-values ids or --pred-values reference."
    )


def read_prediction(
    files: Sequence[Path | None], item: LabelledScan, reader: CaseReader, numbering: Case
) -> np.ndarray | None:
    """Read a prediction as ids on the reference's grid, (X, Y, Z). In a stack, a slice without a file is empty.

    Args:
        files: the prediction's file, or the file of each slice.
        reader: converts the values to ids.
        numbering: a case with the value names of the prediction.

    Returns:
        None if there is no file.
    """
    if not any(files):
        return None
    paths = tuple(file or mask for file, mask in zip(files, item.case.masks, strict=False))
    for file, path in zip(files, paths, strict=True):
        if file is None:
            logger.warning("%s has no prediction, and is scored against an empty mask.", path)
    empty_voxels = np.zeros((1, *item.mask.shape[:2], 1), np.uint8)
    empty = Scan(empty_voxels, item.scan.affine, has_spacing=False, is_2d_image=True)
    stack = stack_images_2d([read_mask(file) if file else empty for file in files], paths)
    mask = reader.convert_to_ids(align_mask(stack, item.scan, paths[0]), replace(numbering, masks=paths))
    mask[mask == IGNORE_ID] = 0
    return mask
