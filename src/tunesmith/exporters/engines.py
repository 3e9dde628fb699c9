"""For the model card: which engines load an export, and what they must be told.

What is said of vLLM follows the source of its release 0.36.
"""

from collections.abc import Iterator

import torch

from tunesmith.models.adapters.lora import Adapter
from tunesmith.models.adapters.parts import ExpertLora, TokenRows
from tunesmith.models.sources import ModelSource

_VLLM_RANKS = (16, 32, 64, 128, 256, 320, 512)  # the limits that it takes, from its default up
_VLLM_STACKED_EXPERTS = ("gemma4", "gpt_oss", "qwen3_5_moe", "qwen3_vl_moe")


def for_model(dtype: torch.dtype, auto_tokenizer_agrees: bool) -> Iterator[str]:
    """The lines for a whole model whose weights are in `dtype`."""
    yield "transformers loads it, as shown below."
    if dtype == torch.float32:
        yield (
            "vLLM needs --dtype float32. Otherwise it rounds these weights to 16 bits, which can "
            "lose a part of the training."
        )
    else:
        yield "vLLM loads it as it loads the base model."
    if not auto_tokenizer_agrees:
        yield (
            "AutoTokenizer, which vLLM uses too, splits some text otherwise than training did. "
            "Load the tokenizer with PreTrainedTokenizerFast, and give vLLM token ids."
        )


def for_adapter(adapter: Adapter, base: ModelSource) -> Iterator[str]:
    """The lines for an adapter."""
    if not base.repository.commit:
        yield "Its base is not on the Hub: base_model_name_or_path must name your copy of it."
    if adapter.quantize_experts:
        yield "PEFT cannot round the experts to NF4 as training did. Use a merged export."
    elif adapter.quantize:
        yield "PEFT loads it on a base in NF4 without double quantisation, as in training."
    else:
        yield "PEFT loads it, as shown below."
    if obstacle := _obstacle_to_vllm(adapter, base):
        yield f"For vLLM, use a merged export (--to hf), since this adapter {obstacle}."
        return
    limit = next(limit for limit in _VLLM_RANKS if limit >= _highest_rank(adapter))
    flags = f"--enable-lora --max-lora-rank {limit}"
    flags += " --enable-tower-connector-lora" if adapter.on_vision else ""
    yield (
        f"vLLM loads it with {flags}. Give it this folder as --tokenizer too, or it takes the "
        "base model's chat template."
    )


def _obstacle_to_vllm(adapter: Adapter, base: ModelSource) -> str | None:
    kinds = {type(part) for part in adapter.branches.values()}
    obstacles = {
        "has DoRA": adapter.config.get("use_dora"),
        "has trained embeddings": TokenRows in kinds,
        "stacks its experts in a layout that vLLM does not expect of this family": (
            ExpertLora in kinds and base.config.model_type not in _VLLM_STACKED_EXPERTS
        ),
        "was trained on NF4 weights": adapter.quantize,
        f"has a rank above {_VLLM_RANKS[-1]}": _highest_rank(adapter) > _VLLM_RANKS[-1],
    }
    return next((obstacle for obstacle, holds in obstacles.items() if holds), None)


def _highest_rank(adapter: Adapter) -> int:
    ranks = [adapter.config.get("r", 8), *(adapter.config.get("rank_pattern") or {}).values()]
    return int(max(ranks))
