"""A model as the user names it: a Hub id or a folder, with its config and its weight files."""

import copy
import hashlib
import json
import logging
import os
import re
from collections import defaultdict
from collections.abc import Collection, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from fnmatch import filter as matching
from pathlib import Path, PurePath
from typing import TYPE_CHECKING, Any, NoReturn

from safetensors import SafetensorError, safe_open

from tunesmith import remote, shell, storage
from tunesmith.errors import ModelError, first_few, gist
from tunesmith.models import hub

if TYPE_CHECKING:
    import torch

    from tunesmith.backends.devices import Compute
    from tunesmith.models.adapters.lora import Adapter
    from tunesmith.models.quantization import Quantization
    from tunesmith.models.weights.files import WeightSource
    from tunesmith.models.weights.placement import Placement

log = logging.getLogger(__name__)

LOCAL = "local-"  # begins a revision that is a hash of a folder's files, and not a commit

_COMMIT = re.compile("[0-9a-f]{40}")
_DEFINING_FILES = ["config.json", "tokenizer.json", "tokenizer_config.json", "chat_template.jinja"]
_CONFIGS = ("config.json", "adapter_config.json")
_HUB_PAGE = re.compile(r"https?://(?:huggingface\.co|hf\.co)/([^/]+/[^/?#]+)")
_LFS_POINTER = b"version https://git-lfs"
_SAMPLES, _SAMPLE_BYTES = 64, 2**14  # of each weight file, for a quick hash
# The weight files and indexes that transformers looks for, in its order.
_STANDARD = (
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
)
_WEIGHTS = re.compile(
    r"(?!\.|adapter|optimizer|consolidated)[^/]+\.safetensors|pytorch_model.*\.bin"
)
_SHARD = re.compile(r"(?P<stem>.+)-(?P<number>\d{1,6})-of-(?P<count>\d{1,6})(?P<suffix>\.\w+)")
_ORIGINAL = "Name the model that it was converted from, as a Hub id or a folder."
_PUBLISHED = "Name the publisher's copy in transformers' format."
_GATHER = "In that folder, gather them with `{}`."
# Files that mark another format: what it is, and the remedy.
_OTHER_FORMATS = {
    "*.gguf": ("llama.cpp's GGUF", _ORIGINAL),
    "*.onnx": ("ONNX", _ORIGINAL),
    "zero_to_fp32.py": ("DeepSpeed's ZeRO shards", _GATHER.format("python zero_to_fp32.py . .")),
    "pytorch_model_fsdp_0": (
        "FSDP's shards",
        _GATHER.format("accelerate merge-weights pytorch_model_fsdp_0 ."),
    ),
    "consolidated*": ("Meta's or Mistral's own format", _PUBLISHED),
    "tf_model*.h5": ("TensorFlow's format", _PUBLISHED),
    "flax_model*.msgpack": ("Flax's format", _PUBLISHED),
}


