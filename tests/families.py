"""Today's model families, as tiny random checkpoints in the class and layout that are published.

`tests/models/test_families.py` asserts each field of `FAMILIES`, and `docs/reference/models.md`
shows them.
"""

import copy
from typing import NamedTuple

import torch
import transformers

from tests import tiny
from tunesmith.models.structure import keep_mixers_in_torch


class Family(NamedTuple):
    title: str
    model_type: str
    text: dict
    towers: dict | None = None  # the rest of a multimodal config
    plain_because: str = ""
    lora_on_experts: bool | None = None  # None in a dense model
    gguf: bool = True


def rope(**values):
    return {"rope_parameters": {"rope_type": "default", "rope_theta": 800.0, **values}}


SIZES = tiny.COMMON | {"hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 4}
SIZES |= {"head_dim": 16, "initializer_range": 0.1, "pad_token_id": 0}
SLIDING, TIED = {"sliding_window": 24}, {"tie_word_embeddings": True}
TWO_ROUTES = {"num_experts_per_tok": 2, "moe_intermediate_size": 32}
QWEN_EXPERTS = TWO_ROUTES | {"num_experts": 4, "shared_expert_intermediate_size": 64}
DEEPSEEK_EXPERTS = TWO_ROUTES | {"n_routed_experts": 8, "n_group": 2, "topk_group": 1}
DELTA_NET = {f"linear_{part}_head_dim": 32 for part in ("key", "value")}
DELTA_NET |= {"linear_num_key_heads": 2, "linear_num_value_heads": 6}
QWEN3_5 = DELTA_NET | rope(mrope_section=[2, 1, 1], partial_rotary_factor=0.5)
GEMMA4 = SLIDING | {"global_head_dim": 32, "final_logit_softcapping": 9.0}
GEMMA4 |= {"layer_types": ["sliding_attention", "full_attention"] * 2}
GEMMA4_LARGE = GEMMA4 | {"hidden_size_per_layer_input": 0, "attention_k_eq_v": True}
GEMMA4_LARGE |= {"num_global_key_value_heads": 1}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64}
LATENT = {"num_key_value_heads": 4, "head_dim": 8, "q_lora_rank": 32, "kv_lora_rank": 32}
LATENT |= {"qk_rope_head_dim": 8, "qk_nope_head_dim": 16, "v_head_dim": 12}
CONVOLUTIONS = {"layer_types": ["conv", "full_attention", "conv", "conv"]}

ENCODER = {
    "hidden_size": 16,
    "intermediate_size": 16,
    "num_hidden_layers": 1,
    "num_attention_heads": 1,
}
QWEN_ENCODER = {
    "vision_config": {
        "depth": 1,
        "hidden_size": 16,
        "intermediate_size": 16,
        "num_heads": 1,
        "out_hidden_size": 64,
    }
}
GEMMA4_ENCODER = {
    "vision_config": ENCODER
    | {"num_key_value_heads": 1, "head_dim": 16, "position_embedding_size": 8}
}
GEMMA4_AUDIO = {"hidden_size": 32, "num_hidden_layers": 1, "output_proj_dims": 16}
LLAMA4_ENCODER = ENCODER | {
    "intermediate_size": 64,
    "vision_output_dim": 16,
    "projector_input_dim": 16,
    "projector_output_dim": 16,
}

