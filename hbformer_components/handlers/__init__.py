"""The event handlers of training and evaluation."""

from hbformer_components.handlers.best_weights import BestWeightsHandler
from hbformer_components.handlers.checkpoint import CheckpointHandler
from hbformer_components.handlers.early_stopping import EarlyStoppingHandler
from hbformer_components.handlers.history import TrainingHistoryHandler
from hbformer_components.handlers.initialization import WeightInitializationHandler
from hbformer_components.handlers.masks import SaveMaskHandler
from hbformer_components.handlers.progress import ProgressHandler
from hbformer_components.handlers.report import TrainingReportHandler
from hbformer_components.handlers.result import RunResultHandler
from hbformer_components.handlers.run_bundle import RunBundleHandler
from hbformer_components.handlers.run_record import RunRecordHandler
from hbformer_components.handlers.tensorboard import TensorBoardHistoryHandler
from hbformer_components.handlers.update_weights import UpdateBundleWeightsHandler
from hbformer_components.handlers.validation import PeriodicValidationHandler

__all__ = [
    "BestWeightsHandler",
    "CheckpointHandler",
    "EarlyStoppingHandler",
    "PeriodicValidationHandler",
    "ProgressHandler",
    "RunBundleHandler",
    "RunRecordHandler",
    "RunResultHandler",
    "SaveMaskHandler",
    "TensorBoardHistoryHandler",
    "TrainingHistoryHandler",
    "TrainingReportHandler",
    "UpdateBundleWeightsHandler",
    "WeightInitializationHandler",
]