@dataclass(frozen=True, slots=True)
class Repository:
    """A model's or an adapter's small files. Weights are fetched only when asked for."""

    name: str  # a Hub id, or a folder's absolute path
    folder: Path
    commit: str | None = None  # on the Hub

    def names(self) -> set[str]:
        """The names of the repository's files, whether or not they have been downloaded."""
        listed = hub.listing(self.name, self.commit) if self.commit else None
        return {*(listed or ()), *(path.name for path in self.folder.iterdir())}

    def fetch(self, *names: str) -> list[Path]:
        """The paths of these files, downloaded if need be. Raises if one is missing."""
        paths = [self.folder / name for name in names]
        missing = [name for name in names if not (self.folder / name).exists()]
        if missing and self.commit:
            hub.download(self.name, self.commit, missing)
        for name, path in zip(names, paths, strict=True):
            if path.is_symlink() and not path.exists():
                raise ModelError(
                    f"{path} is a link to {path.readlink()}, which is not there.",
                    "If it was copied out of the Hub's cache, copy it again with `cp -rL`.",
                )
            if not path.is_file():
                raise ModelError(f"{self.name}: {name} is missing.", self._restore(path))
            with path.open("rb") as file:
                if file.read(len(_LFS_POINTER)) == _LFS_POINTER:
                    raise ModelError(
                        f"{path} is a Git LFS pointer, not the file itself.",
                        f"Install Git LFS, then run: cd {shell.quote(str(path.parent))} && "
                        "git lfs install --local && git lfs pull",
                    )
        return paths

    def fetch_tensors(self, *names: str) -> list[Path]:
        """These weight files as safetensors, converted if need be, with their headers checked."""
        paths = self.fetch(*names)
        if paths[0].suffix != ".safetensors":
            from tunesmith.models.weights.stored import as_safetensors

            return [file for path in paths for file in as_safetensors(path, self._restore(path))]
        for path in paths:
            try:
                safe_open(path, framework="numpy", backend="pread")
            except (SafetensorError, OSError) as error:
                problem = f"{path}: damaged or cut short ({gist(error)})."
                raise ModelError(problem, self._restore(path)) from None
        return paths

    def read_json(self, name: str) -> dict[str, Any]:
        """The object in a JSON file, or an empty dict if there is no such file."""
        path = self.folder / name
        if not (path.exists() or path.is_symlink()):
            return {}
        try:
            return dict(json.loads(self.fetch(name)[0].read_bytes()))
        except (ValueError, TypeError) as error:
            raise ModelError(f"{path}: not valid JSON: {error}.", self._restore(path)) from None

    def _restore(self, path: Path) -> str:
        """The remedy for a missing or damaged file. The Hub's cache never checks what it holds."""
        if not self.commit:
            return "Copy or download that file again."
        if path.exists():
            return f"To have it downloaded again, run: rm {shell.quote(str(path.resolve()))}"
        return "If you are offline, connect. Otherwise the repository lacks it: name another."


