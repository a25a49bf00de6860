"""Writers of result files, and the records of an output directory. Importing this package does not import torch."""

from typing import TYPE_CHECKING

from hbformer_components.lazy import create_lazy_getattr
from hbformer_components.writers.base import ScanResult, SlideResult, Writer
from hbformer_components.writers.masks import (
    DicomSegWriter,
    MaskWriter,
    MeasurementWriter,
    ProbabilityWriter,
    SegNrrdWriter,
    is_format_requested,
)
from hbformer_components.writers.slide import SlideWriter

if TYPE_CHECKING:
    from hbformer_components.writers.preview import PreviewWriter

__all__ = [
    "DicomSegWriter",
    "MaskWriter",
    "MeasurementWriter",
    "PreviewWriter",
    "ProbabilityWriter",
    "ScanResult",
    "SegNrrdWriter",
    "SlideResult",
    "SlideWriter",
    "Writer",
    "is_format_requested",
]

__getattr__ = create_lazy_getattr(__name__, {"PreviewWriter": "preview"})
