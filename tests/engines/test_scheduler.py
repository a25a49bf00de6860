import numpy as np
import pytest
import torch

from hbformer_components.engines.scheduler import WarmupCosineScheduler, create_parameter_groups
from tests.training import read_history, train


def create_optimizer():
    return torch.optim.SGD([torch.nn.Parameter(torch.zeros(1))], lr=0.1)


def test_schedule_without_warmup_matches_cosine_annealing():
    scheduler = WarmupCosineScheduler(create_optimizer(), warmup=0, final_learning_rate=0.01)
    reference = torch.optim.lr_scheduler.CosineAnnealingLR(create_optimizer(), T_max=20, eta_min=0.01)
    for step in range(21):
        scheduler.set_learning_rates(step / 20)
        assert scheduler.optimizer.param_groups[0]["lr"] == pytest.approx(reference.get_last_lr()[0])
        reference.optimizer.step()
        reference.step()


def test_warmup_and_rate_factor_scale_the_cosine():
    scheduler = WarmupCosineScheduler(create_optimizer(), warmup=1)
    scheduler.set_learning_rates(0.5, rate_factor=0.1)
    assert scheduler.optimizer.param_groups[0]["lr"] == pytest.approx(0.1 * 0.1 * 0.5 * 0.5)


def test_history_follows_default_schedule(bundle, data):
    history = read_history(train(bundle, data, epochs=3))
    last_step_midpoints = np.array([3.5, 7.5, 11.5]) / 12
    expected = 0.002 * np.cos(np.pi * last_step_midpoints / 2) ** 2
    assert [row["learning_rate"] for row in history] == pytest.approx(expected)


def test_pretrained_parameters_are_slower_and_biases_do_not_decay():
    network = torch.nn.ModuleDict({"encoder": torch.nn.Linear(2, 2), "head": torch.nn.Linear(2, 2)})
    optimizer = torch.optim.AdamW(create_parameter_groups(network, 1.0, 0.2), weight_decay=0.5)
    settings = {
        id(one): (group["lr"], group["weight_decay"]) for group in optimizer.param_groups for one in group["params"]
    }
    assert [settings[id(one)] for one in network.parameters()] == [(0.2, 0.5), (0.2, 0), (1, 0.5), (1, 0)]
