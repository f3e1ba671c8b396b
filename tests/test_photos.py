"""Files as people save them give the picture that a viewer shows."""

from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from PIL.ExifTags import Base

from clipartt_nb.data.images import Images, UnreadableImageError
from clipartt_nb.data.photos import as_seen, read_photo

RAMP = np.add.outer(np.arange(40) * 3, np.arange(60) * 2).astype(np.uint8)
GREY = np.stack([RAMP] * 3, axis=-1)
COLOUR = np.stack([RAMP, RAMP[::-1], 255 - RAMP], axis=-1)


def error(image, name, expected, **options):
    image.save(name, **options)
    return np.abs(np.asarray(read_photo(Path(name)), dtype=int) - expected).mean()


@pytest.mark.parametrize(
    ("name", "values"),
    [
        ("16-bit.png", RAMP.astype(np.uint16) * 257),
        ("12-bit.png", RAMP.astype(np.uint16) * 16),
        ("32-bit.tif", RAMP.astype(np.int32) * 257),
        ("float.tif", np.where(RAMP == 0, np.nan, RAMP / 255).astype(np.float32)),
    ],
)
def test_deep_pixels(name, values):
    assert error(Image.fromarray(values), name, GREY) < 1


@pytest.mark.parametrize("suffix", ["jpg", "png", "webp", "avif", "tif", "heic"])
def test_rotation_is_applied_once(suffix):
    exif = Image.Exif()
    exif[Base.Orientation] = 6
    stored = Image.fromarray(np.rot90(COLOUR))
    assert error(stored, f"photo.{suffix}", COLOUR, exif=exif.tobytes()) < 4


def test_damaged_exif_keeps_the_pixels():
    assert error(Image.fromarray(COLOUR), "photo.png", COLOUR, exif=b"Exif\0\0rubbish!") == 0


@pytest.mark.parametrize("mode", ["RGBA", "LA", "P"])
def test_a_black_drawing_on_transparency(mode):
    drawing = Image.new("RGBA", (60, 40))
    drawing.putalpha(Image.fromarray(RAMP > 100).convert("L"))
    assert error(drawing.convert(mode), "drawing.png", np.where(GREY > 100, 0, 255)) == 0


def test_cmyk():
    assert error(Image.fromarray(COLOUR).convert("CMYK"), "print.jpg", COLOUR) < 4


def test_a_truncated_jpeg_is_an_error():
    path = Path("cut.jpg")
    Image.fromarray(COLOUR).save(path)
    path.write_bytes(path.read_bytes()[:-100])
    with pytest.raises(UnreadableImageError, match="cut.jpg.*truncated"):
        Images([path], read_photo)[0]


def test_a_strip_is_cut_before_resizing():
    assert as_seen(Image.new("RGB", (1, 5000))).size == (1, 32)
