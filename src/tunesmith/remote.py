"""Files at an fsspec URL. An object store cannot rename, so callers write their marker last."""

import difflib
import json
import os
import re
import uuid
from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path, PurePosixPath
from typing import Any, TypeVar

import tenacity
from filelock import FileLock

from tunesmith import progress, storage
from tunesmith.errors import StorageError, gist

T = TypeVar("T")

RETRY_SECONDS = (1.0, 4.0, 15.0)

_PACKAGES = {"s3": "s3fs", "s3a": "s3fs", "gs": "gcsfs", "gcs": "gcsfs", "az": "adlfs"}
_WEB = ("http://", "https://")
_REMEDY = "Check the URL, the connection and your credentials."
# Of language models, only GPT-2's have no owner.
_HUB_ID = re.compile(r"(?a)\w[\w.-]*/\w[\w.-]*|(distil)?gpt2(-medium|-large|-xl)?")
_USUAL_FOLDER = re.compile(
    r"(data(set)?|corpus|doc|input|run|out(put)?|result|model|adapter|checkpoint|export|save|tmp)s?"
)
_FILE_NAME = re.compile(
    r"(?i).*\.(jsonl?|ndjson|[ct]sv|tab|ya?ml|parquet|arrow|feather|xlsx?|h(df)?5|txt|md|pdf|docx?"
    r"|x?html?|ipynb|py|gguf|safetensors|bin|pt|zip|gz|bz2|xz|zst)"
)


def is_url(name: object) -> bool:
    """Whether a name is an fsspec URL. `hf://` names a Hub repository, and does not count."""
    return isinstance(name, str) and bool(re.match(r"(?!hf://)\w{2,}://", name))


def hub_id_of(name: str) -> str | None:
    """The Hub id in a MODEL or DATA that is not on disk, or None if it may be a mistyped path.

    A path can be private, so it is never sent to the Hub. `hf://` always names the Hub.
    """
    if name.startswith("hf://"):
        return name.removeprefix("hf://")
    if not _HUB_ID.fullmatch(name) or _FILE_NAME.fullmatch(name):
        return None
    first, _, rest = name.partition("/")
    here = storage.contents(Path())
    alike = difflib.get_close_matches(first, here, n=len(here) + 1, cutoff=0.75)
    is_a_slip = any(os.path.exists(Path(other, rest)) for other in alike)  # noqa: PTH110
    return None if first in here or is_a_slip or _USUAL_FOLDER.fullmatch(first) else name


def shown(url: str) -> str:
    """A URL as it may be shown or stored: without a web link's query, which may be a secret."""
    return url.partition("?")[0] if url.startswith(_WEB) else url


