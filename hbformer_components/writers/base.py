"""The interface between `InferenceEvaluator` and the entries of a config's `writers`."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

from hbformer_components.io import Source
from hbformer_components.labels import Labels
from hbformer_components.morphology.measurements import Measurements

if TYPE_CHECKING:
    from hbformer_components.inferers import Prediction
    from hbformer_components.inferers.wsi.inferer import WholeSlideInferer

MEASUREMENTS_SUFFIX = ".json"
PREVIEW_SUFFIX = "_preview.png"
DICOM_SEG_SUFFIX = "_seg.dcm"
GEOJSON_SUFFIX = ".geojson"
# The file with this suffix becomes `.views/<name>.json`.
VIEWS_SUFFIX = ".views"


@dataclass(frozen=True)
class _Result:
    source: Source
    labels: Labels
    staging_directory: Path
    scan_count: int

    def get_path(self, suffix: str) -> Path:
        """Return the path to write to. After the last writer, the file is moved to ``<output_dir>/<name><suffix>``."""
        return self.staging_directory / f"{self.source.name}{suffix}"


@dataclass(frozen=True)
class ScanResult(_Result):
    """The result for a volume or a 2D image.

    Args:
        source: the input.
        labels: the structures of the mask.
        staging_directory: the directory of `get_path`.
        scan_count: the number of inputs of the command.
        prediction: the image, the mask and the probabilities, on the input's grid.
    """

    prediction: "Prediction"

    @cached_property
    def measurements(self) -> Measurements:
        """The measurements of the mask, computed once for all writers."""
        return self.prediction.compute_measurements(self.labels)


@dataclass(frozen=True)
class SlideResult(_Result):
    """The result for a whole slide, which has a `stream` in place of the `prediction` of a `ScanResult`.

    `SlideWriter` iterates over the stream's outlines. Later writers can read its `class_map` and `overview`.
    """

    stream: "WholeSlideInferer"


class Writer(ABC):
    """Writes one kind of file for each input. The evaluator names, records and protects the files."""

    @abstractmethod
    def write(self, result: ScanResult) -> None:
        """Write files to `result.get_path(suffix)`. If this raises, only this writer's files are discarded."""

    def write_slide(self, result: SlideResult) -> None:  # noqa: B027
        """Write the files of a whole slide. The default writes none."""
