"""Reading the image file that a row names: by its path, as a data URL, or from the web."""

import base64
import hashlib
import re
from contextlib import suppress
from pathlib import Path
from typing import Any

from tunesmith import remote
from tunesmith.vision import decoding
from tunesmith.vision.decoding import MAX_BYTES, ImageError

_DATA_URL = re.compile(r"data:[^,]{0,100};base64,")
_BARE_BASE64 = re.compile(r"(iVBORw0KGgo|/9j/|R0lGOD|UklGR)[\w+/=\s]{40}")  # PNG, JPEG, GIF, WebP
_SECONDS = 30


def is_embedded(source: str) -> bool:
    """Whether a text is the image itself, in base64."""
    return bool(_DATA_URL.match(source) or _BARE_BASE64.match(source))


def name_of(source: str) -> str:
    """What to call an image in a message."""
    return "an embedded image" if is_embedded(source) else remote.shown(source)[:200]


def path_of(source: str, folder: Path | None) -> Path | None:
    """The file that a source names, if it names one and files may be read."""
    source = source.removeprefix("file://")
    if folder is None or is_embedded(source) or remote.is_url(source):
        return None
    name = source.replace("\\", "/")
    return folder / (Path(name).expanduser() if name.startswith("~/") else name)


def read(source: str, folder: Path | None, may_fetch: bool) -> bytes:
    """An image file's bytes. Paths count from `folder`, and without one no file is read."""
    if is_embedded(source):
        try:
            data = base64.b64decode(source.rpartition(",")[2])
        except ValueError:
            raise ImageError("is not valid base64", "Encode it again.") from None
    elif path := path_of(source, folder):
        data = _read_file(path)
    elif folder is None:
        raise ImageError("is a path or a URL", "Send it as a data URL, in base64.")
    elif not source.startswith(("http://", "https://")):
        raise ImageError("is not on the web", "Download it, and name the file.")
    elif may_fetch:
        data = _fetch(source)
    else:
        raise ImageError("is a URL", "To have such images downloaded, add --fetch-images.")
    if len(data) > MAX_BYTES:
        raise ImageError(f"has over {MAX_BYTES // 2**20} MiB", "Scale it down, or save it as JPEG.")
    return data


def without_metadata(value: Any) -> Any:
    """A copy of a row's JSON in which each embedded image is upright, and has only its pixels."""
    if isinstance(value, dict):
        return {key: without_metadata(item) for key, item in value.items()}
    if isinstance(value, list):
        return list(map(without_metadata, value))
    if isinstance(value, str) and is_embedded(value):
        with suppress(ImageError):
            file, orientation = decoding.without_metadata(read(value, None, may_fetch=False))
            if orientation != decoding.UPRIGHT:
                file = decoding.as_png(decoding.decode(file, orientation))
            url = str(decoding.as_data_url(file))
            return url if _DATA_URL.match(value) else url.partition(",")[2]
    return value


def fingerprint(path: str) -> str:
    """A hash of an image file, by which a cache notices that it has changed, come or gone."""
    try:
        return hashlib.sha256(_read_file(Path(path))).hexdigest()[:16]
    except ImageError:
        return ""


def _read_file(path: Path) -> bytes:
    try:
        if not path.is_file():
            raise ImageError(
                "is missing", "Check its path. In a data file, that counts from the file's folder."
            )
        with path.open("rb") as file:
            return file.read(MAX_BYTES + 1)
    except (OSError, ValueError) as error:
        raise ImageError(f"cannot be read ({getattr(error, 'strerror', error)})") from None


def _fetch(url: str) -> bytes:
    import requests

    remedy = "Check the URL and the connection, or download it and name the file."
    try:
        with requests.get(url, stream=True, timeout=_SECONDS) as response:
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
