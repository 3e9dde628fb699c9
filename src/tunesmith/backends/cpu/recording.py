"""Recording a decoding step on the CPU, so that it can be replayed without Python.

A small model spends as long in Python as in its kernels. A recording lists the launches with their
arguments, and one kernel then makes them in turn. Only the few ATen operators of a step, such as
the embedding's, are still called one by one.

Arguments are addresses, so every tensor of the step is placed in a pool that outlives it. A block
of the pool is used again as soon as its tensor is gone, which keeps the step within the cache.
"""

import weakref
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from tunesmith.backends.base import NotRecordableError, Step
from tunesmith.backends.cpu import compiler

_aten = torch.ops.aten
_ALLOCATING = {_aten.empty, _aten.empty_like, _aten.empty_strided, _aten.new_empty}
_READING = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}
# An operator's result is copied into the pool. Past this many bytes, as where weights are
# dequantised in each step, that would take longer than Python does.
_MOST_COPIED = 2**26


class Recorder:
    """Records steps that share one pool, so only one of them may be replayed at a time."""

    def __init__(self) -> None:
        self._blocks: dict[int, Tensor] = {}  # of bytes, by address
        self._free: dict[int, list[Tensor]] = defaultdict(list)  # by size
        self._scratch = compiler.Scratch()

    def __call__(self, step: Step) -> Step:
        """Run `step` once, and return its replay."""
        tape = _Tape(self, compiler.Launches(self._scratch))
        with tape, tape.launches.recorded():
            result = self.alias(step())
        calls = [*tape.calls, *tape.launches.cut()]

        def replay() -> Tensor:
            with torch.autocast("cpu", enabled=False):
                for call in calls:
                    call()
            return result

        vars(replay)["held"] = (self, tape)
        return replay

    def like(self, x: Tensor) -> Tensor:
        """An empty tensor in the pool, with the shape, dtype and strides of a dense `x`."""
        size = 1 << max(6, (x.nbytes - 1).bit_length())
        free = self._free[size]
        block = free.pop() if free else torch.empty(size, dtype=torch.uint8)
        self._blocks[block.data_ptr()] = block
        lease: np.ndarray[Any, Any] = block.numpy()  # which lives as long as any view of the result
        weakref.finalize(lease, free.append, block)
        strides = torch.empty_like(x, device="meta").stride()
        return torch.frombuffer(lease, dtype=x.dtype).as_strided(x.shape, strides)

    def alias(self, x: Tensor) -> Tensor:
        """The same memory, through a tensor that does not keep a block of the pool in use."""
        block = self._blocks.get(x.untyped_storage().data_ptr())
        if block is None:
            return x
        return block.view(x.dtype).as_strided(x.shape, x.stride(), x.storage_offset())


class _Tape(TorchDispatchMode):
    def __init__(self, pool: Recorder, launches: compiler.Launches) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._pool, self.launches, self._copied = pool, launches, 0
        self.calls: list[Callable[[], object]] = []
        self._constants: list[Any] = []  # a launch may have the address of one

    def __torch_dispatch__(self, func: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        if not _READING.isdisjoint(func.tags) and not _takes_rows(func, args):
            raise NotRecordableError(f"its shapes depend on values, in {func}")
        result, pool = func(*args, **kwargs or {}), self._pool
        if func is _aten.lift_fresh.default:
            self._constants.append(result)
        if func.is_view or func is _aten._unsafe_view.default:
            return result
        if func.overloadpacket in _ALLOCATING:
            return pool.like(result)
        is_sum = func is _aten.add.Tensor and not kwargs
        if (is_sum or func is _aten._to_copy.default) and _are_alike(result, *args):
            out, addend = pool.like(result), args[1] if is_sum else None
            arguments = compiler.as_struct(args[0], addend, out)
            compiler.launch("decoding.add", out.numel(), 2**16, arguments)
            self._constants.append(tree_map_only(Tensor, pool.alias, args))
            return out
        given, named = tree_map_only(Tensor, pool.alias, (args, kwargs or {}))
        call = partial(func, *given, **named)
        if not func._schema.is_mutable:
            result = tree_map_only(Tensor, lambda x: pool.like(x).copy_(x), result)
            places = [pool.alias(x) for x in _tensors_in(result)]
            self._copied += sum(x.nbytes for x in places)
            call = partial(_call_into, call, places)
        if self._copied > _MOST_COPIED:
            raise NotRecordableError("too much of it is outside the CPU kernels")
        self.calls += [*self.launches.cut(), call]
        return result


def _takes_rows(func: Any, args: Any) -> bool:
    """Whether it indexes by numbers. Only with a mask does the shape depend on values."""
    return func is _aten.index.Tensor and all(x is None or x.dtype != torch.bool for x in args[1])


def _are_alike(first: Tensor, *others: object) -> bool:
    """Whether all are dense tensors of one shape, in dtypes that the kernels know."""
    return all(
        isinstance(x, Tensor)
        and x.shape == first.shape
        and x.is_contiguous()
        and x.dtype in compiler.DTYPES
        for x in (first, *others)
    )


def _tensors_in(result: object) -> list[Tensor]:
    if isinstance(result, Tensor):
        return [result]
    return [x for x in tree_leaves(result) if isinstance(x, Tensor)]


def _call_into(call: Callable[[], object], places: list[Tensor]) -> None:
    for place, x in zip(places, _tensors_in(call()), strict=True):
        place.copy_(x)
