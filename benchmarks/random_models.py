"""Random bf16 checkpoints in the shapes of real models, written one shard at a time."""

import json
from pathlib import Path

import torch
import transformers
from safetensors.torch import save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from tunesmith.config import Settings
from tunesmith.models.adapters.lora import new_adapter
from tunesmith.models.build import build_skeleton
from tunesmith.models.targets import find_target

SMALL = {"hidden_size": 512, "num_hidden_layers": 12, "num_attention_heads": 8, "vocab_size": 65536}
SMALL |= {"intermediate_size": 2048, "num_key_value_heads": 2, "head_dim": 64}
QWEN3 = {"vocab_size": 151936, "num_key_value_heads": 8, "head_dim": 128}
TIED_QWEN3 = QWEN3 | {"num_hidden_layers": 28, "num_attention_heads": 16}
TIED_QWEN3 |= {"tie_word_embeddings": True}
# Qwen3.5-0.8B's proportions and heads, with SmolLM2's vocabulary.
QWEN3_5 = {
    "hidden_size": 768,
    "intermediate_size": 2688,
    "num_hidden_layers": 16,
    "vocab_size": 49152,
}
QWEN3_5 |= {"num_attention_heads": 6, "num_key_value_heads": 2, "tie_word_embeddings": True}
QWEN3_5 |= {"linear_num_key_heads": 8, "linear_num_value_heads": 8}
SHAPES = {
    "llama-2-7b": transformers.LlamaConfig(max_position_embeddings=4096),
    "llama-3-8b": transformers.LlamaConfig(
        vocab_size=128256, intermediate_size=14336, num_key_value_heads=8
    ),
    "tinyllama-1b": transformers.LlamaConfig(
        hidden_size=2048, intermediate_size=5632, num_hidden_layers=22, num_key_value_heads=4
    ),
    "qwen3-0.6b": transformers.Qwen3Config(hidden_size=1024, intermediate_size=3072, **TIED_QWEN3),
    "qwen3-1.7b": transformers.Qwen3Config(hidden_size=2048, intermediate_size=6144, **TIED_QWEN3),
    "qwen3-8b": transformers.Qwen3Config(intermediate_size=12288, num_hidden_layers=36, **QWEN3),
    # The last number of these two is how many of the real model's layers they have.
    "qwen3-30b-a3b-6": transformers.Qwen3MoeConfig(
        num_hidden_layers=6, head_dim=128, norm_topk_prob=True
    ),
    "gpt-oss-20b-4": transformers.GptOssConfig(num_hidden_layers=4, num_local_experts=32),
    "qwen3.5-0.8b": transformers.Qwen3_5TextConfig(
        hidden_size=1024,
        intermediate_size=3584,
        num_hidden_layers=24,
        num_attention_heads=8,
        num_key_value_heads=2,
        linear_num_value_heads=16,
        tie_word_embeddings=True,
    ),
    "qwen3.5-small": transformers.Qwen3_5TextConfig(**QWEN3_5 | {"num_hidden_layers": 4}),
    "qwen3-small": transformers.Qwen3Config(**SMALL),
    "gemma2-small": transformers.Gemma2Config(**SMALL),
    "gemma3-small": transformers.Gemma3TextConfig(sliding_window=256, **SMALL),
    "gemma4-small": transformers.Gemma4TextConfig(
        sliding_window=256,
        global_head_dim=128,
        num_kv_shared_layers=6,
        hidden_size_per_layer_input=64,
        vocab_size_per_layer_input=65536,
        **SMALL,
    ),
    "qwen3.5-200m": transformers.Qwen3_5TextConfig(**QWEN3_5),
    "qwen3-moe-small": transformers.Qwen3MoeConfig(
        **SMALL, num_experts=32, num_experts_per_tok=4, moe_intermediate_size=256
    ),
    "gpt-oss-small": transformers.GptOssConfig(
        **SMALL | {"intermediate_size": 512}, num_local_experts=16
    ),
    "lfm2-small": transformers.Lfm2Config(
        **SMALL, layer_types=["conv", "conv", "full_attention"] * 4
    ),
    "granite4-small": transformers.GraniteMoeHybridConfig(
        **SMALL,
        layer_types=(["mamba"] * 5 + ["attention"]) * 2,
        num_local_experts=0,
        shared_intermediate_size=2048,
        mamba_n_heads=16,
        mamba_d_state=128,
    ),
}
SHARD_BYTES = 2**30


def random_model(shape: str, parent: Path, tokenizer: str | None = None) -> Path:
    """It has the `tokenizer` of that model, or else one of bytes."""
    folder = parent / shape
    if (folder / "config.json").exists():
        return folder
    folder.mkdir(parents=True, exist_ok=True)
    config = SHAPES[shape]
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(config)
    buffers = [(key, buffer) for key, buffer in model.named_buffers() if key in model.state_dict()]
    waiting = [*model.named_parameters(), *buffers]
    # Each weight is a stretch of one pool, which is much faster than drawing billions.
    torch.manual_seed(0)
    pool = torch.empty(max(p.numel() for _, p in waiting) + 2**20).normal_(std=0.02).bfloat16()
    files = {}
    while waiting:
        shard, name = {}, f"model-{len(set(files.values())):05}.safetensors"
        while waiting and sum(tensor.nbytes for tensor in shard.values()) < SHARD_BYTES:
            key, like = waiting.pop(0)
            values = pool[int(torch.randint(2**20, ())) :][: like.numel()].view(like.shape)
            shard[key] = values.clone() if like.ndim > 1 else torch.ones_like(values)
        save_file(shard, folder / name, metadata={"format": "pt"})
        files |= dict.fromkeys(shard, name)
    index = {"metadata": {}, "weight_map": files}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    if tokenizer:
        transformers.PreTrainedTokenizerFast.from_pretrained(tokenizer).save_pretrained(folder)
    else:
        _save_tokenizer(folder)
    config.dtype = torch.bfloat16
    config.save_pretrained(folder)
    return folder


def random_adapter(base: Path, folder: Path) -> Path:
    """Of rank 16 on all linear layers, as after a light tune."""
    source = find_target(str(base)).base
    adapter = new_adapter(build_skeleton(source.config), source, Settings.parse({}))
    for branch in adapter.branches.values():
        branch.b.normal_(std=0.01)
    folder.mkdir(exist_ok=True)
    adapter.save(folder)
    return folder


def _save_tokenizer(folder: Path) -> None:
    """One token for each byte."""
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({letter: i for i, letter in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    wrapped = transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token="</s>")
    wrapped.save_pretrained(folder)
