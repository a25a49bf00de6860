"""The preprocessing spec of volume bundles: 2.5D stacks of slices."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F

from hbformer_components.errors import ConfigError, IncompatibleInputError, InputError
from hbformer_components.io import Scan
from hbformer_components.io.geometry import (
    PLANE_DIRECTIONS,
    Plane,
    compute_slice_spacing_mm,
    select_slice_plane,
    view_as_slices,
)
from hbformer_components.io.hounsfield import convert_to_hounsfield
from hbformer_components.io.modality import check_modality
from hbformer_components.transforms.cropping import find_crop_box
from hbformer_components.transforms.specs import PreprocessingSpec

PERCENTILES = (0.5, 99.5)
# The minimum number of samples along each axis for intensity statistics and the body crop.
_SAMPLE_COUNT = 128
_MAX_SLICE_SIZE = 8192
_MAX_DOWNSAMPLE = 100
_PLANE_DESCRIPTIONS = {
    "axial": "rows from anterior to posterior, columns from the patient's right to left, slices from feet to head",
    "coronal": "rows from head to feet, columns from the patient's right to left, slices from front to back",
    "sagittal": "rows from head to feet, columns from anterior to posterior, slices from the patient's right to left",
}


@dataclass(frozen=True)
class Slicing(PreprocessingSpec):
    """Cuts a scan into slices in the radiological view, at a fixed scale, with intensities from 0 to 1.

    Args:
        window_hu: for CT, the Hounsfield units that map to 0 and 1. The air around the body is then cropped, and a 2D
            image counts as already windowed. None scales each channel of a volume, or each 2D image, by `PERCENTILES`.
        spacing_mm: the pixel size. None resizes every scan to `slice_size`.
        slice_size: the longer edge, in pixels, of a slice that has no spacing.
        crop_size: the edge length of a training crop.
        context: the number of neighbouring slices on each side in a 2.5D stack.
        context_mm: the target distance between those slices. They are at least one slice apart.
        channels: the channel count of a scan.
        plane: the plane of the slices. A single slice keeps its plane.
        modality: the DICOM modality of the training data, such as ``"MR"``. `window_hu` implies ``"CT"``.
    """

    window_hu: Sequence[float] | None
    spacing_mm: float | None
    slice_size: int
    crop_size: int
    context: int = 0
    context_mm: float = 2.0
    channels: int = 1
    plane: Plane = "axial"
    modality: str | None = None

    def __post_init__(self) -> None:
        if self.plane not in PLANE_DIRECTIONS:
            raise ConfigError(f"slicing#plane must be one of {list(PLANE_DIRECTIONS)}, got {self.plane!r}.")

    @property
    def input_shape(self) -> tuple[int, ...]:
        return self.channels * (2 * self.context + 1), self.crop_size, self.crop_size

    @property
    def expected_modality(self) -> str | None:
        return self.modality or ("CT" if self.window_hu else None)

    @property
    def has_intensity_window(self) -> bool:
        return self.window_hu is not None

    def validate_scan(self, scan: Scan, units: str | None = None) -> Scan:
        check_modality(scan, self.expected_modality)
        channel_count = len(scan.voxels)
        if channel_count != self.channels and not (scan.is_2d_image and {channel_count, self.channels} == {1, 3}):
            raise IncompatibleInputError(f"The image has {channel_count} channel(s), expected {self.channels}.")
        if self.window_hu is None:
            if units is not None:
                raise ConfigError(f"units={units!r} applies to CT only, but slicing#window_hu is null.")
            return scan
        if not scan.is_2d_image:
            return convert_to_hounsfield(scan, units)
        if scan.voxels.dtype != np.uint8:
            raise IncompatibleInputError(
                f"The 2D image has the type {scan.voxels.dtype} and unknown units; expected windowed uint8 values. "
                "Use the CT volume instead."
            )
        return scan

    def get_stack_indices(self, indices: np.ndarray, step: int, slice_count: int) -> np.ndarray:
        """Return the slice indices of each stack, (len(indices), 2 · context + 1). The end slices repeat."""
        return np.clip(indices[:, None] + step * np.arange(-self.context, self.context + 1), 0, slice_count - 1)

    def extract_slices(self, scan: Scan) -> "SliceStack":
        """Validate `scan` and compute the geometry of its slices, without resampling them."""
        return SliceStack(self.validate_scan(scan), self)

    def describe_steps(self, config: Mapping[str, Any]) -> list[str]:
        steps = [f"Cut the scan into {self.plane} slices: {_PLANE_DESCRIPTIONS[self.plane]}."]
        if self.window_hu:
            low, high = self.window_hu
            steps.append(f"Map the Hounsfield units {low} to {high} linearly to 0 to 1, and clip.")
            steps.append("Crop the air around the body, leaving a small margin.")
        else:
            low, high = PERCENTILES
            steps.append(f"Map each channel's percentiles {low} to {high} over the scan linearly to 0 to 1, and clip.")
        size = f"square pixels, {self.slice_size} along its longer edge"
        if self.spacing_mm:
            size = f"pixels of {self.spacing_mm} mm or, if it has no spacing, to {size}"
        steps.append(f"Resize each slice, bilinearly with antialiasing, to {size}.")
        if self.context:
            steps.append(
                f"Stack each slice with {self.context} on either side along the channels, in slice order. Their step "
                f"is the number of slices nearest to {self.context_mm} mm, and at least 1. The end slices repeat."
            )
        return [
            *steps,
            f"Run the network on whole slices, or on windows of {self.crop_size} pixels that overlap by a quarter. "
            "Pad a smaller slice with 0.",
            "Take the softmax over the channels, resize it bilinearly to the scan's pixels, and take the argmax.",
        ]

    def update_data_format(self, data_format: dict[str, Any], config: Mapping[str, Any]) -> None:
        offsets = range(-self.context, self.context + 1)
        names = [f"channel {channel} of slice {offset:+}" for offset in offsets for channel in range(self.channels)]
        data_format["inputs"]["image"] |= {
            "format": "hounsfield" if self.window_hu else "magnitude",
            "modality": self.expected_modality or "n/a",
            "num_channels": self.in_channels,
            "channel_def": {str(index): name for index, name in enumerate(names)},
        }


class SliceStack:
    """The slices of a validated scan, which are resampled on demand.

    Attributes:
        size: the height and width of a resampled slice.
        context_step: the distance in slices between the members of a 2.5D stack.
    """

    def __init__(self, scan: Scan, slicing: Slicing) -> None:
        scan = _convert_colour_channels(scan, slicing.channels)
        self._affine = scan.affine
        self._plane: Plane = "axial"
        if not scan.is_2d_image:
            self._plane = select_slice_plane(scan.voxels, scan.affine, slicing.plane)
        voxels = view_as_slices(scan.voxels, scan.affine, self._plane).swapaxes(0, 1)
        slice_distance_mm, *pixel_mm = compute_slice_spacing_mm(scan.affine, self._plane)
        stride = max(1, min(voxels.shape[2:]) // _SAMPLE_COUNT)
        sample = voxels[:: max(1, len(voxels) // _SAMPLE_COUNT), :, ::stride, ::stride]
        self._box = (slice(None), slice(None))
        if slicing.window_hu is None:
            low, high = _compute_percentile_range(voxels if scan.is_2d_image else sample, scan.is_2d_image)
        else:
            low, high = np.array((0, 255) if scan.is_2d_image else slicing.window_hu)
            self._box = find_crop_box(voxels, sample, stride, float(low), pixel_mm)
        self._voxels = voxels[(..., *self._box)]
        parameter_shape = (len(voxels), voxels.shape[1], 1, 1)
        self._low = np.broadcast_to(low, parameter_shape).astype(np.float32)
        self._range = np.broadcast_to(np.maximum(high - low, 1e-9), parameter_shape).astype(np.float32)

        target_mm = slicing.spacing_mm if scan.has_spacing else None
        target_mm = target_mm or max(np.multiply(pixel_mm, voxels.shape[2:])) / slicing.slice_size
        if max(pixel_mm) * _MAX_DOWNSAMPLE < target_mm and scan.has_spacing:
            raise InputError(
                f"Pixels of {pixel_mm[0]:g}×{pixel_mm[1]:g} mm are over {_MAX_DOWNSAMPLE} times finer than the "
                f"bundle's {target_mm:g} mm. Check the spacing and its unit in the header."
            )
        height, width = np.maximum(np.rint(np.multiply(pixel_mm, self._voxels.shape[2:]) / target_mm + 1e-3), 1)
        if max(height, width) > _MAX_SLICE_SIZE:
            raise InputError(
                f"Pixels of {pixel_mm[0]:g}×{pixel_mm[1]:g} mm give resampled slices of {height:.0f}×{width:.0f} "
                f"pixels, above the limit of {_MAX_SLICE_SIZE}. Check the spacing in the header."
            )
        self.size = (int(height), int(width))
        step = max(1, int(slicing.context_mm / slice_distance_mm + 0.499)) if scan.has_spacing else 1
        self.context_step = 0 if scan.is_2d_image else step

    def __len__(self) -> int:
        return len(self._voxels)

    def crop(self, array: np.ndarray) -> np.ndarray:
        """Return the cropped view, (..., slice, H, W), of `array`, (..., X, Y, Z) on the scan's grid."""
        return view_as_slices(array, self._affine, self._plane)[(..., *self._box)]

    def read(self, indices: np.ndarray, device: torch.device | str = "cpu") -> torch.Tensor:
        """Return the slices at `indices` as (len(indices), C, *size), with values from 0 to 1."""
        slices, low, value_range = (
            torch.from_numpy(np.ascontiguousarray(array[indices], np.float32)).to(device)
            for array in (self._voxels, self._low, self._range)
        )
        slices = slices.sub_(low).div_(value_range).nan_to_num_(0).clamp_(0, 1)
        return F.interpolate(slices, self.size, mode="bilinear", antialias=True)


def _convert_colour_channels(scan: Scan, channels: int) -> Scan:
    """Convert a 2D image between greyscale and RGB, if its channel count is not `channels`."""
    voxels = scan.voxels
    if len(voxels) == channels:
        return scan
    voxels = voxels.repeat(3, 0) if channels == 3 else voxels.mean(0, keepdims=True).astype(voxels.dtype)
    return replace(scan, voxels=voxels)


def _compute_percentile_range(voxels: np.ndarray, per_slice: bool) -> tuple[np.ndarray, np.ndarray]:
    if per_slice:
        low, high = np.array([np.nanpercentile(image, PERCENTILES) for image in voxels]).T[..., None, None, None]
    else:
        low, high = np.nanpercentile(voxels, PERCENTILES, (0, 2, 3), keepdims=True)
    return low, high
