"""The interface of a forward pass on packs, the plain path, and what both read in a config."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Self

import torch
import transformers
from torch import Tensor
from torch.nn import functional as F

from tunesmith.backends.devices import Compute
from tunesmith.models.build import quietly
from tunesmith.models.layers import Linear, swap_linear
from tunesmith.models.structure import decoder_of, largest
from tunesmith.models.weights import sharding
from tunesmith.ops.attention import AttentionSpec
from tunesmith.ops.kernels import REFERENCE, Kernels, Sizes
from tunesmith.ops.loss import Head, Shaping
from tunesmith.ops.outputs import Outputs, TopK, top_k_of
from tunesmith.ops.pack import Pack

_CONVOLUTIONS = ("linear_conv_kernel_dim", "conv_L_cache", "mamba_d_conv", "conv_kernel")


class Forward(ABC):
    """A model's forward pass on packs. It knows nothing of the loss that will be taken."""

    name: ClassVar[str]  # as a run's summary gives it
    kernels: Kernels = REFERENCE

    def __init__(self, model: Any, compute: Compute) -> None:
        self.model, self.compute = model, compute
        self.decoder = decoder_of(model)
        self.config = model.config.get_text_config(decoder=True)
        # The coefficient of a mixture of experts' load-balancing loss.
        self.router_weight: float = getattr(self.config, "router_aux_loss_coef", None) or 0.0

    def __call__(self, pack: Pack) -> Outputs:
        """Run the model on a pack, which is on its device."""
        with quietly(), self.compute.autocast():
            return self._outputs(pack)

    @torch.no_grad()
    def scores(self, pack: Pack) -> tuple[Tensor, Tensor]:
        """Each target's log-probability, and what greedy decoding would write in its place."""
        return self(pack).scores()

    def engage(self) -> None:  # noqa: B027
        """Make the model ready for packs again, after `release`."""

    def release(self) -> None:  # noqa: B027
        """Leave the model fit for transformers' own `generate`."""

    @property
    def is_sharded(self) -> bool:
        """Whether FSDP holds the weights, so that all workers must run the same passes."""
        return sharding.is_sharded(self.model)

    @property
    def head(self) -> Head:
        """The model's head, with whatever its family does to the logits."""
        layer = self.model.get_output_embeddings()
        weight = layer.matrix() if isinstance(layer, Linear) else layer.weight
        return self._head_of(weight, layer.bias)

    def _head_of(self, weight: Tensor, bias: Tensor | None) -> Head:
        config = self.config
        multiplier = getattr(config, "logit_scale", None) or 1.0  # Cohere
        multiplier *= getattr(config, "lm_head_multiplier", None) or 1.0  # Falcon-H1
        divisor = getattr(config, "logits_scaling", None) or 1.0  # Granite
        softcap = getattr(config, "final_logit_softcapping", None)  # Gemma
        how = (self.compute.multiply, self.compute.dtype, self.kernels.cross_entropy)
        return Head(weight, bias, Shaping(multiplier / divisor, softcap), *how)

    @abstractmethod
    def _outputs(self, pack: Pack) -> Outputs: ...


def attention_spec(query: Tensor, options: dict[str, Any]) -> AttentionSpec:
    """How a layer attends, from the options that transformers hands an attention function.

    transformers makes no mask for a function that it does not know, so the window is ours to apply.
    """
    if options.get("indices") is not None:
        raise ValueError("its attention picks some of the keys")
    scaling = options.get("scaling")
    return AttentionSpec(
        scale=query.shape[-1] ** -0.5 if scaling is None else scaling,
        window=options.get("sliding_window"),
        softcap=options.get("softcap"),
        sinks=options.get("s_aux"),
    )


