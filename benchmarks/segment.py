"""Time `hbformer segment` on a 512×512×300 CT against the stock pipeline and nnU-Net's own predictor.

python benchmarks/segment.py [--scan CT] [--rounds 3] [--nnunet PYTHON]
"""

import argparse
import sys
import tempfile
from pathlib import Path

from inputs import SAMPLE_SLICE_PATH, write_volume
from processes import build_segment_command, time_commands
from timing import describe_machine

from hbformer_components.io import read_scan

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--scan", default=SAMPLE_SLICE_PATH, help="a 512×512 CT, whose slices are repeated")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--nnunet", help="a Python interpreter that has nnunetv2")
    options = parser.parse_args()
    script_directory = Path(__file__).parent
    print(describe_machine())
    with tempfile.TemporaryDirectory() as directory:
        ct_path = write_volume(Path(directory, "ct.nii.gz"), read_scan(options.scan), 300)
        commands = {"stock pipeline": [sys.executable, script_directory / "stock_pipeline.py", ct_path]}
        if options.nnunet:
            commands["nnU-Net's predictor"] = [options.nnunet, script_directory / "nnunet_predictor.py", ct_path]
        commands["hbformer segment"] = build_segment_command(ct_path)
        time_commands("512×512×300 CT, whole process", commands, options.rounds, ratios=True)
