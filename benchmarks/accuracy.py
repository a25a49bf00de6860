"""Compare a bundle's default inference with its unfused fp32 network, on labelled scans.

python benchmarks/accuracy.py --bundle B --data DATA [--device cuda]
"""

import argparse
from collections import defaultdict

import numpy as np
from timing import describe_machine
from torch import nn

from hbformer_components.backends.predictor import Predictor
from hbformer_components.bundle import Bundle
from hbformer_components.bundle.running import initialize_bundle
from hbformer_components.bundle.weights import load_network
from hbformer_components.labels import Labels
from hbformer_components.metrics import compute_dice_scores
from hbformer_components.metrics.lesions import score_lesions


class UnfusedPredictor(Predictor):
    """Runs `network` itself instead of its prepared copy."""

    def __init__(self, network: nn.Module) -> None:
        super().__init__(network)
        self._networks = [network.eval()]


def find_detected_lesions(pred: np.ndarray, ref: np.ndarray, labels: Labels) -> set[tuple[float, ...]]:
    """Return the centroids of the reference lesions that `pred` overlaps."""
    lesions = score_lesions(pred, ref, labels, spacing=(1, 1, 1), slice_axis=2)
    return {lesion.centre for lesion in lesions if lesion.outcome == "found"}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--bundle", required=True)
    parser.add_argument("--data", required=True)
    parser.add_argument("--device", default="cpu")
    options = parser.parse_args()
    print(describe_machine(options.device))
    bundle = Bundle.find(options.bundle)
    with initialize_bundle(bundle, ["train"], {"dataset_dir": options.data}) as config:
        pipeline = config.get_parsed_content("validate#pipeline")
        labels = config.get_parsed_content("labels")
        read_case = config.get_parsed_content("reader")
        cases = config.get_parsed_content("split").cases
    network = load_network(bundle).to(options.device)
    default_predictor = pipeline.create_predictor(network)
    unfused_predictor = UnfusedPredictor(network)

    dice_differences = defaultdict(list)
    detected_count = 0
    lost_count = 0
    for case in map(read_case, cases):
        default_mask = pipeline(case.scan, default_predictor).mask
        unfused_mask = pipeline(case.scan, unfused_predictor).mask
        default_dice = compute_dice_scores(default_mask, case.mask, labels)
        unfused_dice = compute_dice_scores(unfused_mask, case.mask, labels)
        for label_id in default_dice.keys() | unfused_dice.keys():
            difference = default_dice.get(label_id, 1) - unfused_dice.get(label_id, 1)
            dice_differences[labels.get_name(label_id)].append(difference)
        detected_lesions = find_detected_lesions(unfused_mask, case.mask, labels)
        detected_count += len(detected_lesions)
        lost_count += len(detected_lesions - find_detected_lesions(default_mask, case.mask, labels))
    for name, values in dice_differences.items():
        print(f"  {name:<16}Dice changes by {np.mean(values):+.4f}, and by {min(values):+.4f} in the worst case")
    print(f"  {lost_count} lost of the {detected_count} lesions that fp32 finds")


if __name__ == "__main__":
    main()