def sizes_of(config: transformers.PreTrainedConfig) -> Sizes:
    """The dimensions that a model's kernels are compiled for."""
    config = config.get_text_config(decoder=True)

    def size(*names: str, default: int) -> int:
        return largest(config, *names) or default

    width = size("hidden_size", "d_model", "n_embd", default=1)
    heads = size("num_attention_heads", default=1)
    key_dim = size("qk_head_dim", "head_dim", default=width // heads)
    parts = ("num_key_heads", "num_value_heads", "key_head_dim", "value_head_dim")
    linear = tuple(largest(config, f"linear_{part}") for part in parts)
    inner = size("intermediate_size", default=4 * width)
    count = largest(
        config, "num_experts", "num_local_experts", "n_routed_experts", "moe_num_experts"
    )
    return Sizes(
        width=width,
        inner=inner,
        heads=heads,
        kv_heads=size("num_key_value_heads", default=heads),
        key_dim=key_dim,
        value_dim=size("v_head_dim", default=key_dim),
        vocabulary=config.vocab_size,
        delta_rule=linear if all(linear) else (),
        experts=(count, size("moe_intermediate_size", default=inner)) if count else (),
        has_softcap=bool(getattr(config, "attn_logit_softcapping", None)),
        has_sinks=config.model_type == "gpt_oss",  # no config says so; the probe proves any others
        convolution=largest(config, *_CONVOLUTIONS),
    )


def rope_thresholds(config: transformers.PreTrainedConfig) -> tuple[int, ...]:
    """The lengths past which LongRoPE changes for every token in a forward pass."""
    rope = getattr(config, "rope_parameters", None) or {}
    kinds = [rope, *(value for value in rope.values() if isinstance(value, dict))]
    long = (kind for kind in kinds if kind.get("rope_type") == "longrope")
    return tuple(sorted({kind["original_max_position_embeddings"] for kind in long}))


class PlainForward(Forward):
    """The plain path: stock transformers, with all logits. A pack must hold only one sequence."""

    name = "plain"

    def __init__(self, model: Any, compute: Compute) -> None:
        super().__init__(model, compute)
        head = model.get_output_embeddings()
        if compute.backend.pads_packs and type(head) is torch.nn.Linear:
            # On a Mac only the back end's matmul gets its gradient's sum over the vocabulary right.
            name = next(name for name, module in model.named_modules() if module is head)
            swap_linear(model, name, compute.multiply)

    def _outputs(self, pack: Pack) -> "PlainOutputs":
        (sequence,), tokens = pack.sequences, pack.segments[0].own  # without any padding
        output = self.model(input_ids=pack.ids[None, :tokens], use_cache=False)
        balance = getattr(output, "aux_loss", None)
        return PlainOutputs(
            pack.unpad(output.logits[0, pack.target_rows[: len(pack.labels)]]).float(),
            pack.labels,
            0.0 if balance is None else self.router_weight * sequence.targets * pack.unpad(balance),
        )


@dataclass(frozen=True, slots=True)
class PlainOutputs:
    """Outputs as the logits themselves. These are the formulas that the fused losses must match."""

    logits: Tensor  # [targets, vocabulary]
    labels: Tensor  # [targets]
    balance: Tensor | float

    def cross_entropy(self, weights: Tensor | None = None) -> Tensor:
        losses = -self.logprobs()
        return (losses if weights is None else losses * weights.detach()).sum()

    def logprobs(self) -> Tensor:
        return -F.cross_entropy(self.logits, self.labels, reduction="none")

    def kl(self, other: Self | TopK, symmetric: bool = False) -> Tensor:
        if isinstance(other, TopK):
            return other.kl_to(top_k_of(self.logits, other.ids, other.vocabulary)).sum()
        return kl_of(self.logits.log_softmax(-1), other.logits.log_softmax(-1), symmetric).sum()

    def tempered(self, temperature: float) -> Self:
        return replace(self, logits=self.logits / temperature)

    def top_k(self, k: int | Tensor, vocabulary: int) -> TopK:
        return top_k_of(self.logits.detach(), k, vocabulary)

    def scores(self) -> tuple[Tensor, Tensor]:
        return self.logprobs().detach(), self.logits.argmax(-1)

    def router_loss(self) -> Tensor | float:
        return self.balance


def kl_of(log_p: Tensor, log_q: Tensor, symmetric: bool) -> Tensor:
    """KL(q || p) over the last dimension, plus KL(p || q) if `symmetric`. `q` is a constant."""
    log_q = log_q.detach()
    weights = log_q.exp() - log_p.exp() if symmetric else log_q.exp()
    return (weights * (log_q - log_p)).sum(-1)
