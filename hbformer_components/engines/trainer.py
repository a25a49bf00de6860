"""The training engine."""

import math
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from typing import Any

import ignite.distributed as idist
import torch
from ignite.engine import Events
from monai.engines import SupervisedTrainer
from monai.engines.utils import IterationEvents
from monai.handlers import CheckpointLoader, CheckpointSaver, LrScheduleHandler
from monai.utils import ensure_tuple, is_scalar
from torch import Tensor, nn

from hbformer_components.backends import select_compute_dtype
from hbformer_components.bundle.weights import get_half_state_dict
from hbformer_components.data import SampleLoader
from hbformer_components.engines.logger import engine_logger
from hbformer_components.engines.phases import TrainingPhase
from hbformer_components.engines.scheduler import WarmupCosineScheduler
from hbformer_components.engines.training_step import TrainingStep
from hbformer_components.errors import ConfigError, TrainingError
from hbformer_components.networks.weight_tracking import set_weights_loaded

# In steps. Reading the loss makes the host wait for a GPU.
_LOSS_CHECK_INTERVAL = 50
_HANDLERS_WITHOUT_STEP_OUTPUTS = (CheckpointLoader, CheckpointSaver, LrScheduleHandler)


def check_positive_integer(name: str, value: Any) -> None:
    """Raise a `ConfigError` unless the option `name` is an integer of at least 1."""
    if not isinstance(value, int) or value < 1:
        raise ConfigError(f"{name} must be an integer of at least 1, got {value!r}.")


def select_history_metrics(metrics: Mapping[str, Any], prefix: str) -> dict[str, float]:
    """Return the finite scalars among `metrics`, with names that start with `prefix` exactly once."""
    return {
        prefix + name.removeprefix(prefix): float(value)
        for name, value in metrics.items()
        if is_scalar(value) and math.isfinite(value)
    }


