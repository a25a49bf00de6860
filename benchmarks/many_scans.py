"""Measure how the CPU time and the bytes written by `segment` grow with the number of scans. Linux only.

python benchmarks/many_scans.py [--counts 1000 10000] [--no-report]
"""

import argparse
import json
import shutil
import tempfile
import time
from pathlib import Path

import nibabel as nib
import numpy as np
import torch
from timing import describe_machine

from hbformer_components import segment
from hbformer_components.bundle import Bundle

SCAN_SHAPE = (16, 16, 2)
WARMUP_SCAN_COUNT = 10


def create_tiny_bundle(directory: Path) -> Path:
    """Write the liver bundle with a single 1×1 convolution as its network, so that bookkeeping dominates."""
    shutil.copytree(Bundle.find("lits").root, directory)
    bundle = Bundle(directory)
    for name in ("train", "inference"):
        config = bundle.read_config(name)
        config["network_def"] = {"_target_": "torch.nn.Conv2d", "in_channels": 3, "out_channels": 3, "kernel_size": 1}
        config["slicing"] |= {"slice_size": 32, "crop_size": 32}
        bundle.get_config_path(name).write_text(json.dumps(config))
    weights = {"weight": torch.tensor([0.0, 1.0, 0.0]).view(3, 1, 1, 1).repeat(1, 3, 1, 1)}
    torch.save(weights | {"bias": torch.tensor([1.0, 0.0, 0.0])}, bundle.weights_path)
    return directory


def write_scans(directory: Path, count: int) -> Path:
    """Write `count` copies of a CT with one bright structure."""
    voxels = np.full(SCAN_SHAPE, -1000, np.int16)
    voxels[2:-2, 2:-2] = 0
    voxels[5:10, 5:10] = 100
    content = nib.Nifti1Image(voxels, np.diag([2.0, 2.0, 2.0, 1.0])).to_bytes()
    directory.mkdir()
    for index in range(count):
        (directory / f"scan{index:05}.nii").write_bytes(content)
    return directory


def read_written_bytes() -> int:
    """Return the number of bytes that this process has passed to write calls."""
    counters = dict(line.split(": ") for line in Path("/proc/self/io").read_text().splitlines())
    return int(counters["wchar"])


def measure_run(bundle: Path, count: int, report: bool) -> tuple[float, float, float]:
    """Segment `count` scans. Return the CPU seconds, the megabytes written and the megabytes of the report."""
    with tempfile.TemporaryDirectory() as directory:
        scans = write_scans(Path(directory, "scans"), count)
        start_bytes = read_written_bytes()
        start_seconds = time.process_time()
        segment(scans, bundle, Path(directory, "out"), report=report, device="cpu")
        seconds = time.process_time() - start_seconds
        written_bytes = read_written_bytes() - start_bytes
        report_bytes = Path(directory, "out/report.html").stat().st_size if report else 0
    return seconds, written_bytes / 1e6, report_bytes / 1e6


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--counts", type=int, nargs="+", default=[1000, 10000])
    parser.add_argument("--no-report", dest="report", action="store_false")
    options = parser.parse_args()
    torch.set_num_threads(1)
    print(describe_machine())
    with tempfile.TemporaryDirectory() as bundle_directory:
        tiny_bundle = create_tiny_bundle(Path(bundle_directory, "tiny"))
        measure_run(tiny_bundle, WARMUP_SCAN_COUNT, options.report)
        for scan_count in options.counts:
            cpu_seconds, written_mb, report_mb = measure_run(tiny_bundle, scan_count, options.report)
            print(f"{scan_count} scans: {cpu_seconds:.1f} s CPU, {written_mb:.1f} MB written, {report_mb:.1f} MB HTML")
