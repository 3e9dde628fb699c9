"""Self-contained pages: one file each, which needs no server and can reach no network."""

import base64
import hashlib
from collections.abc import Sequence
from functools import cache
from importlib import resources
from pathlib import Path

import jinja2

from tunesmith import storage
from tunesmith.errors import StorageError
from tunesmith.ops.sequence import images_in
from tunesmith.reports.terminal import clock
from tunesmith.vision import decoding, pictures

_SIGNATURE = '<meta name="generator" content="tunesmith">'
_MOST_THUMBNAILS = 200  # on a page, at about 10 kB each


class Thumbnails:
    """Makes data URLs of the images in open token stores, until a page has its fill."""

    def __init__(self) -> None:
        self._left = _MOST_THUMBNAILS

    def __call__(self, ids: Sequence[int]) -> list[str]:
        """A thumbnail of each image among `ids`."""
        keys = [span.key for span in images_in(ids)][: self._left]
        self._left -= len(keys)
        found = filter(None, map(pictures.find_stored, keys))
        return [decoding.thumbnail(picture.decoded()) for picture in found]


def check_free(path: Path) -> Path:
    """Return the path if it is free or holds a page that tunesmith wrote, and raise otherwise."""
    with storage.explained(path, "or name another file"):
        if path.is_dir():
            raise StorageError(f"{path} is a folder.", f"Name a file, as {path / 'data.html'}.")
        if path.exists() and path.stat().st_size and not storage.has_mark(path, _SIGNATURE):
            problem = f"{path} is there already, and is not a page that tunesmith wrote."
            raise StorageError(problem, "Name another file.")
    return path


def write(path: Path, name: str, allowed: int = storage.UNRESTRICTED, /, **values: object) -> None:
    """Render the template `name` to a file, which gets no more than the `allowed` permissions."""
    page = render(name, **values)
    with storage.explained(path, "or name another file"):
        path.parent.mkdir(parents=True, exist_ok=True)
        storage.write_text(path, page, allowed)


def render(name: str, /, **values: object) -> str:
    """The page of the template `name`, with every value escaped. No other script may run."""
    script = _read(f"{name}.js")
    signed = base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()
    page = (
        _environment()
        .get_template(f"{name}.html")
        .render(values, script=script, script_hash=signed, style=_read("style.css"))
    )
    return page.encode(errors="backslashreplace").decode()


@cache
def _environment() -> jinja2.Environment:
    """The one environment, which keeps the templates that it has compiled."""
    environment = jinja2.Environment(
        loader=jinja2.FunctionLoader(_read),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {"number": "{:,}".format, "bytes": storage.format_bytes, "clock": clock}
    environment.policies["json.dumps_kwargs"] = {"separators": (",", ":")}
    return environment


def _read(name: str) -> str:
    return resources.files(__name__).joinpath(name).read_text("utf-8")
