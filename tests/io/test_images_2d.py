import numpy as np
import pytest
from PIL import ExifTags, Image, ImageOps

from hbformer_components.errors import InputError
from hbformer_components.io import IMAGE_2D_AFFINE, limits, read_mask, read_scan, write_mask
from hbformer_components.io.geometry import view_as_slices

PALETTE = np.array([[0, 0, 0], [200, 30, 90], [20, 220, 160]], np.uint8)
INDICES = np.random.default_rng(0).integers(0, 3, (3, 5), np.uint8).repeat(16, 0).repeat(16, 1)
RGB = PALETTE[INDICES]
GREY = INDICES * 100


def view_as_image(scan):
    """View a 2D image as (row, column, channel)."""
    return np.moveaxis(view_as_slices(scan.voxels, scan.affine)[:, 0], 0, -1)


def create_palette_image():
    image = Image.fromarray(INDICES)
    image.putpalette(PALETTE.tobytes())
    return image


@pytest.mark.parametrize("suffix", [".png", ".JPG", ".tif", ".bmp"])
@pytest.mark.parametrize("pixels", [GREY, RGB], ids=["grey", "colour"])
def test_2d_image_is_upright_without_spacing(tmp_path, suffix, pixels):
    options = {"quality": 100, "subsampling": 0} if suffix == ".JPG" else {}
    Image.fromarray(pixels).save(tmp_path / f"tile{suffix}", **options)
    scan = read_scan(tmp_path / f"tile{suffix}")
    assert scan.voxels.shape[1:] == (80, 48, 1) and scan.is_2d_image and not scan.has_spacing
    np.testing.assert_array_equal(scan.affine, IMAGE_2D_AFFINE)
    np.testing.assert_allclose(
        view_as_image(scan), np.atleast_3d(pixels).astype(int), atol=2 if suffix == ".JPG" else 0
    )


@pytest.mark.parametrize(
    ("suffix", "image", "expected"),
    [
        (".png", Image.fromarray(np.dstack([RGB, GREY])), RGB),
        (".png", Image.fromarray(np.dstack([GREY, INDICES])), GREY),
        (".png", create_palette_image(), RGB),
        (".bmp", create_palette_image(), RGB),
        (".png", Image.fromarray(INDICES > 0), (INDICES > 0).astype("u1") * 255),
        (".png", Image.fromarray(INDICES.astype("u2") * 30000), INDICES.astype("u2") * 30000),
        (".tif", Image.fromarray((INDICES.astype("u2") * 30000).astype(">u2")), INDICES.astype("u2") * 30000),
        (".tif", Image.fromarray(INDICES.astype("f4") / 3), INDICES.astype("f4") / 3),
        (".tif", Image.fromarray(RGB).convert("CMYK"), RGB),
    ],
)
def test_every_pillow_mode_gives_expected_pixels(tmp_path, suffix, image, expected):
    image.save(tmp_path / f"tile{suffix}")
    pixels = view_as_image(read_scan(tmp_path / f"tile{suffix}"))
    np.testing.assert_array_equal(pixels, np.atleast_3d(expected))
    assert pixels.dtype == expected.dtype


def test_palette_mask_is_read_as_indices(tmp_path):
    create_palette_image().save(tmp_path / "mask.png", transparency=0)
    np.testing.assert_array_equal(view_as_image(read_mask(tmp_path / "mask.png"))[..., 0], INDICES)


@pytest.mark.parametrize("orientation", range(1, 9))
@pytest.mark.parametrize("suffix", [".png", ".jpg"])
def test_exif_orientation_is_applied_and_copied_to_mask(tmp_path, orientation, suffix):
    path = tmp_path / f"photo{suffix}"
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    Image.fromarray(GREY).save(path, exif=exif, quality=100)

    scan = read_scan(path)
    write_mask(scan.voxels[0], scan, tmp_path / "mask.png")

    with Image.open(path) as photo, Image.open(tmp_path / "mask.png") as mask:
        np.testing.assert_array_equal(view_as_image(scan)[..., 0], ImageOps.exif_transpose(photo))
        np.testing.assert_array_equal(mask, photo)
        np.testing.assert_array_equal(ImageOps.exif_transpose(mask), ImageOps.exif_transpose(photo))


def test_tiff_thumbnail_is_ignored_and_stack_is_rejected(tmp_path):
    image = Image.fromarray(RGB)
    image.save(tmp_path / "tile.tif", save_all=True, append_images=[image.reduce(4)])
    image.save(tmp_path / "stack.tif", save_all=True, append_images=[image, image])
    np.testing.assert_array_equal(view_as_image(read_scan(tmp_path / "tile.tif")), RGB)
    with pytest.raises(InputError, match="stack of 3"):
        read_scan(tmp_path / "stack.tif")


@pytest.mark.parametrize("size", [0, 100])
def test_truncated_2d_image_is_rejected(tmp_path, size):
    Image.fromarray(RGB).save(path := tmp_path / "tile.png")
    path.write_bytes(path.read_bytes()[:size])
    with pytest.raises(InputError, match="tile.png: "):
        read_scan(path)


def test_2d_image_above_pixel_limit_is_rejected(tmp_path, monkeypatch):
    monkeypatch.setattr(limits, "MAX_IMAGE_2D_PIXELS", 1000)
    Image.fromarray(RGB).save(tmp_path / "tile.png")
    with pytest.raises(InputError, match="80×48"):
        read_scan(tmp_path / "tile.png")