class Remote:
    """A folder or a file at a URL. Names are relative to it, and the empty name is itself."""

    def __init__(self, url: str) -> None:
        import fsspec

        os.environ.setdefault("GCSFS_NO_TELEMETRY", "1")
        self.url, scheme = shown(url).rstrip("/"), url.partition("://")[0]
        if re.match(r"\w+://[^/]*:[^/]*@", url):
            raise StorageError(
                f"A {scheme}:// URL holds a password, which the run would keep and show.",
                "Leave it out, and put it in fsspec's config or in your client's own.",
            )
        try:
            self._files, self._root = fsspec.core.url_to_fs(url.rstrip("/"))
        except ImportError as error:
            package = _PACKAGES.get(scheme)
            remedy = f"Install it with: pip install {package}" if package else f"{gist(error)}."
            raise StorageError(f"{self.url} needs a library that is missing.", remedy) from None
        except Exception as error:
            raise StorageError(f"{self.url} cannot be opened: {gist(error)}.", _REMEDY) from None

    @property
    def name(self) -> str:
        return PurePosixPath(self._root).name or "root"

    def listing(self) -> dict[str, dict[str, Any]]:
        """fsspec's details of each file under the URL or matching it, by name."""

        def find() -> dict[str, dict[str, Any]]:
            self._files.invalidate_cache()
            if self._is_a_pattern:
                return dict(self._files.glob(self._root, detail=True))
            if self._is_on_the_web:
                return {self._root: self._files.info(self._root)}
            return dict(self._files.find(self._root, detail=True))

        found = self._try("listed", find, missing={})
        base = re.sub(r"[^/]*[*?\[].*", "", self._root) if self._is_a_pattern else self._root
        names = {
            key.lstrip("/").removeprefix(base.strip("/")).lstrip("/"): about
            for key, about in found.items()
            if about["type"] == "file" and not key.endswith("/")
        }
        # A key is any text, and must not lead out of the folder that it is fetched into.
        return {n: about for n, about in names.items() if ".." not in re.split(r"[/\\]", n)}

    def sizes(self) -> dict[str, int]:
        return {name: about["size"] for name, about in self.listing().items()}

    def read(self, name: str) -> bytes | None:
        data: bytes | None = self._try("read", partial(self._files.cat_file, self._at(name)), None)
        return data

    def read_json(self, name: str) -> Any:
        """A file's JSON value, or None if it is missing or only partly written."""
        try:
            return json.loads(self.read(name) or b"")
        except ValueError:
            return None

    def get(self, name: str, path: Path) -> None:
        with storage.staged_files(path.parent, [path.name]) as staging:
            to = str(staging / path.name)
            self._try("read", lambda: self._files.get_file(self._at(name), to))

    def write(self, name: str, data: bytes) -> None:
        self._try("written", lambda: self._files.pipe_file(self._made(name), data))

    def put(self, path: Path, name: str) -> None:
        self._try("written", lambda: self._files.put_file(str(path), self._made(name)))

    def delete(self, names: Iterable[str]) -> None:
        """Delete these files in order, passing over any that is missing."""
        for name in names:
            self._try("written", partial(self._files.rm_file, self._at(name)), missing=None)

    def check_writable(self, name: str = "") -> None:
        trial = f"{name or storage.PARTIAL}{uuid.uuid4().hex[:12]}"
        self._try("written", lambda: self._files.pipe_file(self._made(trial), b"."), waits=())
        self.delete([trial])

    @property
    def _is_on_the_web(self) -> bool:
        return self.url.startswith(_WEB)

    @property
    def _is_a_pattern(self) -> bool:
        return not self._is_on_the_web and bool(re.search(r"[*?\[]", self._root))

    def _at(self, name: str) -> str:
        base = re.sub(r"/?[^/]*[*?\[].*", "", self._root) if self._is_a_pattern else self._root
        return f"{base}/{name}" if name else str(base)

    def _made(self, name: str) -> str:
        """A file's path, with its folder made. On an object store that would create the bucket."""
        if not self._files.async_impl:
            self._files.makedirs(self._files._parent(self._at(name)), exist_ok=True)
        return self._at(name)

    def _try(
        self,
        done: str,
        work: Callable[[], T],
        missing: Any = ...,
        waits: Iterable[float] | None = None,
    ) -> T:
        """Call `work` with retries. `done` words the error; `missing` stands for a missing file."""
        pauses = list(RETRY_SECONDS if waits is None else waits) if done == "written" else [1.0]
        retrying = tenacity.Retrying(
            retry=tenacity.retry_if_exception_type(Exception)
            & tenacity.retry_if_not_exception_type((FileNotFoundError, PermissionError)),
            stop=tenacity.stop_after_attempt(len(pauses) + 1),
            wait=tenacity.wait_chain(*map(tenacity.wait_fixed, pauses or [0])),
            reraise=True,
        )
        try:
            return retrying(work)
        except Exception as error:  # each store's client has its own
            if isinstance(error, FileNotFoundError) and missing is not ...:
                return missing  # type: ignore[no-any-return]
            said = gist(error).replace(self._root, shown(self._root))
            raise StorageError(f"{self.url} cannot be {done}: {said}.", _REMEDY) from None


def download(url: str) -> Path | None:
    """Download a file or a folder into the cache, skipping files that have not changed."""
    remote = Remote(url)
    if not (listing := remote.listing()):
        return None
    home = storage.private_cache("downloads") / storage.digest(url)
    own_name = re.sub(r"[^\w.-]", "_", remote.name.partition("?")[0])[-100:].lstrip(".")
    root, record = home / (own_name or "data"), home / ".versions.json"
    with storage.explained(home, "or point TUNESMITH_CACHE at another folder"):
        home.mkdir(parents=True, exist_ok=True)
        with FileLock(home / ".lock"):
            had = _read_record(record)
            for name in {*had, *storage.files_under(root)} - listing.keys():
                storage.remove(root / name)
            versions = {}
            with progress.task(f"Fetching {remote.url}", len(listing)) as task:
                for name, about in listing.items():
                    path = root / name
                    versions[name] = name in had and path.exists() and _version(path, about)
                    if not versions[name] or versions[name] != had[name]:
                        remote.get(name, path)
                        versions[name] = _version(path, about)
                    task.advance()
            storage.write_json(record, versions)
    return root


def _version(copy: Path, about: dict[str, Any]) -> str:
    """A hash that changes when the remote file does, or when its local copy is damaged."""
    return storage.digest(about, storage.checksum(copy))


def _read_record(record: Path) -> dict[str, str]:
    try:
        return dict(json.loads(record.read_bytes()))
    except (FileNotFoundError, ValueError, TypeError):
        return {}
