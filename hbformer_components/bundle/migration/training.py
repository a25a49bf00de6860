"""Migration of `train.json` and its overlays from format 1."""

import re
from typing import Any

from hbformer_components.bundle.migration.edits import find_components, insert_entries, is_base_config

_RUN = "@training_run"
_TARGET_SHARE = re.compile(r"^(|train(?:#|::)dataset(?:#|::))target_share$")


def migrate_training(config: dict[str, Any]) -> None:
    """Update the entries that build the trainer."""
    if is_base_config(config) and "train" in config:
        if str(config.get("network")).startswith("$workflow.prepare_network_for_training"):
            config["network"] = "$workflow.prepare_network_for_training(@network_def, @device, @resolved_config)"
        _add_hooks(config["train"])
    migrate_training_overrides(config)


def migrate_training_overrides(config: dict[str, Any]) -> None:
    """Update the entries that a format 1 overlay can have set in a config of any format. This is idempotent."""
    _rename_dataset_names(config)
    _split_tile_loss(config)
    _split_handlers(config)


def _split_handlers(config: dict[str, Any]) -> None:
    """Give each job of a format 1 handler its own handler. They are appended, so list indices keep their meaning."""
    train = config.get("train")
    handler_lists = [config.get("train#handlers"), config.get("train::handlers")]
    for handlers in [*handler_lists, train.get("handlers") if isinstance(train, dict) else None]:
        if not isinstance(handlers, list):
            continue
        # The other handlers of a list that this function has already split need no change.
        validation_handlers = [one for one in find_components(handlers, "BestWeightsHandler") if "validator" in one]
        if not validation_handlers:
            continue
        for handler in validation_handlers:
            handler |= _create_handler("PeriodicValidationHandler")
            handlers.append(_create_handler("BestWeightsHandler"))
            handlers.append(_create_handler("EarlyStoppingHandler", patience=handler.pop("patience", None)))
        handlers.append(_create_handler("ProgressHandler"))
        for handler in find_components(handlers, "TrainingHistoryHandler"):
            report = str(handler.pop("report", True)).removeprefix("$")
            handlers.append(_create_handler("TensorBoardHistoryHandler", run=_RUN))
            handlers.append(_create_handler("TrainingReportHandler", _disabled_=f"$not {report}", run=_RUN))
        if any(find_components(handlers, "CheckpointHandler")):
            class_names = ("RunRecordHandler", "RunBundleHandler", "RunResultHandler")
            handlers.extend(_create_handler(class_name, run=_RUN) for class_name in class_names)


def _create_handler(class_name: str, **arguments: Any) -> dict[str, Any]:
    return {"_target_": f"hbformer_components.handlers.{class_name}", **arguments}


def _add_hooks(train: dict[str, Any]) -> None:
    """Connect the transforms and metrics, which format 1 ignored."""
    insert_entries(train, {"preprocessing": None}, before="dataset")
    insert_entries(train, dict.fromkeys(("postprocessing", "key_metric", "additional_metrics")), before="handlers")
    dataset_arguments = {
        "preprocessor": "@preprocessor",
        "config": "@resolved_config",
        "transform": "@train#preprocessing",
    }
    for dataset in (*find_components(train, "SliceDataset"), *find_components(train, "TileDataset")):
        insert_entries(dataset, dataset_arguments, before="seed")
    trainer_arguments = {
        "postprocessing": "@train#postprocessing",
        "key_train_metric": "@train#key_metric",
        "additional_metrics": "@train#additional_metrics",
    }
    for trainer in find_components(train, "Trainer"):
        insert_entries(trainer, trainer_arguments, before="train_handlers")


def _rename_dataset_names(config: dict[str, Any]) -> None:
    """Rename the argument `target_share` of `SliceDataset`, and the method `class_weights` of `TileDataset`."""
    for entries in (config, *find_components(config, "SliceDataset")):
        items = [(_TARGET_SHARE.sub(r"\1foreground_fraction", key), value) for key, value in entries.items()]
        entries.clear()
        entries.update(items)
    for loss in find_components(config, "TileLoss"):
        if isinstance(expression := loss.get("class_weights"), str):
            loss["class_weights"] = expression.replace("dataset.class_weights(", "dataset.compute_class_weights(")


def _split_tile_loss(config: dict[str, Any]) -> None:
    """Make `loss` the loss on the mask, as in the other bundles, and move the `TileLoss` around it to `joint_loss`."""
    tile_loss = next(find_components(config.get("loss"), "TileLoss"), None)
    if tile_loss is None or tile_loss is not config["loss"] or "mask_loss" in tile_loss:
        return
    config["loss"] = {
        "_target_": "hbformer_components.losses.SegmentationLoss",
        "pixel_term": tile_loss.pop("pixel_term", "ce"),
    }
    config.pop("joint_loss", None)
    insert_entries(config, {"joint_loss": {**tile_loss, "mask_loss": "@loss"}}, before="optimizer")
    for trainer in find_components(config, "Trainer"):
        trainer["loss_function"] = "@joint_loss"
