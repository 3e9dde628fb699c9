"""What Python sees of a tensor's device: its attributes, `to`, and the factory functions."""

from functools import wraps

import torch
from torch import Tensor
from torch.utils._device import _device_constructors

from tests.simulated import graphs
from tests.simulated.cards import Card
from tests.simulated.dispatch import launch, refuse_float64, transfer
from tests.simulated.memory import (
    DEVICE,
    HOST,
    PINNED,
    block_of,
    disguise,
    on_device,
    place_of,
    put,
    undisguised,
)
from tests.simulated.streams import host_waits

Stock = torch._C.TensorBase

_FROM_NOTHING = "empty empty_strided zeros ones full arange linspace eye scalar_tensor"
_FROM_NOTHING += " rand randn randint randperm"
_LIKE = "empty_like zeros_like ones_like full_like rand_like randn_like randint_like"
_NEW = "new_empty new_zeros new_ones new_full"


class _Transfer(torch.autograd.Function):
    """A copy between the host and the device, whose gradient is copied back."""

    @staticmethod
    def forward(ctx, source, place, dtype, non_blocking, layout):
        ctx.origin = source.device, source.dtype
        with undisguised():
            destination = torch.empty_like(source, dtype=dtype, memory_format=layout)
        return transfer(put(destination, place), source, non_blocking)

    @staticmethod
    def backward(ctx, grad):
        return grad.to(*ctx.origin), None, None, None, None


def install(card: Card) -> None:
    """Make tensors in the device's memory say so, and let Python put them there."""
    _device_constructors()  # `with torch.device("meta")` caches the stock factories here
    device = torch.device(card.kind, 0)
    Tensor.device = property(lambda x: device if on_device(x) else Stock.device.__get__(x))
    Tensor.is_cpu = property(lambda x: Stock.is_cpu.__get__(x) and not on_device(x))
    setattr(Tensor, f"is_{card.kind}", property(on_device))
    Tensor.get_device = lambda x: 0 if on_device(x) else -1
    Tensor.to = _to(card)
    Tensor.cpu = lambda x: x.to("cpu")
    Tensor.cuda = lambda x, device=None, non_blocking=False: x.to("cuda", non_blocking=non_blocking)
    Tensor.type_as = lambda x, other: x.to(other)
    Tensor.is_pinned = lambda x: place_of(x) == PINNED
    Tensor.pin_memory = _pin_memory
    Tensor.record_stream = lambda x, stream: block_of(x).recorded.add(stream)
    Tensor.tolist, Tensor.numpy = _tolist, _numpy
    Tensor.__deepcopy__ = _deepcopy(Tensor.__deepcopy__)
    Tensor.__repr__ = undisguised()(Tensor.__repr__)
    Tensor.new_tensor = lambda x, data, **options: torch.tensor(
        data, **{"dtype": x.dtype, "device": x.device} | options
    )
    for owner, names, is_like in (
        (torch, _FROM_NOTHING, False),
        (torch, _LIKE, True),
        (Tensor, _NEW, True),
    ):
        for name in names.split():
            setattr(owner, name, _factory(card, getattr(owner, name), is_like))
    torch.tensor, torch.as_tensor = _from_data(torch.tensor), _from_data(torch.as_tensor)


def _is_device(card: Card, device) -> bool:
    return isinstance(device, int) or (
        device is not None and torch.device(device).type == card.kind
    )


def _to(card: Card):
    def to(tensor, *args, copy=False, **kwargs):
        if disguise.is_off:
            return Stock.to(tensor, *args, copy=copy, **kwargs)
        if args and isinstance(args[0], Tensor):
            args = (args[0].device, args[0].dtype, *args[1:])
        device, dtype, non_blocking, layout = torch._C._nn._parse_to(*args, **kwargs)
        dtype, layout = dtype or tensor.dtype, layout or torch.preserve_format
        if device is None or (
            device.type != "meta" and _is_device(card, device) == on_device(tensor)
        ):
            return Stock.to(tensor, dtype, copy=copy, memory_format=layout)
        if device.type not in ("cpu", card.kind):
            return Stock.to(tensor, device, dtype)
        if device.type == "cpu":
            place = PINNED if non_blocking and card.kind == "cuda" else HOST
            return _Transfer.apply(tensor, place, dtype, non_blocking, layout)
        moved = _Transfer.apply(tensor, DEVICE, dtype, non_blocking, layout)
        if card.kind == "mps":
            refuse_float64([moved])
        return moved

    return to


def _factory(card: Card, stock, is_like: bool):
    @wraps(stock)
    def make(*args, **kwargs):
        if disguise.is_off:
            return stock(*args, **kwargs)
        is_pinned = kwargs.pop("pin_memory", False)
        if is_like and kwargs.get("device") is None and on_device(args[0]):
            kwargs["device"] = card.kind
        if not _is_device(card, kwargs.get("device")):
            with undisguised():
                return put(stock(*args, **kwargs), PINNED if is_pinned else HOST)
        if is_pinned:
            raise RuntimeError("Only dense CPU tensors can be pinned.")
        if (generator := kwargs.get("generator")) and generator.device.type != card.kind:
            raise RuntimeError(f"Expected a {card.kind!r} device type for generator.")
        made = put(graphs.run(stock, *args, **kwargs | {"device": "cpu"}), DEVICE)
        if card.kind == "mps":
            refuse_float64([made])
        if "empty" not in stock.__name__:
            launch(stock.__name__, [], [made])
        return made

    return make


def _from_data(stock):
    @wraps(stock)
    def make(data, dtype=None, device=None, *, pin_memory=False, requires_grad=False):
        if disguise.is_off or device is None:
            made = stock(data, dtype=dtype, device=device)
        else:
            made = stock(data, dtype=dtype, device="cpu").to(device)
        made = made.pin_memory() if pin_memory else made
        return made.requires_grad_() if requires_grad else made

    return make


def _pin_memory(tensor: Tensor) -> Tensor:
    if on_device(tensor):
        raise RuntimeError("Only dense CPU tensors can be pinned.")
    return tensor if tensor.is_pinned() else put(tensor.clone(), PINNED)


def _tolist(tensor: Tensor):
    if on_device(tensor):
        host_waits("tolist")
    elif tensor.is_pinned():
        block_of(tensor).touch(None, False, "tolist")
    with undisguised():
        return Stock.tolist(tensor)


def _numpy(tensor: Tensor, *, force: bool = False):
    if force:
        tensor = tensor.detach().cpu()
    if on_device(tensor):
        raise TypeError(f"can't convert {tensor.device} device type tensor to numpy.")
    if tensor.is_pinned():
        block_of(tensor).touch(None, False, "numpy")
    with undisguised():
        return Stock.numpy(tensor)


def _deepcopy(stock):
    def deepcopy(tensor, memo):
        with undisguised():
            return put(stock(tensor, memo), place_of(tensor))

    return deepcopy
