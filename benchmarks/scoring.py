"""Time `score_case` against MONAI's metrics on a 512×512×300 phantom, and check that the values agree.

python benchmarks/scoring.py
"""

from collections.abc import Callable
from functools import partial
from statistics import median
from time import perf_counter

import numpy as np
import torch
from monai.metrics import compute_dice, compute_hausdorff_distance, compute_surface_dice

from hbformer_components.labels import Labels
from hbformer_components.metrics import compute_dice_scores, score_case
from hbformer_components.metrics.cases import SURFACE_TOLERANCE

SHAPE = (512, 512, 300)
SPACING_MM = (0.76, 0.76, 1.5)
# Centres and radii, in voxels.
ORGANS = {
    "aorta": ((270, 290, 150), (15, 15, 120)),
    "gallbladder": ((185, 170, 150), (18, 25, 18)),
    "left kidney": ((350, 325, 120), (36, 36, 36)),
    "right kidney": ((165, 325, 110), (36, 36, 36)),
    "liver": ((165, 245, 205), (95, 100, 52)),
    "pancreas": ((295, 235, 155), (70, 15, 14)),
    "spleen": ((385, 305, 205), (38, 55, 34)),
    "stomach": ((325, 195, 210), (52, 42, 36)),
}
LABELS = Labels(list(ORGANS))


def create_phantom(seed: int) -> np.ndarray:
    """Draw ellipsoids the size of abdominal organs. Two seeds differ about as much as a prediction and a reference."""
    rng = np.random.default_rng(seed)
    mask = np.zeros(SHAPE, dtype=np.uint8)
    for label_id, (centre, radii) in enumerate(ORGANS.values(), 1):
        centre = rng.normal(centre, 1.5)
        radii = rng.normal(radii, 1.5)
        box = tuple(slice(int(middle - r), int(middle + r) + 1) for middle, r in zip(centre, radii, strict=True))
        terms = zip(np.ogrid[box], centre, radii, strict=True)
        mask[box][sum(((index - middle) / r) ** 2 for index, middle, r in terms) <= 1] = label_id
    return mask


def compute_package_scores(pred: np.ndarray, ref: np.ndarray) -> list:
    structures = score_case("phantom", pred, ref, LABELS, SPACING_MM).structures.values()
    return [(scores.overlap.dice, scores.hd95, scores.surface_dice) for scores in structures]


def compute_package_dice(pred: np.ndarray, ref: np.ndarray) -> list:
    return [(dice,) for dice in compute_dice_scores(pred, ref, LABELS).values()]


def compute_monai_scores(pred: np.ndarray, ref: np.ndarray, surfaces: bool) -> list:
    """Score one class at a time on boolean masks, since one-hot floats would take gigabytes."""
    rows = []
    for label_id in LABELS.ids:
        pair = [torch.from_numpy(mask == label_id)[None, None] for mask in (pred, ref)]
        values = [compute_dice(*pair)]
        if surfaces:
            options = {"include_background": True, "spacing": SPACING_MM}
            values.append(compute_hausdorff_distance(*pair, percentile=95, **options))
            values.append(compute_surface_dice(*pair, class_thresholds=[SURFACE_TOLERANCE], **options))
        rows.append([value.item() for value in values])
    return rows


def run_benchmark(rounds: int = 3) -> list[tuple[str, float, float]]:
    """Return the title, this package's median time and MONAI's median time for each comparison, in seconds."""
    masks = create_phantom(0), create_phantom(1)

    def time_call(function: Callable) -> tuple[float, list]:
        start = perf_counter()
        values = function(*masks)
        return perf_counter() - start, values

    results = []
    for title, candidate, baseline in (
        (
            "Dice, HD95 and surface Dice, 512×512×300, 8 organs",
            compute_package_scores,
            partial(compute_monai_scores, surfaces=True),
        ),
        ("Dice alone, 512×512×300, 8 organs", compute_package_dice, partial(compute_monai_scores, surfaces=False)),
    ):
        seconds = []
        for _ in range(rounds):
            candidate_seconds, values = time_call(candidate)
            baseline_seconds, expected = time_call(baseline)
            np.testing.assert_allclose(values, expected, rtol=1e-4)
            seconds.append((candidate_seconds, baseline_seconds))
        results.append((title, median(pair[0] for pair in seconds), median(pair[1] for pair in seconds)))
    return results


if __name__ == "__main__":
    for title, candidate, baseline in run_benchmark():
        print(f"{title}: {candidate:.2f} s against MONAI's {baseline:.2f} s, {baseline / candidate:.1f}× as fast")
