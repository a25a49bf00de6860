"""The Ignite engines that train, evaluate and segment."""

from hbformer_components.engines.evaluator import CaseEvaluator
from hbformer_components.engines.inference import InferenceEvaluator
from hbformer_components.engines.scheduler import create_parameter_groups
from hbformer_components.engines.trainer import Trainer
from hbformer_components.engines.training_run import TrainingRun

__all__ = ["CaseEvaluator", "InferenceEvaluator", "Trainer", "TrainingRun", "create_parameter_groups"]
