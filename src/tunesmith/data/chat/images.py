"""Reading the images that a chat names: by a path, as a data URL, or from the web."""

import hashlib
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path

from tunesmith import remote
from tunesmith.data.formats.content import BrokenRowError, Conversation
from tunesmith.data.sources.reach import Reach
from tunesmith.vision import decoding
from tunesmith.vision.decoding import MAX_BYTES, ImageError
from tunesmith.vision.pictures import Picture
from tunesmith.vision.processor import Processor

_TIMEOUT_SECONDS = 30


@dataclass(slots=True)
class ImageReader:
    """Turns paths and URLs into pictures.

    For rows of data, `folder` is their Reach. A plain Path is for images that the user names,
    which may be anywhere. With None, only data URLs are taken.
    """

    processor: Processor
    folder: Reach | Path | None
    may_fetch: bool = False
    files: dict[str, None] = field(default_factory=dict)  # every path that was asked for
    read: dict[str, Picture] = field(default_factory=dict)  # by source

    def with_pictures(self, chat: Conversation) -> Conversation:
        """The chat with its images read and checked. Raises BrokenRowError."""
        turns = (replace(t, images=tuple(map(self._picture, t.images))) for t in chat.messages)
        return replace(chat, messages=tuple(turns))

    def _picture(self, source: str | Picture) -> Picture:
        if isinstance(source, Picture):
            return source
        if not source:
            raise BrokenRowError("an image part names no image")
        if source not in self.read:
            is_embedded = decoding.is_embedded(source)
            try:
                file = decoding.from_base64(source) if is_embedded else self._open(source)
                picture = Picture.of(file, self.processor.settings)
                self.processor.layout(picture)
            except ImageError as error:
                name = "an embedded image" if is_embedded else remote.shown(source)[:200]
                raise BrokenRowError(f"{name} {error}", error.remedy) from None
            self.read[source] = picture
        return self.read[source]

    def _open(self, source: str) -> bytes:
        reach, name = self.folder, source.removeprefix("file://").replace("\\", "/")
        if reach is None:
            raise ImageError("is a path or a URL", "Send it as a data URL, in base64.")
        if remote.is_url(name):
            return _fetch(source, self.may_fetch)
        folder = reach.folder if isinstance(reach, Reach) else reach
        path = folder / (Path(name).expanduser() if name.startswith("~/") else name)
        if isinstance(reach, Reach) and not reach.allows(path):
            raise ImageError("is outside the data's folder", reach.remedy_for(path))
        self.files[str(path.absolute())] = None
        return _read_file(path)


def fingerprint(path: str) -> str:
    """A hash of an image file, by which a cache notices that it has changed, come or gone."""
    with suppress(ImageError):
        return hashlib.sha256(_read_file(Path(path))).hexdigest()[:16]
    return ""


def _read_file(path: Path) -> bytes:
    try:
        if not path.is_file():
            remedy = "Check its path. In a data file, paths count from the file's folder."
            raise ImageError("is missing", remedy)
        with path.open("rb") as file:
            return file.read(MAX_BYTES + 1)
    except (OSError, ValueError) as error:
        raise ImageError(f"cannot be read ({getattr(error, 'strerror', error)})") from None


def _fetch(url: str, may_fetch: bool) -> bytes:
    import requests

    if not url.startswith(("http://", "https://")):
        raise ImageError("is not on the web", "Download it, and name the file.")
    if not may_fetch:
        raise ImageError("is a URL", "To have such images downloaded, add --fetch-images.")
    remedy = "Check the URL and the connection, or download it and name the file."
    try:
        with requests.get(url, stream=True, timeout=_TIMEOUT_SECONDS) as response:
            if not response.ok:
                raise ImageError(f"cannot be fetched (HTTP {response.status_code})", remedy)
            data = bytearray()
            for chunk in response.iter_content(2**16):
                data += chunk
                if len(data) > MAX_BYTES:
                    break
            return bytes(data)
    except requests.RequestException as error:
        raise ImageError(f"cannot be fetched ({type(error).__name__})", remedy) from None
