"""Case selection and scoring. Importing this package does not import torch."""

from typing import TYPE_CHECKING

from hbformer_components.evaluation.scorer import Scorer
from hbformer_components.evaluation.selection import select_cases
from hbformer_components.lazy import create_lazy_getattr

if TYPE_CHECKING:
    from hbformer_components.evaluation.tile_scoring import TileScoring, TileValidation
    from hbformer_components.evaluation.volume_scoring import VolumeScoring, VolumeValidation

__all__ = ["Scorer", "TileScoring", "TileValidation", "VolumeScoring", "VolumeValidation", "select_cases"]

__getattr__ = create_lazy_getattr(
    __name__,
    {
        "TileScoring": "tile_scoring",
        "TileValidation": "tile_scoring",
        "VolumeScoring": "volume_scoring",
        "VolumeValidation": "volume_scoring",
    },
)
