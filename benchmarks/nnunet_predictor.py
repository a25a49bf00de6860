"""Segment a CT with nnU-Net's predictor, in 2D, untrained and without mirroring.

python benchmarks/nnunet_predictor.py SCAN OUT

The plan has the scan's own spacing and one 512×512 patch per slice, which is the least work that nnU-Net can do.
"""

import sys
from pathlib import Path

import nibabel as nib
import torch
from dynamic_network_architectures.architectures.unet import PlainConvUNet
from nnunetv2.inference.predict_from_raw_data import nnUNetPredictor
from nnunetv2.utilities.plans_handling.plans_handler import PlansManager
from torch import nn

CLASS_COUNT = 9
STAGE_COUNT = 8


def create_plans(spacing: list[float]) -> PlansManager:
    configuration = {
        "preprocessor_name": "DefaultPreprocessor",
        "patch_size": [512, 512],
        "spacing": spacing,
        "normalization_schemes": ["CTNormalization"],
        "use_mask_for_norm": [False],
        "architecture": {},
    }
    for role, order in (("data", 3), ("seg", 1), ("probabilities", 1)):
        configuration[f"resampling_fn_{role}"] = "resample_data_or_seg_to_shape"
        configuration[f"resampling_fn_{role}_kwargs"] = {"is_seg": role == "seg", "order": order, "order_z": 0}
    intensities = {"mean": 80, "std": 100, "percentile_00_5": -125, "percentile_99_5": 275}
    return PlansManager(
        {
            "image_reader_writer": "SimpleITKIO",
            "transpose_forward": [0, 1, 2],
            "transpose_backward": [0, 1, 2],
            "foreground_intensity_properties_per_channel": {"0": intensities},
            "configurations": {"2d": configuration},
        }
    )


if __name__ == "__main__":
    scan = sys.argv[1]
    output = Path(sys.argv[2])
    network = PlainConvUNet(
        input_channels=1,
        n_stages=STAGE_COUNT,
        features_per_stage=[min(32 * 2**i, 512) for i in range(STAGE_COUNT)],
        conv_op=nn.Conv2d,
        kernel_sizes=3,
        strides=[1] + [2] * (STAGE_COUNT - 1),
        n_conv_per_stage=2,
        num_classes=CLASS_COUNT,
        n_conv_per_stage_decoder=2,
        conv_bias=True,
        norm_op=nn.InstanceNorm2d,
        norm_op_kwargs={"affine": True},
        nonlin=nn.LeakyReLU,
        nonlin_kwargs={"inplace": True},
    )
    manager = create_plans([float(mm) for mm in nib.load(scan).header.get_zooms()[1::-1]])
    labels = {"background": 0} | {str(i): i for i in range(1, CLASS_COUNT)}
    dataset = {"channel_names": {"0": "CT"}, "labels": labels, "file_ending": ".nii.gz"}
    predictor = nnUNetPredictor(use_mirroring=False, perform_everything_on_device=False, device=torch.device("cpu"))
    predictor.manual_initialization(
        network, manager, manager.get_configuration("2d"), [network.state_dict()], dataset, "nnUNetTrainer", None
    )
    output.mkdir()
    predictor.predict_from_files_sequential([[scan]], [str(output / "mask")])
