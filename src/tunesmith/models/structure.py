"""Finding a model's parts in the built model: its decoder, layers, experts and mixers."""

import inspect
import re
import sys
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from types import FunctionType
from typing import Any

import transformers
from torch import nn
from transformers.pytorch_utils import Conv1D

from tunesmith.ops.recurrence import unwrapped

# By class, exactly: routers and grouped or ternary layers subclass nn.Linear too.
_LINEARS = {"Linear", "Conv1D", "FalconLinear"}
ROUTES = ("num_experts_per_tok", "top_k_experts", "moe_topk", "moe_k")  # experts per token
# What a mixer's forward pass calls on its way to the convolution and the recurrence.
_MIXER_STEPS = {"causal_conv1d_forward", "mamba2_scan_forward"}
_DELTA_RULES = {"torch_chunk_gated_delta_rule", "torch_recurrent_gated_delta_rule"}
_DELTA_RULES |= {"chunk_kimi_delta_attention", "recurrent_kimi_delta_attention"}
_WRAPPERS = re.compile(r"^((model|language_model|text_model)\.)+")


def is_multimodal(config: transformers.PreTrainedConfig) -> bool:
    """Whether a config describes more than a text model."""
    return config.get_text_config(decoder=True) is not config


def decoder_of(model: Any) -> Any:
    """The text decoder: the innermost transformers model that has the input embeddings."""
    table = model.get_input_embeddings()
    models = (m for m in model.modules() if isinstance(m, transformers.PreTrainedModel))
    return [m for m in models if any(part is table for part in m.modules())][-1]


def decoder_layers(model: Any) -> list[nn.Module]:
    """The decoder's transformer layers: its largest list of modules."""
    stacks = [m for m in decoder_of(model).modules() if isinstance(m, nn.ModuleList)]
    return list(max(stacks, key=lambda stack: sum(p.numel() for p in stack.parameters())))


def towers_of(model: Any) -> dict[str, nn.Module]:
    """The encoders of images and sound, and their projectors, by name. Text never reaches them."""
    if not is_multimodal(model.config):
        return {}
    needed = {decoder_of(model), model.get_output_embeddings()}

    def below(module: nn.Module, prefix: str) -> Iterator[tuple[str, nn.Module]]:
        for name, child in module.named_children():
            if needed.isdisjoint(child.modules()):
                yield prefix + name, child
            elif child not in needed:
                yield from below(child, f"{prefix}{name}.")

    return dict(below(model, ""))


def vision_towers(model: Any) -> dict[str, nn.Module]:
    """The encoder of images and its projector, by name."""
    return {name: tower for name, tower in towers_of(model).items() if "audio" not in name}


def vision_layers(model: Any) -> dict[str, nn.Module]:
    """The linear layers of the vision tower and its projector."""
    return {
        name: module
        for prefix, tower in vision_towers(model).items()
        for name, module in tower.named_modules(prefix=prefix)
        if type(module).__name__ in _LINEARS
    }


def drop_towers(model: Any) -> Any:
    """Take the towers out of a model."""
    for name in towers_of(model):
        assign(model, name, None)
    return model


def assign(model: nn.Module, name: str, value: nn.Module | nn.Parameter | None) -> None:
    """Set a module or a parameter by its dotted name. Unlike `set_submodule`, it allows None."""
    parent, _, own = name.rpartition(".")
    setattr(model.get_submodule(parent), own, value)


def bare_name(name: str) -> str:
    """A module's or a tensor's name, the same in a text-only class and in a multimodal one."""
    return _WRAPPERS.sub("", name)


def linear_layers(model: Any) -> dict[str, nn.Module]:
    """The text decoder's linear layers, without the head."""
    head = model.get_output_embeddings()
    return {
        name: module
        for name, module in _in_decoder(model)
        if type(module).__name__ in _LINEARS and module is not head
    }


def shape_of(layer: nn.Module) -> tuple[int, int]:
    """A linear layer's numbers of outputs and inputs."""
    rows, columns = layer.get_parameter("weight").shape
    transposed = isinstance(layer, Conv1D) or getattr(layer, "transposed", False)
    return (columns, rows) if transposed else (rows, columns)


def expert_stacks(model: Any) -> dict[str, Any]:
    """The module that owns each stack: a 3-D parameter with one matrix for each expert."""
    return {
        f"{name}.{stack}": module
        for name, module in _in_decoder(model)
        if hasattr(module, "has_gate") and hasattr(module, "is_transposed")
        for stack in stack_names(module)
    }


