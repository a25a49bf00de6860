"""Time each feature through each interface, at input sizes that differ by a factor of ten or more.

python benchmarks/interfaces.py [--scan CT] [--rounds 3] [--label HBFORMER]
"""

import argparse
import os
import socket
import subprocess
import sys
import tempfile
import time
import urllib.request
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from pathlib import Path

from inputs import SAMPLE_SLICE_PATH, write_dataset, write_series, write_volume
from processes import HBFORMER, Command, build_segment_command, time_commands
from slide import draw_mucosa, write_slide
from timing import describe_machine, print_times, time_interleaved

from hbformer_components import HBFormer, segment
from hbformer_components.bundle import Bundle
from hbformer_components.bundle.weights import get_half_state_dict, save_weights, transfer_weights
from hbformer_components.io import read_scan
from hbformer_components.writers.bundle import write_bundle_copy

SLICE_COUNTS = (1, 80, 1000)


def build_bundle_run_command(path: Path, bundle: str) -> Command:
    run = [sys.executable, "-m", "monai.bundle", "run", "inference"]
    return [
        *run,
        "--config_file",
        Bundle.find(bundle).get_config_path("inference"),
        "--dataset_dir",
        path,
        "--output_dir",
    ]


def write_bundle(directory: Path, class_count: int) -> Path:
    """Copy the Synapse bundle with a new output layer for `class_count` classes."""
    source = Bundle.find("synapse")
    network = HBFormer(3, class_count)
    config = source.read_config("inference")
    labels = config["labels"] | {"names": [f"structure {i}" for i in range(1, class_count)]}
    write_bundle_copy(
        source, directory, {"labels": labels, "network_def": config["network_def"] | {"out_channels": class_count}}, ""
    )
    transfer_weights(network, source.weights_path)
    save_weights(Bundle(directory), get_half_state_dict(network), {"validation": {}})
    return directory


@contextmanager
def run_label_server(hbformer: str, bundle: str, studies: Path) -> Iterator[str]:
    """Start a MONAI Label server on loopback, and yield its URL."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
    start = time.perf_counter()
    command = [hbformer, "label", "--bundle", bundle, "--studies", studies, "--app", f"{studies}_app", f"--port={port}"]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as server:
        try:
            while server.poll() is None and not _is_listening(port):
                time.sleep(0.1)
            print_times("MONAI Label", {"start-up": time.perf_counter() - start}, ratios=False)
            yield f"http://127.0.0.1:{port}"
        finally:
            server.kill()


def _is_listening(port: int) -> bool:
    with socket.socket() as probe:
        return not probe.connect_ex(("127.0.0.1", port))


def time_interfaces(inputs: Mapping[str, Path], bundle: str, label: str | None, rounds: int) -> None:
    """Time each input through each interface. All inputs must be in one directory."""
    time_commands(
        "hbformer segment", {name: build_segment_command(path, bundle) for name, path in inputs.items()}, rounds
    )
    time_commands(
        "monai.bundle run", {name: build_bundle_run_command(path, bundle) for name, path in inputs.items()}, rounds
    )

    def call_segment(path: Path) -> None:
        with tempfile.TemporaryDirectory() as output:
            segment(path, bundle, output)

    def time_warm(title: str, functions: dict) -> None:
        next(iter(functions.values()))()
        print_times(title, time_interleaved(functions, rounds, warmup=0), ratios=False)

    time_warm("segment() in a running Python", {name: partial(call_segment, path) for name, path in inputs.items()})
    if not label:
        return
    with run_label_server(label, bundle, next(iter(inputs.values())).parent) as address:

        def send_request(path: Path) -> None:
            url = f"{address}/infer/{Bundle.find(bundle).name}?output=image&image={path.name.partition('.')[0]}"
            urllib.request.build_opener(urllib.request.ProxyHandler({})).open(url, b"").read()

        time_warm("A request to MONAI Label", {name: partial(send_request, path) for name, path in inputs.items()})


def time_scans(directory: Path, scan_path: str, label: str | None, rounds: int) -> None:
    scan = read_scan(scan_path)
    volumes = {
        f"512×512×{slice_count}, NIfTI": write_volume(directory / "ct" / f"ct{slice_count}.nii.gz", scan, slice_count)
        for slice_count in SLICE_COUNTS
    }
    time_interfaces(volumes, "synapse", label, rounds)
    commands = {
        f"512×512×{slice_count}, DICOM": build_segment_command(
            write_series(directory / f"dicom{slice_count}", slice_count)
        )
        for slice_count in SLICE_COUNTS
    }
    for count in (5, 50):
        paths = [write_volume(directory / f"many{count}" / f"{i}.nii.gz", scan, 10) for i in range(count)]
        commands[f"{count} scans of 10 slices"] = build_segment_command(paths[0].parent)
    commands["50 scans, no report"] = build_segment_command(directory / "many50", "synapse", "--no-report")
    commands["80 slices, no report"] = build_segment_command(volumes["512×512×80, NIfTI"], "synapse", "--no-report")
    for class_count in (9, 90):
        bundle = write_bundle(directory / f"bundle{class_count}", class_count)
        commands[f"80 slices, {class_count} classes"] = build_segment_command(volumes["512×512×80, NIfTI"], bundle)
    time_commands("hbformer segment", commands, rounds)


def time_tissue(directory: Path, label: str | None, rounds: int) -> None:
    (directory / "tissue").mkdir()
    images = {f"an image of {size} pixels": directory / "tissue" / f"size{size}.png" for size in (224, 2240)}
    for path, size in zip(images.values(), (224, 2240), strict=True):
        draw_mucosa(1.5).resize((size, size), box=(0, 0, min(size, 1024), min(size, 1024))).save(path)
    time_interfaces(images, "ebhi", label, rounds)
    write_slide(directory / "slide.tif", 15_800, 0.5, 0.3)
    time_commands(
        "hbformer segment", {"a slide of 15,800 pixels": build_segment_command(directory / "slide.tif", "ebhi")}, rounds
    )


def time_datasets(directory: Path, rounds: int) -> None:
    commands: dict[str, Command] = {}
    for case_count in (4, 40):
        data = write_dataset(directory / f"data{case_count}", case_count)
        predictions = write_dataset(directory / f"pred{case_count}", case_count, 0.02)
        commands[f"new, {case_count} cases"] = [*HBFORMER, "new", "--data", data]
        commands[f"score, {case_count} cases"] = [*HBFORMER, "score", predictions / "labels", data, "--output"]
    commands["score, 40 cases, no report"] = [
        *HBFORMER,
        "score",
        predictions / "labels",
        data,
        "--no-report",
        "--output",
    ]
    time_commands("Datasets of 512×512×60", {"--help": [*HBFORMER, "--help"], **commands}, rounds)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--scan", default=SAMPLE_SLICE_PATH, help="a 512×512 CT, whose slices are repeated")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--label", help="the `hbformer` program of MONAI Label's environment")
    options = parser.parse_args()
    print(describe_machine())
    with tempfile.TemporaryDirectory() as temporary_directory:
        os.environ["HBFORMER_CACHE"] = temporary_directory
        time_scans(Path(temporary_directory), options.scan, options.label, options.rounds)
        time_tissue(Path(temporary_directory), options.label, options.rounds)
        time_datasets(Path(temporary_directory), options.rounds)
