"""AdamW on fp32 weights. Its state lives on the device or on the host, in 32 bits or in 8."""

import math
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from tunesmith.hardware import xla
from tunesmith.hardware.world import SINGLE, World
from tunesmith.models.weights import sharding
from tunesmith.models.weights.files import mapped_tensors
from tunesmith.models.weights.writing import write_tensors
from tunesmith.ops.nf4 import bitsandbytes

_HOST = torch.device("cpu")
_STEM = "optimizer"
_STAYS = ("step", "qmap1", "qmap2")  # tiny, and the maps are shared by all parameters


class Optimizer:
    """AdamW over named parameters, with offloading, and with gradients summed over workers."""

    def __init__(
        self,
        parameters: Mapping[str, nn.Parameter],
        weight_decay: float,
        kind: str = "adamw",
        betas: Sequence[float] = (0.9, 0.999),
        epsilon: float = 1e-8,
        world: World = SINGLE,
    ) -> None:
        """Under FSDP, it updates this worker's shard of each parameter as a plain tensor."""
        self._held, self._world = parameters, world
        self._is_sharded = any(map(sharding.is_a_share, parameters.values()))
        if self._is_sharded:
            parameters = {name: nn.Parameter(sharding.local(p)) for name, p in parameters.items()}
        self.parameters = parameters
        self._offloaded = False
        self._xla = next((p.device for p in parameters.values() if p.device.type == "xla"), None)
        groups: list[dict[str, Any]] = [
            {"params": [p for p in parameters.values() if p.ndim > 1]},
            {"params": [p for p in parameters.values() if p.ndim <= 1], "weight_decay": 0.0},
        ]
        self._eight_bit = kind == "adamw8bit"
        options: dict[str, Any] = {
            "weight_decay": weight_decay,
            "betas": tuple(betas),
            "eps": epsilon,
        }
        if self._eight_bit:
            self._adamw: Any = bitsandbytes().optim.AdamW8bit(groups, **options)
        elif self._xla:  # with the step count on the chips, so that it is not compiled in
            self._adamw = torch.optim.AdamW(groups, capturable=True, foreach=False, **options)
        else:
            self._adamw = torch.optim.AdamW(groups, fused=True, **options)

    def place(self, offloaded: bool) -> None:
        """Make or move the state now, since an update that runs out of memory cannot be retried."""
        self._offloaded = offloaded
        for group_index, group in enumerate(self._adamw.param_groups):
            for index, parameter in enumerate(group["params"]):
                if not self._adamw.state[parameter]:
                    self._start_state(parameter, group_index, index)
                self._move_state(parameter, _HOST if offloaded else parameter.device)

    def collect_gradients(self) -> None:
        """All-reduce the gradients after a step's last pack. FSDP has done so for its own."""
        if self._is_sharded:
            for name, held in self._held.items():
                grad = held.grad
                self.parameters[name].grad = None if grad is None else sharding.local(grad)
        elif self._world.size > 1:
            parameters = self.parameters.values()
            used = self._world.most(*(p.grad is not None for p in parameters))
            for parameter, is_used in zip(parameters, used, strict=True):
                if is_used and parameter.grad is None:  # this worker had no example
                    parameter.grad = torch.zeros_like(parameter)
            self._world.all_reduce(self._gradients())

    def gradient_norm(self) -> float:
        """The L2 norm of all gradients, over all shards."""
        return self._norm(self._gradients())

    def parameter_norm(self) -> float:
        """The L2 norm of all trainable weights, over all shards."""
        return self._norm([p.detach() for p in self.parameters.values()])  # or no foreach kernel

    def step(self, rate: float, gradient_factor: float) -> None:
        """Update the weights, after scaling the gradients to clip them and undo the loss scale."""
        if self._xla:
            factor = torch.tensor(gradient_factor).to(self._xla)
            for tensor in self._gradients():
                tensor.mul_(factor)
        elif gradient_factor != 1:
            torch._foreach_mul_(self._gradients(), gradient_factor)
        for group in self._adamw.param_groups:
            group["lr"] = torch.tensor(rate).to(self._xla) if self._xla else rate
        if not self._offloaded:
            self._adamw.step()
            return
        # An optimizer steps the parameters that have a gradient, so show it one at a time.
        gradients = {parameter: parameter.grad for parameter in self.parameters.values()}
        self._adamw.zero_grad()
        for parameter, gradient in gradients.items():
            parameter.grad = gradient
            self._move_state(parameter, parameter.device)
            self._adamw.step()
            self._move_state(parameter, _HOST)
            parameter.grad = None
        for parameter, gradient in gradients.items():
            parameter.grad = gradient

    def clear_gradients(self) -> None:
        """Zero the gradients. Their memory is kept, so that every step has the same peak."""
        self._adamw.zero_grad(set_to_none=False)

    def state_bytes(self) -> int:
        """The bytes of optimizer state that this worker holds."""
        values = (value for state in self._adamw.state.values() for value in state.values())
        return sum(value.nbytes for value in values if isinstance(value, Tensor))

    def save(self, folder: Path | None) -> None:
        """Write the state unsharded, so that any number of workers can go on from it."""
        write_tensors(folder, _STEM, self._whole_state())

    def restore(self, folder: Path) -> None:
        """Read a checkpoint into the state that `place` has made."""
        for path in folder.glob(f"{_STEM}*.safetensors"):
            for key, saved in mapped_tensors(path):
                name, _, kind = key.rpartition("/")
                state = self._adamw.state[self.parameters[name]]
                if kind not in _STAYS:
                    saved = sharding.own_rows(saved, self._held[name])
                is_a_tensor = isinstance(state[kind], Tensor)
                state[kind] = state[kind].copy_(saved) if is_a_tensor else saved.item()

    def _whole_state(self) -> Iterator[tuple[str, Tensor]]:
        for name, parameter in self.parameters.items():
            for kind, value in self._adamw.state[parameter].items():
                if kind in _STAYS:
                    yield f"{name}/{kind}", torch.as_tensor(value).to(_HOST, copy=True)
                else:
                    yield f"{name}/{kind}", sharding.gathered(value, self._held[name])

    @torch.no_grad()
    def _norm(self, tensors: Sequence[Tensor]) -> float:
        norm = float(torch.nn.utils.get_total_norm(tensors))
        return math.sqrt(self._world.total(norm * norm)[0]) if self._is_sharded else norm

    def _start_state(self, parameter: nn.Parameter, group_index: int, index: int) -> None:
        state, group = self._adamw.state, self._adamw.param_groups[group_index]
        try:
            if self._eight_bit:
                self._adamw.init_state(group, parameter, group_index, index)
            else:
                names = ("exp_avg", "exp_avg_sq")
                moments = {name: xla.divide(torch.zeros_like(parameter)) for name in names}
                if self._xla:  # or the first pass would be a program of its own
                    parameter.grad = xla.divide(torch.zeros_like(parameter))
                state[parameter] = {"step": parameter.new_zeros(()), **moments}
        except BaseException:
            state[parameter] = {}  # half of it would pass for all
            raise

    def _move_state(self, parameter: nn.Parameter, device: torch.device) -> None:
        state = self._adamw.state[parameter]
        for kind in state.keys() - _STAYS:
            state[kind] = state[kind].to(device)

    def _gradients(self) -> list[Tensor]:
        return [p.grad for p in self.parameters.values() if p.grad is not None]
