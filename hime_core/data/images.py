"""The one photo loader: any common format in, the picture a person sees out."""

import io
import os
import threading
import warnings
from itertools import product
from pathlib import Path

import numpy as np
import pillow_heif
from PIL import ExifTags, Image, ImageCms, ImageOps

from hime_core.common.defaults import MAX_PIXELS
from hime_core.common.errors import HimeError, first_line
from hime_core.common.files import PathLike

pillow_heif.register_heif_opener()
warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning)  # MAX_PIXELS is the limit here
Image.core.set_block_size(2**26)  # malloc returns blocks this large to the system, and would keep smaller ones

ImageLike = Image.Image | PathLike

SUFFIXES = (".jpg", ".jpeg", ".jfif", ".png", ".webp", ".avif", ".heic", ".heif", ".gif", ".bmp", ".tif", ".tiff")
LONGEST_SIDE = 2048  # the most that any supported processor keeps
THREADS = min(8, os.cpu_count() or 1)  # that open photos at once

_HUGE_PIXELS = 2**25
_ONE_HUGE_PHOTO = threading.Lock()  # is decoded at a time, since one can take half a gigabyte
_TILE = 1024


def load_image(source: ImageLike) -> Image.Image:
    """Return an upright sRGB picture, with transparency on white and no side over 2,048 pixels."""
    if isinstance(source, Image.Image):
        return _as_seen(source)
    name = Path(source).name
    too_large = HimeError(f"{name} has more than {MAX_PIXELS // 10**6} megapixels; scale it down first.")
    try:
        with Image.open(source) as image:
            if image.width * image.height <= MAX_PIXELS:
                image.draft(None, _fitted(image))  # a large JPEG decodes at a fraction of its size
                return _as_seen(image)
    except Image.DecompressionBombError:
        pass
    except FileNotFoundError:
        raise HimeError(f"There is no photo at {source}.") from None
    except Image.UnidentifiedImageError:
        raise HimeError(f"{name} is not an image in a format that can be read.") from None
    except (OSError, SyntaxError, ValueError, EOFError, ImageCms.PyCMSError) as error:
        raise HimeError(f"{name} cannot be read as a photo: {first_line(error)}") from error
    raise too_large


def _fitted(image: Image.Image) -> tuple[int, int]:
    """The size within LONGEST_SIDE. `thumbnail` can round a panorama's height to 0."""
    scale = min(1, LONGEST_SIDE / max(image.size))
    return max(1, round(image.width * scale)), max(1, round(image.height * scale))


def _as_seen(image: Image.Image) -> Image.Image:
    if image.width * image.height > _HUGE_PIXELS:
        with _ONE_HUGE_PHOTO:
            image = _reduced(image)
    image = _eight_bits(ImageOps.exif_transpose(image))
    icc, alpha = image.info.get("icc_profile"), image.getchannel("A") if image.mode == "RGBA" else None
    if alpha:
        image = image.convert("RGB")
    image = image.resize(_fitted(image), Image.Resampling.LANCZOS, reducing_gap=2.0)
    if icc and icc[16:20].strip() == image.mode.encode():  # the header names the profile's colour space
        srgb = ImageCms.createProfile("sRGB")
        image = ImageCms.profileToProfile(image, io.BytesIO(icc), srgb, outputMode="RGB") or image
    picture = Image.new("RGB", image.size, "white")
    picture.paste(image.convert("RGB"), mask=alpha.resize(image.size) if alpha else None)
    return picture


def _eight_bits(image: Image.Image) -> Image.Image:
    """As RGB, RGBA or CMYK."""
    if image.mode.startswith("I"):
        image = Image.fromarray((np.asarray(image).clip(0, 65535) >> 8).astype(np.uint8))
    mode = "RGBA" if image.has_transparency_data else "CMYK" if image.mode == "CMYK" else "RGB"
    return image if image.mode == mode else image.convert(mode)


def _reduced(image: Image.Image) -> Image.Image:
    """Within LONGEST_SIDE. It is converted a tile at a time, so that no second full-size copy is made."""
    factor = min(max(image.size) // LONGEST_SIDE, _TILE)
    side = factor * (_TILE // factor)
    small = Image.new(_eight_bits(image.crop((0, 0, 1, 1))).mode, [-(-length // factor) for length in image.size])
    for left, top in product(range(0, image.width, side), range(0, image.height, side)):
        tile = image.crop((left, top, min(left + side, image.width), min(top + side, image.height)))
        small.paste(_eight_bits(tile).reduce(factor), (left // factor, top // factor))
    small = small.resize(_fitted(image), Image.Resampling.LANCZOS, (0, 0, image.width / factor, image.height / factor))
    small.info = {"icc_profile": image.info.get("icc_profile")}
    small.getexif()[ExifTags.Base.Orientation] = image.getexif().get(ExifTags.Base.Orientation, 1)
    return small


def list_images(folder: Path) -> list[Path]:
    """The photos in a folder and below it, passing over hidden and stray files."""
    return sorted(
        path
        for path in folder.rglob("*")
        if path.suffix.lower() in SUFFIXES
        and path.is_file()
        and not any(part.startswith(".") for part in path.relative_to(folder).parts)
    )


def perceptual_hash(path: Path) -> str:
    """A 64-bit difference hash, which barely changes when a photo is resized or saved again."""
    grey = np.asarray(load_image(path).convert("L").resize((9, 8), Image.Resampling.BOX))
    return np.packbits(grey[:, 1:] > grey[:, :-1]).tobytes().hex()


def look_alike(first_sketch: str, second_sketch: str) -> bool:
    return (int(first_sketch, 16) ^ int(second_sketch, 16)).bit_count() <= 12
