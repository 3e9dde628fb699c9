"""What the user called MODEL: a folder of files, from the Hub or from disk, and its config."""

import hashlib
import json
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import huggingface_hub
import torch
import transformers
from huggingface_hub import errors as hub
from huggingface_hub.utils.tqdm import disable_progress_bars
from safetensors import SafetensorError, safe_open

from tunesmith import storage
from tunesmith.errors import ModelError, gist
from tunesmith.models.weights.convert import as_safetensors

WEIGHTS, WEIGHTS_INDEX = "model.safetensors", "model.safetensors.index.json"

_OLD_WEIGHTS = "pytorch_model.bin"
_DEFINING_FILES = ["config.json", "tokenizer.json", "tokenizer_config.json", "chat_template.jinja"]
_SMALL_FILES = ["*.json", "*.jinja", "merges.txt", "tokenizer.model"]
_SAMPLES, _SAMPLE_BYTES = 64, 2**14


@dataclass(frozen=True, slots=True)
class Repository:
    """A model's or an adapter's small files. Weights are fetched only when asked for."""

    name: str  # a Hub id, or a folder's absolute path
    folder: Path
    commit: str | None = None  # on the Hub

    def download(self, names: Sequence[str]) -> list[str]:
        """Returns the names that are not to be had."""
        missing = [name for name in names if not (self.folder / name).exists()]
        if missing and self.commit:
            _download(self.name, self.commit, missing)
        return [name for name in missing if not (self.folder / name).exists()]

    def fetch(self, *names: str) -> list[Path]:
        if absent := self.download(names):
            raise ModelError(
                f"{self.name}: {absent[0]} is missing.",
                "Copy or download it again, or write it with `save_pretrained`.",
            )
        return [self.folder / name for name in names]

    def read_json(self, name: str) -> dict[str, Any]:
        """An empty dict if there is no such file."""
        path = self.folder / name
        try:
            return dict(json.loads(path.read_bytes())) if path.exists() else {}
        except (ValueError, TypeError) as error:
            raise ModelError(f"{path}: not valid JSON: {error}.", "Restore that file.") from None


