"""mlx-lm's LoRA adapters, translated to PEFT's config and tensor names."""

import re
from typing import Any

from torch import Tensor

from tunesmith.errors import ModelError

WEIGHTS = "adapters.safetensors"

_KEY = re.compile(r"(?P<layer>.+)\.lora_(?P<half>[ab])")


def as_peft(
    name: str, config: dict[str, Any], tensors: dict[str, Tensor]
) -> tuple[dict[str, Any], dict[str, Tensor]]:
    """The same adapter in PEFT's terms. mlx-lm adds `scale * x @ lora_a @ lora_b` to a layer."""
    layers, renamed = set(), {}
    for key, tensor in tensors.items():
        if not (match := _KEY.fullmatch(key)) or tensor.ndim != 2:  # DoRA, full tuning or experts
            raise ModelError(
                f"{name}: tunesmith reads mlx-lm's plain LoRA on linear layers, but not {key}.",
                "Merge it with `mlx_lm.fuse --dequantize`, and use the merged model.",
            )
        layer, half = match["layer"], match["half"].upper()
        layers.add(layer)
        renamed[f"base_model.model.{layer}.lora_{half}.weight"] = tensor.T.contiguous()
    lora = config.get("lora_parameters") or {}
    if not {"rank", "scale"} <= lora.keys():
        raise ModelError(
            f"{name}: adapter_config.json does not give this mlx-lm adapter's rank and scale.",
            'Add those that it was trained with, as "lora_parameters": {"rank": 8, "scale": 20}.',
        )
    translated = {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "base_model_name_or_path": config.get("base_model_name_or_path") or config.get("model"),
        "r": lora["rank"],
        "lora_alpha": lora["scale"] * lora["rank"],
        "target_modules": sorted(layers),
    }
    return translated, renamed
