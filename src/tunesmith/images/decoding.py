"""From an image file's bytes to the RGB pixels that a model sees, and to a thumbnail."""

import base64
import io
import re
import warnings
from typing import TYPE_CHECKING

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


class ImageError(Exception):
    """An image cannot be used. The message follows its name, as in "a.png is missing"."""

    def __init__(self, problem: str, remedy: str = "") -> None:
        super().__init__(problem)
        self.remedy = remedy


def decode(data: bytes) -> "Image":
    """A file's image as a person sees it: upright, in RGB, and on white where it is transparent."""
    from PIL import Image, ImageOps, UnidentifiedImageError

    Image.init()
    too_large = ImageError(f"has over {MAX_PIXELS:,} pixels", "Scale it down.")
    try:
        with warnings.catch_warnings(action="ignore"):
            image: Image.Image = Image.open(io.BytesIO(data), formats=[*{*FORMATS} & {*Image.OPEN}])
            if image.width * image.height > MAX_PIXELS:
                raise too_large
            image = ImageOps.exif_transpose(image)
            if image.mode.startswith("I"):  # 16 bits, which `convert` would clip
                image = image.convert("I").point(lambda value: value / 257)
            if image.has_transparency_data:
                white = Image.new("RGBA", image.size, "white")
                image = Image.alpha_composite(white, image.convert("RGBA"))
            return image.convert("RGB")
    except Image.DecompressionBombError:
        raise too_large from None
    except UnidentifiedImageError:
        raise ImageError(f"is none of {', '.join(FORMATS)}", "Save it as one of those.") from None
    except (OSError, ValueError, SyntaxError) as error:
        raise ImageError(f"is damaged ({error})", "Replace each damaged image.") from None


def as_data_url(value: object) -> str | None:
    """An image file's bytes or one of Pillow's images as a data URL. Anything else gives None."""
    if type(value).__module__.startswith("PIL.") and hasattr(value, "getexif"):
        value = _saved(value)  # type: ignore[arg-type]
    if not (isinstance(value, bytes) and (kind := _SIGNATURE.match(value))):
        return None
    return f"data:image/{kind.lastgroup};base64,{base64.b64encode(value).decode()}"


def as_png(data: bytes) -> bytes:
    """The pixels that a model sees of an image file, for a program that decodes otherwise."""
    return _saved(decode(data))


def thumbnail(data: bytes) -> str:
    """A small copy of an image, as a data URL for a page."""
    image, file = decode(data), io.BytesIO()
    image.thumbnail(_THUMBNAIL)
    image.save(file, "JPEG", quality=80)
    return str(as_data_url(file.getvalue()))


def _saved(image: "Image") -> bytes:
    is_for_png = image.mode in ("1", "L", "LA", "P", "RGB", "RGBA", "I;16")
    file, exact = io.BytesIO(), image if is_for_png else image.convert("RGB")
    exact.save(file, "PNG", compress_level=1, exif=image.getexif())
    return file.getvalue()
