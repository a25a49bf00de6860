"""The events that order the work of a training run's handlers."""

from ignite.engine import EventEnum


class TrainingPhase(EventEnum):
    """Events that `Trainer` fires in this order, so that the order of the handlers in a config has no effect."""

    # After all handlers of `Events.STARTED`.
    CLAIM_DIRECTORY = "claim_directory"
    LOAD_STATE = "load_state"
    PREPARE = "prepare"
    # After the training metrics, and before the other handlers of `Events.EPOCH_COMPLETED`.
    VALIDATE = "validate"
    SELECT_WEIGHTS = "select_weights"
    CHECK_STOPPING = "check_stopping"
    # After all handlers of `Events.EPOCH_COMPLETED`.
    SAVE_CHECKPOINT = "save_checkpoint"
    RECORD_EPOCH = "record_epoch"
    # After all handlers of `Events.COMPLETED`.
    WRITE_OUTPUTS = "write_outputs"
    UPDATE_SOURCE_BUNDLE = "update_source_bundle"
    RECORD_RESULT = "record_result"
