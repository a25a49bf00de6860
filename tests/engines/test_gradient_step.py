import pytest
import torch

from hbformer_components.engines.gradient_step import GradientStep
from hbformer_components.errors import TrainingError


def compute_loss_and_gradient(max_batch_size):
    torch.manual_seed(0)
    network = torch.nn.Linear(3, 1)

    def compute_loss(inputs, target):
        if len(inputs) > max_batch_size:
            raise torch.OutOfMemoryError
        return (network(inputs) - target).square().mean()

    loss = GradientStep(network, compute_loss)(torch.randn(6, 3), torch.randn(6, 1), weight=0.5)
    return loss, network.weight.grad


def test_micro_batches_give_the_same_gradient():
    torch.testing.assert_close(compute_loss_and_gradient(2), compute_loss_and_gradient(6))


def test_out_of_memory_for_one_sample_is_an_error():
    with pytest.raises(TrainingError, match="batch_size"):
        compute_loss_and_gradient(0)
