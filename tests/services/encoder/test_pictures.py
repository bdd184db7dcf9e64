import struct
import zlib

import numpy as np
import pytest
from images import file_of, noise
from PIL import Image

from midspan import MidspanError
from midspan.services.encoder.pictures import decode_picture

MAX_PIXELS = 10_000


def claiming(side):
    """A small PNG whose header gives another size."""
    file = file_of(noise(0))
    header = b"IHDR" + struct.pack(">II", side, side) + file[24:29]
    return file[:12] + header + struct.pack(">I", zlib.crc32(header)) + file[33:]


@pytest.mark.parametrize(
    ("mode", "value", "format", "options", "shown"),
    [
        ("CMYK", (0, 255, 255, 0), "JPEG", {}, (255, 0, 0)),
        ("RGBA", (0, 0, 0, 0), "PNG", {}, (255, 255, 255)),
        ("RGBA", (0, 0, 255, 128), "WEBP", {"lossless": True}, (127, 127, 255)),
        ("LA", (0, 0), "PNG", {}, (255, 255, 255)),
        ("P", 0, "GIF", {"transparency": 0}, (255, 255, 255)),
        ("I;16", 0x4000, "PNG", {}, (64, 64, 64)),
        ("I;16", 0x4000, "PNG", {"transparency": 0x4000}, (255, 255, 255)),
        ("1", 1, "PNG", {}, (255, 255, 255)),
    ],
)
def test_a_picture_has_the_colours_that_a_viewer_shows(mode, value, format, options, shown):
    picture = decode_picture(file_of(Image.new(mode, (8, 8), value), format, **options), MAX_PIXELS)
    assert picture.getpixel((3, 3)) == pytest.approx(shown, abs=1)


def test_a_picture_is_turned_as_its_exif_says():
    exif = Image.Exif()
    exif[0x0112] = 6
    picture = decode_picture(file_of(noise(0), exif=exif), MAX_PIXELS)
    assert np.array_equal(picture, np.rot90(noise(0), -1))


def test_a_cameras_further_frames_are_left_out():
    file = file_of(Image.new("RGB", (8, 8), "white"), "MPO", save_all=True, append_images=[noise(0)])
    assert decode_picture(file, MAX_PIXELS).getcolors() == [(64, (255, 255, 255))]


@pytest.mark.parametrize(
    ("file", "cause"),
    [
        (b"", "not a PNG"),
        (file_of(noise(0), "TIFF"), "not a PNG"),
        (file_of(noise(0))[:4000], "truncated"),
        (file_of(noise(0), "JPEG")[:1200], "truncated"),
        (file_of(noise(0), "GIF", save_all=True, append_images=[noise(1)]), "animated"),
        (claiming(101), "101 x 101 pixels, over the limit of 0.01 megapixels"),
        (claiming(100_000), "over the limit"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_file_is_refused_with_the_cause(file, cause):
    with pytest.raises(MidspanError, match=cause) as error:
        decode_picture(file, MAX_PIXELS)
    assert error.value.code == "invalid_request"
