"""The deterministic preprocessing that training and inference share."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from monai.data import MetaTensor
from monai.transforms import Compose, EnsureChannelFirstd, LoadImaged, MapTransform, RandomizableTrait

from hbformer_components.errors import ConfigError
from hbformer_components.io import Scan, Source, read_scan, scan_from_tensor
from hbformer_components.io.monai_reader import tensor_from_scan
from hbformer_components.transforms.resampling import resample_to_grid
from hbformer_components.transforms.specs import PreprocessingSpec


class ScanPreprocessor:
    """Applies a config's `preprocessing` in two stages, so that the image on its original grid stays available.

    Args:
        spec: declares the modality, units and channels that an image must have.
        preprocessing: deterministic dictionary transforms over the key ``image``. `load_scan` runs the `LoadImaged`
            among them, and `transform_scan` runs the others.
        units: the units of the stored values, or None to determine them from the header and the values.

    Raises:
        ConfigError: if a transform is random or needs another key.
    """

    def __init__(self, spec: PreprocessingSpec, preprocessing: Any = None, units: str | None = None) -> None:
        self.spec = spec
        self.units = units
        transforms = Compose(preprocessing).flatten().transforms
        for transform in transforms:
            if isinstance(transform, RandomizableTrait):
                raise ConfigError(
                    f"preprocessing must be deterministic, but contains {type(transform).__name__}. "
                    "Move it to train#preprocessing."
                )
            if (
                isinstance(transform, MapTransform)
                and transform.keys != ("image",)
                and not transform.allow_missing_keys
            ):
                raise ConfigError(
                    f"preprocessing has only the key 'image', but {type(transform).__name__} has the keys "
                    f"{list(transform.keys)}. Masks are resampled onto the image's grid automatically."
                )
        self._loader = next((transform for transform in transforms if isinstance(transform, LoadImaged)), None)
        self.transform = Compose([one for one in transforms if not isinstance(one, LoadImaged | EnsureChannelFirstd)])

    def load_scan(self, source: Source | Path) -> Scan:
        """Read an image without transforming it."""
        if self._loader is None:
            return read_scan(source, self.spec.channels)
        data: Any = EnsureChannelFirstd("image")(self._loader({"image": source}))
        return scan_from_tensor(data["image"])

    def validate_scan(self, scan: Scan) -> Scan:
        """Return `scan` in the bundle's units. Raises `IncompatibleInputError` if it does not suit the bundle."""
        return self.spec.validate_scan(scan, self.units)

    def transform_scan(self, scan: Scan) -> MetaTensor:
        """Apply the transforms to a validated scan, and return (C, X, Y[, Z]). The scan is not modified."""
        if not self.transform.transforms:
            return tensor_from_scan(scan)
        return self.transform({"image": tensor_from_scan(replace(scan, voxels=scan.voxels.copy()))})["image"]

    def transform_pair(self, scan: Scan, mask: np.ndarray) -> tuple[Scan, np.ndarray]:
        """Validate and transform `scan`, and resample its `mask`, (X, Y, Z), onto the resulting grid."""
        transformed = scan_from_tensor(self.transform_scan(self.validate_scan(scan)))
        return transformed, resample_to_grid(mask, scan.affine, transformed.affine, transformed.voxels.shape[1:])
