"""Timing functions against each other."""

import platform
import statistics
import time
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from multiprocessing import get_context
from pathlib import Path

import monai
import torch

from hbformer_components.backends import select_compute_dtype

_worker_functions: list[Callable[[], object]] = []


def time_interleaved(functions: Mapping[str, Callable[[], object]], rounds: int, warmup: int = 2) -> dict[str, float]:
    """Return each function's median time in seconds. Calls are interleaved, so that background load affects all."""
    seconds: dict[str, list[float]] = {name: [] for name in functions}
    for _ in range(warmup + rounds):
        for name, function in functions.items():
            start = time.perf_counter()
            function()
            if torch.cuda.is_initialized():
                torch.cuda.synchronize()
            seconds[name].append(time.perf_counter() - start)
    return {name: statistics.median(times[warmup:]) for name, times in seconds.items()}


@contextmanager
def run_in_subprocess(build: Callable[[], Callable[[], object]]) -> Iterator[Callable[[], object]]:
    """Yield a proxy for the function that `build` returns, run in a process with the default allocator settings."""
    with ProcessPoolExecutor(1, get_context("spawn"), _initialize_worker, (build,)) as pool:
        yield lambda: pool.submit(_call_worker_function).result()


def _initialize_worker(build: Callable[[], Callable[[], object]]) -> None:
    _worker_functions.append(build())


def _call_worker_function() -> None:
    _worker_functions[0]()


def print_times(title: str, seconds: Mapping[str, float], ratios: bool = True) -> None:
    """Print each time and, if `ratios`, its speed-up over the first, which is the baseline."""
    print(f"\n{title}")
    baseline = next(iter(seconds.values()))
    for name, value in seconds.items():
        duration = f"{value:8.2f} s " if value > 1 else f"{1000 * value:8.1f} ms"
        speedup = f"{baseline / value:7.2f}×" if ratios else ""
        print(f"  {name:<52}{duration}{speedup}", flush=True)


def describe_machine(device: str = "cpu") -> str:
    """Return one line with the hardware, the compute dtype and the library versions."""
    cpu_info = Path("/proc/cpuinfo")
    models = [line for line in cpu_info.read_text().splitlines() if "model name" in line] if cpu_info.exists() else []
    cpu = f"{models[0].split(': ')[1] if models else platform.processor()}, {torch.get_num_threads()} threads"
    hardware = torch.cuda.get_device_name(device) if device != "cpu" else cpu
    return f"{hardware}, {select_compute_dtype(device)}; torch {torch.__version__}, MONAI {monai.__version__}"
