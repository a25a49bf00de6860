"""The classes and functions that format 1 configs name, and their current names."""

import re
from typing import Any

# Relative to `hbformer_components`.
_TARGETS = {
    "engines.Checkpoints": "handlers.CheckpointHandler",
    "engines.Curves": "handlers.TrainingHistoryHandler",
    "engines.FullScoring": "evaluation.VolumeScoring",
    "engines.PatientDice": "evaluation.VolumeValidation",
    "engines.Publisher": "handlers.UpdateBundleWeightsHandler",
    "engines.Scorer": "evaluation.Scorer",
    "engines.SegmentEvaluator": "engines.InferenceEvaluator",
    "engines.StartingWeights": "handlers.WeightInitializationHandler",
    "engines.TileScoring": "evaluation.TileScoring",
    "engines.TileValidation": "evaluation.TileValidation",
    "engines.Validation": "handlers.BestWeightsHandler",
    "networks.peers.Peer": "networks.baselines.BaselineNetwork",
}
_FUNCTIONS = {
    "engines.parameter_groups": "engines.create_parameter_groups",
    "engines.select_cases": "evaluation.select_cases",
    "workflow.default_device": "workflow.select_default_device",
    "workflow.join_processes": "workflow.initialize_process_group",
    "workflow.load_trained": "workflow.load_trained_network",
    "workflow.place_network": "workflow.prepare_network_for_training",
}
_FUNCTION_CALL = re.compile(rf"\b({'|'.join(map(re.escape, _FUNCTIONS))})(?=\()")
_PACKAGE_PREFIX = "hbformer_components."


def rename_references(value: Any) -> Any:
    """Return `value` with the current names in every `_target_` and expression."""
    if isinstance(value, dict):
        return {key: rename_references(item) for key, item in value.items()}
    if isinstance(value, list):
        return [rename_references(item) for item in value]
    if not isinstance(value, str):
        return value
    if value == "$workflow.running_config()":
        return "@resolved_config"
    if value.startswith("$"):
        return _FUNCTION_CALL.sub(lambda match: _FUNCTIONS[match[1]], value)
    if value.startswith(_PACKAGE_PREFIX) and (target := _TARGETS.get(value.removeprefix(_PACKAGE_PREFIX))):
        return _PACKAGE_PREFIX + target
    return value
