"""What a checkpoint's `quantization_config` says, which is known before its weights are here."""

import re
from dataclasses import dataclass
from typing import Any

from tunesmith.errors import ModelError
from tunesmith.models.structure import bare_name

# The bytes of a weight, with its share of the scales.
_BYTES = {"bitsandbytes": 0.5 + 4 / 64, "mxfp4": 0.5 + 1 / 32, "fp8": 1.0}


@dataclass(frozen=True, slots=True)
class Quantization:
    """The form of a checkpoint's matrices, and the modules that were left in 16 bits."""

    kind: str  # a key of `_BYTES`
    block: tuple[int, ...] | None = None  # the rows and columns that share a scale, in FP8
    skipped: tuple[str, ...] = ()

    def bytes_of(self, name: str, is_expert: bool) -> float | None:
        """The bytes of each of a module's weights, or None if it is not quantised."""
        if (self.kind == "mxfp4" and not is_expert) or any(_names(s, name) for s in self.skipped):
            return None
        return _BYTES[self.kind]


def quantization_of(model: str, config: dict[str, Any]) -> Quantization | None:
    """Read a config.json's quantisation. Raises for one that cannot be decoded."""
    given = config.get("quantization_config") or config.get("quantization")  # or mlx-lm's
    if not given:
        return None
    given = given if isinstance(given, dict) else {}
    method = given.get("quant_method") or ("bitsandbytes" if "load_in_4bit" in given else "MLX")
    lists = (
        given.get(key) for key in ("modules_to_not_convert", "llm_int8_skip_modules", "ignore")
    )
    skipped = tuple(str(name) for names in lists for name in names or ())
    block = given.get("weight_block_size")
    if method == "compressed-tensors" and given.get("format") == "float-quantized":
        groups = given.get("config_groups", {}).values()
        method, block = (
            "fp8",
            next((group["weights"].get("block_structure") for group in groups), None),
        )
    elif method == "bitsandbytes" and not given.get("load_in_4bit"):
        method = "8-bit bitsandbytes"
    method = "fp8" if method == "fbgemm_fp8" else method
    if method not in _BYTES:
        raise ModelError(
            f"{model}: its weights are quantised with {method}. tunesmith reads FP8, MXFP4 and "
            "bitsandbytes' 4 bits.",
            "Use the model's 16-bit original, with --quantize nf4 if memory is short.",
        )
    return Quantization(method, tuple(block) if block else None, skipped)


def _names(pattern: str, module: str) -> bool:
    """Whether an entry of a list of skipped modules means this one, or one around it."""
    if pattern.startswith("re:"):
        return bool(re.match(pattern[3:], module))
    literal = re.escape(bare_name(pattern)).replace(r"\*", "[^.]*")
    return bool(re.search(rf"(^|\.){literal}(\.|$)", module))
