"""Decodes an image file to the RGB pixels that a viewer would show."""

import io

import numpy as np
from PIL import Image, ImageOps, UnidentifiedImageError

from midspan.shared.protocol.errors import MidspanError, invalid

FORMATS = "PNG", "JPEG", "WEBP", "GIF"


def decode_picture(data: bytes, max_pixels: int) -> Image.Image:
    """Raises `invalid_request`. The size is checked from the header, before any pixel is decoded."""
    too_large = f"over the limit of {max_pixels / 1e6:g} megapixels (--max-image-megapixels)"
    try:
        picture = Image.open(io.BytesIO(data), formats=FORMATS)
        if picture.width * picture.height > max_pixels:
            raise invalid(f"the image has {picture.width} x {picture.height} pixels, {too_large}")
        # A camera's JPEG may have a preview or a depth map as further frames, which Pillow calls MPO.
        if picture.format != "MPO" and getattr(picture, "is_animated", False):
            raise invalid("the image is animated; send one frame")
        picture.load()
        return _as_rgb(ImageOps.exif_transpose(picture))
    except (MidspanError, MemoryError):
        raise
    except Image.DecompressionBombError:
        raise invalid(f"the image is {too_large}") from None
    except UnidentifiedImageError:
        raise invalid("the image is not a PNG, JPEG, WebP or GIF file") from None
    except Exception:  # Pillow's decoders raise many kinds.
        raise invalid("the image is truncated or damaged") from None


def _as_rgb(picture: Image.Image) -> Image.Image:
    if picture.mode.startswith("I"):
        picture = _eight_bit_grey(picture)
    if not picture.has_transparency_data:
        return picture.convert("RGB")
    # Dropping the alpha would show whatever colour lies under it, which is often black, like the text on top.
    white = Image.new("RGBA", picture.size, "white")
    return Image.alpha_composite(white, picture.convert("RGBA")).convert("RGB")


def _eight_bit_grey(picture: Image.Image) -> Image.Image:
    """Pillow's own conversion clips 16-bit values at 255, which leaves nearly all of them white."""
    values = np.asarray(picture)
    grey = (values >> 8).astype(np.uint8)
    if "transparency" in picture.info:
        grey[values == picture.info["transparency"]] = 255
    return Image.fromarray(grey)
