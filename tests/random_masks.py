"""Random label masks for the tests of metrics and morphology."""

import numpy as np
from scipy import ndimage


def create_mask_pair(seed, shape=(23, 18, 11)):
    """Return two correlated masks of ids 0 to 2, each with a random axis order and random flips in memory."""
    rng = np.random.default_rng(seed)
    shared_noise = rng.normal(size=shape)
    masks = []
    for _ in range(2):
        field = ndimage.gaussian_filter(shared_noise + 0.7 * rng.normal(size=shape), 1)
        mask = np.digitize(field, np.quantile(field, [0.6, 0.93])).astype(np.uint8)
        order = rng.permutation(3)
        flipped_axes = tuple(np.flatnonzero(rng.random(3) < 0.5))
        stored = np.flip(mask, flipped_axes).transpose(order).copy()
        masks.append(np.flip(stored.transpose(np.argsort(order)), flipped_axes))
    return masks
