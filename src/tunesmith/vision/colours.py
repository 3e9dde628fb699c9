"""From any of Pillow's modes to 8-bit RGB in which the content can still be seen."""

from collections.abc import Callable, Iterator
from functools import partial

import numpy as np
from PIL import Image

_STRIP_PIXELS = 2**20
_PREVIEW_SIDE = 2048
_USUAL_WHITES = (255, 4095, 65535)  # files of 16 bits often hold 8 or 12
_FEWEST_GREYS = 64
_NEARLY_WHITE, _NEARLY_BLACK = 230, 25


def to_rgb(image: Image.Image, shrink: int = 1) -> Image.Image:
    """The image in RGB, with each side divided by `shrink`."""
    if image.mode == "RGB" and not image.has_transparency_data:
        return image.reduce(shrink)
    convert: Callable[[Image.Image], Image.Image] = partial(Image.Image.convert, mode="RGB")
    if image.mode.startswith(("I", "F")):  # which `convert` would clip at 255
        convert = partial(_scaled, *_black_and_white(image))
    elif image.has_transparency_data:
        convert = partial(_on_background, _background(image))
    result = Image.new("RGB", (-(-image.width // shrink), -(-image.height // shrink)))
    for top, strip in _strips(image, shrink):
        result.paste(convert(strip).reduce(shrink), (0, top // shrink))
    return result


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
    return Image.fromarray(np.nan_to_num(greys.clip(0, 255)).round().astype(np.uint8)).convert(
        "RGB"
    )


def _background(image: Image.Image) -> str:
    """White, unless the content's outline would vanish on it, as white lettering does."""
    size = min(image.width, _PREVIEW_SIDE), min(image.height, _PREVIEW_SIDE)
    preview = image.resize(size, Image.Resampling.NEAREST).convert("RGBA")
    alpha, greys = np.asarray(preview.getchannel("A")), np.asarray(preview.convert("L"))
    clear = np.pad(alpha < 255, 1)
    outline = clear[:-2, 1:-1] | clear[2:, 1:-1] | clear[1:-1, :-2] | clear[1:-1, 2:]
    weights, greys = alpha[outline], greys[outline]
    much = weights.sum() / 4
    if weights[greys > _NEARLY_WHITE].sum() <= much:
        return "white"
    return "grey" if weights[greys < _NEARLY_BLACK].sum() > much else "black"


def _on_background(colour: str, strip: Image.Image) -> Image.Image:
    background = Image.new("RGBA", strip.size, colour)
    return Image.alpha_composite(background, strip.convert("RGBA")).convert("RGB")
