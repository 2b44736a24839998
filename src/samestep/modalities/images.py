"""Decodes an image file."""

import io
import warnings
from typing import Any

from samestep.errors import InputError, first_line
from samestep.modalities.places import BadMedia

# Pillow reads more formats, but passes some of those to external programs.
_FORMATS = ("PNG", "JPEG", "WEBP", "GIF", "BMP", "TIFF", "AVIF", "PPM")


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
    Image.init()
    try:
        with warnings.catch_warnings(action="ignore"):
            opened = Image.open(io.BytesIO(content), formats=[name for name in _FORMATS if name in Image.OPEN])
            image: Any = ImageOps.exif_transpose(opened)
            if image.mode.startswith("I;16") or (image.mode, opened.format) == ("I", "PPM"):
                image = image.convert("I").point(lambda value: value * (1 / 257))  # converting would clip it at 255
            elif image.mode in ("I", "F"):
                raise ValueError(
                    "nothing says which of its 32-bit or signed values is white; save it with 8 or 16 bits"
                )
            if image.has_transparency_data:
                image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
            return image.convert("RGB")
    except UnidentifiedImageError:
        raise BadMedia(f"{title} cannot be decoded: it is none of {', '.join(_FORMATS)}") from None
    except Exception as error:  # each of Pillow's decoders fails in its own way
        raise BadMedia(f"{title} cannot be decoded: {first_line(error)}") from None
