"""The `model` and `lora` groups: the base model, and which of its weights train."""

from pathlib import Path
from typing import Any, Literal

from pydantic import Field, field_validator

from tunesmith.config.base import Group, Options, PathText, Texts, as_words

# The presets for a model that starts from scratch.
_KEYS = ["hidden_size", "num_hidden_layers", "num_attention_heads", "num_key_value_heads"]
_KEYS += ["intermediate_size", "vocab_size", "max_position_embeddings", "tie_word_embeddings"]
SIZES: dict[str, dict[str, Any]] = {
    name: {
        "model_type": "llama",
        **dict(zip(_KEYS, values, strict=True)),
        # This gives Llama's usual 0.02 at a width of 1,000. A narrower model needs more.
        "initializer_range": round((0.4 / values[0]) ** 0.5, 4),
    }
    for name, values in {
        "llama-10m": (384, 5, 6, 6, 1024, 4096, 256, True),
        "llama-30m": (512, 8, 8, 8, 1408, 8192, 512, True),
        "llama-125m": (768, 16, 12, 4, 2048, 32768, 1024, True),
        "llama-350m": (1024, 28, 16, 4, 2816, 32768, 2048, True),
        "llama-1b": (2048, 22, 32, 4, 5632, 32768, 2048, True),
        "llama-3b": (3072, 28, 24, 8, 8192, 65536, 2048, True),
        "llama-8b": (4096, 32, 32, 8, 14336, 128256, 2048, False),
    }.items()
}


class TokenizerOptions(Options):
    """The options for the tokenizer of a model that is pre-trained from scratch."""

    title = "Base model and pre-training"

    tokenizer: PathText = None
    """For pre-training from scratch: use this other model's tokenizer. Default: MODEL's own."""

    vocab_size: int | None = Field(None, gt=256, le=2**20)
    """For pre-training from scratch: train a byte-level BPE tokenizer of this size on the data."""


class ModelGroup(Group, TokenizerOptions):
    """The model that a run starts from."""

    name: PathText = Field(None, alias="model")
    """The base model: a Hub id, `hf://id`, a folder, or a size such as `llama-10m`."""

    revision: str | None = None
    """The base model's branch, tag or commit on the Hub."""

    initial_adapter: PathText = None
    """The adapter to train further. Naming it as `model` sets this, and makes its base the
    `model`."""

    architecture: dict[str, Any] | None = None
    """The values of a transformers config, for a model to pre-train from scratch."""

    from_scratch: bool = False
    """Pre-train from random weights, taking only MODEL's architecture and tokenizer. It implies
    `--method full`."""

    method: Literal["lora", "full"] = "lora"
    """Which weights train: a LoRA adapter, or all of them (full fine-tuning). `qlora` is accepted
    too, for LoRA with `--quantize nf4`."""

    quantize: Literal["nf4", "int8"] | None = None
    """Quantise the frozen weights, which changes the result. `nf4` holds them in 4 bits to save
    memory (QLoRA), and `int8` multiplies in 8 bits for speed."""

    add_tokens: Texts = Field(None, min_length=1)
    """Tokens to add to the tokenizer. Their embeddings train, with LoRA too."""

    train_vision: bool = False
    """Also train the vision tower and its projector, by LoRA or in full as `method` says. Without
    it they are frozen, and run only once for each image."""

    @property
    def preset(self) -> dict[str, Any]:
        """The preset architecture that MODEL names, unless a model's folder has that name."""
        name = self.name or ""
        return SIZES[name] if name in SIZES and not Path(name, "config.json").exists() else {}

    @property
    def is_new(self) -> bool:
        """Whether the options call for a new model instead of pretrained weights."""
        return self.from_scratch or bool(self.preset) or self.architecture is not None


class LoraGroup(Group):
    """The adapter that `--method lora` trains."""

    title = "LoRA"

    rank: int = Field(16, ge=1, le=4096)
    """The LoRA rank, r."""

    alpha: float = Field(32, gt=0)
    """The LoRA alpha: the update is scaled by alpha / rank."""

    dropout: float = Field(0.0, ge=0, lt=1)
    """The dropout probability on LoRA's input."""

    target_modules: list[str] | None = Field(None, min_length=1)
    """The layers that LoRA adapts, as `q_proj,v_proj`, or `experts` for a mixture's experts.
    Default: all linear layers and experts, but no router."""

    dora: bool = False
    """Use DoRA: LoRA with a trained length for each row."""

    rslora: bool = False
    """Use rank-stabilised LoRA: scale the update by alpha / sqrt(rank)."""

    train_embeddings: bool = False
    """With LoRA, train the whole of the embeddings and the LM head too."""

    @field_validator("target_modules", mode="before")
    @classmethod
    def _split_names(cls, value: object) -> object:
        names = as_words(value)
        return None if names == ["all-linear"] else names
