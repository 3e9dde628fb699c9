"""From an image file to 8-bit RGB pixels as a person sees them, or to a file with no metadata."""

import base64
import io
import math
import re
import warnings
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, suppress
from functools import partial
from typing import Any

import numpy as np
from PIL import ExifTags, Image, ImageOps, UnidentifiedImageError

MAX_BYTES, MAX_PIXELS = 2**25, 2**27
FORMATS = ("PNG", "JPEG", "WEBP", "GIF", "BMP", "TIFF", "AVIF")  # EPS would run Ghostscript
UPRIGHT, SIDEWAYS = 1, range(5, 9)  # EXIF's orientations

_SIGNATURE = re.compile(
    rb"(?P<png>\x89PNG)|(?P<jpeg>\xff\xd8\xff)|(?P<webp>RIFF....WEBP)|(?P<gif>GIF8[79]a)"
    rb"|(?P<bmp>BM....\0\0\0\0)|(?P<tiff>II\*\0|MM\0\*)|(?P<avif>....ftypavif)",
    re.DOTALL,
)
_DATA_URL = re.compile(r"data:[^,]{0,100};base64,")
_BARE_BASE64 = re.compile(r"(iVBORw0KGgo|/9j/|R0lGOD|UklGR)[\w+/=\s]{40}")  # PNG, JPEG, GIF, WebP
_THUMBNAIL = (480, 160)
_SHRUNK_PIXELS = 2**24  # the most that any family's processor keeps
_STRIP_PIXELS = 2**20
_PREVIEW_SIDE = 2048
_USUAL_WHITES = (255, 4095, 65535)  # files of 16 bits often hold 8 or 12
_FEWEST_GREYS = 64
_NEARLY_WHITE, _NEARLY_BLACK = 230, 25
_PNG_PIXELS = {b"IHDR", b"PLTE", b"tRNS", b"IDAT", b"IEND"}
_WEBP_PIXELS = {b"ALPH", b"VP8 ", b"VP8L", b"ANIM", b"ANMF"}
_WEBP_METADATA_FLAGS = 0b101100  # ICC, EXIF and XMP
_JPEG_MARKER = re.compile(rb"\xff[\xc0-\xcf\xd9-\xfe]")
_JFIF, _ADOBE, _START_OF_SCAN, _END = 0xE0, 0xEE, 0xDA, 0xD9


class ImageError(Exception):
    """An image cannot be used. The message follows its name, as in "a.png is missing"."""

    def __init__(self, problem: str, remedy: str = "") -> None:
        super().__init__(problem)
        self.remedy = remedy


def decode(data: bytes, orientation: int | None = None) -> Image.Image:
    """A file's image, upright and in RGB. `orientation` is for a file that has lost its EXIF."""
    with _loaded(data) as image:
        return _as_seen(image, orientation or _orientation(image))


def without_metadata(data: bytes) -> tuple[bytes, int]:
    """Return a file with only the pixels, and the orientation to decode it with.

    EXIF and XMP say where and by whom a photo was taken. They are cut out of the common formats,
    since a PNG of the same pixels takes about ten times the room. Raises ImageError.
    """
    if len(data) > MAX_BYTES:
        raise ImageError(f"has over {MAX_BYTES // 2**20} MiB", "Scale it down, or save it as JPEG.")
    with _loaded(data) as image:
        orientation = _orientation(image)
        if _shrinkage(image) == 1 and (strip := _STRIPPERS.get(image.format or "")):
            return b"".join(strip(data)), orientation
        seen = _as_seen(image, orientation)
    return as_png(seen), UPRIGHT


def with_clean_images(value: Any) -> Any:
    """A copy of a row's JSON in which each embedded image is upright, and has no metadata."""
    if isinstance(value, dict):
        return {key: with_clean_images(item) for key, item in value.items()}
    if isinstance(value, list):
        return list(map(with_clean_images, value))
    if isinstance(value, str) and is_embedded(value):
        with suppress(ImageError):
            file, orientation = without_metadata(from_base64(value))
            if orientation != UPRIGHT:
                file = as_png(decode(file, orientation))
            url = str(as_data_url(file))
            return url if _DATA_URL.match(value) else url.partition(",")[2]
    return value


def is_embedded(source: str) -> bool:
    """Whether a text is the image itself, in base64."""
    return bool(_DATA_URL.match(source) or _BARE_BASE64.match(source))


