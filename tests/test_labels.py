import pytest

from hbformer_components.errors import ConfigError, LabelError
from hbformer_components.labels import Labels, get_label_colour


@pytest.mark.parametrize(
    "names",
    [
        ("Gleason 3+4", "Gleason 4+3"),
        ("Gleason 3 4", "Gleason 4 3"),
        ("HER2+", "HER2-"),
        ("HER2", "HER2-"),
        ("L1-2", "L12"),
        ("ER+/PR-", "ER-/PR+"),
        ("ER positive PR negative", "ER negative PR positive"),
        ("size <5", "size >5"),
    ],
)
def test_different_names_have_different_ids(names):
    assert [Labels(names).find_id(name) for name in names] == [1, 2]
    assert [Labels(names).find_id(name.upper()) for name in names] == [1, 2]
    assert Labels(names[:1]).find_id(names[1]) is None
    assert Labels(names).get_mirrored_ids() == [0, 1, 2]


@pytest.mark.parametrize(
    ("name", "variant"),
    [
        ("left kidney", "Kidney_Left"),
        ("left adrenal gland", "adrenal-gland (left)"),
        ("gallbladder", "Gall Bladder"),
        ("High-grade IN", "HighGradeIN"),
        ("tumour", "Tumor"),
        ("tumour", "cancer"),
        ("Gleason 3+4", "gleason_3+4"),
        ("œdème", "œde\u0300me"),
    ],
)
def test_spelling_variants_match(name, variant):
    assert Labels(["other", name]).find_id(variant) == 2


def test_exact_match_takes_precedence_over_variants():
    labels = Labels(["Tumor", "tumour", "cancer"])
    assert [labels.find_id(name) for name in ("tumour", "Tumor", "Cancer")] == [2, 1, 3]
    with pytest.raises(LabelError):
        labels.find_id("TUMOUR")


def test_mirrored_ids_swap_left_and_right():
    assert Labels(["left kidney", "liver", "Kidney_Right", "left lung"]).get_mirrored_ids() == [0, 3, 2, 1, 4]


def test_label_count_is_limited():
    assert len({get_label_colour(label_id) for label_id in Labels(list(map(str, range(27)))).ids}) == 27
    with pytest.raises(ConfigError, match="300"):
        Labels(list(map(str, range(300))))
