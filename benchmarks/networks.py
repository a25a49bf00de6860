"""Time the networks' forward pass and training step, and the deformable convolution, at 512×512.

python benchmarks/networks.py [--device cuda]
"""

import argparse
from collections.abc import Callable
from contextlib import ExitStack, nullcontext
from functools import partial

import torch
from baselines import CLASS_COUNT, TorchvisionDeformable, create_nnunet_2d, create_unoptimised_hbformer
from monai.networks.nets import SwinUNETR
from timing import describe_machine, print_times, run_in_subprocess, time_interleaved
from torch import Tensor, nn
from torch.utils.flop_counter import FlopCounterMode

from hbformer_components import HBFormer, prepare_for_inference
from hbformer_components.backends import autocast, select_compute_dtype
from hbformer_components.engines.gradient_step import GradientStep
from hbformer_components.losses import SegmentationLoss
from hbformer_components.networks.layers.deformable import DeformableConv2d
from hbformer_components.process import keep_freed_memory

IMAGE_SIZE = 512
LOSS = SegmentationLoss("bce")


def create_nnunet_forward(device: str, batch_size: int) -> Callable[[], object]:
    net = create_nnunet_2d().eval().to(device)
    x = torch.rand(batch_size, 1, IMAGE_SIZE, IMAGE_SIZE, device=device)
    return torch.inference_mode()(lambda: net(x))


def time_forward(device: str, batch_size: int) -> None:
    x = torch.rand(batch_size, 1, IMAGE_SIZE, IMAGE_SIZE, device=device)
    paper = HBFormer(1, CLASS_COUNT, "paper")
    castable_nnunet = create_nnunet_2d()
    castable_nnunet.supports_casting = True
    networks = {
        "nnU-Net 2D, same precision and layout as HBFormer": prepare_for_inference(castable_nnunet, device),
        "SwinUNETR 2D, fp32": SwinUNETR(1, CLASS_COUNT, feature_size=48, spatial_dims=2).eval().to(device),
        "HBFormer paper": prepare_for_inference(paper, device),
        "HBFormer paper, fp32": prepare_for_inference(paper, device, torch.float32),
        "HBFormer small": prepare_for_inference(HBFormer(1, CLASS_COUNT, "small"), device),
    }
    functions = {name: partial(net, x) for name, net in networks.items()}
    with ExitStack() as stack, torch.inference_mode():
        baselines = create_fp32_baselines(partial(create_nnunet_forward, device, batch_size), device, stack)
        print_times(f"Forward, batch {batch_size}", time_interleaved(baselines | functions, 21))
        with FlopCounterMode(display=False) as counter:
            functions["HBFormer paper, fp32"]()
    print_lower_bound(counter.get_total_flops() / 2, device)


def create_fp32_baselines(build: Callable, device: str, stack: ExitStack) -> dict[str, Callable[[], object]]:
    """Return the baseline functions. On a CPU, one runs in a subprocess that `keep_freed_memory` does not affect."""
    if device != "cpu":
        return {"nnU-Net 2D, fp32": build()}
    stock = stack.enter_context(run_in_subprocess(build))
    return {"nnU-Net 2D, fp32": stock, "nnU-Net 2D, fp32, with freed memory kept": build()}


def print_lower_bound(multiplications: float, device: str) -> None:
    """Print the forward pass's time at the throughput of a large matrix product. A training step takes 3 times that."""
    print(f"  HBFormer paper has {multiplications / 1e9:.1f} GMac. Lower bound of its time:")
    for dtype in dict.fromkeys((select_compute_dtype(device), torch.float32)):
        matrix = torch.rand(2048, 2048, device=device, dtype=dtype)
        rate = len(matrix) ** 3 / time_interleaved({"product": partial(torch.mm, matrix, matrix)}, 9)["product"]
        print(f"    {1000 * multiplications / rate:.1f} ms in {dtype}, at {rate / 1e9:.0f} GMac/s")


def create_standard_step(build: Callable[[], nn.Module], device: str, batch_size: int) -> Callable[[], None]:
    """Create a standard training step with the paper's optimiser: in fp32 on a CPU, and under autocast on a GPU."""
    net = build().to(device)
    x, target = create_random_batch(device, batch_size)
    optimizer = torch.optim.SGD(net.parameters(), 1e-4, momentum=0.98)

    def run_step() -> None:
        with nullcontext() if device == "cpu" else autocast(device):
            logits = net(x)
        LOSS(logits, target).backward()
        optimizer.step()
        optimizer.zero_grad()

    return run_step


def create_trainer_step(size: str, device: str, batch_size: int) -> Callable[[], None]:
    """Create the same training step with the trainer's `GradientStep`."""
    net = HBFormer(1, CLASS_COUNT, size).to(device, memory_format=torch.channels_last)
    samples = create_random_batch(device, batch_size)
    optimizer = torch.optim.SGD(net.parameters(), 1e-4, momentum=0.98, fused=True)

    def compute_loss(x: Tensor, target: Tensor) -> Tensor:
        with autocast(device):
            logits = net(x)
        return LOSS(logits, target)

    gradients = GradientStep(net, compute_loss, capture=device != "cpu")

    def run_step() -> None:
        gradients(*samples)
        optimizer.step()
        gradients.clear()

    return run_step


def create_random_batch(device: str, batch_size: int) -> tuple[Tensor, Tensor]:
    x = torch.rand(batch_size, 1, IMAGE_SIZE, IMAGE_SIZE, device=device)
    return x, torch.randint_like(x, CLASS_COUNT, dtype=torch.long)


def time_training(device: str, batch_size: int) -> None:
    paper = create_trainer_step("paper", device, batch_size)
    with ExitStack() as stack:
        if device == "cpu":
            keep_freed_memory(large_blocks=True)
            steps = create_fp32_baselines(
                partial(create_standard_step, create_nnunet_2d, device, batch_size), device, stack
            )
        else:
            torch.cuda.empty_cache()
            time_interleaved({"paper": paper}, 2)
            print(f"\nThe paper's recipe reserves {torch.cuda.memory_reserved() / 1e9:.1f} GB at batch {batch_size}.")
            steps = {
                "HBFormer paper unoptimised, autocast": create_standard_step(
                    create_unoptimised_hbformer, device, batch_size
                )
            }
        steps |= {"HBFormer paper": paper, "HBFormer small": create_trainer_step("small", device, batch_size)}
        print_times(f"Training step, batch {batch_size}", time_interleaved(steps, 3))


def time_deformable(device: str, batch_size: int) -> None:
    conv = DeformableConv2d(192, 48, branches=4).to(device)
    x = torch.rand(batch_size, 192, IMAGE_SIZE // 8, IMAGE_SIZE // 8, device=device, requires_grad=True)
    convolutions = {"torchvision": TorchvisionDeformable(conv), "project, then sample": conv}
    functions = {
        name: partial(lambda module: module(x).sum().backward(), module) for name, module in convolutions.items()
    }
    print_times("Deformable convolution at stride 8, forward and backward, fp32", time_interleaved(functions, 5))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cpu")
    device = parser.parse_args().device
    print(describe_machine(device))
    if device == "cpu":
        keep_freed_memory()
    time_forward(device, 1 if device == "cpu" else 8)
    time_training(device, 8)
    time_deformable(device, 1 if device == "cpu" else 8)
