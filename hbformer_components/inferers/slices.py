"""Slice-wise inference on a volume, with logits in memory for a few slices at a time."""

import math
import tempfile
from collections.abc import Iterator, Sequence
from functools import partial
from typing import cast

import numpy as np
import torch
import torch.nn.functional as F
from monai.inferers import sliding_window_inference
from torch import Tensor, nn
from tqdm import tqdm

from hbformer_components.backends.predictor import Predictor
from hbformer_components.errors import OutputError
from hbformer_components.inferers.base import ScanInferer
from hbformer_components.inferers.prediction import Prediction
from hbformer_components.io import Scan
from hbformer_components.labels import Labels
from hbformer_components.transforms import SliceStack, Slicing

# Pixels per forward pass: few enough for a CPU's cache, and enough to saturate a GPU.
_BATCH_PIXELS = {"cpu": 1 << 17, "gpu": 1 << 21}
# Above this class count, batches shrink so that their logits take no more memory.
_BATCH_CLASSES = 16
_READ_PIXELS = 1 << 21
# A slice of up to this many crop sizes is processed whole. A larger one is covered by overlapping windows.
_MAX_WINDOW_CROPS = 1.6
_WINDOW_OVERLAP = 0.25


class SliceStackInferer(ScanInferer):
    """Segments a volume in 2.5D stacks, and reduces each batch to label ids on the volume's grid.

    Args:
        slicing: the bundle's preprocessing spec.
        labels: the bundle's structures.
        flips: the flips to average over, of ``"left_right"`` and ``"up_down"``.
        keep_probabilities: whether `predict` also returns the probability of every class.
        ensemble: further networks, whose probabilities are averaged.
        precision: see `Predictor`.
        trained_flips: see `ScanInferer`.
    """

    supported_flips = ("left_right", "up_down")

    def __init__(
        self,
        slicing: Slicing,
        labels: Labels,
        flips: Sequence[str] = (),
        keep_probabilities: bool = False,
        ensemble: Sequence[nn.Module] = (),
        precision: str = "auto",
        trained_flips: Sequence[str] | None = None,
    ) -> None:
        super().__init__(flips, trained_flips, ensemble, precision)
        self.slicing = slicing
        self.labels = labels
        self.keep_probabilities = keep_probabilities

    def create_predictor(self, network: nn.Module) -> Predictor:
        mirrored_ids = self.labels.get_mirrored_ids()
        return Predictor(
            network, ensemble=self.ensemble, precision=self.precision, flips=self.flips, mirrored_ids=mirrored_ids
        )

    @torch.inference_mode()
    def predict(self, scan: Scan, predictor: Predictor) -> Prediction:
        stack = self.slicing.extract_slices(scan)
        shape = scan.voxels.shape[1:]
        prediction = Prediction(
            scan,
            mask=np.zeros(shape, np.uint8, "F"),
            confidence=np.zeros(shape, np.uint8, "F") if self.labels.lesions else None,
            probabilities=_allocate_probabilities(len(self.labels.ids) + 1, shape) if self.keep_probabilities else None,
        )
        with tqdm(total=len(stack), unit="slice", delay=2, leave=False, disable=None) as progress:
            for slab, batch in self._iterate_batches(stack, predictor):
                _reduce_slab(self._predict_batch(batch, predictor), stack, slab, prediction)
                progress.update(len(batch))
        return prediction

    def _iterate_batches(self, stack: SliceStack, predictor: Predictor) -> Iterator[tuple[slice, Tensor]]:
        """Yield the slice range and the 2.5D stacks of each batch.

        Slices are read in chunks of many batches, so that few are resampled twice as the context of their neighbours.
        """
        pixel_count = math.prod(stack.size)
        cost_factor = len(predictor.views) * math.ceil((len(self.labels.ids) + 1) / _BATCH_CLASSES)
        batch_pixels = _BATCH_PIXELS["cpu" if predictor.device.type == "cpu" else "gpu"]
        batch_size = max(1, batch_pixels // (pixel_count * cost_factor))
        chunk_size = batch_size * max(1, _READ_PIXELS // (batch_size * pixel_count))
        for chunk_start in range(0, len(stack), chunk_size):
            indices = np.arange(chunk_start, min(chunk_start + chunk_size, len(stack)))
            stack_indices = self.slicing.get_stack_indices(indices, stack.context_step, len(stack))
            unique_indices, positions = np.unique(stack_indices, return_inverse=True)
            slices = stack.read(unique_indices, predictor.device)
            batches = torch.from_numpy(positions.reshape(stack_indices.shape)).split(batch_size)
            for start, batch_positions in zip(indices[::batch_size].tolist(), batches, strict=True):
                yield slice(start, start + len(batch_positions)), slices[batch_positions].flatten(1, 2)

    def _predict_batch(self, batch: Tensor, predictor: Predictor) -> Tensor:
        max_window_size = round(self.slicing.crop_size * _MAX_WINDOW_CROPS)
        window = [size if size <= max_window_size else self.slicing.crop_size for size in batch.shape[2:]]
        if window == list(batch.shape[2:]):
            return predictor(batch)
        blended = sliding_window_inference(batch, window, 1, predictor, overlap=_WINDOW_OVERLAP, mode="gaussian")
        return cast(Tensor, blended)


def _allocate_probabilities(class_count: int, shape: tuple[int, ...]) -> np.ndarray:
    """Map uint8 probabilities, (class_count, *shape), from a temporary file. Every voxel starts as background."""
    slice_bytes = shape[0] * shape[1]
    try:
        with tempfile.TemporaryFile() as file:
            # A sparse file would raise SIGBUS later, when the disk cannot supply a mapped page.
            for value in (255, *[0] * (class_count - 1)):
                file.writelines([bytes([value]) * slice_bytes] * shape[2])
            file.flush()
            return np.memmap(file, np.uint8, "r+", shape=(class_count, *shape[::-1])).transpose(0, 3, 2, 1)
    except OSError as error:
        raise OutputError(
            f"Cannot store {class_count * math.prod(shape) / 2**20:.0f} MiB of probabilities in the temporary "
            f"directory: {error.strerror}. Set TMPDIR to another directory."
        ) from error


def _reduce_slab(probabilities: Tensor, stack: SliceStack, slab: slice, prediction: Prediction) -> None:
    """Resample the probabilities of the slices `slab` onto the scan's grid, and write their argmax to `prediction`."""
    mask = stack.crop(prediction.mask)[slab]
    resample = partial(F.interpolate, size=mask.shape[1:], mode="bilinear")
    if prediction.probabilities is not None:
        for label_id, channel in enumerate(stack.crop(prediction.probabilities)):
            channel[slab] = _quantize_probability(resample(probabilities[:, label_id, None])[:, 0])

    # The argmax has a probability of at least 1 / classes, and interpolation creates no new maximum, so classes that
    # stay below that value need no resampling.
    is_candidate = probabilities.amax((0, 2, 3))[1:] >= 1 / probabilities.shape[1]
    candidate_ids = is_candidate.nonzero().flatten().add(1).tolist()
    if not candidate_ids:
        return
    max_probability = resample(probabilities[:, :1])
    label_ids = torch.zeros_like(max_probability, dtype=torch.uint8)
    for label_id in candidate_ids:
        probability = resample(probabilities[:, label_id, None])
        label_ids.masked_fill_(probability > max_probability, label_id)
        max_probability = torch.maximum(max_probability, probability)
    mask[:] = label_ids[:, 0].cpu().numpy()
    if prediction.confidence is not None:
        stack.crop(prediction.confidence)[slab] = _quantize_probability(max_probability[:, 0])


def _quantize_probability(probability: Tensor) -> np.ndarray:
    return probability.mul(255).round_().byte().cpu().numpy()
