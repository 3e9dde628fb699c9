"""The device's rules for each operation: which operands it takes, and when the host must wait."""

import math
from collections.abc import Iterable, Iterator, Sequence

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from tests.simulated import counts, graphs
from tests.simulated.cards import Card
from tests.simulated.kernels import kernel_for
from tests.simulated.memory import (
    DEVICE,
    HOST,
    PINNED,
    UNDECIDED,
    disguise,
    launched,
    place_of,
    put,
    touch,
    undisguised,
)
from tests.simulated.streams import COMPUTE_STREAM, current_stream, host_waits, refuse_capture

_NATIVE = ("aten", "bitsandbytes")  # the namespaces in which an operator is a kernel
_ONLY_ALLOCATE = {"empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided"}
_NO_LAUNCH = _ONLY_ALLOCATE | {"_unsafe_view", "set_", "resize_", "is_same_size"}
_ONLY_WRITE = {"copy_", "fill_", "zero_", "_foreach_zero_", "uniform_", "normal_", "bernoulli_"}
_READ_NO_VALUES = {"zeros_like", "ones_like", "full_like", "new_zeros", "new_ones", "new_full"}
_GATHER = {"embedding", "index_select", "index", "gather"}
_INDEXING = {"index", "index_put", "index_put_", "_index_put_impl_"}
_MATMULS = {"mm", "addmm", "addmm_", "bmm", "baddbmm", "baddbmm_", "mv", "_int_mm", "_grouped_mm"}
# These give the host a value, or have a result whose shape depends on values.
_HOST_WAITS = {"_local_scalar_dense", "equal", "allclose", "nonzero", "masked_select", "bincount"}
_HOST_WAITS |= {"_unique2", "unique_dim", "unique_consecutive"}
_STAGED_BYTES = 2**16  # CUDA queues a copy from pageable memory without waiting only up to this


class DeviceMode(TorchDispatchMode):
    """Runs each ATen operation on the CPU as `card` would run it."""

    def __init__(self, card: Card) -> None:
        super().__init__()
        self._card = card

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # nothing is compiled here, and torch's guard would slow every operation

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if disguise.is_off:
            return func(*args, **kwargs)
        if torch.is_inference_mode_enabled() and func._can_decompose():
            with self:  # autograd would have split it into the operations that launch kernels
                return func._op_dk(torch._C.DispatchKey.CompositeImplicitAutograd, *args, **kwargs)
        if func.is_view:
            return func(*args, **kwargs)

        inputs = list(tensors_in((*args, *kwargs.values())))
        places = {place_of(tensor) for tensor in inputs}
        if places == {HOST}:
            return func(*args, **kwargs)
        if DEVICE in places and func.namespace not in _NATIVE:
            with self:  # an operator written in Python, such as `varlen_attn`, launches others
                cpu = torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)
                return func.redispatch(cpu, *args, **kwargs)
        name, mutated = func._opname, _mutated(func, args, kwargs)
        if DEVICE not in places:
            result = func(*args, **kwargs)
            if name not in _NO_LAUNCH:
                touch(None, name, inputs, mutated)
            if places <= {UNDECIDED}:
                for tensor in tensors_in([result]):
                    put(tensor, UNDECIDED)
            return result
        if name == "copy_" and places & {HOST, PINNED}:
            return transfer(*args, **kwargs)

        _check_devices(func, args, kwargs, inputs, mutated)
        kernel = kernel_for(func, self._card)
        if name in _NO_LAUNCH:
            with undisguised():
                result = kernel(*args, **kwargs)
        else:
            result = graphs.run(kernel, *args, **kwargs)
        outputs = list(tensors_in([result]))
        for tensor in (*outputs, *(x for x in inputs if place_of(x) == UNDECIDED)):
            put(tensor, DEVICE)
        if self._card.kind == "mps":
            refuse_float64(outputs)
        if name not in _NO_LAUNCH:
            written = mutated + [x for x in outputs if not _is_among(x, mutated)]
            launch(name, _read(name, inputs, mutated, kwargs), written)
        for reason in _waits(func, args, kwargs, self._card):
            host_waits(reason)
        return result


