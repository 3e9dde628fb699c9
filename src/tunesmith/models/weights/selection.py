"""Which of a model's files hold its weights, by the rules of transformers' `from_pretrained`."""

import re
from collections import defaultdict
from collections.abc import Callable, Collection
from dataclasses import dataclass
from fnmatch import filter as matching
from pathlib import PurePath
from typing import Any

from tunesmith.errors import ModelError

# In the order in which transformers looks for them.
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
# Files that mark another format: what it is, and the remedy.
_OTHER_FORMATS = {
    "*.gguf": ("llama.cpp's GGUF", _ORIGINAL),
    "*.onnx": ("ONNX", _ORIGINAL),
    "zero_to_fp32.py": (
        "DeepSpeed's ZeRO shards",
        "In that folder, gather them with `python zero_to_fp32.py . .`.",
    ),
    "pytorch_model_fsdp_0": (
        "FSDP's shards",
        "In that folder, gather them with `accelerate merge-weights pytorch_model_fsdp_0 .`.",
    ),
    "consolidated*": ("Meta's or Mistral's own format", _PUBLISHED),
    "tf_model*.h5": ("TensorFlow's format", _PUBLISHED),
    "flax_model*.msgpack": ("Flax's format", _PUBLISHED),
}

ReadJson = Callable[[str], dict[str, Any]]


@dataclass(frozen=True, slots=True)
class Selection:
    """The files to load, and the other weight files beside them."""

    files: list[str]
    ignored: list[str]
    transformers_loads: bool  # false for shards with no index, or a lone file of another name


def select(model: str, names: Collection[str], read_json: ReadJson) -> Selection:
    """Choose among `names`, the files of the model that messages call `model`."""
    candidates = sorted(filter(_WEIGHTS.fullmatch, names))
    entry = read_json("config.json").get("transformers_weights")
    if entry is not None and not (_is_inside(entry) and ".safetensors" in entry):
        raise ModelError(
            f"{model}: transformers_weights in config.json names no safetensors file of its own.",
            "Correct that key, or remove it.",
        )
    entry = entry or next((name for name in _STANDARD if name in names), None)
    if entry is None:
        files = _only_set(model, names, candidates)
    else:
        files = _shards_in(model, entry, read_json) if entry.endswith(".json") else [entry]
    return Selection(files, [name for name in candidates if name not in files], entry is not None)


def has_weights(names: Collection[str]) -> bool:
    """Whether any of these files holds a whole model's weights, rather than an adapter's."""
    return any(
        name in _STANDARD or _SHARD.fullmatch(name) for name in filter(_WEIGHTS.match, names)
    )


def require_known_format(model: str, names: Collection[str]) -> None:
    """Raise if these files hold weights only in a format that transformers does not load."""
    if any(map(_WEIGHTS.fullmatch, names)):
        return
    for pattern, (kind, remedy) in _OTHER_FORMATS.items():
        if found := matching(names, pattern):
            problem = f"{model}: its weights are in {kind} ({min(found)}), which cannot be read."
            raise ModelError(problem, remedy)


def _shards_in(model: str, index: str, read_json: ReadJson) -> list[str]:
    shards = read_json(index).get("weight_map")
    if not (isinstance(shards, dict) and shards and all(map(_is_inside, shards.values()))):
        raise ModelError(
            f"{model}: {index} has no weight_map that names files in its folder.",
            "Restore that file, or delete it to have the shards found by their names.",
        )
    return sorted(set(shards.values()))


def _only_set(model: str, names: Collection[str], candidates: list[str]) -> list[str]:
    """The one whole set of weights in a folder in which transformers would find none."""
    sets = defaultdict(list)
    for name in candidates:
        sets[_SHARD.sub(r"\g<stem>-*-of-\g<count>\g<suffix>", name)].append(name)
    if not sets:
        require_known_format(model, names)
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
    return isinstance(name, str) and not PurePath(name).anchor and ".." not in PurePath(name).parts
