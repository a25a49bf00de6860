"""Overlays on `train.json` that add stock MONAI components."""

BOTH_KEYS = ["image", "label"]
BIAS_FIELD = {
    "train#preprocessing": {
        "_target_": "Compose",
        "transforms": [
            {"_target_": "RandBiasFieldd", "keys": "image", "prob": 0.5, "coeff_range": [0.0, 0.3]},
            {"_target_": "RandGaussianNoised", "keys": "image", "prob": 0.5, "std": 0.05},
            {"_target_": "RandFlipd", "keys": BOTH_KEYS, "prob": 0.5, "spatial_axis": 0},
        ],
    }
}
SPACING = {
    "through_plane_mm": 6.0,
    "preprocessing": {"_target_": "Spacingd", "keys": "image", "pixdim": [-1, -1, "@through_plane_mm"]},
}
DICE_FOCAL = {"loss": {"_target_": "DiceFocalLoss", "to_onehot_y": True, "softmax": True}}
STEP_SCHEDULER = {
    "lr_scheduler": {
        "_target_": "torch.optim.lr_scheduler.StepLR",
        "optimizer": "@optimizer",
        "step_size": 2,
        "gamma": 0.1,
    },
    "+train#handlers": [{"_target_": "LrScheduleHandler", "lr_scheduler": "@lr_scheduler"}],
}
TRAIN_DICE = {
    "train#postprocessing": {
        "_target_": "AsDiscreted",
        "keys": ["pred", "label"],
        "argmax": [True, False],
        "to_onehot": 3,
    },
    "train#key_metric": {
        "train_dice": {
            "_target_": "MeanDice",
            "include_background": False,
            "output_transform": "$monai.handlers.from_engine(['pred', 'label'])",
        }
    },
}
VALIDATION_DICE = {
    "validate#key_metric": {
        "val_mean_dice": {
            "_target_": "MeanDice",
            "include_background": False,
            "num_classes": 3,
            "output_transform": "$monai.handlers.from_engine(['pred', 'label'])",
        }
    }
}
TENSORBOARD = {
    "+train#handlers": [
        {
            "_target_": "TensorBoardImageHandler",
            "log_dir": "$@output_dir + '/images'",
            "batch_transform": "$monai.handlers.from_engine(['image', 'label'])",
            "output_transform": "$lambda output: [sample['pred'].argmax(0, keepdim=True) for sample in output]",
        },
        {
            "_target_": "TensorBoardStatsHandler",
            "log_dir": "$@output_dir + '/steps'",
            "tag_name": "step_loss",
            "output_transform": "$monai.handlers.from_engine(['loss'], first=True)",
        },
        {
            "_target_": "StatsHandler",
            "name": None,
            "tag_name": "step_loss",
            "output_transform": "$monai.handlers.from_engine(['loss'], first=True)",
        },
    ]
}
