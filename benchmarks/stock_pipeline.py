"""Segment a CT with stock MONAI components and an untrained nnU-Net 2D.

python benchmarks/stock_pipeline.py SCAN OUT
"""

import sys

import torch
from baselines import create_nnunet_2d
from monai import transforms as T
from monai.inferers import SliceInferer

if __name__ == "__main__":
    preprocessing = T.Compose(
        [
            T.LoadImaged("image", ensure_channel_first=True),
            T.Orientationd("image", "RAS"),
            T.ScaleIntensityRanged("image", -125, 275, 0, 1, clip=True),
        ]
    )
    postprocessing = T.Compose(
        [
            T.AsDiscreted("pred", argmax=True),
            T.Invertd("pred", preprocessing, "image"),
            T.SaveImaged("pred", output_dir=sys.argv[2], resample=False),
        ]
    )
    data = preprocessing({"image": sys.argv[1]})
    with torch.inference_mode():
        data["pred"] = SliceInferer(roi_size=(512, 512), spatial_dim=2)(data["image"][None], create_nnunet_2d().eval())[
            0
        ]
        postprocessing(data)
