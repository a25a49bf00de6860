"""`hbformer new`."""

import math
import shlex
import shutil
import textwrap
from collections.abc import Iterator, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np

from hbformer_components.bundle import MODEL_KEYS, Bundle, escape_config_text
from hbformer_components.bundle.provenance import get_provenance_path
from hbformer_components.data.layouts.class_directories import find_tiles
from hbformer_components.data.layouts.volumes import DatasetIndex, find_cases
from hbformer_components.data.masks import format_value
from hbformer_components.data.tiles import TileReader
from hbformer_components.errors import DatasetError, OutputError, WeightsError
from hbformer_components.files import write_text
from hbformer_components.labels import Labels
from hbformer_components.planning.fingerprint import DatasetFingerprint, compute_dataset_fingerprint
from hbformer_components.planning.planner import LabelPlan, plan_epochs, plan_labels, plan_modality, plan_slicing
from hbformer_components.planning.tile_fingerprint import compute_tile_fingerprint
from hbformer_components.reports.card import render_model_card
from hbformer_components.transforms.specs import create_spec
from hbformer_components.transforms.tiling import Tiling
from hbformer_components.writers.bundle import write_bundle_copy

# This shipped bundle has no weights.
_DEFAULT_TEMPLATE = "hbformer_bladder_mri_segmentation"
_START_WEIGHTS_PATH = "models/start/model.pt"
_DATA_LICENSE_PATH = "docs/data_license.txt"
_VALIDATION_COUNT = 20
_MAX_LISTED_PATIENTS = 5


def create_bundle(
    directory: Path,
    data: Path,
    like: str | None = None,
    patient_pattern: str | None = None,
    patient_table: Path | None = None,
) -> Bundle:
    """Check every case of `data`, print its fingerprint, and write a bundle for it.

    Args:
        like: the bundle whose configs are the template, and whose weights training starts from.

    Raises:
        OutputError: if the bundle's directory exists and is not empty.
        DatasetError: if any case has a problem, after all problems are printed.
    """
    directory = directory.expanduser().absolute()
    data = data.expanduser().absolute()
    _check_is_empty(directory)
    template = Bundle.find(like or _DEFAULT_TEMPLATE)
    if like and not template.weights_path.exists():
        raise WeightsError(f"--like {like}: the bundle has no weights to start from. Omit --like.")

    if isinstance(create_spec(template.read_config("train")), Tiling):
        changes = _plan_tile_bundle(template, find_tiles(data, patient_pattern, patient_table))
    else:
        fingerprint = compute_dataset_fingerprint(find_cases(data, patient_pattern, patient_table))
        changes = _plan_slice_bundle(template, fingerprint, keep_context=bool(like))
    card = render_model_card({key: changes[key] for key in (*MODEL_KEYS, "mask_values") if key in changes})
    changes |= {
        "dataset_dir": str(data),
        "test_patients": [],
        "split_table": None,
        "patient_pattern": patient_pattern and f"(?:{patient_pattern})",
        "patient_table": patient_table and str(patient_table.expanduser().absolute()),
        "start_weights": _START_WEIGHTS_PATH if like else None,
    }
    # Reading a large dataset takes minutes, in which another process can use the directory.
    _check_is_empty(directory)
    bundle = write_bundle_copy(template, directory, changes, card)
    _write_metadata(bundle)
    if like:
        _copy_start_weights(template, bundle)
    output_directory = directory.with_name(f"{directory.name}_run")
    command = ["hbformer", "train", "--bundle", str(directory), "--data", str(data), "--output", str(output_directory)]
    print(f"\nWrote {directory}. Train it with:\n  {shlex.join(command)}")
    return bundle


def _check_is_empty(directory: Path) -> None:
    if directory.exists() and (directory.is_file() or any(directory.iterdir())):
        raise OutputError(f"{directory}: exists and is not an empty directory. Choose a new directory.")


def _copy_start_weights(template: Bundle, bundle: Bundle) -> None:
    """Copy the template's weights and provenance, and state its data terms as those of the starting weights."""
    start_directory = (bundle.root / _START_WEIGHTS_PATH).parent
    start_directory.mkdir(parents=True)
    for path in filter(Path.exists, (template.weights_path, get_provenance_path(template.weights_path))):
        shutil.copyfile(path, start_directory / path.name)
    terms_path = template.root / _DATA_LICENSE_PATH
    terms = terms_path.read_text("utf-8") if terms_path.exists() else "Their terms are not stated.\n"
    write_text(
        bundle.root / _DATA_LICENSE_PATH,
        "This bundle includes no data. Weights inherit the terms of the data that they are trained on.\n\n"
        f"Training starts from the weights of {template.name} ({_START_WEIGHTS_PATH}), so trained weights also inherit "
        f"the terms that it states:\n\n{textwrap.indent(terms, '> ', lambda _: True)}",
    )


def _print_index(index: DatasetIndex) -> None:
    patients = list(dict.fromkeys(case.patient for case in index.cases))
    examples = ", ".join(patients[:_MAX_LISTED_PATIENTS]) + (", …" if len(patients) > _MAX_LISTED_PATIENTS else "")
    print(f"Layout:   {index.layout}")
    print(f"Patients: {len(patients)} ({examples}), {len(index.cases)} cases")
    for split in ("validation", "test"):
        if case_count := sum(case.split == split for case in index.cases):
            print(f"Held out: {case_count} {split} cases")
    for message in index.left_out:
        print(f"Left out: {message}")


