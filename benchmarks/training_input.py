"""Measure how long a training step waits for its samples, on a small and a ten times larger dataset.

python benchmarks/training_input.py [--device cuda]
"""

import argparse
import os
import re
import tempfile
import time
from pathlib import Path

import numpy as np
import torch
from ignite.engine import Events
from inputs import write_dataset
from monai.bundle import ConfigWorkflow
from timing import describe_machine

from hbformer_components.bundle import Bundle

WARMUP_STEPS = 10


def get_private_megabytes() -> int:
    """Return the anonymous resident memory. It excludes the memory-mapped cache, whose pages the kernel can reclaim."""
    return int(re.findall(r"RssAnon:\s+(\d+)", Path("/proc/self/status").read_text())[0]) // 1024


def measure_input_wait(directory: Path, case_count: int, device: str, step_count: int) -> None:
    options = {
        "dataset_dir": str(write_dataset(directory / str(case_count), case_count)),
        "device": device,
    }
    config = str(Bundle.find("synapse").get_config_path("train"))
    workflow = ConfigWorkflow(config, logging_file=False, epochs=1000, fold=None, **options)
    workflow.initialize()
    # Without handlers nothing is validated or written. `initialize` would reject the entries that this leaves unused.
    workflow.parser["train#handlers"] = []
    start = time.perf_counter()
    trainer = workflow.trainer
    preparation_seconds = time.perf_counter() - start

    # On a GPU, CUDA events measure the time that the device is idle.
    def record_timestamp() -> torch.cuda.Event | float:
        if device == "cpu":
            return time.perf_counter()
        event = torch.cuda.Event(enable_timing=True)
        event.record()
        return event

    timestamps: list = []
    trainer.add_event_handler(
        Events.ITERATION_STARTED | Events.ITERATION_COMPLETED, lambda: timestamps.append(record_timestamp())
    )
    trainer.add_event_handler(Events.ITERATION_COMPLETED(once=WARMUP_STEPS + step_count), trainer.terminate)
    trainer.run()
    if device != "cpu":
        torch.cuda.synchronize()
        timestamps = [timestamps[0].elapsed_time(event) / 1000 for event in timestamps]
    intervals = np.diff(timestamps[2 * WARMUP_STEPS - 1 :])
    rate = step_count * trainer.loader.batch_size / intervals.sum()
    print(
        f"  {case_count:3} cases: prepared in {preparation_seconds:.1f} s, {rate:.0f} samples/s, "
        f"waiting {intervals[::2].sum() / intervals.sum():.1%} of the time, {get_private_megabytes()} MB"
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cpu")
    device = parser.parse_args().device
    print(f"\nTraining input of the Synapse bundle; {describe_machine(device)}")
    with tempfile.TemporaryDirectory() as temporary_directory:
        os.environ["HBFORMER_CACHE"] = temporary_directory
        for case_count in (4, 40):
            measure_input_wait(Path(temporary_directory), case_count, device, step_count=15 if device == "cpu" else 200)
