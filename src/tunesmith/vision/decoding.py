"""From an image file's bytes to the RGB pixels that a model sees, and to a thumbnail."""

import base64
import io
import math
import re
import warnings
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from typing import TYPE_CHECKING, cast

import numpy as np

from tunesmith.vision import metadata

if TYPE_CHECKING:
    from PIL.Image import Image

MAX_BYTES, MAX_PIXELS = 2**25, 2**27
FORMATS = ("PNG", "JPEG", "WEBP", "GIF", "BMP", "TIFF", "AVIF")  # EPS would run Ghostscript

_SIGNATURE = re.compile(
    rb"(?P<png>\x89PNG)|(?P<jpeg>\xff\xd8\xff)|(?P<webp>RIFF....WEBP)|(?P<gif>GIF8[79]a)"
    rb"|(?P<bmp>BM....\0\0\0\0)|(?P<tiff>II\*\0|MM\0\*)|(?P<avif>....ftypavif)",
    re.DOTALL,
)
_THUMBNAIL = (480, 160)
_SHRUNK_PIXELS = 2**24  # the most that any family's processor keeps

UPRIGHT, _FIRST_SIDEWAYS, _ORIENTATION_TAG = 1, 5, 0x0112
_TO_UPRIGHT = {
    2: "FLIP_LEFT_RIGHT",
    3: "ROTATE_180",
    4: "FLIP_TOP_BOTTOM",
    5: "TRANSPOSE",
    6: "ROTATE_270",
    7: "TRANSVERSE",
    8: "ROTATE_90",
}


class ImageError(Exception):
    """An image cannot be used. The message follows its name, as in "a.png is missing"."""

    def __init__(self, problem: str, remedy: str = "") -> None:
        super().__init__(problem)
        self.remedy = remedy


def decode(data: bytes, orientation: int | None = None) -> "Image":
    """A file's image as a person sees it: upright, and in RGB.

    `orientation` is EXIF's, for a file that no longer has its own.
    """
    with _loaded(data) as image:
        return _as_seen(image, orientation or _orientation(image))


def without_metadata(data: bytes) -> tuple[bytes, int]:
    """A file that holds only this one's pixels, and the orientation to decode it with.

    Raises ImageError unless the whole file can be decoded.
    """
    with _loaded(data) as image:
        orientation = _orientation(image)
        if _shrinkage(image) == 1 and (file := metadata.removed(data, image.format)):
            return file, orientation
        seen = _as_seen(image, orientation)
    return as_png(seen), UPRIGHT


def size_of(data: bytes, orientation: int) -> tuple[int, int]:
    """The width and height of a result of `without_metadata`, from its header."""
    from PIL import Image

    width, height = Image.open(io.BytesIO(data)).size
    return (height, width) if orientation >= _FIRST_SIDEWAYS else (width, height)


def as_data_url(value: object) -> str | None:
    """An image file's bytes or one of Pillow's images as a data URL. Anything else gives None."""
    if type(value).__module__.startswith("PIL.") and hasattr(value, "getexif"):
        image = cast("Image", value)
        image.load()
        value = as_png(_as_seen(image, _orientation(image)))
    if not (isinstance(value, bytes) and (kind := _SIGNATURE.match(value))):
        return None
    return f"data:image/{kind.lastgroup};base64,{base64.b64encode(value).decode()}"


def as_png(image: "Image") -> bytes:
    """A decoded image as a file, with no loss."""
    image.save(file := io.BytesIO(), "PNG", compress_level=1)
    return file.getvalue()


def thumbnail(image: "Image") -> str:
    """Shrink a decoded image, and return it as a data URL for a page."""
    image.thumbnail(_THUMBNAIL)
    image.save(file := io.BytesIO(), "JPEG", quality=80)
    return str(as_data_url(file.getvalue()))


@contextmanager
def _loaded(data: bytes) -> Iterator["Image"]:
    """Open a file's image, and free its pixels afterwards. Raises ImageError."""
    from PIL import Image, UnidentifiedImageError

    Image.init()
    too_large = ImageError(f"has over {MAX_PIXELS:,} pixels", "Scale it down.")
    try:
        with warnings.catch_warnings(action="ignore"):
            image = Image.open(io.BytesIO(data), formats=[*{*FORMATS} & {*Image.OPEN}])
            if image.width * image.height > MAX_PIXELS:
                raise too_large
            is_deep_colour = re.search(r"RGB.?;16[BLN]", str(image.tile))
            image.load()
            # Of 16-bit colour Pillow keeps the high bytes, in which 12-bit data is below 16.
            if is_deep_colour and not np.reshape(image.histogram(), (-1, 256))[:3, 16:].any():
                raise ImageError("is 16-bit colour that is all but black", "Save it with 8 bits.")
            with closing(image):
                yield image
    except Image.DecompressionBombError:
        raise too_large from None
    except UnidentifiedImageError:
        raise ImageError(f"is none of {', '.join(FORMATS)}", "Save it as one of those.") from None
    except (ImageError, MemoryError):
        raise
    except Exception as error:  # each of Pillow's decoders fails in its own way
        raise ImageError(f"is damaged ({error})", "Replace each damaged image.") from None


def _orientation(image: "Image") -> int:
    """EXIF's orientation. Like a photo viewer, this ignores EXIF that cannot be read."""
    with suppress(Exception):
        if (value := image.getexif().get(_ORIENTATION_TAG)) in _TO_UPRIGHT:
            return int(value)
    return UPRIGHT


def _shrinkage(image: "Image") -> int:
    """What to divide each side by. A model's processor takes several full copies of an image."""
    pixels = image.width * image.height
    return math.ceil(math.sqrt(pixels / _SHRUNK_PIXELS)) if pixels > 2 * _SHRUNK_PIXELS else 1


def _as_seen(image: "Image", orientation: int) -> "Image":
    from PIL.Image import Transpose

    from tunesmith.vision import colours

    seen = colours.to_rgb(image, _shrinkage(image))
    seen.info = {}  # or saving it would write comments and profiles back
    return seen if orientation == UPRIGHT else seen.transpose(Transpose[_TO_UPRIGHT[orientation]])
