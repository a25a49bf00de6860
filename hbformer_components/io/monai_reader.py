"""The bridge between `Scan` and MONAI's `LoadImaged`."""

import json
from collections.abc import Sequence
from dataclasses import fields
from typing import Any

import numpy as np
import torch
from monai.config import PathLike
from monai.data import ImageReader, MetaTensor
from monai.data.utils import to_affine_nd
from monai.utils import MetaKeys, SpaceKeys, ensure_tuple

from hbformer_components.errors import InputError
from hbformer_components.io.reading import read_scan
from hbformer_components.io.scan import Scan

# The other fields of a `Scan` are stored as one JSON string, which MONAI's collation leaves unchanged.
_DETAILS_KEY = "scan_details"
_DETAIL_FIELDS = [field.name for field in fields(Scan) if field.name not in ("voxels", "affine")]


class ScanReader(ImageReader):
    """Reads whatever `read_scan` does, as (C, X, Y, Z) for a volume and (C, X, Y) for a 2D image.

    Use it as ``LoadImaged(keys, reader=ScanReader(), dtype=None, ensure_channel_first=True, expanduser=False)``.
    ``dtype=None`` keeps a CT as int16. ``expanduser=False`` stops `LoadImage` from turning a `Source` into its path,
    which does not say which of a directory's series is meant; a leading ``~`` is expanded all the same.

    Args:
        channels: how many channels a volume holds on its fourth axis. Without it, a 4D volume is refused.
    """

    def __init__(self, channels: int | None = None) -> None:
        super().__init__()
        self.channels = channels

    def verify_suffix(self, filename: Sequence[PathLike] | PathLike) -> bool:
        """Always true: DICOM has no suffix to go by, and no other reader should get a file that this one refuses."""
        return True

    def read(self, data: Sequence[PathLike] | PathLike, **kwargs: Any) -> tuple:
        """Only pass the names on. If this method raised, `LoadImage` would try its stock readers in silence."""
        return ensure_tuple(data)

    def get_data(self, img: tuple) -> tuple[Any, dict]:
        """Read the scan. The voxels are a tensor, since `LoadImage` would copy an array into C order."""
        if len(img) != 1:
            raise InputError(
                f"Got {len(img)} files for one image. Give one file, or a directory with one DICOM series."
            )
        scan = read_scan(img[0], self.channels)
        return _get_voxel_tensor(scan), _create_metadata(scan)


def tensor_from_scan(scan: Scan) -> MetaTensor:
    """Return `scan` as `ScanReader` would load it, (C, X, Y, Z) or (C, X, Y). The two share their voxels."""
    metadata = _create_metadata(scan)
    return MetaTensor(_get_voxel_tensor(scan), torch.from_numpy(metadata.pop(MetaKeys.AFFINE)), metadata)


def scan_from_tensor(image: MetaTensor) -> Scan:
    """Return the `Scan` of an unbatched image, (C, X, Y, Z) or (C, X, Y). On the CPU they share their voxels."""
    if image.ndim not in (3, 4):
        raise ValueError(f"Expected an unbatched (C, X, Y, Z) or (C, X, Y) image, got {tuple(image.shape)}.")
    voxels = image.as_tensor().detach().cpu().numpy()
    is_2d = voxels.ndim == 3
    details: dict[str, Any] = {"has_spacing": not is_2d, "is_2d_image": is_2d}
    for name, value in json.loads(image.meta.get(_DETAILS_KEY, "{}")).items():
        details[name] = tuple(value) if isinstance(value, list) else value
    return Scan(voxels[..., None] if is_2d else voxels, to_affine_nd(3, image.affine.cpu().numpy()), **details)


def _get_voxel_tensor(scan: Scan) -> torch.Tensor:
    voxels = scan.voxels[..., 0] if _get_spatial_dims(scan) == 2 else scan.voxels
    # torch supports neither negative strides nor read-only memory.
    is_supported = voxels.flags.writeable and min(voxels.strides) >= 0
    return torch.from_numpy(voxels if is_supported else voxels.copy("K"))


def _create_metadata(scan: Scan) -> dict[str, Any]:
    spatial_shape = scan.voxels.shape[1:]
    return {
        MetaKeys.AFFINE: scan.affine.copy(),
        MetaKeys.ORIGINAL_AFFINE: scan.affine.copy(),
        MetaKeys.SPATIAL_SHAPE: np.array(spatial_shape[: _get_spatial_dims(scan)]),
        MetaKeys.SPACE: SpaceKeys.RAS,
        MetaKeys.ORIGINAL_CHANNEL_DIM: 0,
        _DETAILS_KEY: json.dumps({name: getattr(scan, name) for name in _DETAIL_FIELDS}),
    }


def _get_spatial_dims(scan: Scan) -> int:
    """Return 2 for one 2D image, and 3 for a volume or a stack of 2D images."""
    return 2 if scan.is_2d_image and scan.voxels.shape[3] == 1 else 3
