"""The planner, which derives a bundle's labels, preprocessing and number of epochs from a dataset fingerprint."""

import math
import re
from collections import defaultdict
from dataclasses import dataclass, replace
from statistics import median, mode

import numpy as np

from hbformer_components.data.cases import CaseReader
from hbformer_components.data.value_tables import THRESHOLD_MASK_VALUES
from hbformer_components.labels import Labels
from hbformer_components.planning.fingerprint import FOREGROUND_LABELS, FOREGROUND_VALUE, DatasetFingerprint
from hbformer_components.planning.structures import StructurePlan, plan_structures
from hbformer_components.transforms.slicing import PERCENTILES, Slicing

_LESION_WORDS = re.compile(
    "tumou?r|lesion|cancer|carcinoma|nodule|metasta|cyst|polyp|mass|bleed|infarct", re.IGNORECASE
)
_MAX_ORGAN_COMPONENT_COUNT = 2
# Limits on the larger dimension of a slice. Small scans are upsampled, because the first tokens are 4 pixels wide.
_MIN_SLICE_SIZE = 96
_MAX_SLICE_SIZE = 352
_SMALL_STRUCTURE_PERCENTILE = 10
_MIN_STRUCTURE_PIXELS = 5
_MAX_CROP_SIZE = 256
_CROP_SIZE_MULTIPLE = 16
_THIN_SLICE_MM = 2
# A CT window includes this range, so that the body outline stays visible around the structures.
_MIN_WINDOW_HU = (-100, 150)
_TRAINING_SAMPLE_COUNT = 40_000
_TRAINING_FRACTION = 0.8
_EPOCH_LIMITS = (5, 300)


@dataclass(frozen=True)
class LabelPlan(StructurePlan):
    """A `StructurePlan` with each id's stored values, and its component diameters in each case that contains it."""

    values: dict[int, set[int]]
    diameters: dict[int, list[list[float]]]


def plan_labels(fingerprint: DatasetFingerprint) -> LabelPlan:
    """Derive the structures, their lesion status and `mask_values`."""
    cases = fingerprint.cases
    is_mixed_binary = fingerprint.values == [1, FOREGROUND_VALUE] and all(
        len(statistics.diameters) < 2 and not statistics.case.value_names for statistics in cases
    )
    if fingerprint.is_anti_aliased:
        plan = StructurePlan(FOREGROUND_LABELS, dict(THRESHOLD_MASK_VALUES))
    elif is_mixed_binary:
        plan = StructurePlan(FOREGROUND_LABELS, {"1": 1, "255": 1})
    else:
        plan = plan_structures([(statistics.case, statistics.diameters.keys()) for statistics in cases])

    reader = CaseReader(plan.labels, plan.mask_values)
    values = defaultdict(set)
    diameters = defaultdict(list)
    for statistics in cases:
        table = reader.build_value_table(statistics.case)
        if fingerprint.is_anti_aliased and list(statistics.diameters) == [1]:
            table = {1: 1}
        case_diameters: dict[int, list[float]] = defaultdict(list)
        for value, component_diameters in statistics.diameters.items():
            if label_id := table.get(value):
                values[label_id].add(value)
                case_diameters[label_id] += component_diameters
        for label_id, component_diameters in case_diameters.items():
            diameters[label_id].append(component_diameters)

    lesions = [label_id for label_id in sorted(diameters) if _is_lesion(plan.labels, label_id, diameters[label_id])]
    return LabelPlan(replace(plan.labels, lesions=lesions), plan.mask_values, dict(values), dict(diameters))


def _is_lesion(labels: Labels, label_id: int, diameters_by_case: list[list[float]]) -> bool:
    has_many_components = median(map(len, diameters_by_case)) > _MAX_ORGAN_COMPONENT_COUNT
    return bool(_LESION_WORDS.search(labels.get_name(label_id))) or has_many_components


def plan_modality(fingerprint: DatasetFingerprint) -> str | None:
    """Return "CT" if every case is in Hounsfield units, "MR" if no header says otherwise and one says MR, else None."""
    if all(statistics.is_hounsfield for statistics in fingerprint.cases):
        return "CT"
    modalities = {"CT" if statistics.is_hounsfield else statistics.modality for statistics in fingerprint.cases}
    return "MR" if modalities - {""} == {"MR"} else None


def plan_slicing(fingerprint: DatasetFingerprint, label_plan: LabelPlan, context: int | None = None) -> Slicing:
    """Derive the preprocessing. Slices are limited in size, unless the smallest structures need finer pixels.

    Args:
        context: the number of neighbouring slices in each direction. None derives it from the slice spacing.
    """
    has_spacing = any(statistics.has_spacing for statistics in fingerprint.cases)
    cases = [statistics for statistics in fingerprint.cases if statistics.has_spacing == has_spacing]
    slice_spacing = median(statistics.spacing[0] for statistics in cases)
    native_spacing = median(min(statistics.spacing[1:]) for statistics in cases)
    extent = median(max(np.multiply(statistics.shape[1:], statistics.spacing[1:])) for statistics in cases)
    small_diameter = min(
        np.percentile(np.concatenate(diameters), _SMALL_STRUCTURE_PERCENTILE)
        for diameters in label_plan.diameters.values()
    )
    target_spacing = min(extent / _MAX_SLICE_SIZE, small_diameter / _MIN_STRUCTURE_PIXELS)
    spacing = min(max(native_spacing, target_spacing), extent / _MIN_SLICE_SIZE)
    slice_size = round(extent / spacing)

    if all(statistics.is_2d_image or statistics.shape[0] == 1 for statistics in cases):
        context = 0
    elif context is None:
        context = 2 if has_spacing and slice_spacing < _THIN_SLICE_MM else 1
    modality = plan_modality(fingerprint)
    return Slicing(
        window_hu=_plan_window(fingerprint) if modality == "CT" else None,
        spacing_mm=float(f"{spacing:.3g}") if has_spacing else None,
        slice_size=slice_size,
        crop_size=min(_MAX_CROP_SIZE, _CROP_SIZE_MULTIPLE * math.ceil(slice_size / _CROP_SIZE_MULTIPLE)),
        context=context,
        context_mm=float(f"{slice_spacing:.3g}"),
        channels=mode(statistics.channel_count for statistics in cases),
        plane=mode(statistics.plane for statistics in cases),
        modality=modality,
    )


def _plan_window(fingerprint: DatasetFingerprint) -> list[int]:
    intensities = np.concatenate([statistics.foreground_intensities for statistics in fingerprint.cases])
    low, high = np.nanpercentile(intensities, PERCENTILES)
    return [round(min(low, _MIN_WINDOW_HU[0])), round(max(high, _MIN_WINDOW_HU[1]))]


def plan_epochs(fingerprint: DatasetFingerprint) -> int:
    """Return the number of epochs that gives about `_TRAINING_SAMPLE_COUNT` samples."""
    training_slice_count = _TRAINING_FRACTION * sum(statistics.shape[0] for statistics in fingerprint.cases)
    return int(np.clip(round(_TRAINING_SAMPLE_COUNT / training_slice_count), *_EPOCH_LIMITS))
