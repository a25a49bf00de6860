"""Labelled datasets: discovery, splitting by patient, and sampling for training."""

from typing import TYPE_CHECKING

from hbformer_components.data.cases import Case, CaseDataset, CaseReader, LabelledScan
from hbformer_components.data.layouts.volumes import find_cases
from hbformer_components.data.splits import PatientSplit, TileSplit
from hbformer_components.lazy import create_lazy_getattr

if TYPE_CHECKING:
    from hbformer_components.data.samplers import SampleLoader, SliceDataset
    from hbformer_components.data.tiles import TileDataset, TileReader

__all__ = [
    "Case",
    "CaseDataset",
    "CaseReader",
    "LabelledScan",
    "PatientSplit",
    "SampleLoader",
    "SliceDataset",
    "TileDataset",
    "TileReader",
    "TileSplit",
    "find_cases",
]
__getattr__ = create_lazy_getattr(
    __name__, {"SampleLoader": "samplers", "SliceDataset": "samplers", "TileDataset": "tiles", "TileReader": "tiles"}
)
