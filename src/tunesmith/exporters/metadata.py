"""The files beside an export's weights: the tokenizer, the generation config and the config."""

from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import torch

from tunesmith import storage
from tunesmith.data.chat.chat_format import ChatFormat
from tunesmith.data.prompting import Prompting
from tunesmith.models.sources import ModelSource
from tunesmith.vision.processor import Processor

_SAMPLING = (
    *("do_sample", "temperature", "top_k", "top_p", "min_p", "typical_p"),
    *("repetition_penalty", "no_repeat_ngram_size", "num_beams"),
)


@dataclass(frozen=True, slots=True)
class Metadata:
    """The tokenizer, chat template and stop tokens that an export carries."""

    base: ModelSource
    chat: ChatFormat
    chats: bool  # a base model that only ever saw documents gets no template
    prompting: Prompting = field(default_factory=Prompting)

    @property
    def template(self) -> str | None:
        """The chat template, which adds the run's system prompt and tools to a bare chat."""
        return self.prompting.exported_template(self.chat) if self.chats else None

    @property
    def is_greedy(self) -> bool:
        """Whether the model was trained on chats, and so was judged by its greedy replies."""
        return self.prompting.columns is not None

    @property
    def stop_ids(self) -> list[int]:
        return self.chat.stop_ids if self.chats else self.chat.declared_stops

    def write_for_adapter(self, folder: Path) -> None:
        """Write the tokenizer with its chat template, the processor, and generation_config.json."""
        self.chat.tokenizer.save(folder, self.template)
        if self.prompting != Prompting():
            trained = self.chat.template if self.chats else None
            replace(self.prompting, template=trained).write(folder)
        generation = self.base.repository.read_json("generation_config.json")
        generation.pop("_from_model_config", None)  # or transformers rebuilds it from config.json
        if self.is_greedy:
            generation = {key: value for key, value in generation.items() if key not in _SAMPLING}
        generation["eos_token_id"] = self.stop_ids
        pad = generation.get("pad_token_id")
        if pad is None or (isinstance(pad, int) and pad >= self.chat.tokenizer.rows):
            generation["pad_token_id"] = self.stop_ids[0]
        storage.write_json(folder / "generation_config.json", generation)
        (self.chat.processor or Processor(self.base.repository.folder, "")).save(folder)

    def write_for_model(self, folder: Path, config: dict[str, Any], dtype: torch.dtype) -> None:
        """Write an adapter's files, and config.json for weights of `dtype`."""
        self.write_for_adapter(folder)
        config = _portable(config, dtype)
        config.pop("transformers_weights", None)  # it names a file of the base model
        config.pop("quantization_config", None)
        text = config.get("text_config") or config
        if self.base.new_ids is not None:
            text["vocab_size"] = self.base.text_config.vocab_size
        if text.get("pad_token_id") is not None:  # unset if it was past the embeddings
            text["pad_token_id"] = getattr(self.base.text_config, "pad_token_id", None)
        storage.write_json(folder / "config.json", config)


def used_window(config: Any) -> int | None:
    """A text config's sliding window, if some layer has it and it is shorter than the context."""
    window = getattr(config, "sliding_window", None)
    is_used = "sliding_attention" in (getattr(config, "layer_types", None) or ["sliding_attention"])
    return window if window and is_used and window < config.max_position_embeddings else None


def _portable(config: dict[str, Any], dtype: torch.dtype) -> dict[str, Any]:
    """A config with the dtype and RoPE keys of transformers 4, which ignores the newer ones."""
    name = str(dtype).removeprefix("torch.")
    config = config | {"dtype": name, "torch_dtype": name}
    if isinstance(text := config.get("text_config"), dict):
        config["text_config"] = _portable(text, dtype)
    rope = config.get("rope_parameters") or {}
    if str(config.get("model_type")).startswith("gemma3") and "full_attention" in rope:
        if local := (rope.get("sliding_attention") or {}).get("rope_theta"):
            config["rope_local_base_freq"] = local
        rope = rope["full_attention"] or {}
    elif config.get("model_type") == "olmo3":
        rope = rope.get("full_attention") or rope
    if "rope_theta" not in rope:
        return config

    lifted = {key: rope[key] for key in ("rope_theta", "partial_rotary_factor") if key in rope}
    scaling = {key: value for key, value in rope.items() if key not in lifted}
    if config.get("model_type") == "phi3" and "short_factor" in rope:  # Phi-3 takes only 3 keys
        scaling = {"type": "longrope"} | {key: rope[key] for key in ("short_factor", "long_factor")}
    is_scaled = rope.get("rope_type", "default") != "default"
    return config | lifted | ({"rope_scaling": scaling} if is_scaled else {})
