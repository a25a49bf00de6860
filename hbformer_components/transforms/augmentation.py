"""Augmentation of whole batches on the training device. MONAI's random transforms take one sample at a time."""

import math
from collections.abc import Mapping
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from hbformer_components.labels import IGNORE_ID, Labels

# The size of a sampled patch relative to its crop. The margin covers rotation and zooming out.
PATCH_SCALE = 1.5


def sample_uniform(like: Tensor, limit: float, *shape: int) -> Tensor:
    """Return uniform values from -`limit` to `limit`, (B, *shape), with the batch size and device of `like`."""
    return limit * (2 * torch.rand(len(like), *shape, device=like.device) - 1)


def sample_bernoulli_mask(like: Tensor, probability: float) -> Tensor:
    """Return True with `probability` for each sample of the batch `like`, as (B, 1, 1, 1)."""
    return torch.rand(len(like), 1, 1, 1, device=like.device) < probability


@dataclass(frozen=True)
class RandomGrid:
    """Random sampling grids for `grid_sample`.

    Args:
        rotation_degrees: the largest rotation, in either direction.
        zoom: the largest zoom, in or out, as the factor minus 1.
        shear: the largest shear, and the largest stretch of one axis against the other.
        shift: the largest shift, as a fraction of the size.
        warp: the largest smooth displacement, as a fraction of the size.
        flip_left_right: whether to flip half of the samples horizontally.
        flip_up_down: whether to flip half of the samples vertically.
    """

    rotation_degrees: float = 0.0
    zoom: float = 0.0
    shear: float = 0.0
    shift: float = 0.0
    warp: float = 0.0
    flip_left_right: bool = False
    flip_up_down: bool = False

    def __call__(self, like: Tensor, size: int) -> tuple[Tensor, Tensor]:
        """Return the grids, (B, size, size, 2), and whether each mirrors its sample, (B, 1, 1, 1)."""
        centers = (2 * torch.arange(size, device=like.device) + 1) / size - 1
        # A disabled flip is sampled too, so that the other random values do not depend on it.
        is_x_flipped = sample_bernoulli_mask(like, 0.5 if self.flip_left_right else 0)
        is_y_flipped = sample_bernoulli_mask(like, 0.5 if self.flip_up_down else 0)
        zoom = sample_uniform(like, math.log1p(self.zoom), 1, 1, 1).exp()
        stretch = sample_uniform(like, self.shear, 1, 1, 1)
        shear = sample_uniform(like, self.shear, 1, 1, 1)
        angle = sample_uniform(like, math.radians(self.rotation_degrees), 1, 1, 1)
        y = centers[:, None] * zoom * (1 - stretch / 2) * torch.where(is_y_flipped, -1, 1)
        x = centers * zoom * (1 + stretch / 2) * torch.where(is_x_flipped, -1, 1) + shear * y
        grid = torch.cat((angle.cos() * x - angle.sin() * y, angle.sin() * x + angle.cos() * y), 1)
        warp = F.interpolate(sample_uniform(like, 2 * self.warp, 2, 5, 5), (17, 17), mode="bicubic", align_corners=True)
        grid = grid + F.interpolate(warp + sample_uniform(like, 2 * self.shift, 2, 1, 1), size, mode="bilinear")
        return grid.permute(0, 2, 3, 1), is_x_flipped ^ is_y_flipped


class SliceAugmentation:
    """A trainer's `prepare_batch`: moves `SliceDataset`'s patches to the device, and takes random crops from them.

    The ids of left and right structures are swapped in a mirrored sample. `IGNORE_ID` is preserved.

    Args:
        labels: the bundle's structures.
        crop_size: the edge length of a crop.
        intensity: the strength of the changes in contrast, shading, sharpness and noise. 0 disables them.
        geometry: the arguments of `RandomGrid`.
    """

    def __init__(self, labels: Labels, crop_size: int, intensity: float = 1.0, **geometry: float) -> None:
        self.crop_size = crop_size
        self.intensity = intensity
        self.random_grid = RandomGrid(**geometry)  # type: ignore[arg-type]
        self.mirrored_ids = torch.arange(IGNORE_ID + 1)
        self.mirrored_ids[: len(labels.ids) + 1] = torch.tensor(labels.get_mirrored_ids())

    def __call__(
        self, batch: Mapping[str, Tensor], device: torch.device | str, non_blocking: bool = True
    ) -> tuple[Tensor, Tensor]:
        image, mask = (batch[key].to(device, non_blocking=non_blocking).float() for key in ("image", "label"))
        grid, is_mirrored = self.random_grid(image, self.crop_size)
        grid = grid * (self.crop_size / image.shape[-1])
        image = F.grid_sample(image, grid, align_corners=False)
        mask = F.grid_sample(mask, grid, mode="nearest", align_corners=False).long()
        self.mirrored_ids = self.mirrored_ids.to(device)
        mask = torch.where(is_mirrored, self.mirrored_ids[mask], mask)
        return (self._augment_intensity(image) if self.intensity else image), mask

    def _augment_intensity(self, x: Tensor) -> Tensor:
        """Change the intensities of `x`, (B, C, H, W) from 0 to 1. Air keeps the value 0, as in any real scan."""

        def sample_strength(limit: float, probability: float) -> Tensor:
            return sample_uniform(x, limit * self.intensity, 1, 1, 1) * sample_bernoulli_mask(x, probability)

        # Contrast phases change some tissues and not others, which a gain or a gamma alone cannot imitate.
        first_harmonic = sample_strength(0.14, 0.7) * torch.sin(math.pi * x)
        second_harmonic = sample_strength(0.05, 0.5) * torch.sin(2 * math.pi * x)
        x = x + first_harmonic + second_harmonic
        shading = F.interpolate(sample_uniform(x, 1, 1, 4, 4), x.shape[-2:], mode="bilinear")
        x = x * (1 + sample_strength(0.2, 0.7) + sample_strength(0.2, 0.3) * shading)
        padded = F.pad(x, (1, 1, 1, 1), mode="replicate")
        row_sums = padded[..., :-2] + padded[..., 1:-1] + padded[..., 2:]
        blurred = (row_sums[..., :-2, :] + row_sums[..., 1:-1, :] + row_sums[..., 2:, :]) / 9
        x = torch.lerp(x, blurred, sample_strength(1, 0.5).clamp(-0.7, 1))
        noise = sample_strength(0.06, 0.3) * torch.randn_like(x)
        return torch.where(x > 0, x + noise, x).clamp(0, 1)
