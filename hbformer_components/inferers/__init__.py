"""Running a network over inputs of any size, in bounded memory."""

from hbformer_components.inferers.base import ScanInferer
from hbformer_components.inferers.pipeline import InferencePipeline
from hbformer_components.inferers.prediction import Prediction
from hbformer_components.inferers.slices import SliceStackInferer
from hbformer_components.inferers.tiles import TileInferer

__all__ = ["InferencePipeline", "Prediction", "ScanInferer", "SliceStackInferer", "TileInferer"]
