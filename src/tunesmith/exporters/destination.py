"""Where an export goes: a folder, a GGUF file, a URL or the Hub.

The files are written and checked in a staging folder, and put in place only on success. No file is
ever replaced unless an earlier export wrote it.
"""

import json
import logging
import re
import tempfile
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple

import huggingface_hub
from huggingface_hub import errors as hub

from tunesmith import progress, remote, storage
from tunesmith.data.prompting import Prompting
from tunesmith.errors import ExportError, gist
from tunesmith.exporters.job import RECORD, ExportJob
from tunesmith.models.adapters import lora
from tunesmith.version import __version__

log = logging.getLogger(__name__)

FORMAT = 1
FREE_SPACE = "Free some space, or name another disk with -o."
# By these marks an export recognises a card, a Modelfile and a GGUF file as an earlier export's.
CARD_MARK = "<!-- Written by tunesmith export. -->"
MODELFILE_HEADER = "# Written by tunesmith. Use it with: ollama create NAME -f THIS_FILE\n"
GGUF_MARK = "tunesmith.format"

_UNFINISHED = "tunesmith-upload.json"  # lists the files that a killed upload may have left
_MAY_UPLOAD = (None, "learned", "unproven")
_PATH_KEYS = ("base", "name", "base_model_name_or_path", "_name_or_path", "name_or_path")


class Staging(NamedTuple):
    """The folder that an export is written in, and the paths of the files whose names vary."""

    folder: Path
    gguf: Path
    modelfile: Path
    card: Path
    projector: Path


def staged(job: ExportJob) -> AbstractContextManager[Staging]:
    """A place to write the export. A destination that cannot take it is refused before any work."""
    is_on_the_hub = job.output.startswith("hf://")
    is_a_file = job.kind == "gguf" and job.output.rstrip("/").lower().endswith(".gguf")
    if job.options.public and not is_on_the_hub:
        raise ExportError(f"{job.output} is not on the Hub.", "Leave --public out.")
    if not (is_on_the_hub or remote.is_url(job.output)):
        return _local_file(job) if is_a_file else _local_folder(job)
    if job.verdict not in _MAY_UPLOAD and not job.options.allow_failed:
        raise ExportError(
            f"The verdict on this model's training is `{job.verdict}`, so it was not uploaded.",
            "Train it again as the verdict advises, or add --allow-failed to upload it as it is.",
        )
    if is_on_the_hub:
        return _hub_repository(job)
    return _remote_file(job) if is_a_file else _remote_folder(job)


@contextmanager
def _local_folder(job: ExportJob) -> Iterator[Staging]:
    to = storage.local_path(job.output)
    if to.exists() and not to.is_dir():
        raise ExportError(f"{to} is a file.", "Name a new or empty folder with -o.")
    _check_folder(job, storage.contents(to), lambda name: (to / name).read_bytes())
    if job.target.adapter and to.resolve() == job.target.base.repository.folder:
        problem = f"{to} is the adapter's base model, which must stay as it is."
        raise ExportError(problem, "Name another folder with -o.")
    with storage.staged(to) as folder:
        yield _staging(job, folder)
        _write_record(job, folder)


@contextmanager
def _local_file(job: ExportJob) -> Iterator[Staging]:
    to, plain = storage.local_path(job.output), _plain_name(job)
    if not to.name.isprintable():
        problem = f"{to.name!r} has a control character, which a Modelfile cannot name."
        raise ExportError(problem, "Name another file with -o.")
    projector = [f"mmproj-{plain}.gguf"] if job.projector else []
    for path in filter(Path.exists, map(to.with_name, [to.name, *projector])):
        _check_file(job, str(path), storage.has_mark(path, GGUF_MARK))
    header = f"{MODELFILE_HEADER}FROM ./{to.name}\n"
    modelfile = _free_name(to, "Modelfile", f"{plain}.Modelfile", header)
    card = _free_name(to, f"{plain}.md", f"{plain}.card.md", CARD_MARK)
    with storage.staged_files(to.parent, [*projector, card, modelfile, to.name]) as folder:
        yield _staging(job, folder, to.name, modelfile, card)