FAMILIES = {
    "llama": Family("Llama 2 and 3, SmolLM2", "llama", TIED),
    "llama4": Family(
        "Llama 4",
        "llama4",
        {"num_local_experts": 4, "intermediate_size_mlp": 128},
        {"vision_config": LLAMA4_ENCODER},
        lora_on_experts=False,
    ),
    "smollm3": Family("SmolLM3", "smollm3", {}),
    "smolvlm": Family(
        "SmolVLM", "idefics3", {}, {"vision_config": ENCODER | {"image_size": 32, "patch_size": 8}}
    ),
    "mistral": Family("Mistral", "mistral", {"sliding_window": None}),
    "mistral3": Family(
        "Mistral Small 3",
        "mistral3",
        {"model_type": "mistral", "sliding_window": None},
        {
            "vision_config": ENCODER | {"model_type": "pixtral", "head_dim": 16},
            "tie_word_embeddings": False,
        },
    ),
    "ministral3": Family(
        "Ministral 3",
        "mistral3",
        {"model_type": "ministral3"}
        | rope(**YARN, mscale=1.0, mscale_all_dim=1.0, llama_4_scaling_beta=0.3),
        {"vision_config": ENCODER | {"model_type": "pixtral", "head_dim": 16}},
    ),
    "mixtral": Family("Mixtral", "mixtral", {"num_local_experts": 4}, lora_on_experts=True),
    "qwen2": Family("Qwen2 and 2.5", "qwen2", {}),
    "qwen2_5_vl": Family("Qwen2.5-VL", "qwen2_5_vl", rope(mrope_section=[2, 3, 3]), QWEN_ENCODER),
    "qwen3": Family("Qwen3", "qwen3", TIED),
    "qwen3_moe": Family(
        "Qwen3 with experts",
        "qwen3_moe",
        TWO_ROUTES | {"num_experts": 4, "norm_topk_prob": True},
        lora_on_experts=True,
    ),
    "qwen3_vl": Family("Qwen3-VL", "qwen3_vl", rope(mrope_section=[3, 3, 2]), QWEN_ENCODER),
    "qwen3_next": Family(
        "Qwen3-Next", "qwen3_next", DELTA_NET | QWEN_EXPERTS, lora_on_experts=True
    ),
    "qwen3_5": Family("Qwen3.5", "qwen3_5", QWEN3_5, QWEN_ENCODER),
    "qwen3_5_moe": Family(
        "Qwen3.5 with experts",
        "qwen3_5_moe",
        QWEN3_5 | QWEN_EXPERTS,
        QWEN_ENCODER,
        lora_on_experts=True,
    ),
    "qwen4": Family(
        "Qwen4",
        "qwen4",
        QWEN3_5
        | {"hc_lowrank": 4, "indexer_n_heads": 2, "indexer_head_dim": 16, "indexer_budget": 8},
        QWEN_ENCODER,
        "its attention picks some of the keys",
        gguf=False,
    ),
    "gemma2": Family("Gemma 2", "gemma2", SLIDING),
    "gemma3": Family(
        "Gemma 3",
        "gemma3",
        SLIDING | {"num_hidden_layers": 6},
        {"vision_config": ENCODER, "mm_tokens_per_image": 4},
    ),
    "gemma4": Family("Gemma 4", "gemma4", GEMMA4_LARGE, GEMMA4_ENCODER),
    "gemma4_e": Family(
        "Gemma 4 E2B and E4B",
        "gemma4",
        GEMMA4
        | {
            "num_kv_shared_layers": 2,
            "use_double_wide_mlp": True,
            "hidden_size_per_layer_input": 32,
            "vocab_size_per_layer_input": tiny.VOCABULARY,
        },
        GEMMA4_ENCODER | {"audio_config": GEMMA4_AUDIO},
    ),
    "gemma4_moe": Family(
        "Gemma 4 with experts",
        "gemma4",
        GEMMA4_LARGE
        | {
            "enable_moe_block": True,
            "num_experts": 4,
            "top_k_experts": 2,
            "moe_intermediate_size": 32,
        },
        GEMMA4_ENCODER,
        lora_on_experts=True,
    ),
    "gemma4_unified": Family(
        "Gemma 4 Unified",
        "gemma4_unified",
        GEMMA4 | {"attention_k_eq_v": True, "num_global_key_value_heads": 1},
        {
            "vision_config": {"mm_embed_dim": 16, "output_proj_dims": 16, "patch_size": 2},
            "audio_config": {"audio_embed_dim": 16},
        },
    ),
    "phi3": Family("Phi-3 and 4", "phi3", {"sliding_window": None}),
    "gpt_oss": Family(
        "gpt-oss",
        "gpt_oss",
        SLIDING
        | rope()
        | {"num_local_experts": 4, "num_experts_per_tok": 2, "intermediate_size": 64},
        lora_on_experts=True,
    ),
    "deepseek_v3": Family(
        "DeepSeek V3",
        "deepseek_v3",
        DEEPSEEK_EXPERTS
        | LATENT
        | rope(**YARN, mscale=1.0, mscale_all_dim=1.0)
        | {"first_k_dense_replace": 1},
        lora_on_experts=True,
    ),
    "glm4": Family("GLM-4", "glm4", {}),
    "glm4_moe": Family(
        "GLM-4.5", "glm4_moe", DEEPSEEK_EXPERTS | {"first_k_dense_replace": 1}, lora_on_experts=True
    ),
    "glm4_moe_lite": Family(
        "GLM-4.7-Flash", "glm4_moe_lite", DEEPSEEK_EXPERTS | LATENT, lora_on_experts=True
    ),
    "granite": Family(
        "Granite 3", "granite", tiny.FAMILIES["granite"] | {"embedding_multiplier": 3.0}
    ),
    "granite4": Family(
        "Granite 4",
        "granitemoehybrid",
        {
            "layer_types": ["mamba", "attention", "mamba", "mamba"],
            "position_embedding_type": "nope",
            "num_local_experts": 4,
            "shared_intermediate_size": 32,
            "mamba_n_heads": 8,
            "mamba_d_head": 16,
            "mamba_d_state": 32,
            "mamba_chunk_size": 8,
            "logits_scaling": 2.0,
        },
        lora_on_experts=True,
    ),
    "falcon_h1": Family(
        "Falcon-H1",
        "falcon_h1",
        {"mamba_d_ssm": 96, "mamba_n_heads": 6, "mamba_d_head": 16, "mamba_d_state": 32}
        | {"mamba_chunk_size": 8, "mamba_rms_norm": True, "mamba_norm_before_gate": False}
        | {"lm_head_multiplier": 0.6, "embedding_multiplier": 3.0, "key_multiplier": 0.7}
        | {"attention_in_multiplier": 1.2, "attention_out_multiplier": 0.8}
        | {"ssm_in_multiplier": 1.3, "ssm_out_multiplier": 0.5, "mlp_multipliers": [0.8, 0.6]}
        | {"ssm_multipliers": [0.9, 0.8, 1.1, 1.2, 0.7], "num_hidden_layers": 2},
        gguf=False,
    ),
    "lfm2": Family("LFM2", "lfm2", CONVOLUTIONS),
    "lfm2_moe": Family(
        "LFM2 with experts",
        "lfm2_moe",
        CONVOLUTIONS | TWO_ROUTES | {"num_experts": 4, "num_dense_layers": 1},
        lora_on_experts=True,
    ),
    "nemotron_h": Family(
        "Nemotron-H and Nemotron 3",
        "nemotron_h",
        DEEPSEEK_EXPERTS
        | {
            "hybrid_override_pattern": "M*EM",
            "mamba_num_heads": 8,
            "mamba_head_dim": 16,
            "ssm_state_size": 32,
            "n_groups": 2,
            "chunk_size": 8,
            "moe_shared_expert_intermediate_size": 64,
        },
        lora_on_experts=True,
    ),
    "mamba2": Family(
        "Mamba-2", "mamba2", {"num_heads": 8, "state_size": 32, "n_groups": 1, "chunk_size": 8}
    ),
    "olmo3": Family("OLMo 3", "olmo3", SLIDING | {"rope_scaling": YARN}),
    "cohere2": Family("Command R7B", "cohere2", SLIDING),
    "gpt2": Family("GPT-2", "gpt2", {}, gguf=False),
}


