"""The probe: choosing a forward pass, by proving it against stock transformers on this device.

It works on a tiny copy of the model. Only `needs_fp32` runs the real weights.
"""

import logging
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import astuple, dataclass, replace
from functools import partial
from typing import Any

import torch
import transformers
from torch import Tensor, nn
from torch.random import fork_rng
from torch.utils._python_dispatch import TorchDispatchMode
from transformers import PreTrainedConfig

from tunesmith import progress, storage
from tunesmith.backends.devices import Compute, without_tf32
from tunesmith.backends.kernels import choose_kernels
from tunesmith.backends.memory import CPU, needing_room
from tunesmith.config import MemoryOptions
from tunesmith.errors import ModelError, TunesmithError, gist
from tunesmith.models.build import build_skeleton
from tunesmith.models.forward import blocks, tiny_config
from tunesmith.models.forward.base import Forward, PlainForward, sizes_of
from tunesmith.models.forward.packed import Fusion, PackedForward
from tunesmith.models.forward.rehearsal import DECODED, Recipe, Rehearsal, errors
from tunesmith.models.forward.xla import XlaForward
from tunesmith.models.sources import ModelSource
from tunesmith.models.structure import decoder_layers, drop_towers, experts_per_token
from tunesmith.models.weights.placement import Placement
from tunesmith.ops.pack import Pack

log = logging.getLogger(__name__)

# Relative errors. In fp32 a leak or a wrong window gives 0.01 or more. In half precision the limit
# is a multiple of the error that stock transformers makes on the same step in the same precision.
_FP32_TOLERANCE, _TIMES_STOCK_ERROR, _INT8_TOLERANCE = 1e-4, 2.0, 0.08
_INT16_TOLERANCE = 4e-3  # about a tenth of what bf16 is allowed
_MOST_PARAMETERS = 30_000_000
# Other kinds, such as sparse attention, may differ only on sequences longer than a rehearsal's.
_KNOWN_LAYERS = {"full_attention", "sliding_attention", "chunked_attention", "attention"}
_KNOWN_LAYERS |= {"linear_attention", "conv", "mamba", "hybrid", "mlp", "moe"}
# If a module uses only these operators and matches a fused block on random inputs, it does on all.
# One that clamps large values, or scales far positions, would pass a small trial and then differ.
_SMOOTH = {"add", "sub", "mul", "neg", "cat", "bmm", "_softmax"}
_SMOOTH |= {"clone", "_to_copy", "_unsafe_view"}
_FP16_LIMIT = torch.finfo(torch.float16).max / 2  # other data, and training itself, need some room


@dataclass(frozen=True, slots=True)
class ForwardChoice:
    """A kind of forward pass with what it may fuse. Call it with a model to make the pass."""

    kind: type[Forward]
    fusion: Fusion = Fusion()  # noqa: RUF009
    objection: str | None = None  # why the fastest choice was not taken

    def __call__(self, model: Any, compute: Compute) -> Forward:
        if self.kind is PackedForward:
            return PackedForward(model, compute, self.fusion)
        return self.kind(model, compute)


def choose_forward(
    config: PreTrainedConfig, compute: Compute, asked: str, recipe: Recipe
) -> ForwardChoice:
    """The fastest forward pass that is proved for this model, device and recipe, with a notice."""
    if asked == "plain":
        return ForwardChoice(PlainForward)
    choice = prove(config, compute, recipe, cached=True)
    subject = f"This {config.model_type} model"
    if choice.kind is PlainForward and compute.backend.has_fixed_shapes:
        problem = f"{subject} cannot be trained through XLA: {choice.objection}."
        raise ModelError(problem, "Use another --device.")
    if choice.kind is PlainForward:
        log.warning(
            f"{subject} takes the plain path, one example at a time, which is exact but slower: "
            f"{choice.objection}."
        )
    elif choice.objection:
        log.warning(f"{subject} runs without one of its speed-ups: {choice.objection}.")
    return choice


