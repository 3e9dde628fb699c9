"""Proof that the fast path computes what stock transformers does, for this model and device."""

import logging
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import numpy as np
import torch
import transformers
from torch import Tensor, nn

from tunesmith import storage
from tunesmith.errors import FitError, ModelError, gist
from tunesmith.hardware.devices import Compute
from tunesmith.hardware.matmul import identify
from tunesmith.hardware.memory import CPU, is_out_of_memory
from tunesmith.models.build import build_model, build_skeleton
from tunesmith.models.forward import tiny_config
from tunesmith.models.forward.base import Forward
from tunesmith.models.forward.packed import PackedForward
from tunesmith.models.forward.plain import PlainForward
from tunesmith.models.forward.xla import XlaForward
from tunesmith.ops.pack import Pack
from tunesmith.ops.sequence import TokenSequence

log = logging.getLogger(__name__)

# The gradient's relative error. In fp32 a leak or a wrong window gives 0.01 or more.
_TOLERANCE = {"fp32": 1e-4, "bf16": 0.25, "fp16": 0.1}
_MOST_PARAMETERS = 30_000_000
_ATTENTION_ONLY = {"full_attention", "sliding_attention", "chunked_attention", "attention"}


def choose_forward(
    config: transformers.PreTrainedConfig, compute: Compute, asked: str
) -> type[Forward]:
    """The fastest forward pass that is proved for this model on this device."""
    if asked == "plain":
        return PlainForward
    is_compiled = compute.device.type == "xla"
    if objection := find_objection(config, compute, cached=True):
        if is_compiled:
            raise ModelError(
                f"This {config.model_type} model cannot be trained through XLA: {objection}.",
                "Use another --device.",
            )
        log.warning(
            f"This {config.model_type} model takes the plain path, one example at a time, "
            f"which is exact but slower: {objection}."
        )
        return PlainForward
    return XlaForward if is_compiled else PackedForward


def find_objection(
    config: transformers.PreTrainedConfig, compute: Compute, cached: bool = False
) -> str | None:
    """Why the fast path cannot be trusted here, or None if it can.

    Only a comparison that ran to its end is `cached`. An error may pass, so it is tried again.
    """
    kinds = getattr(config.get_text_config(decoder=True), "layer_types", None) or ()
    if others := sorted(set(kinds) - _ATTENTION_ONLY):
        return f"it is a hybrid, and its {others[0]} layers would carry state between examples"
    if compute.device.type == "xla" and getattr(config, "num_experts_per_tok", None):
        return "its experts get another number of tokens in each pass"
    versions = (storage.code_digest(), transformers.__version__, identify(compute.device))
    key = storage.digest(versions, str(compute), config.to_dict() | {"_name_or_path": ""})
    probe = partial(_probe, config, compute)
    try:
        return storage.remembered("probes", key, probe) if cached else probe()
    except Exception as error:  # whatever a model's own code raises
        if is_out_of_memory(error):
            raise FitError(
                f"There is too little free memory on {compute.device.type} to test even a tiny "
                "copy of the model.",
                "Close other programs, and run the command again.",
            ) from error
        return f"a small copy of it failed on the fast path ({gist(error)})"


def _probe(config: transformers.PreTrainedConfig, compute: Compute) -> str | None:
    tiny = tiny_config.shrink(config)
    if sum(p.numel() for p in build_skeleton(tiny).parameters()) > _MOST_PARAMETERS:
        return "its config cannot be made small enough to test"
    with torch.inference_mode(False), torch.random.fork_rng(devices=[]), _without_tf32():
        return _compare(tiny, compute)


def check_update(device: torch.device) -> str | None:
    """Whether AdamW moves weights on `device` as on the CPU, which some MPS versions get wrong."""
    results = []
    for place in (CPU, device):
        weight = nn.Parameter(torch.linspace(-1, 1, 96).view(8, 12).to(place))
        optimizer = torch.optim.AdamW([weight], lr=0.1, fused=place is device)
        for _ in range(3):
            weight.grad = weight.detach().sin()
            optimizer.step()
        results.append(weight.detach().cpu())
    return None if torch.allclose(results[0], results[1], atol=1e-4) else "AdamW's update is wrong"


@contextmanager
def _without_tf32() -> Iterator[None]:
    before = torch.get_float32_matmul_precision()
    torch.set_float32_matmul_precision("highest")
    try:
        yield
    finally:
        torch.set_float32_matmul_precision(before)


def _compare(config: transformers.PreTrainedConfig, compute: Compute) -> str | None:
    sequences = _sequences()
    reference = Compute(CPU, "fp32")
    expected = _gradient(PlainForward, config, reference, ([s] for s in sequences))
    # fp32 shows any fault in the logic; half precision also runs the kernels that only it uses.
    for trial in {Compute(compute.device, "fp32", compute.matmul): 0, compute: 0}:
        found = _gradient(
            XlaForward if trial.device.type == "xla" else PackedForward, config, trial, [sequences]
        )
        error = max(float((f - e).norm() / e.norm()) for f, e in zip(found, expected, strict=True))
        if not error <= _TOLERANCE[trial.precision]:
            return f"in {trial.precision}, packed gradients differ from stock ones by {error:.1%}"
    return None


def _gradient(
    make_forward: Callable[[nn.Module, Compute], Forward],
    config: transformers.PreTrainedConfig,
    compute: Compute,
    packs: Iterable[list[TokenSequence]],
) -> tuple[Tensor, Tensor]:
    """The loss, and the gradients of all weights as one vector."""
    model: Any = _lively_model(config).to(compute.device)
    model.tie_weights()  # XLA's move makes two of a tied pair
    forward = make_forward(model, compute)
    outputs = [forward(Pack.of(sequences).to(compute.device)) for sequences in packs]
    loss = torch.stack([one.cross_entropy() + one.router_loss() for one in outputs]).sum()
    gradients = torch.autograd.grad(loss, list(model.parameters()), materialize_grads=True)
    both = torch.cat([loss.detach()[None], *(gradient.flatten() for gradient in gradients)]).cpu()
    return both[0], both[1:]


def _lively_model(config: transformers.PreTrainedConfig) -> nn.Module:
    """A model with large random weights. With the usual small ones, a fault would not show."""
    torch.default_generator.manual_seed(0)
    model = build_model(config, attention="eager")
    for weight in model.parameters():
        if weight.ndim > 1:
            weight.normal_(std=weight.shape[-1] ** -0.5)
        else:
            weight.add_(torch.randn_like(weight), alpha=0.1)
    return model.requires_grad_(True)


def _sequences() -> list[TokenSequence]:
    """Sequences longer than the window, with long and short shared prefixes, a copy and a loner."""
    first, second, third = np.random.default_rng(0).integers(2, tiny_config.VOCABULARY, (3, 24))
    rows = [first, first, [*first[:16], *second[:4]], [*first[:3], *third], second[:13]]
    return [TokenSequence(np.array(r, np.int32), np.arange(len(r)) % 5 > 0) for r in rows]
