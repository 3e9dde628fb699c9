"""AdamW on fp32 weights. Its state lives on the device or on the host, in 32 bits or in 8."""

from collections.abc import Container, Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from tunesmith.backends import backend_of
from tunesmith.backends.cuda.offloading import OffloadedState, OptimizerState, Pinned
from tunesmith.backends.memory import CPU
from tunesmith.backends.world import SINGLE, World
from tunesmith.config import RunSettings
from tunesmith.models.structure import bare_name
from tunesmith.models.weights import sharding
from tunesmith.models.weights.stored import list_tensors
from tunesmith.ops.quantized import bitsandbytes
from tunesmith.training.writers import Group, Rows, Writers

_STEM = "optimizer"
# State that is never offloaded or sharded: it is tiny, and all parameters share the 8-bit maps.
_STAYS = ("step", "qmap1", "qmap2")


class Optimizer:
    """AdamW over named parameters, with offloading, and with gradients summed over workers.

    Nothing that a step calls makes the host wait for the device.
    """

    def __init__(
        self,
        parameters: Mapping[str, nn.Parameter],
        settings: RunSettings,
        world: World = SINGLE,
        occasional: Container[Tensor] = frozenset(),
    ) -> None:
        """Under FSDP, this worker's shard of each parameter is updated as a plain tensor.

        Some steps give the `occasional` parameters no gradient, and must leave them as they are.
        """
        self._held, self._world = parameters, world
        self._shards = [name for name, p in parameters.items() if sharding.is_a_share(p)]
        parameters = {
            name: nn.Parameter(sharding.local(p)) if sharding.is_a_share(p) else p
            for name, p in parameters.items()
        }
        self.parameters = parameters
        self.updated: set[Tensor] = set()  # those that have had a gradient in some step
        self._whole = [name for name in parameters if name not in self._shards]
        self._device = next(iter(parameters.values())).device
        self._offloaded: OffloadedState | None = None
        self._backend = backend_of(self._device)
        self._is_traced = self._backend.has_fixed_shapes  # a Python number would be compiled in
        whole = (parameters[name] for name in self._whole)
        self._freed = [p for p in whole if self._backend.is_host or p in occasional]
        groups: list[dict[str, Any]] = [
            {"params": [p for p in parameters.values() if p.ndim > 1]},
            {"params": [p for p in parameters.values() if p.ndim <= 1], "weight_decay": 0.0},
        ]
        asked = settings.optimizer
        self._eight_bit = asked.name == "adamw8bit"
        options: dict[str, Any] = {
            "weight_decay": asked.weight_decay,
            "betas": tuple(asked.betas),
            "eps": asked.epsilon,
        }
        if self._eight_bit:
            self._adamw: Any = bitsandbytes().optim.AdamW8bit(groups, **options)
        elif self._is_traced:  # with the step count on the chips, so that it is not compiled in
            self._adamw = torch.optim.AdamW(groups, capturable=True, foreach=False, **options)
        else:
            self._adamw = torch.optim.AdamW(groups, fused=True, **options)

    def place(self, offloaded: bool) -> None:
        """Make or move the state now, since an update that runs out of memory cannot be retried.

        Only a GPU with memory of its own offloads the state.
        """
        offloads = offloaded and self._backend.has_pinned_memory
        if offloads and not self._offloaded:
            self._offloaded = OffloadedState(self._device)
        away = self._offloaded
        for group, parameter, *numbers in self._numbered():
            state = self._adamw.state[parameter]
            if not state:
                self._start_state(group, parameter, *numbers)
            if away and offloads and parameter not in away.of:
                away.of[parameter] = {k: Pinned.of(v) for k, v in state.items() if k not in _STAYS}
                self._forget(parameter)
            elif away and not offloads and parameter in away.of:
                places = away.settled(parameter)
                state |= {k: v.read(v.empty_on(self._device)) for k, v in places.items()}
                del away.of[parameter]
        if not offloads:
            self._offloaded = None

    def collect_gradients(self) -> None:
        """All-reduce the gradients after a step's last pack. FSDP has done so for its own."""
        for name in self._shards:
            # Older versions of FSDP move an uneven shard to new memory in the first pass.
            self.parameters[name].data = sharding.local(self._held[name]).detach()
            grad = self._held[name].grad
            self.parameters[name].grad = None if grad is None else sharding.local(grad)
        if self._world.size > 1:
            parameters = [self.parameters[name] for name in self._whole]
            used = self._world.max(*(p.grad is not None for p in parameters))
            for parameter, is_used in zip(parameters, used, strict=True):
                if is_used and parameter.grad is None:  # this worker had no example
                    parameter.grad = torch.zeros_like(parameter)
            self._world.all_reduce([p.grad for p in parameters if p.grad is not None])

    def gradient_norm(self) -> Tensor:
        """The L2 norm of all gradients, over all shards."""
        return self._norm({name: p.grad for name, p in self.parameters.items()})

    def parameter_norm(self) -> Tensor:
        """The L2 norm of all trainable weights, over all shards."""
        return self._norm(self.parameters)

    def step(self, rate: float, gradient_factor: float) -> None:
        """Update the weights, after scaling the gradients to clip them and undo the loss scale."""
        self.updated |= {p for p in self.parameters.values() if p.grad is not None}
        if self._is_traced:
            factor = torch.tensor(gradient_factor).to(self._device)
            for tensor in self._gradients():
                tensor.mul_(factor)
        elif gradient_factor != 1:
            torch._foreach_mul_(self._gradients(), gradient_factor)
        for group in self._adamw.param_groups:
            group["lr"] = torch.tensor(rate).to(self._device) if self._is_traced else rate
        if self._offloaded:
            self._offloaded.visit(self._update_visitors)
        else:
            self._update(set(self.parameters.values()))

    def clear_gradients(self) -> None:
        """Zero the gradients. Their memory is kept, so that every step has the same peak.

        A CPU frees them instead, which spares it two slow passes: to zero them and to add to them.
        An occasional gradient is freed too, or momentum would move its weight in a step without it.
        """
        for parameter in self._freed:
            parameter.grad = None
        self._adamw.zero_grad(set_to_none=False)

    def state_bytes(self) -> int:
        """The bytes of optimizer state that this worker holds."""
        values = (value for state in self._adamw.state.values() for value in state.values())
        away = self._offloaded.of.values() if self._offloaded else ()
        offloaded = sum(place.nbytes for places in away for place in places.values())
        return offloaded + sum(value.nbytes for value in values if isinstance(value, Tensor))

    def save(self, writers: Writers) -> None:
        """Write the state as whole tensors, so that any number of workers can go on from it."""
        writers.write(_STEM, self._own_state())

    def restore(self, folder: Path) -> None:
        """Read this worker's rows of a checkpoint into the state that `place` has made."""
        names = {bare_name(name): name for name in self.parameters}
        for path in folder.glob(f"{_STEM}*.safetensors"):
            for stored in list_tensors(path):
                saved_name, _, kind = stored.key.rpartition("/")
                if not (name := names.get(bare_name(saved_name))):  # an untrained vision tower's
                    continue
                state, saved = self._adamw.state[self.parameters[name]], stored.mapped()
                if kind not in _STAYS:
                    saved = sharding.own_rows(saved, self._held[name])
                if self._offloaded and kind not in _STAYS:
                    self._offloaded.settled(self.parameters[name])[kind].write(saved)
                elif isinstance(state[kind], Tensor):
                    state[kind].copy_(saved)
                else:
                    state[kind] = saved.item()

    def _own_state(self) -> Iterator[Group]:
        """Each tensor of the state by itself, brought to the host only when it is asked for."""
        for name, parameter in self.parameters.items():
            places = self._offloaded.settled(parameter) if self._offloaded else {}
            for kind, value in (self._adamw.state[parameter] | places).items():
                if kind in _STAYS:
                    own = torch.as_tensor(value).to(CPU, copy=True)
                elif kind in places:
                    own = value.read(value.empty_on(CPU))
                else:
                    own = self._backend.to_host(value)
                yield {f"{name}/{kind}": Rows(own, own if kind in _STAYS else self._held[name])}

    def _update_visitors(self, visiting: dict[Tensor, OptimizerState]) -> None:
        """Update the parameters whose offloaded state is on the device for the moment."""
        for parameter, state in visiting.items():
            self._adamw.state[parameter].update(state)
        self._update(visiting)
        for parameter in visiting:
            self._forget(parameter)

    def _update(self, chosen: Container[Tensor]) -> None:
        if self._eight_bit:
            # bitsandbytes' `step` moves all state to the device, and waits after each parameter.
            for group, parameter, *numbers in self._numbered():
                if parameter in chosen and parameter.grad is not None:
                    self._adamw.update_step(group, parameter, *numbers)
            return
        groups = self._adamw.param_groups
        self._adamw.param_groups = [
            group | {"params": [p for p in group["params"] if p in chosen]} for group in groups
        ]
        try:
            self._adamw.step()
        finally:
            self._adamw.param_groups = groups

    @torch.no_grad()
    def _norm(self, tensors: Mapping[str, Tensor | None]) -> Tensor:
        def of(names: list[str]) -> Tensor:
            # Detached, since torch has its foreach kernel only for plain tensors.
            present = [x.detach() for name in names if (x := tensors[name]) is not None]
            if not present:
                return torch.zeros((), device=self._device)
            if self._backend.is_host:  # where torch's norm takes three times as long
                return torch.stack([x.dot(x) for x in map(torch.flatten, present)]).sum().sqrt()
            return torch.nn.utils.get_total_norm(present)

        if not self._shards:
            return of(self._whole)
        squares = of(self._shards).square()
        self._world.all_reduce([squares])
        return (squares + of(self._whole).square()).sqrt()

    def _numbered(self) -> Iterator[tuple[dict[str, Any], nn.Parameter, int, int]]:
        """Each parameter with its group, that group's number, and its own number there."""
        for group_index, group in enumerate(self._adamw.param_groups):
            for index, parameter in enumerate(group["params"]):
                yield group, parameter, group_index, index

    def _start_state(self, group: dict[str, Any], parameter: nn.Parameter, *numbers: int) -> None:
        state = self._adamw.state[parameter]
        try:
            if self._eight_bit:
                self._adamw.init_state(group, parameter, *numbers)
            else:
                names = ("exp_avg", "exp_avg_sq")
                moments = {name: self._backend.shard(torch.zeros_like(parameter)) for name in names}
                if self._is_traced:  # or the first pass would be a program of its own
                    parameter.grad = self._backend.shard(torch.zeros_like(parameter))
                state |= {"step": parameter.new_zeros(()), **moments}
        except BaseException:
            state.clear()  # half a state would pass for a whole one
            raise

    def _forget(self, parameter: Tensor) -> None:
        """Let go of the device's copy of a parameter's state."""
        state = self._adamw.state[parameter]
        for kind in state.keys() - _STAYS:
            del state[kind]

    def _gradients(self) -> list[Tensor]:
        return [p.grad for p in self.parameters.values() if p.grad is not None]