@dataclass(frozen=True, slots=True)
class ModelSource:
    """A model's config, and the way to its weights."""

    repository: Repository
    config: Any  # transformers' own, or a `ConfigOutline` if the model is only to tokenise for
    seed: int | None = None  # set if the model starts from scratch, and has no weight files
    quantization: "Quantization | None" = None
    trained_ids: tuple[int, ...] = ()  # the tokens whose rows LoRA trains too
    new_ids: tuple[int, ...] | None = None  # set if tokens were added: those whose rows are new
    _warned: set[str] = field(default_factory=set, repr=False, compare=False)

    @property
    def name(self) -> str:
        return self.repository.name

    @property
    def text_config(self) -> Any:
        return self.config.get_text_config(decoder=True)

    @property
    def stored_dtype(self) -> "torch.dtype | None":
        """The dtype of the weights, once decoded if they are quantised."""
        import torch

        dtype: torch.dtype | None = self.config.dtype or getattr(self.text_config, "dtype", None)
        return dtype or (torch.bfloat16 if self.quantization else None)

    @property
    def context(self) -> int | None:
        """The model's context length, if its config gives one."""
        limit = getattr(self.text_config, "max_position_embeddings", None)
        return limit if isinstance(limit, int) and limit > 0 else None

    @property
    def stop_ids(self) -> list[int]:
        """The ids that the model's configs end generation on."""
        generation = self.repository.read_json("generation_config.json")
        ids = generation.get("eos_token_id", getattr(self.text_config, "eos_token_id", None))
        return [] if ids is None else ids if isinstance(ids, list) else [ids]

    @property
    def is_downloaded(self) -> bool:
        """Whether the weight files are all on this machine."""
        try:
            return all((self.repository.folder / name).exists() for name in self._weight_names())
        except ModelError:  # no weights at all, which is reported when they are asked for
            return False

    def with_rows(self, rows: int, new_ids: Sequence[int] = ()) -> "ModelSource":
        """The model with at least `rows` embeddings. The rows of `new_ids` are set afresh."""
        is_per_layer = getattr(self.text_config, "hidden_size_per_layer_input", 0)
        if is_per_layer and rows > self.text_config.vocab_size_per_layer_input:
            raise ModelError(
                f"{self.name} has embeddings for each layer, which cannot take more tokens.",
                "Use tokens that it has in reserve, such as <unused0>.",
            )
        if rows <= self.text_config.vocab_size and not new_ids:
            return self
        config = copy.deepcopy(self.config)
        config.get_text_config(decoder=True).vocab_size = max(rows, self.text_config.vocab_size)
        return replace(self, config=config, new_ids=tuple(new_ids))

    def weight_files(self) -> list[Path]:
        """The weights that transformers would load, as safetensors, with a notice of any others."""
        chosen = self._weight_names()
        files, read = self.repository.fetch_tensors(*chosen), first_few(chosen)
        ignored = sorted(filter(_WEIGHTS.fullmatch, self.repository.names() - {*chosen}))
        if not self._entry():
            self.warn(f"it has no model.safetensors and no index, so the weights are {read}.")
        elif ignored and not self.repository.commit:  # the Hub often has them in several formats
            self.warn(
                f"as in transformers, the weights are {read}, and not {first_few(ignored)}. "
                "To use those instead, move the former and any index of them out of the folder."
            )
        return files

    def warn(self, message: str) -> None:
        """Warn about this model once, however often its files are opened."""
        if message not in self._warned:
            self._warned.add(message)
            log.warning(f"{self.name}: {message}")

    def revision(self) -> str:
        """The Hub's commit, or a hash of a folder's contents, which no copy or move changes."""
        return self.repository.commit or self._full_hash()

    def cache_key(self) -> str:
        """As `revision`, but without reading all of a folder's weights."""
        return self.repository.commit or self.sampled_hash()

    def has_revision(self, recorded: str) -> bool:
        """Whether this is the model whose commit or hash was recorded."""
        if not recorded.startswith(LOCAL):
            return recorded == self.repository.commit
        sampled = self.sampled_hash()
        if not recorded.startswith(sampled):  # which spares reading all of another model
            return False
        return recorded == sampled or recorded == self._full_hash()

    def sampled_hash(self) -> str:
        """A hash of the small files and of samples of the weights."""
        hashed, folder = hashlib.sha256(), self.repository.folder
        for name in _DEFINING_FILES:
            hashed.update((folder / name).read_bytes() if (folder / name).exists() else b"")
        for path in self.repository.fetch(*self._weight_names()):
            size = path.stat().st_size
            with path.open("rb") as file:
                for offset in range(0, size, max(_SAMPLE_BYTES, size // _SAMPLES)):
                    file.seek(offset)
                    hashed.update(file.read(_SAMPLE_BYTES))
        return LOCAL + hashed.hexdigest()[:16]

    def _full_hash(self) -> str:
        files = self.repository.fetch(*self._weight_names())
        with ThreadPoolExecutor() as pool:
            checksums = list(pool.map(storage.cached_checksum, files))
        return f"{self.sampled_hash()}-{storage.digest(checksums)[:8]}"

    def _entry(self) -> str | None:
        """The weight file or the index that transformers' `from_pretrained` would open, if any."""
        named = self.repository.read_json("config.json").get("transformers_weights")
        if named is not None and not (_is_inside(named) and ".safetensors" in named):
            problem = "transformers_weights in config.json names no safetensors file of its own"
            raise ModelError(f"{self.name}: {problem}.", "Correct that key, or remove it.")
        names = self.repository.names()
        return named or next((name for name in _STANDARD if name in names), None)

    def _weight_names(self) -> list[str]:
        """The names of the files that hold the weights."""
        repository, names = self.repository, self.repository.names()
        is_offline = repository.commit and hub.listing(self.name, repository.commit) is None
        if is_offline and not has_weights(names):
            raise ModelError(
                f"{self.name}: its weights are not in the cache, and the Hub was not reached.",
                "Check the connection, and unset HF_HUB_OFFLINE if it is set.",
            )
        if not (entry := self._entry()):
            return _only_set(self.name, names)
        if not entry.endswith(".json"):
            return [entry]
        shards = repository.read_json(entry).get("weight_map")
        if not (isinstance(shards, dict) and shards and all(map(_is_inside, shards.values()))):
            raise ModelError(
                f"{self.name}: {entry} has no weight_map that names files in its folder.",
                "Restore that file, or delete it to have the shards found by their names.",
            )
        return sorted(set(shards.values()))


@dataclass(frozen=True, slots=True)
class Target:
    """A base model, its adapter if any, and where its tokenizer is."""

    base: ModelSource
    adapter: "Adapter | None"
    tokenizer: Repository  # the adapter's, if it has one, since its template may differ
    added_tokens: tuple[str, ...] = ()  # tokens that the tokenizer's files lack

    @property
    def quantize(self) -> str | None:
        return self.adapter.quantize if self.adapter else None

    @property
    def quantize_experts(self) -> bool:
        return bool(self.adapter and self.adapter.quantize_experts)

    @property
    def identity(self) -> list[object]:
        """A cache key made from the model, its revision and its adapter."""
        tensors = self.adapter.peft_tensors().values() if self.adapter else ()
        return [self.base.name, self.base.cache_key(), [float(x.sum()) for x in tensors]]

    def place(self, compute: "Compute", weights: "WeightSource | None" = None) -> "Placement":
        """Build the model for inference. Its base weights load when the placement is applied."""
        from tunesmith.models.layers import Dropout
        from tunesmith.models.weights.placement import Placement

        placement = Placement(
            self.base,
            compute,
            quantize=self.quantize,
            quantize_experts=self.quantize_experts,
            weights=weights,
        )
        if self.adapter:
            self.adapter.attach(placement.model, compute, Dropout())
        placement.model.requires_grad_(False)
        return placement


def model_name(model: str | os.PathLike[str]) -> str:
    """A MODEL or TARGET argument as text. A `Model` or `Run` of ours stands for its folder."""
    if isinstance(model, str | os.PathLike):
        return os.fspath(model)
    raise ModelError(
        f"The model is an object of the type {type(model).__name__}, and tunesmith loads the "
        "weights itself, so that they fit in memory.",
        "Give its Hub id, or the folder of `save_pretrained`, with its tokenizer saved there too.",
    )


def find_repository(name: str, revision: str | None = None) -> Repository:
    """A folder of that name, or else the Hub's repository, with its small files downloaded."""
    path = Path(name).expanduser()
    if page := _HUB_PAGE.match(name):
        raise ModelError(f"{name} is a web page.", f"Name the model by its id: {page[1]}")
    if not name.startswith("hf://"):
        if path.is_dir():
            return Repository(str(path.resolve()), path.resolve())
        if path.exists():
            _refuse_file(path)
    is_a_path = name.startswith((".", "/", "~")) or name.count("/") > 1
    has_a_commit = _COMMIT.fullmatch(revision or "") and not is_a_path  # as a run records one
    if not (hub_id := remote.hub_id_of(name) or (has_a_commit and name)):
        on_the_hub = "" if is_a_path else " A model on the Hub can be named as hf://owner/name."
        raise ModelError(
            f"{name}: no such folder.",
            f"Check the path; the working folder is {Path.cwd()}.{on_the_hub}",
        )
    folder = hub.download(hub_id, revision, hub.SMALL_FILES)
    return Repository(hub_id, folder, commit=folder.name)


def read_header(path: Path) -> tuple[int, dict[str, Any]]:
    """Where the data of a checked safetensors file begins, and each tensor's entry."""
    with path.open("rb") as file:
        header = json.loads(file.read(int.from_bytes(file.read(8), "little")))
        header.pop("__metadata__", None)
        return file.tell(), header


def _refuse_file(path: Path) -> NoReturn:
    """Raise the error for a file that was named in place of a model's folder."""
    _require_known_format(str(path), [path.name])
    remedy = "The model comes first, as a Hub id or a folder, and then the data."
    if path.name in _CONFIGS or path.suffix in (".safetensors", ".bin", ".pt", ".pth"):
        remedy = "Put it in a folder with the model's config.json and tokenizer, and name that."
        if any(path.with_name(config).exists() for config in _CONFIGS):
            remedy = f"Name its folder: {shell.quote(str(path.parent))}"
    raise ModelError(f"{path} is a file, not a model.", remedy)


def refuse_folder(repository: Repository) -> NoReturn:
    """Raise the error for a repository with no config.json, naming a model further down if any."""
    folder, problem = repository.folder, f"{repository.name}: no config.json"
    patterns = [f"{depth}/{config}" for depth in ("*", "snapshots/*") for config in _CONFIGS]
    inner = {path.parent for pattern in patterns for path in folder.glob(pattern)}
    if (main := folder / "refs" / "main").is_file():  # a model's folder in the Hub's cache
        inner = inner & {folder / "snapshots" / main.read_text().strip()} or inner
    if inner:
        # The last by number, which among a Trainer's checkpoint-N folders is the newest.
        last = max(inner, key=lambda path: (len(path.name), path.name))
        which = "that folder" if len(inner) == 1 else f"one of those {len(inner)} folders, such as"
        remedy = f"Name {which}: {shell.quote(str(last))}"
        raise ModelError(f"{problem}, but there is one further down.", remedy)
    names = repository.names()
    _require_known_format(repository.name, names)
    remedy = "Name a model's Hub id, or the folder that `save_pretrained` wrote."
    if has_weights(names):
        remedy = "Copy the config.json of the model that these weights came from into the folder."
    elif any(name.startswith("adapter") for name in names):
        remedy = "Put the adapter_config.json that was saved with this adapter beside it."
    raise ModelError(f"{problem}, so this is not a transformers model.", remedy)


def has_weights(names: Collection[str]) -> bool:
    """Whether any of these files holds a whole model's weights, rather than an adapter's."""
    candidates = filter(_WEIGHTS.match, names)
    return any(name in _STANDARD or _SHARD.fullmatch(name) for name in candidates)


def _require_known_format(model: str, names: Collection[str]) -> None:
    """Raise if these files hold weights only in a format that transformers does not load."""
    if any(map(_WEIGHTS.fullmatch, names)):
        return
    for pattern, (kind, remedy) in _OTHER_FORMATS.items():
        if found := matching(names, pattern):
            problem = f"{model}: its weights are in {kind} ({min(found)}), which cannot be read."
            raise ModelError(problem, remedy)


def _only_set(model: str, names: Collection[str]) -> list[str]:
    """The one whole set of weights in a folder in which transformers would find none."""
    sets = defaultdict(list)
    for name in sorted(filter(_WEIGHTS.fullmatch, names)):
        sets[_SHARD.sub(r"\g<stem>-*-of-\g<count>\g<suffix>", name)].append(name)
    if not sets:
        _require_known_format(model, names)
        raise ModelError(
            f"{model}: {_STANDARD[0]} is missing, and no other file holds weights.",
            "Put the weights beside config.json, or write the model with `save_pretrained`.",
        )
    if len(sets) > 1:
        raise ModelError(
            f"{model}: {_STANDARD[0]} is missing, and there are several other sets of weights: "
            f"{', '.join(sets)}.",
            "Move all but one of them out of the folder.",
        )
    (files,) = sets.values()
    if (shard := _SHARD.fullmatch(files[0])) and len(files) < int(shard["count"]):
        raise ModelError(
            f"{model}: only {len(files)} of the {int(shard['count'])} files {min(sets)} are there.",
            "Copy or download the others.",
        )
    return files


def _is_inside(name: object) -> bool:
    """Whether `name` is a relative path that stays inside its folder."""
    return isinstance(name, str) and not PurePath(name).anchor and ".." not in PurePath(name).parts
