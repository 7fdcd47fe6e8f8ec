import numpy as np
import pytest
from PIL import Image

from hime_core import HimeError, load_image
from hime_core.common.files import ASSETS
from hime_core.data.images import list_images, look_alike, perceptual_hash


@pytest.fixture
def picture():
    return load_image(ASSETS / "examples" / "coffee.jpg").resize((96, 64))


def distance(first, second):
    return np.abs(np.asarray(first, float) - np.asarray(second, float)).mean()


@pytest.mark.parametrize(
    ("name", "mode"),
    [
        ("a.HEIC", "RGB"),
        ("a.avif", "RGB"),
        ("фото.webp", "RGB"),
        ("a.JPG", "CMYK"),
        ("a.png", "P"),
        ("a.png", "L"),
        ("a.png", "LA"),
        ("a.tiff", "RGBA"),
    ],
)
def test_formats_give_the_picture_a_person_sees(picture, tmp_path, name, mode):
    picture.convert(mode).save(tmp_path / name, quality=95)
    assert distance(load_image(tmp_path / name), picture.convert(mode).convert("RGB")) < 6


@pytest.mark.parametrize("name", ["a.jpg", "a.heic"])
def test_exif_rotation_is_applied_once(picture, tmp_path, name):
    exif = Image.Exif()
    exif[274] = 6
    picture.rotate(90, expand=True).save(tmp_path / name, exif=exif.tobytes(), quality=95)
    assert distance(load_image(load_image(tmp_path / name)), picture) < 6


def test_a_48_megapixel_phone_photo_is_upright_and_scaled(picture, tmp_path):
    exif = Image.Exif()
    exif[274] = 6
    picture.rotate(90, expand=True).resize((6000, 8000)).save(tmp_path / "IMG.JPG", exif=exif.tobytes())
    assert distance(load_image(tmp_path / "IMG.JPG"), picture.resize((2048, 1536))) < 2


def test_sixteen_bits_are_scaled_and_not_clipped(picture, tmp_path):
    grey = picture.convert("L")
    Image.fromarray(np.asarray(grey).astype(np.uint16) * 257).save(tmp_path / "a.png")
    assert distance(load_image(tmp_path / "a.png"), grey.convert("RGB")) == 0


def test_transparency_is_white_and_an_animation_is_its_first_frame(tmp_path):
    Image.new("RGBA", (4, 4), (255, 0, 0, 0)).save(tmp_path / "a.png")
    Image.new("RGB", (4, 4), "red").save(tmp_path / "a.gif", save_all=True, append_images=[Image.new("RGB", (4, 4))])
    assert load_image(tmp_path / "a.png").getpixel((0, 0)) == (255, 255, 255)
    assert load_image(tmp_path / "a.gif").getpixel((0, 0)) == (255, 0, 0)


@pytest.mark.parametrize("size", [(1, 1), (3, 3), (9000, 3)])
def test_extreme_shapes_are_captioned(vlm, size):
    assert vlm.caption(Image.new("RGB", size, "red"), max_new_tokens=4)


def test_bad_files_are_named(picture, tmp_path):
    picture.save(tmp_path / "cut.jpg")
    (tmp_path / "cut.jpg").write_bytes((tmp_path / "cut.jpg").read_bytes()[:900])
    (tmp_path / "text.png").write_text("hello")
    Image.new("1", (12000, 12000)).save(tmp_path / "huge.png")
    for name, cause in [
        ("cut.jpg", "truncated"),
        ("text.png", "not an image"),
        ("huge.png", "megapixels"),
        ("x.jpg", ""),
    ]:
        with pytest.raises(HimeError, match=f"{name}.*{cause}"):
            load_image(tmp_path / name)


def test_a_folders_stray_files_are_passed_over(tmp_path):
    for name in ["a.JPG", "._a.JPG", ".DS_Store", "Thumbs.db", "é.png"]:
        (tmp_path / name).touch()
    assert [path.name for path in list_images(tmp_path)] == ["a.JPG", "é.png"]


def test_a_resized_copy_is_recognised(picture, tmp_path):
    picture.resize((50, 50)).save(tmp_path / "small.jpg")
    assert look_alike(perceptual_hash(tmp_path / "small.jpg"), perceptual_hash(ASSETS / "examples" / "coffee.jpg"))
    assert not look_alike(perceptual_hash(tmp_path / "small.jpg"), perceptual_hash(ASSETS / "examples" / "cat.jpg"))


@pytest.mark.parametrize("mode", ["RGBA", "P", "CMYK", "I;16"])
def test_a_huge_photo_looks_as_it_would_if_it_were_converted_whole(picture, monkeypatch, mode):
    photo = picture.convert("L" if mode == "I;16" else mode).resize((7000, 500))
    if mode == "I;16":
        photo = Image.fromarray(np.asarray(photo).astype(np.uint16) * 257)
    if mode == "RGBA":
        photo.paste((0, 0, 0, 0), (0, 0, 3000, 200))
    photo.getexif()[274] = 6
    whole = load_image(photo)
    monkeypatch.setattr("hime_core.data.images._HUGE_PIXELS", 10**6)
    assert whole.size == (146, 2048)
    assert 0 < distance(load_image(photo), whole) < 2
