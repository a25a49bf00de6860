"""Measuring a mask: the volume of each structure, and the size and position of each lesion."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass
from math import isfinite
from typing import Any

import numpy as np
from nibabel import affines, orientations

from hbformer_components.io.scan import Scan
from hbformer_components.labels import Labels
from hbformer_components.morphology.components import Component, find_components
from hbformer_components.morphology.voxels import compute_label_statistics

_NO_SPACING_NOTE = "The file gives no pixel spacing, so sizes are in pixels."
_MM3_PER_ML = 1000
_MAX_CONFIDENCE = 255


@dataclass(frozen=True)
class StructureMeasurement:
    """The size of one structure, including the structures that it contains."""

    id: int
    name: str
    voxels: int
    volume_ml: float | None


@dataclass(frozen=True)
class LesionMeasurement:
    """One connected component of a lesion id. Without a spacing, `diameter_px` replaces the physical sizes.

    Args:
        number: from 1 within a scan, largest first for each id.
        diameter_mm: its largest diameter within an axial slice.
        position_ras_mm: its centroid, in RAS patient coordinates.
        centre_index: its centroid, in the mask's indices.
        mean_intensity: in the scan's own units, over all channels. None if the scan is not finite there.
        confidence: the mean predicted probability of its voxels.
    """

    number: int
    id: int
    name: str
    voxels: int
    centre_index: list[float]
    volume_ml: float | None = None
    diameter_mm: float | None = None
    diameter_px: float | None = None
    position_ras_mm: list[float] | None = None
    mean_intensity: float | None = None
    confidence: float | None = None


@dataclass(frozen=True)
class Measurements:
    """The measurements of one scan. `unit` is that of lengths: "mm", or "px" where the file gives no spacing."""

    unit: str
    structures: tuple[StructureMeasurement, ...]
    lesions: tuple[LesionMeasurement, ...]

    def to_json(self) -> dict[str, Any]:
        """Return the content of `<name>.json`. Fields that are None are omitted."""
        return {
            "unit": self.unit,
            **({"note": _NO_SPACING_NOTE} if self.unit == "px" else {}),
            "structures": [_drop_none_values(asdict(structure)) for structure in self.structures],
            "lesions": [_drop_none_values(asdict(lesion)) for lesion in self.lesions],
        }


def measure_mask(scan: Scan, mask: np.ndarray, labels: Labels, confidence: np.ndarray | None = None) -> Measurements:
    """Measure each structure and each lesion of a mask.

    Args:
        mask: (X, Y, Z) ids on the grid of `scan`.
        confidence: on the same grid, the probability of the predicted id as uint8, where 255 is 1.
    """
    if mask.shape != scan.voxels.shape[1:]:
        raise ValueError(f"mask has shape {mask.shape} and scan has shape {scan.voxels.shape[1:]}; they must be equal.")
    statistics = compute_label_statistics(mask)
    # With gantry tilt the voxel volume is the determinant, which is less than the product of the spacings.
    voxel_ml = abs(float(np.linalg.det(scan.affine[:3, :3]))) / _MM3_PER_ML
    spacing = scan.spacing_mm or [1.0] * 3
    slice_axis = find_axial_axis(scan.affine, mask.shape)

    def compute_volume_ml(voxel_count: int) -> float | None:
        return round(voxel_count * voxel_ml, 6) if scan.has_spacing else None

    def measure_lesion(number: int, label_id: int, lesion: Component) -> LesionMeasurement:
        diameter = round(lesion.compute_diameter(spacing, slice_axis), 2)
        position = affines.apply_affine(scan.affine, lesion.centre).round(2).tolist()
        intensity = float(scan.voxels[(slice(None), *lesion.box)].mean(where=lesion.mask, dtype=float))
        probability = (
            None if confidence is None else float(confidence[lesion.box].mean(where=lesion.mask)) / _MAX_CONFIDENCE
        )
        return LesionMeasurement(
            number=number,
            id=label_id,
            name=labels.get_name(label_id),
            voxels=lesion.voxels,
            centre_index=[round(index, 2) for index in lesion.centre],
            volume_ml=compute_volume_ml(lesion.voxels),
            diameter_mm=diameter if scan.has_spacing else None,
            diameter_px=None if scan.has_spacing else diameter,
            position_ras_mm=position if scan.has_spacing else None,
            mean_intensity=round(intensity, 3) if isfinite(intensity) else None,
            confidence=None if probability is None else round(probability, 3),
        )

    def measure_structure(label_id: int) -> StructureMeasurement:
        voxel_count = statistics.count_voxels(labels.get_member_ids(label_id))
        return StructureMeasurement(label_id, labels.get_name(label_id), voxel_count, compute_volume_ml(voxel_count))

    lesions = (
        (label_id, lesion)
        for label_id in labels.lesions
        for lesion in find_components(mask, labels.get_member_ids(label_id))
    )
    return Measurements(
        unit="mm" if scan.has_spacing else "px",
        structures=tuple(map(measure_structure, labels.ids)),
        lesions=tuple(measure_lesion(number, *lesion) for number, lesion in enumerate(lesions, 1)),
    )


def find_axial_axis(affine: np.ndarray, shape: tuple[int, ...]) -> int:
    """Return the array axis normal to the axial slices or, for a single slice, the axis normal to that slice."""
    if shape.count(1) == 1:
        return shape.index(1)
    return int(orientations.io_orientation(affine)[:, 0].argmax())


def build_measurement_rows(name: str, content: Mapping[str, Any]) -> list[dict[str, Any]]:
    """Flatten one scan's `Measurements.to_json()` for a CSV file: a row for each structure, then for each lesion."""
    rows = []
    for item in (*content["structures"], *content["lesions"]):
        row = {"scan": name, "structure": item["name"], "lesion": item.get("number")}
        row |= {key: value for key, value in item.items() if key not in ("id", "name", "number")}
        for key, column in (("centre_index", "index_{}"), ("position_ras_mm", "ras_{}_mm")):
            row |= {column.format(axis): value for axis, value in zip("xyz", row.pop(key, ()), strict=False)}
        row |= {"class": content["class"]} if "class" in content else {}
        row |= {f"p_{class_name}": value for class_name, value in content.get("probabilities", {}).items()}
        rows.append(row)
    return rows


def _drop_none_values(fields: Mapping[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in fields.items() if value is not None}