def prove(
    config: PreTrainedConfig, compute: Compute, recipe: Recipe, cached: bool = False
) -> ForwardChoice:
    """The first of the fast path's forms whose rehearsal agrees with stock transformers.

    Only a comparison that ran to its end is `cached`. An error may be transient, so is not.
    """
    text, backend = config.get_text_config(decoder=True), compute.backend
    if others := sorted(set(getattr(text, "layer_types", None) or ()) - _KNOWN_LAYERS):
        return ForwardChoice(PlainForward, objection=f"its {others[0]} layers cannot be packed")
    if backend.has_fixed_shapes and experts_per_token(text):
        objection = "its experts get another number of tokens in each pass"
        return ForwardChoice(PlainForward, objection=objection)

    def found(what: object, work: Any) -> Any:
        versions = (storage.code_digest(), transformers.__version__, backend.fingerprint())
        key = storage.digest(versions, str(compute), config.to_dict() | {"_name_or_path": ""}, what)
        return storage.remembered("probes", key, work) if cached else work()

    faults: list[str] = []
    fusions = [Fusion()]
    if backend.fuses_blocks:
        with _noting(faults, compute):
            kernels = choose_kernels(backend, compute.dtype, sizes_of(config))
            fusions[:0] = [Fusion(kernels=kernels)] if kernels.names else []
            fused = found("blocks", lambda: sorted(matching_blocks(_tiny(config))))
            fusions[:0] = [Fusion(frozenset(fused), kernels)] if fused else []
    for fusion in fusions:
        choice = ForwardChoice(XlaForward if backend.has_fixed_shapes else PackedForward, fusion)
        what = (astuple(recipe), sorted(fusion.blocks), fusion.kernels.names)
        with _noting(faults, compute):
            wrong = found(what, partial(_compare, config, compute, recipe, choice))
            faults += wrong.values()
            if wrong.keys() <= {DECODED}:
                fusion = replace(fusion, has_kv_cache=fusion.has_kv_cache and not wrong)
                return replace(choice, fusion=fusion, objection=next(iter(faults), None))
    return ForwardChoice(PlainForward, objection=faults[0])


def check_update(device: torch.device) -> str | None:
    """An objection if AdamW moves weights on `device` unlike on the CPU, as on some Macs."""
    results = []
    for place in (CPU, device):
        weight = nn.Parameter(torch.linspace(-1, 1, 96).view(8, 12).to(place))
        optimizer = torch.optim.AdamW([weight], lr=0.1, fused=place is device)
        for _ in range(3):
            weight.grad = weight.detach().sin()
            optimizer.step()
        results.append(weight.detach().cpu())
    return None if torch.allclose(results[0], results[1], atol=1e-4) else "AdamW's update is wrong"


def _compare(
    config: PreTrainedConfig, compute: Compute, recipe: Recipe, choice: ForwardChoice
) -> dict[str, str]:
    """For each result that is too far from stock transformers', a sentence that says so."""
    wrong: dict[str, str] = {}
    # A GPU's delta rule is compiled and tuned for each size, so it is rehearsed at the real one.
    is_tuned = "delta_rule" in choice.fusion.kernels.names and not compute.backend.is_host
    keeps = tiny_config.DELTA_RULE_SIZES if is_tuned else frozenset()
    # fp32 shows any fault in the logic; half precision also runs the kernels that only it uses.
    for trial in dict.fromkeys([replace(compute, precision="fp32"), compute]):
        allowed = _FP32_TOLERANCE + _INT16_TOLERANCE * (trial.precision == "int16")
        allowed += _INT8_TOLERANCE * (recipe.quantize == "int8")
        rounds = trial.precision != "fp32" or recipe.quantize == "int8"  # and might change a route
        rehearsal = Rehearsal(_tiny(config, rounds, keeps), recipe, trial)
        expected = rehearsal.stock("fp32")
        usual = errors(rehearsal.stock(trial.precision), expected) if trial.is_half else {}
        for name, error in errors(rehearsal.ours(choice), expected).items():
            if not error <= allowed + _TIMES_STOCK_ERROR * usual.get(name, 0):
                text = f"in {trial.precision}, packed {name} differ from stock ones by {error:.2%}"
                wrong.setdefault(name, text)
        if wrong.keys() - {DECODED}:
            break
    return wrong


def _tiny(config: PreTrainedConfig, *how: Any) -> PreTrainedConfig:
    tiny = tiny_config.shrink(config, *how)
    if sum(p.numel() for p in drop_towers(build_skeleton(tiny)).parameters()) > _MOST_PARAMETERS:
        raise ValueError("its config cannot be made small enough")
    return tiny