def _raise_for_problems(problems: Sequence[str]) -> None:
    for message in problems:
        print(f"Problem:  {message}")
    if problems:
        raise DatasetError(f"The dataset has {len(problems)} problem(s), listed above. Nothing was written.")


def _plan_tile_bundle(template: Bundle, index: DatasetIndex) -> dict[str, Any]:
    config = template.read_config("train")
    fingerprint = compute_tile_fingerprint(index, TileReader(Labels(config["labels"]["names"]), config["mask_values"]))
    names = fingerprint.sort_class_names(Labels(config["classes"]["names"]))
    _print_index(index)
    print("Classes:  " + ", ".join(f"{name} ({fingerprint.class_counts[name]})" for name in names))
    _raise_for_problems(fingerprint.problems)

    template_suspicious = Labels(template.read_config("inference")["suspicious"])
    suspicious = [name for name in names if template_suspicious.find_id(name)]
    print(f"Chosen:   tile_size {fingerprint.tile_size}, suspicious {suspicious}")
    print("For whole slides, set model_mpp in configs/inference.json to the microns per pixel of these images.")
    return {
        "classes": config["classes"] | {"names": [escape_config_text(name) for name in names]},
        "tiling": config["tiling"] | {"tile_size": fingerprint.tile_size},
        "network_def": config["network_def"] | {"num_classes": len(names)},
        "suspicious": [escape_config_text(name) for name in suspicious],
        "model_mpp": None,
        "split_by": "case",
    }


def _plan_slice_bundle(template: Bundle, fingerprint: DatasetFingerprint, keep_context: bool) -> dict[str, Any]:
    config = template.read_config("train")
    _print_index(fingerprint.index)
    if not fingerprint.values:
        _raise_for_problems(fingerprint.problems)
    plan = plan_labels(fingerprint)
    print(*_describe_images(fingerprint), *_describe_structures(fingerprint, plan), sep="\n")
    _raise_for_problems(fingerprint.problems)

    slicing = plan_slicing(fingerprint, plan, config["slicing"]["context"] if keep_context else None)
    epochs = plan_epochs(fingerprint)
    print("Chosen:   " + ", ".join(f"{key} {value}" for key, value in {**asdict(slicing), "epochs": epochs}.items()))
    names = [escape_config_text(name) for name in plan.labels.names]
    return {
        "labels": config["labels"] | asdict(plan.labels) | {"names": names},
        "slicing": config["slicing"] | asdict(slicing),
        "network_def": config["network_def"] | {"in_channels": slicing.in_channels, "out_channels": len(names) + 1},
        "mask_values": plan.mask_values,
        # A flip would swap the two structures of a left-right pair whose names do not contain "left" and "right".
        "augmentation": config["augmentation"] | {"flip_left_right": len(names) == 1},
        "epochs": epochs,
        "val_interval": math.ceil(epochs / _VALIDATION_COUNT),
    }


def _describe_images(fingerprint: DatasetFingerprint) -> Iterator[str]:
    cases = fingerprint.cases
    modality = plan_modality(fingerprint) or ("2D images" if cases[0].is_2d_image else "relative intensities")
    ct_count = sum(statistics.is_hounsfield for statistics in cases)
    remark = f"; {ct_count} of {len(cases)} cases are in Hounsfield units" if 0 < ct_count < len(cases) else ""
    yield f"Modality: {modality}, {cases[0].channel_count} channel(s){remark}"
    if spacings := [statistics.spacing for statistics in cases if statistics.has_spacing]:
        pixel_spacings = _format_range([min(spacing[1:]) for spacing in spacings])
        slice_spacings = _format_range([spacing[0] for spacing in spacings])
        yield f"Spacing:  {pixel_spacings} mm in plane, {slice_spacings} mm between slices"


def _describe_structures(fingerprint: DatasetFingerprint, plan: LabelPlan) -> Iterator[str]:
    unit = "mm" if fingerprint.cases[0].has_spacing else "px"
    for label_id in plan.labels.ids:
        description = f"Class {label_id}:  {plan.labels.get_name(label_id)}"
        if label_id in plan.diameters:
            values = ", ".join(map(format_value, sorted(plan.values[label_id])))
            diameters = np.concatenate(plan.diameters[label_id]).tolist()
            kind = "lesions" if label_id in plan.labels.lesions else "connected components"
            description += f" (value {values}), in {len(plan.diameters[label_id])} cases; "
            description += f"{len(diameters)} {kind} of {_format_range(diameters)} {unit}"
        if member_ids := plan.labels.get_member_ids(label_id)[1:]:
            description += f"; contains {', '.join(map(plan.labels.get_name, member_ids))}"
        yield description


def _format_range(values: Sequence[float]) -> str:
    minimum, median, maximum = np.percentile(values, (0, 50, 100))
    if np.isclose(minimum, maximum, rtol=1e-3):
        return f"{median:.3g}"
    return f"{minimum:.3g} to {maximum:.3g} (median {median:.3g})"


def _write_metadata(bundle: Bundle) -> None:
    config = bundle.read_config("train")
    task = f"Segmentation of {', '.join(config['labels']['names'])}"
    if classes := config.get("classes"):
        task += f", and classification as {', '.join(classes['names'])}"
    bundle.update_metadata(
        name=escape_config_text(bundle.name),
        task=task,
        description=task,
        version="0.1.0",
        changelog={"0.1.0": "Written by hbformer new"},
        data_source="The user's own dataset",
    )
