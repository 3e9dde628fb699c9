"""Thumbnails of the images in a sequence, for a page that must stay small."""

from collections.abc import Sequence

from tunesmith.ops.sequence import images_in
from tunesmith.vision import decoding, pictures

_MOST = 200  # on a page, at about 10 kB each


class Thumbnails:
    """Makes data URLs of images in open token stores, until a page has its fill."""

    def __init__(self) -> None:
        self._left = _MOST

    def __call__(self, ids: Sequence[int]) -> list[str]:
        """A thumbnail of each image among `ids`."""
        keys = [span.key for span in images_in(ids)][: self._left]
        self._left -= len(keys)
        found = filter(None, map(pictures.find_stored, keys))
        return [decoding.thumbnail(picture.decoded()) for picture in found]
