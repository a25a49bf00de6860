"""Dictionary transforms for a config's `postprocessing`."""

from collections.abc import Hashable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from monai.config import KeysCollection
from monai.data import MetaTensor
from monai.data.utils import to_affine_nd
from monai.transforms import MapTransform
from monai.utils import MetaKeys
from nibabel.affines import apply_affine

from hbformer_components.io import scan_from_tensor
from hbformer_components.io.geometry import compute_voxel_spacing_mm
from hbformer_components.labels import Labels
from hbformer_components.morphology.components import Component, find_components
from hbformer_components.morphology.voxels import select_labels
from hbformer_components.transforms.resampling import resample_to_grid

REMOVED_COMPONENTS_KEY = "removed_components"


@dataclass(frozen=True)
class _RemovalRule:
    """Bounds on a component's gap to the largest one's bounding box, its volume, and its fraction of the largest."""

    min_gap_mm: float
    max_volume_ml: float
    max_fraction: float


_REMOVAL_RULES = (
    # Smaller than a sphere of 6 mm.
    _RemovalRule(min_gap_mm=0, max_volume_ml=0.1, max_fraction=0.05),
    # Farther than an accessory spleen, and smaller than an atrophic kidney.
    _RemovalRule(min_gap_mm=50, max_volume_ml=5, max_fraction=0.05),
    # Farther than a transplanted kidney: in another body region.
    _RemovalRule(min_gap_mm=200, max_volume_ml=np.inf, max_fraction=0.25),
)


class RemoveSmallComponentsd(MapTransform):
    """Remove, in place, the components of each organ in `labels.one_piece` that are unlikely to be anatomy.

    A component is removed if it matches one of `_REMOVAL_RULES`: the farther it lies from the organ's largest
    component, the larger it may be. So a vessel beyond a missed slice, an accessory spleen and a second kidney remain.
    A component also remains if it contains a lesion, or if it touches the same face of the volume as the largest one,
    beyond which the two may join.

    Each removal is recorded in the list `data["removed_components"]`. An image without spacing counts as 1 mm voxels.

    Args:
        keys: label maps, (1, X, Y[, Z]).
        labels: the bundle's structures.
    """

    def __init__(self, keys: KeysCollection, labels: Labels) -> None:
        super().__init__(keys)
        self.labels = labels

    def __call__(self, data: Mapping[Hashable, Any]) -> dict[Hashable, Any]:
        result = dict(data)
        records = list(result.get(REMOVED_COMPONENTS_KEY, ()))
        for key in self.key_iterator(result):
            result[key] = result[key].to("cpu", torch.uint8)
            mask = scan_from_tensor(result[key])
            for label_id in self.labels.one_piece:
                records += self._remove_components(mask.voxels[0], mask.affine, label_id)
        result[REMOVED_COMPONENTS_KEY] = records
        return result

    def _remove_components(self, mask: np.ndarray, affine: np.ndarray, label_id: int) -> list[dict[str, Any]]:
        components = find_components(mask, self.labels.get_member_ids(label_id))
        if (largest := next(components, None)) is None:
            return []
        spacing_mm = compute_voxel_spacing_mm(affine)
        records = []
        for component in components:
            volume_ml = float(component.voxels * spacing_mm.prod() / 1000)
            gap_mm = _compute_box_gap_mm(component, largest, spacing_mm)
            fraction = component.voxels / largest.voxels
            is_removable = any(
                gap_mm >= rule.min_gap_mm and volume_ml < rule.max_volume_ml and fraction < rule.max_fraction
                for rule in _REMOVAL_RULES
            )
            if not is_removable or _touch_same_face(component, largest, mask.shape):
                continue
            region = mask[component.box]
            if self.labels.lesions and select_labels(region[component.mask], self.labels.lesions).any():
                continue
            region[component.mask] = 0
            records.append(
                {
                    "id": label_id,
                    "name": self.labels.get_name(label_id),
                    "voxels": component.voxels,
                    "volume_ml": round(volume_ml, 4),
                    "position_ras_mm": apply_affine(affine, component.centre).round(1).tolist(),
                }
            )
        return records


def _compute_box_gap_mm(first: Component, second: Component, spacing_mm: np.ndarray) -> float:
    gaps = [max(a.start - b.stop, b.start - a.stop, 0) for a, b in zip(first.box, second.box, strict=True)]
    return float(np.linalg.norm(spacing_mm * gaps))


def _touch_same_face(first: Component, second: Component, shape: tuple[int, ...]) -> bool:
    axes = zip(first.box, second.box, shape, strict=True)
    return any(a.start == b.start == 0 or a.stop == b.stop == size for a, b, size in axes)


class RestoreInputGridd(MapTransform):
    """Resample label maps, (C, X, Y[, Z]), onto the grid that `LoadImaged` recorded in their metadata.

    This inverts any preprocessing that updates the affine, such as `Spacingd`, `Orientationd` or a crop. Unlike
    `Invertd` it keeps the dtype, and does nothing if the grid is unchanged.
    """

    def __call__(self, data: Mapping[Hashable, Any]) -> dict[Hashable, Any]:
        result = dict(data)
        for key in self.key_iterator(result):
            pred = result[key]
            if not pred.applied_operations:
                continue
            mask = scan_from_tensor(pred)
            affine = to_affine_nd(3, np.asarray(pred.meta[MetaKeys.ORIGINAL_AFFINE]))
            shape = np.asarray(pred.meta[MetaKeys.SPATIAL_SHAPE]).tolist()
            restored = resample_to_grid(mask.voxels, mask.affine, affine, [*shape, 1][:3])
            result[key] = MetaTensor(torch.from_numpy(restored).reshape(-1, *shape), meta=dict(pred.meta))
            result[key].affine = torch.from_numpy(affine)
        return result


class DropChannelForLabeld(MapTransform):
    """Under MONAI Label, remove the channel axis of a 2D mask, which its writer cannot handle. Otherwise do nothing."""

    def __call__(self, data: Mapping[Hashable, Any]) -> dict[Hashable, Any]:
        result = dict(data)
        # MONAI Label merges the config's `displayable_configs` into the data.
        if "result_dtype" in result:
            for key in self.key_iterator(result):
                if result[key].ndim == 3:
                    result[key] = result[key][0]
        return result