def from_base64(source: str) -> bytes:
    """The file that a data URL or bare base64 holds."""
    try:
        return base64.b64decode(source.rpartition(",")[2])
    except ValueError:
        raise ImageError("is not valid base64", "Encode it again.") from None


def as_data_url(value: object) -> str | None:
    """An image file's bytes or one of Pillow's images as a data URL. Anything else gives None."""
    if isinstance(value, Image.Image):
        value.load()
        value = as_png(_as_seen(value, _orientation(value)))
    if not (isinstance(value, bytes) and (kind := _SIGNATURE.match(value))):
        return None
    return f"data:image/{kind.lastgroup};base64,{base64.b64encode(value).decode()}"


def as_png(image: Image.Image) -> bytes:
    """A decoded image as a file, with no loss."""
    image.save(file := io.BytesIO(), "PNG", compress_level=1)
    return file.getvalue()


def thumbnail(image: Image.Image) -> str:
    """Shrink a decoded image, and return it as a data URL for a page."""
    image.thumbnail(_THUMBNAIL)
    image.save(file := io.BytesIO(), "JPEG", quality=80)
    return str(as_data_url(file.getvalue()))


@contextmanager
def _loaded(data: bytes) -> Iterator[Image.Image]:
    """Open a file's image, and free its pixels afterwards. Raises ImageError."""
    Image.init()
    try:
        with warnings.catch_warnings(action="ignore"):
            image = Image.open(io.BytesIO(data), formats=[f for f in FORMATS if f in Image.OPEN])
            if image.width * image.height > MAX_PIXELS:
                raise Image.DecompressionBombError
            is_deep_colour = re.search(r"RGB.?;16[BLN]", str(image.tile))
            image.load()
            # Of 16-bit colour Pillow keeps the high bytes, in which 12-bit data is below 16.
            if is_deep_colour and not np.reshape(image.histogram(), (-1, 256))[:3, 16:].any():
                raise ImageError("is 16-bit colour that is all but black", "Save it with 8 bits.")
            with closing(image):
                yield image
    except Image.DecompressionBombError:
        raise ImageError(f"has over {MAX_PIXELS:,} pixels", "Scale it down.") from None
    except UnidentifiedImageError:
        raise ImageError(f"is none of {', '.join(FORMATS)}", "Save it as one of those.") from None
    except (ImageError, MemoryError):
        raise
    except Exception as error:  # each of Pillow's decoders fails in its own way
        raise ImageError(f"is damaged ({error})", "Replace each damaged image.") from None


def _orientation(image: Image.Image) -> int:
    """EXIF's orientation. Like a photo viewer, this ignores EXIF that cannot be read."""
    with suppress(Exception):
        if (value := image.getexif()[ExifTags.Base.Orientation]) in range(1, 9):
            return int(value)
    return UPRIGHT


def _shrinkage(image: Image.Image) -> int:
    """What to divide each side by. A model's processor takes several full copies of an image."""
    pixels = image.width * image.height
    return math.ceil(math.sqrt(pixels / _SHRUNK_PIXELS)) if pixels > 2 * _SHRUNK_PIXELS else 1


