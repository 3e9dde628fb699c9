"""Quantised checkpoints: what `quantization_config` says, and how their tensors are decoded."""

import json
import re
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch

from tunesmith.errors import ModelError
from tunesmith.models.structure import bare_name
from tunesmith.models.weights.stored import StoredTensor
from tunesmith.ops import quantized

# The bytes of a weight, with its share of the scales.
_BYTES = {"bitsandbytes": 0.5 + 4 / 64, "mxfp4": 0.5 + 1 / 32, "fp8": 1.0}

_SKIP_LISTS = ("modules_to_not_convert", "llm_int8_skip_modules", "ignore")
_BNB_PARTS = ("", ".absmax", ".quant_map", ".nested_absmax", ".nested_quant_map")
# Scales for quantised activations, which tunesmith never quantises.
_UNUSED = ("input_scale", "activation_scale", "input_scale_ub", ".k_scale", ".v_scale")


@dataclass(frozen=True, slots=True)
class Quantization:
    """The form of a checkpoint's matrices, and the modules that were left in 16 bits."""

    kind: str  # a key of `_BYTES`
    block: tuple[int, ...] | None = None  # the rows and columns that share a scale, in FP8
    skipped: tuple[str, ...] = ()

    def bytes_of(self, name: str, is_expert: bool) -> float | None:
        """The bytes of each of a module's weights, or None if it is not quantised."""
        is_skipped = any(_covers(pattern, name) for pattern in self.skipped)
        return None if is_skipped or (self.kind == "mxfp4" and not is_expert) else _BYTES[self.kind]

    def decoded(self, tensors: dict[str, StoredTensor], dtype: torch.dtype) -> list[StoredTensor]:
        """The tensors, with each quantised one and its scales joined into one of `dtype`."""
        joined = []
        for key, tensor in tensors.items():
            fp8_scales = tensors.get(f"{key}_scale_inv") or tensors.get(f"{key}_scale")
            if ".quant_state.bitsandbytes__" in key:
                name = key.partition(".quant_state.")[0]
                state = json.loads(tensor.mapped().numpy().tobytes())
                raw = tuple(tensors[name + part] for part in _BNB_PARTS if name + part in tensors)
                shape = tuple(state["shape"])
                decode = partial(quantized.from_bitsandbytes, dtype, state)
            elif key.endswith("_blocks") and key.removesuffix("blocks") + "scales" in tensors:
                name = key.removesuffix("_blocks")
                experts, outputs, groups, _ = tensor.shape
                raw, shape = (tensor, tensors[f"{name}_scales"]), (experts, 32 * groups, outputs)
                decode = partial(quantized.from_mxfp4, dtype)
            elif tensor.dtype == torch.float8_e4m3fn and fp8_scales:
                name, shape = key, tensor.shape
                raw = (replace(tensor, dtype=torch.uint8), fp8_scales)
                decode = partial(quantized.from_fp8, dtype, self.block)
            else:
                continue
            whole = replace(raw[0], key=name, shape=shape, dtype=dtype, raw=raw, decode=decode)
            joined.append(whole)
        used = {part.key for tensor in joined for part in tensor.raw}
        used |= {key for key in tensors if ".quant_state." in key or key.endswith(_UNUSED)}
        return [*(tensor for key, tensor in tensors.items() if key not in used), *joined]


def quantization_of(model: str, config: dict[str, Any]) -> Quantization | None:
    """Read a config.json's quantisation. Raises for one that cannot be decoded."""
    given = config.get("quantization_config") or config.get("quantization")  # or mlx-lm's
    if not given:
        return None
    given = given if isinstance(given, dict) else {}
    method = given.get("quant_method") or ("bitsandbytes" if "load_in_4bit" in given else "MLX")
    block = given.get("weight_block_size")
    if method == "compressed-tensors" and given.get("format") == "float-quantized":
        groups = given.get("config_groups", {}).values()
        block = next((group["weights"].get("block_structure") for group in groups), None)
        method = "fp8"
    elif method == "fbgemm_fp8":
        method = "fp8"
    elif method == "bitsandbytes" and not given.get("load_in_4bit"):
        method = "8-bit bitsandbytes"
    if method not in _BYTES:
        raise ModelError(
            f"{model}: its weights are quantised with {method}. tunesmith reads FP8, MXFP4 and "
            "bitsandbytes' 4 bits.",
            "Use the model's 16-bit original, with --quantize nf4 if memory is short.",
        )
    skipped = tuple(str(name) for key in _SKIP_LISTS for name in given.get(key) or ())
    return Quantization(method, tuple(block) if block else None, skipped)


def _covers(pattern: str, module: str) -> bool:
    """Whether an entry of a list of skipped modules means `module`, or a module around it."""
    if pattern.startswith("re:"):
        return bool(re.match(pattern[3:], module))
    literal = re.escape(bare_name(pattern)).replace(r"\*", "[^.]*")
    return bool(re.search(rf"(^|\.){literal}(\.|$)", module))