@dataclass(frozen=True, slots=True)
class ModelSource:
    repository: Repository
    config: transformers.PreTrainedConfig
    seed: int | None = None  # if it is set, the weights are new, and there are no files of them

    @property
    def name(self) -> str:
        return self.repository.name

    @property
    def text_config(self) -> transformers.PreTrainedConfig:
        return self.config.get_text_config(decoder=True)

    @property
    def stored_dtype(self) -> torch.dtype | None:
        dtype: torch.dtype | None = self.config.dtype
        return dtype

    @property
    def context(self) -> int | None:
        """The most positions that the model has."""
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
        """Whether its weights can be read at no cost."""
        shards = self.repository.read_json(WEIGHTS_INDEX).get("weight_map", {}).values()
        return all((self.repository.folder / name).exists() for name in set(shards) or [WEIGHTS])

    def weight_files(self) -> list[Path]:
        """As safetensors: downloaded and converted if need be, and each checked to be whole."""
        files = self._original_weights()
        files = files if files[0].suffix == ".safetensors" else as_safetensors(files)
        for file in files:
            with open_tensors(file):
                pass
        return files

    def revision(self) -> str:
        """The Hub's commit, or a hash of a folder's small files and of samples of its weights."""
        if self.repository.commit:
            return self.repository.commit
        hashed, folder = hashlib.sha256(), self.repository.folder
        for name in _DEFINING_FILES:
            hashed.update((folder / name).read_bytes() if (folder / name).exists() else b"")
        for path in self._original_weights():
            size = path.stat().st_size
            with path.open("rb") as file:
                for offset in range(0, size, max(_SAMPLE_BYTES, size // _SAMPLES)):
                    file.seek(offset)
                    hashed.update(file.read(_SAMPLE_BYTES))
        return f"local-{hashed.hexdigest()[:16]}"

    def _original_weights(self) -> list[Path]:
        for name in (WEIGHTS, _OLD_WEIGHTS):
            shards = self.repository.read_json(f"{name}.index.json").get("weight_map", {})
            names = sorted(set(shards.values())) or [name]
            if not self.repository.download(names):
                return self.repository.fetch(*names)
            if shards:
                break
        return self.repository.fetch(*names if shards else [WEIGHTS])


def find_repository(name: str, revision: str | None = None) -> Repository:
    path = Path(name).expanduser()
    if not name.startswith("hf://"):
        if path.is_dir():
            return Repository(str(path.resolve()), path.resolve())
        if path.exists():
            raise ModelError(
                f"{name} is a file, not a model.",
                "The model comes first, as a Hub id or a folder, and then the data.",
            )
        if name.startswith((".", "/", "~")) or name.count("/") > 1:
            raise ModelError(f"{name}: no such folder.", "Check the model's path.")
    hub_id = name.removeprefix("hf://")
    folder = _download(hub_id, revision, _SMALL_FILES)
    return Repository(hub_id, folder, commit=folder.name)


def open_model(repository: Repository) -> ModelSource:
    """Reads the config, and no weights."""
    name, raw = repository.name, repository.read_json("config.json")
    if not raw:
        raise ModelError(
            f"{name}: no config.json, so this is not a transformers model.",
            "Name a model's Hub id, or the folder that `save_pretrained` wrote.",
        )
    if raw.get("model_type") not in transformers.CONFIG_MAPPING:
        raise ModelError(
            f"{name}: transformers {transformers.__version__} has no model of the type "
            f"{raw.get('model_type')!r}.",
            "Upgrade transformers. tunesmith never runs code that comes with a model.",
        )
    if raw.get("quantization_config"):
        raise ModelError(f"{name}: its weights are quantised.", "Use the model's 16-bit original.")
    try:
        config = transformers.AutoConfig.from_pretrained(repository.folder, trust_remote_code=False)
    except Exception as error:  # each config class validates in its own way
        raise ModelError(f"{name}: config.json: {gist(error)}.", "Restore that file.") from None
    is_encoder = getattr(config, "is_decoder", None) is False and "Masked" in str(
        config.architectures
    )
    if (
        type(config) not in transformers.MODEL_FOR_CAUSAL_LM_MAPPING
        or config.is_encoder_decoder
        or is_encoder
    ):
        raise ModelError(
            f"{name}: a {config.model_type} model is not a decoder.",
            "Choose a causal language model, such as HuggingFaceTB/SmolLM2-135M-Instruct.",
        )
    return ModelSource(repository, config)


@contextmanager
def open_tensors(path: Path) -> Iterator[Any]:
    """Reads with `pread`: a mapped file would keep every page that was read resident."""
    try:
        file = safe_open(path, framework="pt", backend="pread")
    except (SafetensorError, OSError) as error:
        raise ModelError(
            f"{path}: damaged or cut short ({gist(error)}).", "Copy or download it again."
        ) from None
    with file:
        yield file


def _download(hub_id: str, revision: str | None, names: list[str]) -> Path:
    cache = huggingface_hub.constants.HF_HUB_CACHE
    is_large = any(name.endswith((".safetensors", ".bin")) for name in names)
    bars = nullcontext() if is_large else disable_progress_bars()
    try:
        with bars, storage.explained(cache, "or point HF_HOME at another folder"):
            return Path(
                huggingface_hub.snapshot_download(
                    hub_id, revision=revision, allow_patterns=names, ignore_patterns=["*/*"]
                )
            )
    except (hub.HFValidationError, hub.HTTPError, OSError) as error:  # type: ignore[attr-defined]
        if isinstance(error, hub.IncompleteSnapshotError) and names is _SMALL_FILES:
            return Path(error.snapshot_path)  # offline, with just the files that transformers took
        raise _hub_error(hub_id, revision, error) from None


def _hub_error(hub_id: str, revision: str | None, error: BaseException) -> ModelError:
    if isinstance(error, hub.LocalEntryNotFoundError) and error.__cause__:
        error = error.__cause__
    if isinstance(error, hub.GatedRepoError):
        return ModelError(
            f"{hub_id} is gated, and you have not been given access.",
            f"Accept its terms at https://huggingface.co/{hub_id}, then run `hf auth login`.",
        )
    if isinstance(error, hub.RevisionNotFoundError):
        return ModelError(f"{hub_id} has no revision {revision!r}.", "Check --revision.")
    refused = isinstance(error, hub.HfHubHTTPError) and error.response.status_code in (
        401,
        403,
        404,
    )
    if refused or isinstance(error, hub.HFValidationError):
        return ModelError(
            f"{hub_id}: no such folder here, and no such model on the Hugging Face Hub.",
            "Check the spelling. For a private model, run `hf auth login` first.",
        )
    return ModelError(
        f"{hub_id}: no such folder here, and the Hugging Face Hub cannot be reached "
        f"({gist(error)}).",
        "Check the spelling and the connection, or download the model and name its folder.",
    )
