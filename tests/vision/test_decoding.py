"""An image reaches the model as a person sees it, and is stored with nothing but its pixels."""

import io

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image, ImageOps, PngImagePlugin

from tests.vision import vlms
from tunesmith.vision import decoding
from tunesmith.vision.decoding import ImageError
from tunesmith.vision.pictures import Picture

RAMP = np.tile(np.linspace(0, 1, 256), (4, 1))
PRIVATE = "Harbour Lane 12"


def encoded(image, kind="PNG", **options):
    image.save(file := io.BytesIO(), kind, **options)
    return file.getvalue()


def seen(file):
    return np.asarray(Picture.of(file, {}).decoded(), int)


@pytest.mark.parametrize(
    ("low", "high", "kind"),
    [
        *[(0, high, "u2") for high in (255, 1023, 4095, 16383, 65535)],
        (30000, 30255, "u2"),
        (-1024, 3071, "i4"),
        *[(low, high, "f4") for low, high in [(0, 1), (-1, 1), (0, 255), (0, 1e-4), (0, 1e9)]],
    ],
)
def test_deep_greys_run_from_black_to_white(low, high, kind):
    values = low + RAMP * (high - low)
    image = Image.fromarray((values if kind == "f4" else values.round()).astype(kind))
    for file in (encoded(image, "TIFF"), decoding.from_base64(decoding.as_data_url(image))):
        assert abs(seen(file)[..., 0] - RAMP * 255).max() <= 1


def test_a_float_that_is_no_number_is_black_and_spoils_no_other():
    values = np.float32([[0, 0.2, 1, np.nan, np.inf]])
    assert seen(encoded(Image.fromarray(values), "TIFF"))[0, :, 0].tolist() == [0, 51, 255, 0, 255]


@pytest.mark.parametrize("mode", ["RGBA", "LA", "P"])
@pytest.mark.parametrize(
    ("inks", "background"), [(["white"], 0), (["black"], 255), (["white", "black"], 128)]
)
def test_lettering_on_transparency_stands_out(mode, inks, background):
    image = Image.new("RGBA", (40, 20))
    for number, ink in enumerate(inks):
        image.paste(ink, (5 + 20 * number, 5, 10 + 20 * number, 15))
    pixels = seen(encoded(image.convert(mode)))
    assert (pixels[0, 0, 0], pixels[10, 7, 0]) == (background, 255 * (inks[0] == "white"))


@pytest.mark.parametrize("orientation", range(1, 9))
@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("JPEG", {}),
        ("JPEG", {"progressive": True, "restart_marker_blocks": 1}),
        ("JPEG", {"keep_rgb": True}),
        ("MPO", {"save_all": True, "append_images": [vlms.picture(1)]}),
        *[(kind, {}) for kind in ("PNG", "WEBP", "TIFF", "GIF")],
    ],
)
def test_no_metadata_is_stored_and_no_pixel_changes(kind, options, orientation):
    exif, text, private = Image.Exif(), PngImagePlugin.PngInfo(), PRIVATE.encode()
    exif[0x0112], exif[0x010E] = orientation, PRIVATE
    text.add_text("Location", PRIVATE)
    about = {"exif": exif, "xmp": private, "comment": private, "icc_profile": private}
    file = encoded(vlms.picture(0), kind, pnginfo=text, **about, **options) + private
    picture = Picture.of(file, {"size": 1})
    assert private not in picture.record
    assert not Image.open(io.BytesIO(picture.file)).getexif()
    upright = ImageOps.exif_transpose(Image.open(io.BytesIO(file))).convert("RGB")
    assert np.array_equal(picture.decoded(), upright)
    assert (picture.size, picture.settings) == (upright.size, {"size": 1})


@settings(max_examples=60, derandomize=True, deadline=None)
@given(st.sampled_from(["PNG", "JPEG", "WEBP"]), st.binary(max_size=60))
def test_damaged_exif_is_ignored(kind, junk):
    for start in (b"Exif\0\0", b"Exif\0\0II*\0\x08\0\0\0\x02\0"):
        file = encoded(vlms.picture(0), kind, exif=start + junk)
        assert np.array_equal(seen(file), seen(encoded(vlms.picture(0), kind)))


@settings(max_examples=150, derandomize=True, deadline=None)
@given(st.sampled_from(["PNG", "JPEG", "WEBP", "TIFF"]), st.integers(0, 400), st.integers(0, 255))
def test_a_changed_byte_gives_an_image_or_a_reason(kind, place, byte):
    file = bytearray(encoded(vlms.picture(0), kind))
    file[place % len(file)] = byte
    try:
        picture = Picture.of(bytes(file), {})
        assert picture.size == picture.decoded().size
    except ImageError as error:
        assert str(error).startswith(("is damaged", "is none of", "has over"))  # noqa: PT017


def test_a_huge_image_is_shrunk_once_and_a_strip_at_a_time(monkeypatch):
    monkeypatch.setattr(decoding, "_SHRUNK_PIXELS", 150)
    monkeypatch.setattr(decoding, "_STRIP_PIXELS", 200)
    grey = vlms.picture(0).convert("L")
    stored = Image.open(io.BytesIO(Picture.of(encoded(grey), {}).file))
    assert np.array_equal(stored, grey.reduce(3).convert("RGB"))


def test_an_image_in_a_row_that_is_stored_loses_its_metadata_too():
    exif = Image.Exif()
    exif[0x0112], exif[0x010E] = 6, PRIVATE
    url = decoding.as_data_url(file := encoded(vlms.picture(0), "JPEG", exif=exif))
    row = decoding.with_clean_images({"images": [url, url.partition(",")[2]], "id": 7})
    assert row["id"] == 7
    for source in row["images"]:
        assert PRIVATE.encode() not in (clean := decoding.from_base64(source))
        assert np.array_equal(seen(clean), seen(file))
