"""The result of inference on one image."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from hbformer_components.io import Scan
from hbformer_components.labels import Labels
from hbformer_components.morphology.measurements import Measurements, measure_mask

_PROBABILITY_DECIMALS = 8


@dataclass(frozen=True)
class Prediction:
    """A network's result on the grid of `scan`. Voxel probabilities are uint8, where 255 stands for 1.

    Args:
        scan: the image.
        mask: uint8 label ids, (X, Y, Z).
        confidence: the probability of each foreground voxel's id, (X, Y, Z), if the bundle has lesions.
        probabilities: (classes, X, Y, Z), if requested. The array is mapped from a temporary file.
        class_probabilities: for a classifier, the probability of each class name.
        removed_components: a record of each connected component that postprocessing removed.
    """

    scan: Scan
    mask: np.ndarray
    confidence: np.ndarray | None = None
    probabilities: np.ndarray | None = None
    class_probabilities: Mapping[str, float] | None = None
    removed_components: Sequence[Mapping[str, Any]] = ()

    def compute_measurements(self, labels: Labels) -> Measurements:
        """Measure the structures and lesions of the mask."""
        return measure_mask(self.scan, self.mask, labels, self.confidence)

    def to_json(self, measurements: Measurements) -> dict[str, Any]:
        """Return the content of `<name>.json`, given the result of `compute_measurements`."""
        content: dict[str, Any] = {}
        if probabilities := self.class_probabilities:
            content["class"] = max(probabilities, key=probabilities.__getitem__)
            content["probabilities"] = {
                name: round(probability, _PROBABILITY_DECIMALS) for name, probability in probabilities.items()
            }
        content |= measurements.to_json()
        if self.removed_components:
            content["removed_components"] = list(self.removed_components)
        if self.scan.note:
            content["input_note"] = self.scan.note
        return content
