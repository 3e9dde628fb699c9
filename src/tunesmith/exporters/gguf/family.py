"""A model's architecture and hyperparameters as GGUF records them, RoPE's among them."""

import math
from dataclasses import dataclass, field
from typing import Any, NoReturn

import torch
from torch import Tensor
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from tunesmith.errors import ExportError

CONVERTER = "Export it --to hf, and convert that folder with llama.cpp's own convert_hf_to_gguf.py."

Value = int | float | str | bool | list[int] | list[bool]

_TURNS_PARTLY = {"phi3", "glm4", "glm4moe", "qwen3next", "qwen35", "qwen35moe"}


@dataclass(slots=True)
class Family:
    """One model in llama.cpp's terms."""

    architecture: str
    config: Any  # transformers' text config
    head_width: int
    values: dict[str, Value] = field(default_factory=dict)  # by their keys under the architecture
    tensors: dict[str, Tensor] = field(default_factory=dict)  # that the model does not store
    query_scale: float = 1.0  # what llama.cpp's attention lacks, to be folded into the weights

    def refuse(self, feature: str) -> NoReturn:
        raise ExportError(
            f"This model has {feature}, which llama.cpp's {self.architecture} cannot compute.",
            "Export it --to hf.",
        )

    def period(self, kind: str = "full_attention") -> int:
        """The n for which every nth layer, and no other, is of that kind."""
        kinds = list(self.config.layer_types)
        period = kinds.index(kind) + 1 if kind in kinds else len(kinds) + 1
        if any((own == kind) != (n % period == 0) for n, own in enumerate(kinds, 1)):
            self.refuse("kinds of layer in no regular pattern")
        return period

    def add_rope(self) -> None:
        config, values = self.config, self.values
        if not (rope := getattr(config, "rope_parameters", None)):
            return
        if local := rope.get("sliding_attention"):
            if local.get("rope_type", "default") != "default":
                self.refuse("scaled RoPE in its windowed layers")
            values["rope.freq_base_swa"] = float(local["rope_theta"])
        rope = rope.get("full_attention") or local or rope
        kind, share = rope.get("rope_type", "default"), rope.get("partial_rotary_factor", 1.0)
        width = self.head_width if kind == "proportional" else int(self.head_width * share)
        if width != self.head_width and self.architecture not in _TURNS_PARTLY:
            self.refuse("RoPE on a part of each head")
        values |= {"rope.freq_base": float(rope["rope_theta"]), "rope.dimension_count": width}
        original = rope.get("original_max_position_embeddings") or config.max_position_embeddings
        if self.architecture == "phi3":
            values["rope.scaling.original_context_length"] = original

        if kind == "linear" or (kind == "yarn" and self._takes_yarn(rope)):
            values |= {"rope.scaling.type": kind, "rope.scaling.factor": float(rope["factor"])}
            values["rope.scaling.original_context_length"] = original
        elif kind == "llama3" and self.architecture in ("llama", "llama4"):
            plain = rope["rope_theta"] ** -(torch.arange(0, width, 2) / width)
            self.tensors["rope_freqs.weight"] = plain / ROPE_INIT_FUNCTIONS[kind](config, "cpu")[0]
        elif kind == "proportional" and self.architecture == "gemma4":  # the rest stand still
            turns = torch.arange(width // 2) < int(width * share) // 2
            self.tensors["rope_freqs.weight"] = torch.where(
                turns, float(rope.get("factor", 1)), 1e30
            )
        elif kind == "longrope" and self.architecture == "phi3":
            for length in ("long", "short"):
                factors = torch.tensor(rope[f"{length}_factor"], dtype=torch.float32)
                self.tensors[f"rope_factors_{length}.weight"] = factors
            values["rope.scaling.attn_factor"] = float(ROPE_INIT_FUNCTIONS[kind](config, "cpu")[1])
        elif kind not in ("default", "dynamic"):  # the second differs only past the context
            self.refuse(f"this kind of {kind} RoPE")

    def _takes_yarn(self, rope: dict[str, Any]) -> bool:
        """Whether YaRN has the settings that llama.cpp assumes, once DeepSeek's own is added."""
        usual: dict[str, Any] = {"beta_fast": 32, "beta_slow": 1, "truncate": True, "mscale": None}
        if self.architecture == "gpt-oss":  # llama.cpp rounds the ends of its ramp all the same
            del usual["truncate"]
        if self.architecture == "deepseek2" and (multiplier := rope.get("mscale_all_dim")):
            self.values["rope.scaling.yarn_log_multiplier"], usual["mscale"] = (
                0.1 * multiplier,
                multiplier,
            )
        given, factor = rope.get("attention_factor"), 0.1 * math.log(rope["factor"]) + 1
        if self.architecture == "deepseek2" and not rope.get("mscale_all_dim"):
            self.query_scale = factor**-2  # llama.cpp scales its scores as if it had that setting
        is_usual = all(rope.get(key) in (None, value) for key, value in usual.items())
        return is_usual and math.isclose(given or factor, factor, rel_tol=1e-4)