@contextmanager
def _remote_folder(job: ExportJob) -> Iterator[Staging]:
    """A folder at a URL. The record is deleted first and written last, to mark a whole export."""
    store = remote.Remote(job.output)
    _check_folder(job, storage.without_litter(store.sizes()), store.read)
    store.check_writable()
    with _before_upload(job) as folder:
        yield _staging(job, folder)
        _write_record(job, folder)
        _hide_private(folder)
        old, new = storage.without_litter(store.sizes()), storage.files_under(folder)
        store.write(_UNFINISHED, json.dumps({"files": sorted(old.union(new))}).encode())
        store.delete(sorted(old - {_UNFINISHED}, key=lambda name: name != RECORD))
        last = [name for name in ("config.json", RECORD) if name in new]
        _upload(store, folder, [name for name in new if name not in last] + last)
        store.delete([_UNFINISHED])


@contextmanager
def _remote_file(job: ExportJob) -> Iterator[Staging]:
    """A GGUF file at a URL. The card goes first, as its mark vouches for the other files."""
    url, _, file = job.output.rstrip("/").rpartition("/")
    store, plain = remote.Remote(url), _plain_name(job)
    names = [f"{plain}.md", f"{plain}.Modelfile", file]
    if job.projector:
        names.insert(2, f"mmproj-{plain}.gguf")
    if taken := store.sizes().keys() & names:
        is_ours = CARD_MARK.encode() in (store.read(names[0]) or b"")
        _check_file(job, f"{store.url}/{file if file in taken else min(taken)}", is_ours)
    store.check_writable()
    with _before_upload(job) as folder:
        yield _staging(job, folder, file, modelfile=names[1], card=names[0])
        _upload(store, folder, names)


@contextmanager
def _hub_repository(job: ExportJob) -> Iterator[Staging]:
    """A repository on the Hub. It changes in one commit, so an upload is never half done."""
    url, id_, api = job.output, job.output.removeprefix("hf://"), huggingface_hub.HfApi()
    if not re.fullmatch(r"[^/]+/[^/]+", id_):  # or the Hub would guess the owner
        raise ExportError(f"{url} is not a repository's name.", "Name it as hf://user/repo.")
    with _hub_errors(url):
        old = set(api.list_repo_files(id_) if api.repo_exists(id_) else ()) - {".gitattributes"}
        _check_folder(job, old, lambda name: Path(api.hf_hub_download(id_, name)).read_bytes())
        api.create_repo(id_, private=not job.options.public, exist_ok=True)
        is_private = api.model_info(id_).private
    if not (is_private or job.options.public):
        remedy = "Add --public to publish this model, or name another repository."
        raise ExportError(f"{url} is there already, and is public.", remedy)
    if is_private and job.options.public:  # its history would be published with it
        log.warning(
            f"{url} is there already and stays private: --public applies only to a new "
            "repository. Change its visibility in its settings on the Hub."
        )
    with _before_upload(job) as folder:
        yield _staging(job, folder)
        _write_record(job, folder)
        _hide_private(folder)
        new = storage.files_under(folder)
        with _hub_errors(url):
            added = [huggingface_hub.CommitOperationAdd(name, folder / name) for name in new]
            deleted = map(huggingface_hub.CommitOperationDelete, sorted(old.difference(new)))
            api.create_commit(id_, [*added, *deleted], commit_message="Export with tunesmith")


def _staging(
    job: ExportJob,
    folder: Path,
    gguf: str = "",
    modelfile: str = "Modelfile",
    card: str = "README.md",
) -> Staging:
    plain = _plain_name(job)
    names = (gguf or f"{plain}.gguf", modelfile, card, f"mmproj-{plain}.gguf")
    return Staging(folder, *(folder / name for name in names))


def _plain_name(job: ExportJob) -> str:
    """The export's name, with a hyphen for each run of characters that are unsafe in a file's."""
    return re.sub(r"[^\w.-]+", "-", job.name)


