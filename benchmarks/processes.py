"""Timing whole commands, start-up included, and measuring their peak memory."""

import subprocess
import sys
import tempfile
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path

from timing import print_times, time_interleaved

HBFORMER = [sys.executable, "-m", "hbformer_components"]
Command = Sequence[str | Path]
# A child's ru_maxrss starts at its parent's resident size, so a small intermediate process starts the command.
_LAUNCHER_SOURCE = """
import resource, subprocess, sys
result = subprocess.run(sys.argv[1:], stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)
sys.exit(result.stdout if result.returncode else 0)
"""


def build_segment_command(path: Path, bundle: Path | str = "synapse", *options: str) -> Command:
    return [*HBFORMER, "segment", path, "--bundle", bundle, *options, "--output"]


def time_commands(title: str, commands: Mapping[str, Command], rounds: int, ratios: bool = False) -> None:
    """Print each command's time and peak resident memory. A new output directory is appended as its last argument."""
    peak_gigabytes = dict.fromkeys(commands, 0.0)

    def run_command(name: str) -> None:
        with tempfile.TemporaryDirectory() as directory:
            kilobytes = subprocess.check_output(
                [sys.executable, "-S", "-c", _LAUNCHER_SOURCE, *commands[name], f"{directory}/out"]
            )
        peak_gigabytes[name] = max(peak_gigabytes[name], int(kilobytes) * 1024 / 1e9)

    seconds = time_interleaved({name: partial(run_command, name) for name in commands}, rounds, warmup=0)
    print_times(title, {f"{name} ({peak_gigabytes[name]:.2f} GB)": value for name, value in seconds.items()}, ratios)
