"""The gradients of one batch, with optional CUDA graph replay and micro-batches."""

import logging
from collections.abc import Callable, Sequence

import torch
from torch import Tensor, nn

from hbformer_components.errors import TrainingError

logger = logging.getLogger(__name__)

_WARMUP_PASSES = 2


class GradientStep:
    """Adds the gradients of a batch's loss to those of `network`.

    Args:
        network: the module whose gradients are accumulated.
        compute_loss: maps the tensors of a batch, such as inputs and targets, to a scalar.
        capture: replay the pass as a CUDA graph, which saves the host thousands of kernel launches.
        allow_micro_batches: after an out-of-memory error, continue with each batch split into micro-batches.
    """

    def __init__(
        self,
        network: nn.Module,
        compute_loss: Callable[..., Tensor],
        capture: bool = False,
        allow_micro_batches: bool = True,
    ) -> None:
        self.network = network
        self.compute_loss = compute_loss
        self.capture = capture
        self.allow_micro_batches = allow_micro_batches
        self.micro_batch_count = 1
        self._graph: torch.cuda.CUDAGraph | None = None

    def __call__(self, *batch: Tensor, weight: Tensor | float = 1.0) -> Tensor:
        """Add the gradients of `weight` times the loss, and return the loss."""
        run_pass = self._replay_graph if self.capture else self._run_backward
        batch_size = len(batch[0])
        while True:
            count = self.micro_batch_count
            try:
                micro_batches = zip(*(tensor.chunk(count) for tensor in batch), strict=True)
                return torch.stack([run_pass(micro_batch, weight / count) for micro_batch in micro_batches]).mean()
            except torch.OutOfMemoryError as error:
                if not self.allow_micro_batches or count == batch_size:
                    raise TrainingError(
                        f"The GPU is out of memory with batch_size={batch_size}. Lower it, or the crop or tile size."
                    ) from error
            self.micro_batch_count = next(n for n in range(count + 1, batch_size + 1) if batch_size % n == 0)
            logger.warning("The GPU is out of memory, so batches are now split into %d.", self.micro_batch_count)
            self._graph = None
            self.network.zero_grad()
            torch.cuda.empty_cache()

    def clear(self) -> None:
        """Zero the gradients. A graph writes to fixed addresses, so with `capture` they are zeroed in place."""
        if self.capture:
            gradients = [parameter.grad for parameter in self.network.parameters() if parameter.grad is not None]
            torch._foreach_zero_(gradients)
        else:
            self.network.zero_grad()

    def _run_backward(self, batch: Sequence[Tensor], weight: Tensor | float) -> Tensor:
        loss = self.compute_loss(*batch)
        (weight * loss).backward()
        return loss.detach()

    def _replay_graph(self, batch: Sequence[Tensor], weight: Tensor | float) -> Tensor:
        graph = self._graph or self._capture_graph(batch)
        for static_tensor, tensor in zip(self._static_batch, batch, strict=True):
            static_tensor.copy_(tensor)
        self._static_weight.fill_(weight)
        graph.replay()
        return self._static_loss.clone()

    def _capture_graph(self, batch: Sequence[Tensor]) -> torch.cuda.CUDAGraph:
        device = batch[0].device
        self._static_batch = [tensor.clone() for tensor in batch]
        # With a weight of zero, the warm-up passes add nothing to the gradients.
        self._static_weight = torch.zeros((), device=device)
        stream = torch.cuda.Stream(device)
        graph = torch.cuda.CUDAGraph()
        stream.wait_stream(torch.cuda.current_stream(device))
        with torch.cuda.stream(stream):
            for _ in range(_WARMUP_PASSES):
                self._run_backward(self._static_batch, self._static_weight)
            # The data loader pins memory from another thread during the capture.
            with torch.cuda.graph(graph, stream=stream, capture_error_mode="thread_local"):
                self._static_loss = self._run_backward(self._static_batch, self._static_weight)
        torch.cuda.current_stream(device).wait_stream(stream)
        self._graph = graph
        return graph
