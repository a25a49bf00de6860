"""The random transforms of `train#preprocessing`, which run on one sample at a time."""

from typing import Any

import numpy as np
import torch
from monai.transforms import Compose
from monai.utils import MAX_SEED, convert_to_tensor
from torch import Tensor

from hbformer_components.errors import ConfigError

_INTEGER_TOLERANCE = 1e-3


class SampleTransform:
    """Applies MONAI dictionary transforms over ``image`` and ``label``, seeded anew for each sample."""

    def __init__(self, transform: Any) -> None:
        self.transform = transform if isinstance(transform, Compose) else Compose(transform)

    def __call__(self, image: Tensor, label: Tensor, generator: np.random.Generator) -> tuple[Tensor, Tensor]:
        """Transform one sample.

        Args:
            image: (C, *spatial), from 0 to 1.
            label: uint8 ids, (1, *spatial), with an integer multiple of the image's resolution. The transforms receive
                it at the image's resolution.
            generator: the sample's own, which seeds MONAI's and torch's random states.

        Returns:
            The fp32 image and the uint8 label, with their shapes unchanged.

        Raises:
            ConfigError: if the transforms return several samples, change a shape or interpolate the label.
        """
        scale = label.shape[-1] // image.shape[-1]
        # A fixed offset would shift the label against the image by a fraction of a pixel.
        offsets = generator.integers(scale, size=label.ndim - 1)
        coarse_label = label[(slice(None), *(slice(offset, None, scale) for offset in offsets))]
        seed = int(generator.integers(MAX_SEED))
        self.transform.set_random_state(seed)
        inputs = {"image": image, "label": coarse_label}
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(seed)
            outputs = self.transform({key: tensor.to(torch.float32, copy=True) for key, tensor in inputs.items()})
        new_image, new_label = (_get_output(outputs, key, tensor.shape) for key, tensor in inputs.items())

        if (new_label - new_label.round()).abs().max() > _INTEGER_TOLERANCE:
            raise ConfigError(
                'train#preprocessing gives label values that are not integers. Set mode to ["bilinear", "nearest"] '
                'for keys ["image", "label"], and apply intensity transforms to "image" only.'
            )
        new_label = new_label.round().to(torch.uint8)
        if torch.equal(new_label, coarse_label):
            return new_image, label
        for axis in range(1, label.ndim):
            new_label = new_label.repeat_interleave(scale, axis)
        return new_image, new_label


def _get_output(outputs: Any, key: str, expected_shape: torch.Size) -> Tensor:
    if not isinstance(outputs, dict):
        raise ConfigError(f"train#preprocessing must return one sample as a dict, got a {type(outputs).__name__}.")
    tensor = convert_to_tensor(outputs[key], torch.float32, track_meta=False)
    if tensor.shape != expected_shape:
        raise ConfigError(
            f"train#preprocessing changes the shape of {key!r} from {tuple(expected_shape)} to {tuple(tensor.shape)}. "
            "Remove that transform: slicing#crop_size or tiling#tile_size sets the size of a sample."
        )
    return tensor