def stack_names(experts: Any) -> tuple[str, str]:
    """The names of the two stacks in a module of experts, in the order in which they run."""
    return "gate_up_proj" if experts.has_gate else "up_proj", "down_proj"


def stack_shape(model: Any, name: str) -> tuple[int, int, int]:
    """A stack's numbers of experts, outputs and inputs."""
    experts, rows, columns = model.get_parameter(name).shape
    transposed = model.get_submodule(name.rpartition(".")[0]).is_transposed
    return (experts, columns, rows) if transposed else (experts, rows, columns)


def mixers_of(model: Any) -> list[Any]:
    """The modules that mix tokens by a convolution or a recurrence, as Mamba's and DeltaNet's."""
    return [
        module
        for _, module in _in_decoder(model)
        if any(isinstance(child, nn.Conv1d) for child in module.children())
    ]


def with_names(mixer: nn.Module, meanings: Mapping[str, Any]) -> Callable[..., Any]:
    """A mixer's own forward pass, in which some of its module's global names mean other things.

    It gets globals of its own, so nothing changes for any other model in the process.
    """
    forward = inspect.unwrap(type(mixer).forward)
    names = {**forward.__globals__, **meanings}

    def rebound(own: Any) -> FunctionType:
        bound = FunctionType(own.__code__, names, own.__name__, own.__defaults__, own.__closure__)
        bound.__kwdefaults__ = own.__kwdefaults__
        return bound

    names |= {name: rebound(unwrapped(names[name])) for name in _MIXER_STEPS & names.keys()}
    return partial(rebound(forward), mixer)


def keep_mixers_in_torch(model: Any) -> None:
    """Keep a model's mixers from calling flash-linear-attention, if transformers has imported it.

    transformers would call it unchecked, in any precision, and in release 5.17 on a CPU too.
    """
    for mixer in mixers_of(model) if sys.modules.get("fla") else ():
        names = vars(sys.modules[type(mixer).__module__])
        in_torch = {name: unwrapped(names[name]) for name in _DELTA_RULES & names.keys()}
        if in_torch:
            mixer.forward = with_names(mixer, in_torch)


def state_values(model: Any) -> int:
    """The values that the mixers carry from token to token, for one sequence."""
    total = 0
    for mixer in mixers_of(model):
        total += sum(m.weight.numel() for m in mixer.children() if isinstance(m, nn.Conv1d))
        total += getattr(mixer, "value_dim", 0) * getattr(mixer, "head_k_dim", 0)
        total += getattr(mixer, "intermediate_size", 0) * getattr(mixer, "ssm_state_size", 0)
    return total


def table_names(model: Any) -> tuple[str, str]:
    """The names of the input embeddings and of the head."""
    names = {module: name for name, module in model.named_modules()}
    return names[model.get_input_embeddings()], names[model.get_output_embeddings()]


def has_tied_head(model: Any) -> bool:
    """Whether the head and the input embeddings are one parameter."""
    return model.get_input_embeddings().weight is model.get_output_embeddings().weight


def tied_names(model: Any) -> list[list[str]]:
    """Each parameter's names. Tied embeddings have two."""
    names = defaultdict(list)
    for name, parameter in model.named_parameters(remove_duplicate=False):
        names[id(parameter)].append(name)
    return list(names.values())


def stored_buffers(model: Any) -> dict[str, Any]:
    """The buffers that are saved with a model's weights."""
    stored = model.state_dict().keys()
    return {name: buffer for name, buffer in model.named_buffers() if name in stored}


def largest(config: Any, *names: str) -> int:
    """The first of the named sizes that a text config has, at its largest in any layer, or 0."""
    each = list(config.per_layer_config) if getattr(config, "is_heterogeneous", False) else [config]
    for name in names:
        values = [getattr(layer, name, None) for layer in each]
        values = [v for value in values for v in (value if isinstance(value, list) else [value])]
        if size := max([0, *(value for value in values if isinstance(value, int))]):
            return size
    return 0


def experts_per_token(config: Any) -> int:
    """The number of experts that a token goes through, or 0 in a dense model."""
    return largest(config, *ROUTES)


def _in_decoder(model: Any) -> Iterator[tuple[str, Any]]:
    inside = set(decoder_of(model).modules())
    return ((name, module) for name, module in model.named_modules() if module in inside)
