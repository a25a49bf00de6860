"""The inference pipeline that the CLI, `monai.bundle run`, validation and `Segmenter` share."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from monai.data import MetaTensor
from monai.inferers import Inferer
from monai.transforms import (
    Activationsd,
    AsDiscreted,
    Compose,
    NormalizeIntensityd,
    ScaleIntensityd,
    ScaleIntensityRanged,
    ScaleIntensityRangePercentilesd,
)
from torch import nn

from hbformer_components.backends.predictor import Predictor
from hbformer_components.errors import ConfigError
from hbformer_components.inferers.base import ScanInferer
from hbformer_components.inferers.prediction import Prediction
from hbformer_components.inferers.tiles import TileInferer
from hbformer_components.io import Scan, Source, scan_from_tensor
from hbformer_components.io.monai_reader import tensor_from_scan
from hbformer_components.io.slides import Slide, is_slide
from hbformer_components.labels import exclude_ignored_voxels
from hbformer_components.transforms import DropChannelForLabeld, RestoreInputGridd, ScanPreprocessor
from hbformer_components.transforms.postprocessing import REMOVED_COMPONENTS_KEY
from hbformer_components.transforms.resampling import resample_to_grid

if TYPE_CHECKING:
    from hbformer_components.inferers.wsi.inferer import WholeSlideInferer

_INTENSITY_SCALERS = (NormalizeIntensityd, ScaleIntensityd, ScaleIntensityRanged, ScaleIntensityRangePercentilesd)


class InferencePipeline:
    """Runs `preprocessing`, `inferer` and `postprocessing`, and returns the result on the input's grid.

    Args:
        preprocessor: loads and checks an image, and applies the config's `preprocessing`.
        inferer: a `ScanInferer`, or any MONAI inferer. The latter receives a network that returns probabilities.
        postprocessing: dictionary transforms over the keys ``image`` and ``pred``. They must leave label ids in one
            channel of ``pred``.
    """

    def __init__(self, preprocessor: ScanPreprocessor, inferer: Inferer, postprocessing: Any = None) -> None:
        self.preprocessor = preprocessor
        self.inferer = inferer
        self.postprocessing = Compose(postprocessing).flatten()
        if isinstance(inferer, ScanInferer):
            self._reject_repeated_steps()

    def _reject_repeated_steps(self) -> None:
        """Reject the usual MONAI transforms that repeat a step of the inferer, and would silently empty the mask."""
        for transform in self.postprocessing.transforms:
            takes_argmax = isinstance(transform, AsDiscreted) and dict(
                zip(transform.keys, transform.argmax, strict=True)
            ).get("pred")
            if takes_argmax or (isinstance(transform, Activationsd) and "pred" in transform.keys):
                raise ConfigError(
                    f"postprocessing contains {type(transform).__name__}, but the inferer already returns label ids. "
                    "Remove it."
                )
        if self.preprocessor.spec.has_intensity_window:
            for transform in self.preprocessor.transform.transforms:
                if isinstance(transform, _INTENSITY_SCALERS):
                    raise ConfigError(
                        f"preprocessing contains {type(transform).__name__}, but the inferer applies slicing#window_hu "
                        "to Hounsfield units afterwards. Remove it, or set slicing#window_hu to null."
                    )

    def create_predictor(self, network: nn.Module) -> Predictor:
        """Return a predictor for the current weights of `network`. The caller closes it."""
        return self.inferer.create_predictor(network) if isinstance(self.inferer, ScanInferer) else Predictor(network)

    def __call__(self, scan: Scan, predictor: Predictor) -> Prediction:
        """Segment `scan`.

        Raises:
            IncompatibleInputError: if the modality, units or channels of `scan` are not the bundle's.
            ConfigError: if `postprocessing` does not produce label ids.
        """
        scan = self.preprocessor.validate_scan(scan)
        image = self.preprocessor.transform_scan(scan)
        prediction = None
        if isinstance(self.inferer, ScanInferer):
            prediction = self.inferer.predict(scan_from_tensor(image), predictor)
            output = torch.from_numpy(prediction.mask).reshape(1, *image.shape[1:])
        else:
            output = self.inferer(image.as_tensor()[None].float(), predictor)[0].cpu()
        data = self.postprocessing({"image": image, "pred": MetaTensor(output).copy_meta_from(image)})
        mask = _extract_mask(data["pred"], image, scan)
        if prediction is None:
            prediction = Prediction(scan, mask)
        return replace(
            prediction,
            scan=scan,
            mask=mask,
            confidence=_restore_grid(prediction.confidence, prediction.scan, scan),
            probabilities=_restore_grid(prediction.probabilities, prediction.scan, scan),
            removed_components=data.get(REMOVED_COMPONENTS_KEY, ()),
        )

    def is_streamed(self, source: Source) -> bool:
        """Return whether `source` is a whole slide, which goes through `open_slide` and is never loaded."""
        return isinstance(self.inferer, TileInferer) and is_slide(source)

    @contextmanager
    def open_slide(self, source: Source, predictor: Predictor) -> Iterator["WholeSlideInferer"]:
        """Open a whole slide as a stream of outlines.

        Raises:
            ConfigError: if the config adds transforms, which need the whole image in memory.
        """
        assert isinstance(self.inferer, TileInferer)
        for transform in (*self.preprocessor.transform.transforms, *self.postprocessing.transforms):
            if not isinstance(transform, RestoreInputGridd | DropChannelForLabeld):
                raise ConfigError(f"{type(transform).__name__} cannot be applied to a whole slide, which is streamed.")
        with Slide(source.path, self.inferer.mpp) as slide:
            # This module needs the `slide` extra, which `Slide` has verified.
            from hbformer_components.inferers.wsi.inferer import WholeSlideInferer

            yield WholeSlideInferer(slide, self.inferer, predictor)


def create_engine_output(prediction: Prediction, reference: np.ndarray | None = None) -> list[dict[str, MetaTensor]]:
    """Return a decollated `state.output` with ``image``, ``pred`` and, given a reference mask, ``label``.

    All are channel-first and lie on the input's grid. Voxels that the reference ignores are 0 in both masks.
    """
    arrays = {"image": prediction.scan.voxels, "pred": prediction.mask[None]}
    if reference is not None:
        mask, reference = exclude_ignored_voxels(prediction.mask, reference)
        arrays |= {"pred": mask[None], "label": reference[None]}
    return [{key: tensor_from_scan(replace(prediction.scan, voxels=array)) for key, array in arrays.items()}]


def _extract_mask(pred: Any, image: MetaTensor, scan: Scan) -> np.ndarray:
    """Convert the postprocessed `pred` to uint8 ids, (X, Y, Z), on the grid of `scan`."""
    if not isinstance(pred, MetaTensor):
        pred = MetaTensor(pred).copy_meta_from(image)
    has_fractions = pred.is_floating_point() and bool((pred.frac() != 0).any())
    if pred.ndim != image.ndim or len(pred) != 1 or has_fractions:
        raise ConfigError(
            f"postprocessing must leave label ids in one channel of 'pred', got {pred.dtype} {tuple(pred.shape)}. "
            "Add AsDiscreted with argmax."
        )
    mask = scan_from_tensor(pred)
    return _restore_grid(mask.voxels[0].astype(np.uint8, copy=False), mask, scan)


def _restore_grid(array: Any, current: Scan, original: Scan) -> Any:
    return (
        None if array is None else resample_to_grid(array, current.affine, original.affine, original.voxels.shape[1:])
    )
