"""The Python API: load a bundle once, then segment paths or in-memory images."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import numpy as np

from hbformer_components.bundle.running import initialize_bundle, resolve_ensemble
from hbformer_components.errors import ConfigError, InputError, unwrap_errors
from hbformer_components.inferers import InferencePipeline
from hbformer_components.io.in_memory import convert_to_scan, restore_axis_order
from hbformer_components.labels import Labels

_FILE_OPTIONS = ("dataset_dir", "output_dir", "formats", "report", "overwrite", "suspicious")


@dataclass(frozen=True)
class SegmentationResult:
    """The result of `Segmenter` for one image.

    Args:
        mask: uint8 label ids on the input's grid, in the axis order of the input's array, without a channel axis.
        measurements: the content that `hbformer segment` writes to `<name>.json`.
        affine: 4×4, from (X, Y, Z) voxel indices to RAS millimetres.
        probabilities: with ``probabilities=True``, uint8 (classes, *mask.shape), where 255 stands for 1.
    """

    mask: np.ndarray
    measurements: dict[str, Any]
    affine: np.ndarray
    probabilities: np.ndarray | None = None


class Segmenter:
    """Runs a bundle's inference pipeline in memory. It writes no files and changes no process-wide settings.

    Args:
        bundle: a bundle directory, a unique part of a shipped bundle's name, or a study, whose runs form an ensemble.
        options: options of the bundle's `inference.json`, such as `device`, `flips`, `ensemble` and `units`.

    Attributes:
        labels: the bundle's structures.

    Raises:
        UserError: if the bundle, its weights or an option is invalid.

    Example:
        >>> segmenter = Segmenter("lits")
        >>> result = segmenter("ct.nii.gz")
        >>> result.mask.shape, result.measurements["lesions"]
    """

    def __init__(self, bundle: str | Path, **options: Any) -> None:
        if file_options := [name for name in _FILE_OPTIONS if name in options]:
            raise ConfigError(f"{file_options[0]} has no effect on Segmenter, which writes no files. Use segment().")
        source, overrides = resolve_ensemble(bundle, options)
        with initialize_bundle(source, ["inference"], overrides) as parser:
            self.labels: Labels = parser.get_parsed_content("labels")
            self._pipeline: InferencePipeline = parser.get_parsed_content("pipeline")
            self._predictor = self._pipeline.create_predictor(parser.get_parsed_content("network"))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception_info: object) -> None:
        self.close()

    def close(self) -> None:
        """Release the prepared network."""
        self._predictor.close()

    def __call__(self, image: Any, affine: np.ndarray | None = None) -> SegmentationResult:
        """Segment one image.

        Args:
            image: the path of one scan, a `MetaTensor`, a nibabel or SimpleITK image, or an array. An array is a
                volume, ([C,] X, Y, Z), if `affine` is given, and otherwise a 2D image, (H, W) or (H, W, 3).
            affine: for an array, 4×4 from voxel indices to RAS millimetres.

        Raises:
            InputError: if the image cannot be read or does not suit the bundle.
        """
        with unwrap_errors():
            if not isinstance(image, str | Path):
                scan = convert_to_scan(image, affine)
            elif affine is None:
                scan = self._pipeline.preprocessor.load_scan(Path(image))
            else:
                raise InputError(f"affine applies to arrays only, but the image is the path {image}.")
            prediction = self._pipeline(scan, self._predictor)
        probabilities = prediction.probabilities
        return SegmentationResult(
            mask=restore_axis_order(prediction.mask, image, scan),
            measurements=prediction.to_json(prediction.compute_measurements(self.labels)),
            affine=scan.affine,
            probabilities=None if probabilities is None else restore_axis_order(probabilities, image, scan),
        )