class Trainer(SupervisedTrainer):
    """MONAI's trainer with mixed precision on any device, a default schedule, a time limit, and DDP under `torchrun`.

    The random state of a step depends only on `seed` and the step's number, so a resumed run repeats it exactly.

    After each step, `state.output` has one dict per sample with ``image``, ``label``, ``pred`` and ``loss``. `state`
    also has `history`, one row per epoch; `best_weights` and `best_row`; `finished`, which is true from the last epoch
    on and which a handler may set; and `rate_factor`, which scales the default schedule.

    Args:
        max_minutes: a time limit. The default schedule ends with the epochs or the time, whichever comes first.
        warmup: see `WarmupCosineScheduler`, which is not used if the optimizer has another scheduler.
        final_learning_rate: see `WarmupCosineScheduler`.
        max_gradient_norm: gradients are clipped to this norm, unless it is None.
        seed: of the augmentation and the dropout.
        compile: whether to `torch.compile` the network and the loss.
        cuda_graph: whether a single GPU may replay the step as a graph. See `allows_cuda_graph`.
        engine_options: further arguments of `SupervisedTrainer`.

    Attributes:
        needs_step_outputs: whether a metric, a transform or a handler may read `state.output`. A handler declares that
            it does not with an attribute of this name. `add_event_handler` sets it.
        exit_stack: is closed when `run` returns or raises.
    """

    def __init__(
        self,
        device: torch.device | str,
        max_epochs: int,
        train_data_loader: SampleLoader,
        network: nn.Module,
        optimizer: torch.optim.Optimizer,
        loss_function: Callable[..., Tensor],
        train_handlers: Sequence = (),
        postprocessing: Any = None,
        key_train_metric: dict[str, Any] | None = None,
        additional_metrics: dict[str, Any] | None = None,
        max_minutes: float | None = None,
        accumulation_steps: int = 1,
        warmup: float = 0.05,
        final_learning_rate: float = 0.0,
        max_gradient_norm: float | None = 2.0,
        seed: int = 0,
        compile: bool = False,
        cuda_graph: bool = True,
        **engine_options: Any,
    ) -> None:
        check_positive_integer("epochs", max_epochs)
        check_positive_integer("accumulation_steps", accumulation_steps)
        if "prepare_batch" in engine_options and engine_options["prepare_batch"] is None:
            raise ConfigError("augmentation must not be null, because it crops each batch. Set its strengths to 0.")
        super().__init__(
            device,
            max_epochs,
            train_data_loader,
            network,
            optimizer,
            loss_function,
            postprocessing=postprocessing,
            # MONAI ignores additional metrics if there is no key metric.
            key_train_metric=key_train_metric or additional_metrics or None,
            additional_metrics=additional_metrics,
            decollate=False,
            accumulation_steps=accumulation_steps,
            **engine_options,
        )
        self.logger = engine_logger
        self.handlers = ensure_tuple(train_handlers or ())
        self.loader = train_data_loader
        self.seed = seed
        self.max_minutes = max_minutes
        self.max_gradient_norm = max_gradient_norm
        self.compile = compile
        self.cuda_graph = cuda_graph
        self.exit_stack = ExitStack()
        self.grad_scaler = torch.amp.GradScaler(enabled=select_compute_dtype(device) == torch.float16)
        self.lr_schedulers = [one.lr_scheduler for one in self.handlers if isinstance(one, LrScheduleHandler)]
        # A torch scheduler that a custom handler steps has added `initial_lr` to the groups.
        has_scheduler = self.lr_schedulers or "initial_lr" in optimizer.param_groups[0]
        self._scheduler = None if has_scheduler else WarmupCosineScheduler(optimizer, warmup, final_learning_rate)
        self._loss_sum = torch.zeros((), device=device)
        self._epoch_step_count = 0
        self._start_time = 0.0

        self.state.history = []
        self.state.best_weights = None
        self.state.best_row = {}
        self.state.finished = False
        self.state.validated_epoch = 0
        self.state.rate_factor = 1.0
        self._attach_handlers()
        self.needs_step_outputs = bool(postprocessing or key_train_metric or additional_metrics) or any(
            getattr(handler, "needs_step_outputs", not isinstance(handler, _HANDLERS_WITHOUT_STEP_OUTPUTS))
            for handler in self.handlers
        )

    @property
    def allows_cuda_graph(self) -> bool:
        """Whether nothing needs the step's outputs, and the loss declares that it never reads from the device."""
        is_loss_supported = getattr(self.loss_function, "supports_cuda_graph", False)
        return self.cuda_graph and is_loss_supported and not self.needs_step_outputs

    @property
    def elapsed_minutes(self) -> float:
        """The duration of the run so far, including the time before it was resumed."""
        return (time.monotonic() - self._start_time) / 60

    def add_event_handler(self, event_name: Any, handler: Callable, *args: Any, **kwargs: Any) -> Any:
        self.needs_step_outputs = True
        return super().add_event_handler(event_name, handler, *args, **kwargs)

    def run(self) -> None:  # type: ignore[override]
        with self.exit_stack:
            super().run()

    def _attach_handlers(self) -> None:
        self.register_events(*TrainingPhase)
        self.add_event_handler(Events.EPOCH_STARTED, self._start_epoch)
        self.add_event_handler(Events.ITERATION_COMPLETED(every=_LOSS_CHECK_INTERVAL), self._check_divergence)
        self.add_event_handler(Events.EPOCH_COMPLETED, self._evaluate_epoch)
        self._register_handlers(self.handlers)
        self.add_event_handler(Events.STARTED, self._start_run)
        self.add_event_handler(Events.EPOCH_COMPLETED, self._save_epoch)
        self.add_event_handler(Events.COMPLETED, self._complete_run)

    def _fire_phases(self, *phases: TrainingPhase) -> None:
        for phase in phases:
            self.fire_event(phase)

    def _start_run(self) -> None:
        self._fire_phases(TrainingPhase.CLAIM_DIRECTORY, TrainingPhase.LOAD_STATE, TrainingPhase.PREPARE)
        self._step = TrainingStep(self)
        self._start_time = time.monotonic() - 60 * (self.state.history[-1]["minutes"] if self.state.history else 0)
        if self.state.finished:
            self.terminate()

    def _start_epoch(self) -> None:
        self.loader.seek(self.state.iteration)
        set_weights_loaded(self.network)
        self.network.train()
        self._loss_sum.zero_()
        self._epoch_step_count = 0

    def _iteration(self, engine: SupervisedTrainer, batchdata: dict[str, Tensor]) -> Any:
        state = self.state
        torch.manual_seed((self.seed << 32) + state.iteration * idist.get_world_size() + state.rank)
        group_start = self._epoch_step_count - self._epoch_step_count % self.accumulation_steps
        group_size = min(self.accumulation_steps, state.epoch_length - group_start)
        self._epoch_step_count += 1
        is_update_step = self._epoch_step_count == group_start + group_size

        self._loss_sum += self._step.accumulate_gradients(batchdata, group_size, synchronize=is_update_step)
        if is_update_step:
            self._advance_schedule()
            self._step.update_weights()
        self.fire_event(IterationEvents.MODEL_COMPLETED)
        return state.output

    def _advance_schedule(self) -> None:
        progress = (self.state.iteration - 0.5) / (self.state.max_epochs * self.state.epoch_length)
        if self.max_minutes is not None:
            progress = max(progress, idist.all_reduce(self.elapsed_minutes / self.max_minutes, "MAX"))
        if progress >= 1:
            self.state.finished = True
            self.terminate_epoch()
        if self._scheduler is not None:
            self._scheduler.set_learning_rates(progress, self.state.rate_factor)

    def _get_learning_rate(self) -> float:
        return float(self.optimizer.param_groups[0]["lr"])

    def _compute_mean_loss(self) -> float:
        step_count = max(self._epoch_step_count, 1) * idist.get_world_size()
        return float(idist.all_reduce(self._loss_sum.clone())) / step_count

    def _check_divergence(self) -> None:
        has_finite_weights = bool(nn.utils.get_total_norm(list(self.network.parameters())).isfinite())
        if math.isfinite(self._compute_mean_loss()) and has_finite_weights:
            return
        cause = "the network's output overflowed" if has_finite_weights else "the weights diverged"
        raise TrainingError(
            f"The loss is not finite in epoch {self.state.epoch}: {cause} at a learning rate of "
            f"{self._get_learning_rate():.2g}. Lower learning_rate. The best weights and the checkpoint are intact."
        )

    def _evaluate_epoch(self) -> None:
        state = self.state
        self._check_divergence()
        state.finished |= state.epoch == state.max_epochs
        row = {
            "epoch": state.epoch,
            "minutes": self.elapsed_minutes,
            "loss": self._compute_mean_loss(),
            "learning_rate": self._get_learning_rate(),
        }
        state.history.append(row | select_history_metrics(state.metrics, "train_"))
        if idist.get_world_size() > 1:
            # Each process has updated its batch norms from its own last batch.
            for buffer in self.network.buffers():
                torch.distributed.broadcast(buffer, 0)
        self._fire_phases(TrainingPhase.VALIDATE, TrainingPhase.SELECT_WEIGHTS, TrainingPhase.CHECK_STOPPING)

    def _save_epoch(self) -> None:
        self._fire_phases(TrainingPhase.SAVE_CHECKPOINT, TrainingPhase.RECORD_EPOCH)
        if self.state.finished:
            self.terminate()

    def _complete_run(self) -> None:
        state = self.state
        # A stock handler can terminate the run before its first validation.
        if state.best_weights is None:
            self._check_divergence()
            state.best_weights = get_half_state_dict(self.network)
            state.best_row = {"epoch": state.epoch}
        self._fire_phases(TrainingPhase.WRITE_OUTPUTS, TrainingPhase.UPDATE_SOURCE_BUNDLE, TrainingPhase.RECORD_RESULT)
        self.network.load_state_dict(state.best_weights)
