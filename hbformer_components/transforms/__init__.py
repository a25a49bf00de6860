"""Preprocessing specs, batched augmentation and postprocessing."""

from hbformer_components.transforms.augmentation import SliceAugmentation
from hbformer_components.transforms.postprocessing import (
    DropChannelForLabeld,
    RemoveSmallComponentsd,
    RestoreInputGridd,
)
from hbformer_components.transforms.preprocessing import ScanPreprocessor
from hbformer_components.transforms.slicing import SliceStack, Slicing
from hbformer_components.transforms.specs import PreprocessingSpec, create_spec
from hbformer_components.transforms.staining import TileAugmentation
from hbformer_components.transforms.tiling import Tiling

__all__ = [
    "DropChannelForLabeld",
    "PreprocessingSpec",
    "RemoveSmallComponentsd",
    "RestoreInputGridd",
    "ScanPreprocessor",
    "SliceAugmentation",
    "SliceStack",
    "Slicing",
    "TileAugmentation",
    "Tiling",
    "create_spec",
]