def _check_folder(job: ExportJob, present: set[str], read: Callable[[str], bytes | None]) -> None:
    """Raise unless a folder is empty, or holds only an earlier export that may be replaced."""
    ours, folder = set[str](), remote.shown(job.output)
    for record in present & {RECORD, _UNFINISHED}:
        with suppress(ValueError, KeyError, TypeError):
            ours |= {record, *json.loads(read(record) or b"")["files"]}
    if foreign := present - ours:
        problem = f"{folder} holds {min(foreign)}, which no tunesmith export wrote."
        raise ExportError(problem, "Name a new or empty folder with -o.")
    if RECORD in present and not job.options.overwrite:
        remedy = "Name another folder with -o, or replace it with --overwrite."
        raise ExportError(f"{folder} holds an earlier export.", remedy)


def _check_file(job: ExportJob, file: str, is_ours: bool) -> None:
    """Raise unless an existing file is an earlier export that may be replaced."""
    if not is_ours:
        problem = f"{file} is there already, and no export wrote it."
        raise ExportError(problem, "Name another file with -o.")
    if not job.options.overwrite:
        raise ExportError(f"{file} is an earlier export.", "Replace it with --overwrite.")


def _free_name(file: Path, usual: str, other: str, mark: str) -> str:
    """The first of two names beside `file` that is unused, or that an export to `file` wrote."""
    for path in (file.with_name(usual), file.with_name(other)):
        if not path.exists() or storage.has_mark(path, mark):
            return path.name
    raise ExportError(f"{path} exists, and is not this export's.", "Name another file with -o.")


def _write_record(job: ExportJob, folder: Path) -> None:
    record = {
        "format": FORMAT,
        "tunesmith": __version__,
        "base": job.target.base.name,
        "revision": job.target.base.revision(),
        "base_rounded_to": job.target.quantize,
        "tuned_from": job.origin and job.origin._asdict(),
        "verdict": job.verdict,
        "files": sorted(entry.name for entry in folder.iterdir()),
    }
    storage.write_json(folder / RECORD, record)


@contextmanager
def _before_upload(job: ExportJob) -> Iterator[Path]:
    """Say what an upload will reveal, and yield a temporary folder in the cache."""
    trained = job.metadata.prompting
    held = {"system prompt": trained.system, "tools": trained.tools}
    if named := " and ".join(name for name, value in held.items() if value):
        log.warning(
            f"The chat template holds the run's {named}, for all to see who can read "
            f'{remote.shown(job.output)}. To leave a system prompt out, add --system "".'
        )
    storage.cache_folder().mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=storage.cache_folder()) as folder:
        yield Path(folder)


def _hide_private(folder: Path) -> None:
    """Before an upload, cut local paths down to their last part, and drop the data's columns."""

    def hidden(values: dict[str, Any]) -> dict[str, Any]:
        paths = {key: Path(values[key]) for key in _PATH_KEYS if isinstance(values.get(key), str)}
        return values | {key: path.name for key, path in paths.items() if path.is_absolute()}

    files = (folder / RECORD, folder / lora.CONFIG, folder / "config.json")
    for file in filter(Path.exists, files):
        storage.write_json(file, json.loads(file.read_bytes(), object_hook=hidden))
    if trained := Prompting.read(folder):
        trained.without_columns().write(folder)


def _upload(store: remote.Remote, folder: Path, names: list[str]) -> None:
    for name in progress.track("Uploading", names):
        store.put(folder / name, name)
    sizes = store.sizes()
    if short := [name for name in names if sizes.get(name) != (folder / name).stat().st_size]:
        store.delete([RECORD])
        raise ExportError(f"{store.url}/{short[0]} did not arrive whole.", "Export again.")


@contextmanager
def _hub_errors(url: str) -> Iterator[None]:
    try:
        yield
    except (hub.HFValidationError, hub.HTTPError, OSError) as error:  # type: ignore[attr-defined]
        remedy = "Name it as hf://user/repo, and run `hf auth login` with a token that may write."
        raise ExportError(f"{url} cannot be written: {gist(error)}.", remedy) from None
