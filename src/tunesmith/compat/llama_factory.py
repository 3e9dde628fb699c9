"""Converting a LLaMA-Factory config, with the datasets that its `dataset_info.json` describes."""

import json
import math
from itertools import islice
from pathlib import Path

from tunesmith.compat import hf_trainer
from tunesmith.compat.keys import (
    Changes,
    Conversion,
    Dropped,
    Section,
    Stops,
    Values,
    dropped,
    dropped_from,
)
from tunesmith.config import DataOptions, suggest
from tunesmith.data.formats.rows import RowFormats
from tunesmith.data.readers.records import Record
from tunesmith.data.sources.find import find_sources
from tunesmith.errors import ConfigError, DataError, gist

INFO = "dataset_info.json"

_LOSSES = {"sigmoid": "dpo", "orpo": "orpo", "simpo": "simpo"}
_READ_ALIKE = {  # a dataset's columns and tags, and the values that are recognised without them
    "messages": {"messages", "conversations", "conversation"},
    "system": {"system", "system_prompt"},
    "kto_tag": {"label", "kto_tag"},
    **{name: {name} for name in ("history", "tools", "chosen", "rejected")},
    "images": {"images", "image"},
    "role_tag": {"role", "from"},
    "content_tag": {"content", "value"},
    "user_tag": {"user", "human"},
    "assistant_tag": {"assistant", "gpt"},
    "system_tag": {"system"},
    "observation_tag": {"observation", "tool"},
    "function_tag": {"function_call"},
}
_REASONS = hf_trainer.REASONS | {
    r"do_train": "`tunesmith train` always trains",
    r"use_v1_kernels|use_kt|kt_.*|use_reentrant_gc": "kernels are chosen for the device",
    r"freeze_multi_modal_projector": "the projector trains if the vision tower does",
    r"image_.*": Changes("images are as the model's processor makes them; see max_image_size"),
    r"(video|audio)_.*": Changes("tunesmith trains on text and images alone"),
    r"template": Changes("the model's own chat template is used, which may differ from this one"),
    r"mask_history": Stops("every answer is trained, but for turns that are marked `weight: 0`"),
    r"(neat_)?packing": Changes(
        "the batch size here counts examples, where LLaMA-Factory's counts packed sequences"
    ),
}


def convert(file: Section, info: Path | None) -> Conversion:
    """The options that a config stands for, with LLaMA-Factory's defaults where it is silent."""
    if "export_dir" in file or file.peek("do_predict") or "dataset" not in file:
        raise file.refusal(
            "dataset" if "dataset" not in file else "do_predict",
            "this config does not train",
            "See `tunesmith export`, `tunesmith predict` and `tunesmith chat`.",
        )
    objective = _objective(file)
    catalog = _Catalog(file, info)
    values: Values = {
        "model": file.need("model_name_or_path", str),
        "revision": file.take("model_revision", str),
        "objective": objective,
        "beta": file.take("pref_beta", float, 0.1) if objective else None,
        "simpo_gamma": file.take("simpo_gamma", float),
    }
    data = hf_trainer.agreed(catalog.datasets("dataset"), file)
    values |= data | _method(file) | _first_rows(file, data)
    accumulated = file.take("per_device_train_batch_size", int, 8)
    accumulated *= file.take("gradient_accumulation_steps", int, 1)
    trackers = hf_trainer.names_in(file, "report_to")
    if not {*trackers} <= {*hf_trainer.TRACKERS, "none", "tensorboard"}:
        file.drop("report_to", f"the trackers are {', '.join(hf_trainer.TRACKERS)}")
    values |= {
        "max_length": file.take("cutoff_len", int, 2048),
        "system": file.take("default_system", str),
        "train_on_prompt": file.take("train_on_prompt", bool) or None,
        "add_tokens": hf_trainer.names_in(file, "add_tokens") or None,
        "train_vision": not file.take("freeze_vision_tower", bool, True) or None,
        "max_image_size": math.isqrt(file.take("image_max_pixels", int, 0)) or None,
        "stream": file.take("streaming", bool) or None,
        "shuffle": False if file.take("disable_shuffling", bool) else None,
        "per_device_batch_size": accumulated,
        "learning_rate": file.take("learning_rate", float, 5e-5),
        "epochs": hf_trainer.epochs(file, "num_train_epochs", 3),
        "eval_fraction": hf_trainer.held_out_share(file, "val_size"),
        "report_to": [name for name in trackers if name in hf_trainer.TRACKERS] or None,
    }
    values |= hf_trainer.options_of(file, "optim", "lr_scheduler_type", "linear")
    values |= hf_trainer.held_out(catalog.datasets("eval_dataset"), data, file)
    if not file.take("enable_thinking", bool, True):
        file.drop("enable_thinking", Stops("a row's reasoning is trained if it has any"))
    missing = [] if data else [f"`data`. To have it filled in, name {INFO} after the config"]
    return Conversion(values, dropped_from(file, _REASONS) + catalog.dropped, missing)


def _objective(file: Section) -> str | None:
    if (stage := file.take("stage", str, "sft")) not in ("pt", "sft", "dpo", "kto"):
        raise file.refusal("stage", "tunesmith has no reward model or PPO", "Use dpo or kto.")
    if stage == "dpo" and (loss := file.take("pref_loss", str, "sigmoid")) not in _LOSSES:
        raise file.refusal("pref_loss", "tunesmith has no such loss", suggest(loss, _LOSSES))
    return _LOSSES[loss] if stage == "dpo" else "kto" if stage == "kto" else None