@contextmanager
def _noting(faults: list[str], compute: Compute) -> Iterator[None]:
    """Run a trial without TF32 and apart from the caller's random state. An error is a fault."""
    room = needing_room(compute.device.type, "test even a tiny copy of the model")
    try:
        with (
            room,
            without_tf32(),
            torch.inference_mode(False),
            torch.enable_grad(),
            fork_rng(devices=[]),
        ):
            yield
    except TunesmithError:
        raise
    except Exception as error:  # whatever a model's own code raises
        faults.append(f"a small copy of it failed on the fast path ({gist(error)})")


@torch.no_grad()
def matching_blocks(tiny: PreTrainedConfig) -> frozenset[str]:
    """The names of the blocks that leave a tiny model's results as they are, on the CPU in fp32."""
    model, pack = tiny_config.lively_model(tiny), Pack.of(tiny_config.sequences())
    operations = _own_operations(model, pack.ids[: pack.segments[0].own])
    modules = defaultdict(list)
    for block, module in blocks.candidates(model):
        modules[block].append(module)

    def scores(*names: str) -> torch.Tensor:
        fusion = Fusion(frozenset(names))
        forward = PackedForward(model, Compute(CPU, "fp32"), fusion)
        try:
            return forward.scores(pack)[0]
        finally:
            forward.release()

    def matches(block: str) -> bool:
        try:
            return torch.allclose(scores(block), expected, atol=1e-4)
        except (AttributeError, KeyError, RuntimeError, TypeError, ValueError):  # other arguments
            return False

    expected = scores()
    smooth = [block for block in modules if all(operations[m] <= _SMOOTH for m in modules[block])]
    return frozenset(filter(matches, smooth))


def _own_operations(model: nn.Module, ids: torch.Tensor) -> dict[nn.Module, set[str]]:
    """The ATen operators, other than views, that each module calls itself in a stock pass."""
    operations: dict[nn.Module, set[str]] = defaultdict(set)
    running: list[nn.Module] = [model]

    class Recorder(TorchDispatchMode):
        def __torch_dispatch__(self, func: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
            if not func.is_view:
                operations[running[-1]].add(func.overloadpacket.__name__)
            return func(*args, **kwargs or {})

    def leave(*_: object) -> None:
        running.pop()

    hooks = [m.register_forward_pre_hook(lambda m, _: running.append(m)) for m in model.modules()]
    hooks += [module.register_forward_hook(leave) for module in model.modules()]
    with Recorder():  # type: ignore[no-untyped-call]
        model(input_ids=ids[None], use_cache=False)
    for hook in hooks:
        hook.remove()
    return operations


def needs_fp32(
    base: ModelSource,
    compute: Compute,
    forward: Callable[[nn.Module, Compute], Forward],
    pack: Pack,
    learns: bool = False,
) -> bool:
    """Whether fp16 overflows on `pack`, or nearly does, as in Gemma 3. If so, the user is told.

    The real weights are downloaded and streamed, so memory is needed for only two layers. If every
    weight `learns`, they are tried as they will then be held, in fp32 under autocast.
    """

    def overflows() -> bool:
        placement = Placement(base, compute, learns=learns)
        run, layers = forward(placement.model, compute), decoder_layers(placement.model)
        with progress.hidden():
            placement.apply(MemoryOptions(stream_layers=len(layers)), len(pack.ids))
        sound: list[Tensor] = []
        with progress.task("Trying fp16", len(layers)) as task:

            def look(layer: nn.Module, inputs: Any, output: Any) -> None:
                hidden = output if isinstance(output, Tensor) else output[0]
                limit = _FP16_LIMIT if hidden.dtype == torch.float16 else torch.inf
                sound.append(hidden.abs().max() < limit)  # false for NaN too
                task.advance()

            for layer in layers:
                layer.register_forward_hook(look)
            logprobs, _ = run.scores(pack.to(compute.device))
        return not torch.stack([*sound, logprobs.isfinite().all()]).all()

    setting = (storage.code_digest(), compute.backend.fingerprint(), base.revision(), learns)
    key = storage.digest(setting, pack.ids.tolist())
    try:
        with needing_room(compute.device.type, f"try {base.name}"):
            found = storage.remembered("overflows", key, overflows)
    finally:
        compute.backend.release()
    if found:
        log.warning(
            f"{base.name} has activations too large for fp16, and this GPU has no bf16. "
            "It runs in fp32, which is slower and needs more memory."
        )
    return found
