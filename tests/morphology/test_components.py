import numpy as np
import pytest
from scipy import ndimage
from scipy.spatial.distance import pdist

from hbformer_components.morphology.components import find_components
from hbformer_components.morphology.voxels import compute_label_statistics
from tests.random_masks import create_mask_pair


@pytest.mark.parametrize("seed", range(30))
def test_components_match_scipy(seed):
    rng = np.random.default_rng(seed)
    shape = rng.integers(1, 16, 3)
    mask = (rng.integers(1, 4, shape) * (rng.random(shape) < rng.uniform(0.05, 0.4))).astype(np.uint8)
    mask = mask.transpose(rng.permutation(3))[::-1]
    component_ids, count = ndimage.label(np.isin(mask, (1, 3)), np.ones((3, 3, 3)))
    components = list(find_components(mask, (1, 3)))
    assert [component.voxels for component in components] == sorted(
        np.bincount(component_ids.ravel())[1:], reverse=True
    )
    matched_ids = set()
    for component in components:
        (component_id,) = np.unique(component_ids[component.box][component.mask])
        matched_ids.add(component_id)
        assert component.box == ndimage.find_objects(component_ids)[component_id - 1]
        assert component.mask.sum() == component.voxels
        assert component.centre == pytest.approx(np.argwhere(component_ids == component_id).mean(axis=0))
    assert len(matched_ids) == count


@pytest.mark.parametrize("axis", range(3))
def test_diameter_matches_exhaustive_search(axis):
    spacing = np.array([0.6, 1.1, 2.5])
    midpoints = np.array([(0.5, 0), (-0.5, 0), (0, 0.5), (0, -0.5)])
    for component in find_components(create_mask_pair(axis)[0], (2,)):
        planes = np.moveaxis(component.mask, axis, 0)
        points = [(np.argwhere(plane)[:, None] + midpoints).reshape(-1, 2) for plane in planes]
        expected = max(pdist(edges * np.delete(spacing, axis)).max() for edges in points)
        assert component.compute_diameter(spacing, axis) == pytest.approx(expected)


@pytest.mark.parametrize("seed", range(6))
def test_label_statistics_match_scipy(seed):
    mask = np.flip(np.pad(create_mask_pair(seed)[0], ((1, 2), (3, 0), (0, 4))), seed % 3)
    statistics = compute_label_statistics(mask)
    assert statistics.counts[:3].tolist() == np.bincount(mask.ravel()).tolist()
    assert [
        statistics.get_bounding_box([1]),
        statistics.get_bounding_box([2]),
        statistics.get_bounding_box([3]),
    ] == ndimage.find_objects(mask, 3)
