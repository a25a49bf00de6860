"""The default learning rates: their parameter groups and their schedule."""

import math
from collections.abc import Sequence
from typing import Any

from torch import nn
from torch.optim import Optimizer


def create_parameter_groups(
    network: nn.Module, learning_rate: float, pretrained_factor: float = 1.0, pretrained: Sequence[str] = ("encoder",)
) -> list[dict[str, Any]]:
    """Return optimizer groups in which biases and normalization parameters have no weight decay.

    Args:
        network: its frozen parameters are omitted.
        learning_rate: the peak learning rate.
        pretrained_factor: scales the learning rate of the parameters whose names start with a prefix in `pretrained`.
        pretrained: the names of the pretrained modules.
    """
    groups: dict[tuple[bool, bool], list[nn.Parameter]] = {}
    for name, parameter in network.named_parameters():
        if parameter.requires_grad:
            has_decay = parameter.ndim > 1 and not name.endswith("bias")
            groups.setdefault((name.startswith(tuple(pretrained)), has_decay), []).append(parameter)
    return [
        {"params": parameters, "lr": learning_rate * (pretrained_factor if is_pretrained else 1)}
        | ({} if has_decay else {"weight_decay": 0.0})
        for (is_pretrained, has_decay), parameters in sorted(groups.items())
    ]


class WarmupCosineScheduler:
    """Multiplies a cosine decay by a linear warm-up. Both depend on the run's progress, so a time limit can drive them.

    Args:
        optimizer: the learning rates that its groups have now are the peaks.
        warmup: the fraction of the run over which the warm-up factor rises from 0 to 1.
        final_learning_rate: the end of the cosine decay.
    """

    def __init__(self, optimizer: Optimizer, warmup: float = 0.05, final_learning_rate: float = 0.0) -> None:
        self.optimizer = optimizer
        self.warmup = warmup
        self.final_learning_rate = final_learning_rate
        self.peak_rates = [group["lr"] for group in optimizer.param_groups]

    def set_learning_rates(self, progress: float, rate_factor: float = 1.0) -> None:
        """Set each group's learning rate for `progress`, from 0 to 1, and scale it by `rate_factor`."""
        cosine = (1 + math.cos(math.pi * min(progress, 1))) / 2
        factor = rate_factor * (min(1, progress / self.warmup) if self.warmup else 1)
        for group, peak_rate in zip(self.optimizer.param_groups, self.peak_rates, strict=True):
            group["lr"] = factor * (self.final_learning_rate + (peak_rate - self.final_learning_rate) * cosine)
