"""Augmentation of whole batches of tissue tiles on the training device."""

from collections.abc import Mapping

import torch
import torch.nn.functional as F
from torch import Tensor

from hbformer_components.transforms.augmentation import RandomGrid, sample_bernoulli_mask, sample_uniform
from hbformer_components.transforms.tiling import Tiling, resize_square

# Ruifrok and Johnston's optical densities in red, green and blue, of haematoxylin, eosin and DAB.
STAINS = ((0.65, 0.70, 0.29), (0.07, 0.99, 0.11), (0.27, 0.57, 0.78))


class TileAugmentation:
    """A trainer's `prepare_batch` for `TileDataset`. Returns the images, and their masks and classes as the target.

    Args:
        tiling: the bundle's preprocessing spec.
        stain: the strength of the changes in staining, illumination and camera response. 0 disables them.
        transpose: whether to swap the axes of half of the samples. With both flips that gives all eight views.
        geometry: the arguments of `RandomGrid`.
    """

    def __init__(self, tiling: Tiling, stain: float = 1.0, transpose: bool = False, **geometry: float) -> None:
        self.tiling = tiling
        self.stain = stain
        self.transpose = transpose
        self.random_grid = RandomGrid(**geometry)  # type: ignore[arg-type]
        stains = torch.tensor(STAINS)
        # For each stain, the matrix that projects an optical density onto it.
        self.projections = stains[:, :, None] * stains.inverse().T[:, None, :]

    def __call__(
        self, batch: Mapping[str, Tensor], device: torch.device | str, non_blocking: bool = True
    ) -> tuple[Tensor, tuple[Tensor, Tensor]]:
        image, mask, classes = (batch[key].to(device, non_blocking=non_blocking) for key in ("image", "label", "class"))
        grid, _ = self.random_grid(image, self.tiling.tile_size)
        grid = torch.where(sample_bernoulli_mask(image, 0.5 if self.transpose else 0), grid.flip(3), grid)
        # Bilinear sampling would blur the nuclei, which are sharp at inference.
        image = F.grid_sample(image / 255, grid, "bicubic", "reflection", align_corners=False).clamp(0, 1)
        mask = F.grid_sample(mask.float(), grid, "nearest", "reflection", align_corners=False)
        if self.stain:
            image = self._augment_camera(self._augment_stains(image))
        mask = F.interpolate(mask, self.tiling.input_size, mode="nearest-exact")
        return resize_square(image, self.tiling.input_size), (mask.long(), classes)

    def _sample_strength(self, x: Tensor, limit: float, probability: float, channels: int = 1) -> Tensor:
        return sample_uniform(x, limit * self.stain, channels, 1, 1) * sample_bernoulli_mask(x, probability)

    def _augment_stains(self, x: Tensor) -> Tensor:
        """Change each stain's concentration and hue. The background has no optical density, and is not changed."""
        self.projections = self.projections.to(x.device)
        strengths = (self._sample_strength(x, 0.2, 0.8, 3) + self._sample_strength(x, 0.3, 0.8)).exp()
        mixing = (strengths * self.projections).sum(1) + sample_uniform(x, 0.04 * self.stain, 3, 3)
        density = -x.clamp(min=1 / 255).log()
        return (-torch.einsum("bij,bjhw->bihw", mixing, density)).exp().clamp(max=1)

    def _augment_camera(self, x: Tensor) -> Tensor:
        """Change the saturation, exposure, white balance, focus and noise."""
        x = torch.lerp(x, x.mean(1, keepdim=True), self._sample_strength(x, 0.4, 0.6))
        x = x * (self._sample_strength(x, 0.25, 0.7) + self._sample_strength(x, 0.12, 0.7, 3)).exp()
        blurred = F.avg_pool2d(x, 3, 1, 1, count_include_pad=False)
        x = torch.lerp(x, blurred, self._sample_strength(x, 0.7, 0.5).clamp(max=1))
        return (x + self._sample_strength(x, 0.02, 0.3) * torch.randn_like(x)).clamp(0, 1)
