"""One training iteration: augmentation, forward pass, loss, gradients and the optimizer's update."""

from collections.abc import Mapping
from contextlib import nullcontext
from typing import TYPE_CHECKING, Any

import ignite.distributed as idist
import torch
from monai.engines.utils import IterationEvents
from monai.utils import ensure_tuple
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from hbformer_components.backends import autocast, select_compute_dtype
from hbformer_components.backends.padding import find_size_divisor, forward_padded
from hbformer_components.engines.gradient_step import GradientStep
from hbformer_components.losses import TileLoss, apply_loss, replace_ignored_voxels

if TYPE_CHECKING:
    from hbformer_components.engines.trainer import Trainer


class TrainingStep:
    """Runs the iterations of `trainer`. Create it after all handlers are attached and the weights are loaded."""

    def __init__(self, trainer: "Trainer") -> None:
        self.trainer = trainer
        device = trainer.state.device
        is_single_process = idist.get_world_size() == 1
        self._model = trainer.network if is_single_process else DistributedDataParallel(trainer.network)
        self._dtype = select_compute_dtype(device)
        self._size_divisor = 0
        self._one = torch.ones((), device=device)

        capture = device.type == "cuda" and is_single_process and trainer.allows_cuda_graph
        compile_function: Any = torch.compile if trainer.compile else lambda function: function
        self._predict = compile_function(self._compute_logits)
        self._evaluate_loss = compile_function(self._compute_loss)
        self._gradient_step = GradientStep(
            trainer.network,
            compile_function(self._run_forward) if capture else self._run_forward_with_events,
            capture=capture,
            allow_micro_batches=is_single_process and not trainer.needs_step_outputs,
        )

    def accumulate_gradients(self, batch: Mapping[str, Tensor], batch_count: int, synchronize: bool) -> Tensor:
        """Add the gradients of `batch`, fill `state.output` and `state.batch`, and return the loss.

        Args:
            batch: from the data loader.
            batch_count: the number of batches whose gradients are averaged for the next update.
            synchronize: whether to average the gradients across processes, which the last of those batches must.
        """
        trainer = self.trainer
        inputs, targets = trainer.prepare_batch(batch, trainer.state.device, True)
        if not self._size_divisor:
            self._size_divisor = find_size_divisor(trainer.network, inputs.shape[1], inputs.ndim - 2)
        with nullcontext() if synchronize else getattr(self._model, "no_sync", nullcontext)():
            weight = trainer.grad_scaler.scale(self._one / batch_count)
            loss = self._gradient_step(inputs, *ensure_tuple(targets, wrap_array=True), weight=weight)
        trainer.fire_event(IterationEvents.BACKWARD_COMPLETED)
        if self._gradient_step.capture:
            trainer.state.output = [{"loss": loss}]
        else:
            self._decollate_output(loss)
        return loss

    def update_weights(self) -> None:
        """Clip the accumulated gradients, step the optimizer, and clear the gradients."""
        trainer = self.trainer
        if trainer.max_gradient_norm is not None:
            trainer.grad_scaler.unscale_(trainer.optimizer)
            nn.utils.clip_grad_norm_(trainer.network.parameters(), trainer.max_gradient_norm)
        trainer.grad_scaler.step(trainer.optimizer)
        trainer.grad_scaler.update()
        self._gradient_step.clear()

    def _run_network(self, inputs: Tensor) -> Tensor:
        return forward_padded(self._model, inputs, self._size_divisor)

    def _compute_logits(self, inputs: Tensor) -> Tensor:
        with autocast(inputs.device, self._dtype):
            return self.trainer.inferer(inputs, self._run_network)

    def _compute_loss(self, logits: Tensor, *targets: Tensor) -> Tensor:
        return apply_loss(self.trainer.loss_function, logits, targets[0] if len(targets) == 1 else targets)

    def _run_forward(self, inputs: Tensor, *targets: Tensor) -> Tensor:
        return self._compute_loss(self._compute_logits(inputs), *targets)

    def _run_forward_with_events(self, inputs: Tensor, label: Tensor, *class_label: Tensor) -> Tensor:
        """Fire MONAI's events between the stages. A handler may replace ``pred`` or ``loss`` in `state.output`."""
        state = self.trainer.state
        state.output = {"image": inputs, "label": label, "pred": self._predict(inputs)}
        if class_label:
            state.output["class_label"] = class_label[0]
        self.trainer.fire_event(IterationEvents.FORWARD_COMPLETED)
        state.output["loss"] = self._evaluate_loss(state.output["pred"], label, *class_label)
        self.trainer.fire_event(IterationEvents.LOSS_COMPLETED)
        return state.output["loss"]

    def _decollate_output(self, loss: Tensor) -> None:
        """Convert `state.output` to one dict per sample, and put the augmented samples into `state.batch`."""
        trainer = self.trainer
        tensors = {key: trainer.state.output[key] for key in trainer.state.output.keys() - {"loss"}}
        tensors["pred"] = tensors["pred"].detach()
        if isinstance(trainer.loss_function, TileLoss):
            tensors["pred"], tensors["class_pred"] = trainer.loss_function.split_logits(tensors["pred"])
        loss_value: Tensor | float = loss
        # These conversions cost time, and `item` makes the host wait for a GPU.
        if trainer.needs_step_outputs:
            tensors["pred"], tensors["label"] = replace_ignored_voxels(tensors["pred"], tensors["label"])
            loss_value = loss.item()
        trainer.state.output = [
            {"loss": loss_value, **{key: tensor[index] for key, tensor in tensors.items()}}
            for index in range(len(tensors["image"]))
        ]
        trainer.state.batch = [{key: sample[key] for key in ("image", "label")} for sample in trainer.state.output]