def _first_rows(file: Section, data: Values) -> Values:
    """The options for `max_samples`, by which only the first rows of each dataset are trained."""
    if (most := file.take("max_samples", int)) is None or not data:
        return {}
    if all(Path(name).is_absolute() for name in data["data"]):  # and so local
        if all(_has_at_most(most, name) for name in data["data"]):
            return {}
    elif not any(Path(name).is_absolute() or "://" in name for name in data["data"]):
        return {"split": f"{data.get('split') or 'train'}[:{most}]"}
    file.drop("max_samples", Stops(f"every row is trained, so cut each file to its first {most:,}"))
    return {}


def _has_at_most(rows: int, path: str) -> bool:
    hints = RowFormats(DataOptions.parse({})).hints
    try:
        found = (one for source in find_sources(path) for one in source.read(hints))
        return not any(islice((one for one in found if isinstance(one, Record)), rows, None))
    except DataError:  # it is on another machine
        return False


def _method(file: Section) -> Values:
    if (kind := file.take("finetuning_type", str, "lora")) == "full":
        hf_trainer.drop_lora_keys(file)
        return {"method": "full"}
    if kind != "lora":
        raise file.refusal("finetuning_type", "tunesmith has no such method", "Use lora or full.")
    is_nf4 = (
        str(file.peek("quantization_bit")) == "4"
        and file.peek("quantization_method") in (None, "bnb", "bitsandbytes")
        and file.peek("quantization_type") in (None, "nf4")
    )
    for key in ("quantization_bit", "quantization_method", "quantization_type") if is_nf4 else ():
        file.take(key)
    rank, targets = file.take("lora_rank", int, 8), hf_trainer.names_in(file, "lora_target")
    if len(adapters := hf_trainer.names_in(file, "adapter_name_or_path")) > 1:
        raise file.refusal(
            "adapter_name_or_path", "one adapter trains further", "Merge the others."
        )
    return {
        "method": "lora",
        "quantize": "nf4" if is_nf4 else None,
        "initial_adapter": next(iter(adapters), None),
        "rank": rank,
        "alpha": file.take("lora_alpha", float, 2 * rank),
        "dropout": file.take("lora_dropout", float) or None,
        "target_modules": None if targets in ([], ["all"]) else targets,
        "dora": file.take("use_dora", bool) or None,
        "rslora": file.take("use_rslora", bool) or None,
        "train_embeddings": hf_trainer.trains_embeddings(file, "additional_target"),
    }


def _read(info: Path) -> Values:
    try:
        return dict(json.loads(info.read_bytes()))
    except (OSError, ValueError, TypeError, RecursionError) as error:
        raise ConfigError(f"{info} cannot be read: {gist(error)}.", "Correct it.") from None


class _Catalog:
    """`dataset_info.json`: the one that was named, or else that in the config's `dataset_dir`."""

    def __init__(self, file: Section, named: Path | None) -> None:
        folder = file.take("dataset_dir", str, "data")
        # LLaMA-Factory is run from its checkout, which the config may lie deep inside.
        places = (root / folder / INFO for root in (Path(), *Path(file.file).absolute().parents))
        self._file, self._path = file, named or next(filter(Path.is_file, places), None)
        self._entries = _read(self._path) if self._path else {}
        self.dropped: list[Dropped] = []

    def datasets(self, key: str) -> list[Values]:
        """The options for each dataset that the config names under `key`."""
        names = hf_trainer.names_in(self._file, key)
        if names and not self._path:
            self._file.drop(key, Changes(f"no {INFO} was found to describe it"))
        return [self._dataset(key, name) for name in names] if self._path else []

    def _dataset(self, key: str, name: str) -> Values:
        assert self._path
        if not isinstance(self._entries.get(name), dict):
            remedy = suggest(name, map(str, self._entries))
            raise self._file.refusal(key, f"{self._path} does not describe {name!r}", remedy)
        entry = Section(str(self._path), name, self._entries[name])
        if hub := entry.take("hf_hub_url", str):
            folder = entry.take("folder", str)
            source = f"hf://datasets/{hub}/{folder}" if folder else hub
        else:
            cloud = entry.take("cloud_file_name", str)
            source = cloud or str(self._path.parent.absolute() / entry.need("file_name", str))
        split = entry.take("split", str)
        values = {"data": [source], "split": None if split == "train" else split}
        values |= {"subset": entry.take("subset", str)} | self._columns(entry)
        for other in ("formatting", "ranking", "ms_hub_url", "om_hub_url"):
            entry.take(other)
        for section in (entry.section("columns"), entry.section("tags")):
            for part, known in _READ_ALIKE.items():
                if str(section.peek(part)) in known:
                    section.take(part)
        reason = Stops("tunesmith cannot read the dataset by it")
        self.dropped += [dropped(entry.file, path, reason) for path, _ in entry.left()]
        return values

    def _columns(self, entry: Section) -> Values:
        columns = entry.section("columns")
        prompt, query = columns.take("prompt", str, "instruction"), columns.take("query", str)
        answer = columns.take("response", str, "output")
        if self._file.peek("stage") == "pt":
            return {"text_column": prompt}
        if str(turns := columns.peek("messages") or "messages") not in _READ_ALIKE["messages"]:
            columns.take("messages")
            return {"prompt_column" if entry.peek("ranking") else "answer_column": turns}
        if (prompt, query or "input", answer) == ("instruction", "input", "output"):
            return {}
        values = {"prompt_column": ",".join(filter(None, (prompt, query)))}
        return values if entry.peek("ranking") else values | {"answer_column": answer}