def launch(name: str, read: Sequence[Tensor], written: Sequence[Tensor]) -> None:
    """Queue one kernel on the current stream, and count it. A capture does neither."""
    if current_stream().capture:
        return
    launched(name, read, written)
    if not counts.active or name == "_local_scalar_dense":
        return
    sizes = [_bytes(tensor) for tensor in (*read, *written)]
    if name in _GATHER:  # only the chosen rows are read
        sizes[0] = min(sizes[0], sizes[-1])
    kind = "matmul_bytes" if name in _MATMULS or "attention" in name else "elementwise_bytes"
    counts.add(name, launches=1, **{kind: sum(sizes)})
    for block in counts.active:
        block.graphs.add((name, *((tensor.dtype, *tensor.shape) for tensor in read)))


def transfer(destination: Tensor, source: Tensor, non_blocking: bool = False) -> Tensor:
    """`copy_` between the host and the device."""
    uploads = place_of(destination) == DEVICE
    name, host = ("copy to device", source) if uploads else ("copy to host", destination)
    if current_stream().capture:  # CUDA allows pinned memory, and reads it anew in each replay
        refuse_capture(f"{name} has {'pinned' if place_of(host) == PINNED else 'pageable'} memory")
    with undisguised():
        destination.copy_(source)
    launched(name, [source], [destination])
    counts.add(name, launches=1, transferred_bytes=destination.nbytes)
    if current_stream() is COMPUTE_STREAM:
        counts.add(name, compute_stream_transfers=destination.nbytes)
    can_queue = place_of(host) == PINNED or (uploads and host.nbytes <= _STAGED_BYTES)
    if not (non_blocking and can_queue):
        host_waits(name)
    return destination


def refuse_float64(tensors: Iterable[Tensor]) -> None:
    if any(tensor.dtype == torch.float64 for tensor in tensors):
        raise TypeError(f"MPS has no float64, which {counts.source_line()} asks for.")


def tensors_in(values: Iterable) -> Iterator[Tensor]:
    """The tensors among some arguments, and in the lists among them."""
    for value in values:
        if isinstance(value, Tensor):
            yield value
        elif isinstance(value, list | tuple):
            yield from tensors_in(value)


def _mutated(func, args, kwargs) -> list[Tensor]:
    if not func._schema.is_mutable:
        return []
    arguments = func._schema.arguments
    given = dict(zip((argument.name for argument in arguments), args, strict=False)) | kwargs
    return list(tensors_in(given.get(a.name) for a in arguments if a.is_write))


def _read(name: str, inputs: list[Tensor], mutated: list[Tensor], kwargs) -> list[Tensor]:
    if name in _READ_NO_VALUES:
        return []
    if name in _ONLY_WRITE or "out" in kwargs:
        return [tensor for tensor in inputs if not _is_among(tensor, mutated)]
    return inputs


def _check_devices(func, args, kwargs, inputs: list[Tensor], mutated: list[Tensor]) -> None:
    """A host tensor may join in only as a scalar that is read, or as an index."""
    indices = list(tensors_in(args[1])) if func._opname in _INDEXING else []
    for tensor in inputs:
        if place_of(tensor) in (HOST, PINNED) and not _is_among(tensor, indices):
            is_indexed = bool(indices) and tensor is args[0]
            if tensor.dim() or is_indexed or _is_among(tensor, mutated):
                raise RuntimeError(
                    f"Expected all tensors to be on the same device: {func} at "
                    f"{counts.source_line()} was given {tuple(tensor.shape)} on the host."
                )


def _waits(func, args, kwargs, card: Card) -> Iterator[str]:
    name = func._opname
    if name in _HOST_WAITS or (name == "repeat_interleave" and not kwargs.get("output_size")):
        yield name
    if name == "_grouped_mm" and not (card.capability[0] == 9 and args[0].dtype == torch.bfloat16):
        yield name  # it has no kernel there, and loops over offsets that the host reads
    for index in tensors_in(args[1]) if name in _INDEXING else ():
        if place_of(index) != DEVICE:
            yield "index on the host"
        elif index.dtype == torch.bool:
            yield "index by a mask"


def _bytes(tensor: Tensor) -> int:
    """What it takes in memory, where a broadcast dimension is there once."""
    sizes = (n for n, stride in zip(tensor.shape, tensor.stride(), strict=True) if stride or not n)
    return math.prod(sizes) * tensor.element_size()


def _is_among(tensor: Tensor, others: Iterable[Tensor]) -> bool:
    return any(tensor is other for other in others)