def build(name, beside_text=None, **changes):
    """No norm or bias is at its neutral value, where a fault would not show."""
    family = FAMILIES[name]
    text = SIZES | family.text | changes
    values = {"text_config": text, **family.towers} if family.towers else text
    values = copy.deepcopy(values | (beside_text or {}))
    kind = values.pop("model_type", family.model_type)
    config = transformers.AutoConfig.for_model(kind, **values)
    torch.manual_seed(0)
    model = auto_class(name).from_config(config, attn_implementation="eager").eval()
    keep_mixers_in_torch(model)
    with torch.no_grad():
        for weight in (w for w in model.parameters() if w.ndim == 1 or not w.any()):
            weight.add_(torch.randn_like(weight), alpha=0.1)
        for bias in (b for key, b in model.named_buffers() if key.endswith("expert_bias")):
            bias.normal_(std=0.1)
    return model


def save(name, folder, dtype=torch.bfloat16, **changes):
    # Qwen3.5's experts are published as stacks, and the others' as transformers splits them.
    build(name, **changes).to(dtype).save_pretrained(
        folder, save_original_format=name != "qwen3_5_moe"
    )
    return tiny.save_tokenizer(folder)


def load(name, folder):
    options = {"dtype": torch.float32, "attn_implementation": "eager", "output_loading_info": True}
    model, problems = auto_class(name).from_pretrained(folder, **options)
    assert not any(problems.values())
    keep_mixers_in_torch(model)
    return model


def auto_class(name):
    is_multimodal = FAMILIES[name].towers
    return (
        transformers.AutoModelForImageTextToText
        if is_multimodal
        else transformers.AutoModelForCausalLM
    )
