"""The prepared form of a network, with flip averaging and ensembling."""

import itertools
from collections.abc import Callable, Sequence
from typing import Literal, Self

import torch
from torch import Tensor, nn

from hbformer_components.backends.padding import find_size_divisor, forward_padded
from hbformer_components.backends.preparation import prepare_for_inference
from hbformer_components.errors import ConfigError, WeightsError

PRECISIONS = {"auto": None, "fp32": torch.float32}
# Each is its own inverse, and mirrors the image.
FLIPS: dict[str, Callable[[Tensor], Tensor]] = {
    "left_right": lambda batch: batch.flip(-1),
    "up_down": lambda batch: batch.flip(-2),
    "transpose": lambda batch: batch.transpose(-2, -1),
}


class Predictor:
    """A snapshot of a network in its fast form, valid until `close` or the end of a `with` block.

    Later changes to the network's weights do not reach it: create a new predictor instead.

    Args:
        network: any network with loaded weights. It selects the device.
        ensemble: further networks of the same architecture, whose outputs are averaged with that of `network`.
        precision: a key of `PRECISIONS`. ``"auto"`` selects the fastest type of the device.
        flips: keys of `FLIPS`. Outputs are averaged over all their combinations.
        mirrored_ids: for each output channel, the channel that it becomes in a mirrored image.
        output: whether softmax probabilities or logits are averaged and returned.

    Raises:
        WeightsError: if `network.weights_loaded` is False.
        ConfigError: if `precision` is unknown.
    """

    def __init__(
        self,
        network: nn.Module,
        *,
        ensemble: Sequence[nn.Module] = (),
        precision: str = "auto",
        flips: Sequence[str] = (),
        mirrored_ids: Sequence[int] | None = None,
        output: Literal["probabilities", "logits"] = "probabilities",
    ) -> None:
        if precision not in PRECISIONS:
            raise ConfigError(f"precision must be one of {list(PRECISIONS)}, got {precision!r}.")
        if not getattr(network, "weights_loaded", True):
            raise WeightsError("The network has no trained weights: none were loaded, or their keys do not match.")
        self.device = next(network.parameters()).device
        self.mirrored_ids = mirrored_ids
        self.output = output
        self.views = [view for count in range(len(flips) + 1) for view in itertools.combinations(flips, count)]
        self._networks = [
            prepare_for_inference(member, self.device, PRECISIONS[precision]) for member in (network, *ensemble)
        ]
        self._size_divisor: int | None = getattr(network, "size_divisor", None)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception_info: object) -> None:
        self.close()

    def close(self) -> None:
        """Release the prepared networks."""
        self._networks = []

    @torch.no_grad()
    def __call__(self, inputs: Tensor, use_flips: bool = True) -> Tensor:
        """Map `inputs`, (B, C, *spatial) of any size, to the fp32 mean output, (B, classes, *spatial)."""
        if not self._networks:
            raise RuntimeError("The predictor is closed.")
        if self._size_divisor is None:
            self._size_divisor = find_size_divisor(self._networks[0], inputs.shape[1], inputs.ndim - 2)
        views = self.views if use_flips else [()]
        batch = torch.cat([_apply_flips(inputs, view) for view in views]) if len(views) > 1 else inputs
        outputs = []
        for network in self._networks:
            logits = forward_padded(network, batch, self._size_divisor)
            for view, view_logits in zip(views, logits.split(len(inputs)), strict=True):
                outputs.append(self._restore_view(view_logits, view))
        return outputs[0] if len(outputs) == 1 else torch.stack(outputs).mean(0)

    def _restore_view(self, logits: Tensor, view: Sequence[str]) -> Tensor:
        logits = _apply_flips(logits, view[::-1])
        if self.mirrored_ids is not None and len(view) % 2:
            logits = logits[:, list(self.mirrored_ids)]
        return logits.contiguous().softmax(1) if self.output == "probabilities" else logits


def _apply_flips(batch: Tensor, flips: Sequence[str]) -> Tensor:
    for flip in flips:
        batch = FLIPS[flip](batch)
    return batch