def _as_seen(image: Image.Image, orientation: int) -> Image.Image:
    """A copy in RGB with no metadata, turned upright, and shrunk if it is huge."""
    convert: Callable[[Image.Image], Image.Image] = partial(Image.Image.convert, mode="RGB")
    if image.mode.startswith(("I", "F")):  # which `convert` would clip at 255
        convert = partial(_scaled, *_black_and_white(image))
    elif image.has_transparency_data:
        convert = partial(_on_background, _background(image))
    shrink = _shrinkage(image)
    seen = Image.new("RGB", (math.ceil(image.width / shrink), math.ceil(image.height / shrink)))
    for top, strip in _strips(image, shrink):
        seen.paste(convert(strip).reduce(shrink), (0, top // shrink))
    seen.getexif()[ExifTags.Base.Orientation] = orientation
    ImageOps.exif_transpose(seen, in_place=True)
    return seen


def _strips(image: Image.Image, multiple: int = 1) -> Iterator[tuple[int, Image.Image]]:
    """Yield a few rows at a time, since a second copy of a large image may not fit in memory."""
    rows = multiple * max(1, _STRIP_PIXELS // image.width // multiple)
    for top in range(0, image.height, rows):
        yield top, image.crop((0, top, image.width, min(top + rows, image.height)))


def _black_and_white(image: Image.Image) -> tuple[float, float]:
    """The values to show as black and white: a usual range if it fits, or else the image's own."""
    low, high = np.inf, -np.inf
    for _, strip in _strips(image):
        values = np.asarray(strip, np.float64)
        finite = values[np.isfinite(values)]
        low, high = finite.min(initial=low), finite.max(initial=high)
    whites = (1, *_USUAL_WHITES) if image.mode == "F" else _USUAL_WHITES
    white = next((white for white in whites if high <= white), high)
    is_clear = low >= 0 and (high - low) * 255 >= _FEWEST_GREYS * white
    return (0, white) if is_clear or high <= low else (low, high)


def _scaled(black: float, white: float, strip: Image.Image) -> Image.Image:
    greys = (np.asarray(strip, np.float64) - black) * (255 / (white - black))
    pixels = np.nan_to_num(greys.clip(0, 255)).round().astype(np.uint8)
    return Image.fromarray(pixels).convert("RGB")


def _background(image: Image.Image) -> str:
    """White, unless the content's outline would vanish on it, as white lettering does."""
    size = min(image.width, _PREVIEW_SIDE), min(image.height, _PREVIEW_SIDE)
    preview = image.resize(size, Image.Resampling.NEAREST).convert("RGBA")
    alpha, greys = np.asarray(preview.getchannel("A")), np.asarray(preview.convert("L"))
    clear = np.pad(alpha < 255, 1)
    outline = clear[:-2, 1:-1] | clear[2:, 1:-1] | clear[1:-1, :-2] | clear[1:-1, 2:]
    weights, greys = alpha[outline], greys[outline]
    quarter = weights.sum() / 4
    if weights[greys > _NEARLY_WHITE].sum() <= quarter:
        return "white"
    return "grey" if weights[greys < _NEARLY_BLACK].sum() > quarter else "black"


def _on_background(colour: str, strip: Image.Image) -> Image.Image:
    background = Image.new("RGBA", strip.size, colour)
    return Image.alpha_composite(background, strip.convert("RGBA")).convert("RGB")


def _png_parts(data: bytes) -> Iterator[bytes]:
    yield data[:8]
    start, kind = 8, b""
    while start < len(data) and kind != b"IEND":
        kind = data[start + 4 : start + 8]
        end = start + 12 + int.from_bytes(data[start : start + 4])
        if kind in _PNG_PIXELS:
            yield data[start:end]
        start = end


def _jpeg_parts(data: bytes) -> Iterator[bytes]:
    yield data[:2]
    end, in_a_scan = 2, False
    while marker := _JPEG_MARKER.search(data, end):
        start, kind = marker.start(), marker[0][1]
        if in_a_scan:
            yield data[end:start]
        if kind == _END:  # phones put further images and video after it
            yield marker[0]
            return
        end = start + 2 + int.from_bytes(data[start + 2 : start + 4])
        segment, in_a_scan = data[start:end], kind == _START_OF_SCAN
        # JFIF's and Adobe's headers tell the decoder the colour space.
        if kind == _JFIF and segment[4:9] == b"JFIF\0":
            yield marker[0] + b"\0\x10" + segment[4:16].ljust(14, b"\0")  # with no thumbnail
        elif kind < _JFIF or (kind == _ADOBE and segment[4:9] == b"Adobe"):
            yield segment
    yield data[end:]


def _webp_parts(data: bytes) -> Iterator[bytes]:
    body, start = bytearray(b"WEBP"), 12
    while start < min(len(data), 8 + int.from_bytes(data[4:8], "little")):
        size = int.from_bytes(data[start + 4 : start + 8], "little")
        chunk = data[start : start + 8 + size + size % 2]
        start += len(chunk)
        if chunk[:4] == b"VP8X":
            body += chunk[:8] + bytes([chunk[8] & ~_WEBP_METADATA_FLAGS]) + chunk[9:]
        elif chunk[:4] in _WEBP_PIXELS:
            body += chunk
    yield b"RIFF" + len(body).to_bytes(4, "little") + body


# By Pillow's name for a format: a function that yields the parts of a file to keep.
_STRIPPERS = {"PNG": _png_parts, "JPEG": _jpeg_parts, "MPO": _jpeg_parts, "WEBP": _webp_parts}
