"""Decodes an image file."""

import io
import warnings
from typing import Any

from samestep.errors import InputError, first_line
from samestep.modalities.places import BadMedia

# Pillow reads more formats, but passes some of those to external programs.
_FORMATS = ("PNG", "JPEG", "WEBP", "GIF", "BMP", "TIFF", "AVIF", "PPM")
MAX_FILE_BYTES = 512 << 20
MAX_PIXELS, MAX_RECORD_PIXELS = 1 << 26, 1 << 28
MAX_ASPECT_RATIO = 500  # a processor that scales the shorter side up makes a thin image enormous


def check_installed() -> None:
    try:
        import PIL  # noqa: F401
    except ImportError:
        raise InputError("a model that takes images needs the pillow package: pip install pillow") from None


def decode(content: bytes, title: str) -> Any:
    """Return an RGB image, rotated by its EXIF tag and with transparency on white. Animations give frame 0."""
    from PIL import Image, ImageOps, UnidentifiedImageError

    if not content:
        raise BadMedia(f"{title} is empty")
    if len(content) > MAX_FILE_BYTES:
        raise BadMedia(f"{title} is larger than the {MAX_FILE_BYTES >> 20} MiB that an image's file may be")
    Image.init()
    try:
        with warnings.catch_warnings(action="ignore"):
            image: Any = Image.open(io.BytesIO(content), formats=[name for name in _FORMATS if name in Image.OPEN])
            _check_size(image.width, image.height, title)  # so far, only the header has been read
            file_format, image = image.format, ImageOps.exif_transpose(image)
            if image.mode.startswith("I;16") or (image.mode, file_format) == ("I", "PPM"):
                image = image.convert("I").point(lambda value: value * (1 / 257))  # converting would clip it at 255
            elif image.mode in ("I", "F"):
                raise ValueError(
                    "nothing says which of its 32-bit or signed values is white; save it with 8 or 16 bits"
                )
            if image.has_transparency_data:
                image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
            return image.convert("RGB")
    except BadMedia:
        raise
    except Image.DecompressionBombError:
        raise BadMedia(f"{title} has more than the {MAX_PIXELS:,} pixels that an image may have") from None
    except UnidentifiedImageError:
        raise BadMedia(f"{title} cannot be decoded: it is none of {', '.join(_FORMATS)}") from None
    except Exception as error:  # each of Pillow's decoders fails in its own way
        raise BadMedia(f"{title} cannot be decoded: {first_line(error)}") from None


def _check_size(width: int, height: int, title: str) -> None:
    size = f"{title} has {width:,} x {height:,} pixels"
    if width * height > MAX_PIXELS:
        raise BadMedia(f"{size}, more than the {MAX_PIXELS:,} that an image may have; scale it down")
    if max(width, height) > MAX_ASPECT_RATIO * min(width, height):
        raise BadMedia(f"{size}, and one side may be at most {MAX_ASPECT_RATIO} times as long as the other")
