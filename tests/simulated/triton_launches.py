"""Triton's kernels on the simulated card: interpreted, or as the same arithmetic in torch.

The interpreter takes milliseconds for each program of a launch. So tests of whole runs, which check
where tensors go and what is launched, take the forms in torch. A launch is counted alike in both.
"""

import os
from dataclasses import replace
from functools import partial
from itertools import pairwise
from types import SimpleNamespace

import numpy as np
import torch
import triton.language as tl
from triton.runtime import autotuner, interpreter

from tests.simulated import graphs
from tests.simulated.dispatch import launch, tensors_in
from tests.simulated.memory import on_device
from tunesmith.ops import loss, quantized, rowwise
from tunesmith.ops.indices import Targets

interprets = True  # the plugin sets it for each test


def install() -> None:
    """Make each call of a kernel one launch over its tensor arguments.

    Nothing says which of them it writes, so each counts once and none is checked for a race.
    """
    interpret = interpreter.GridExecutor.__call__

    def call(kernel, *args, **kwargs):
        name, given = kernel.fn.__name__, list(tensors_in((*args, *kwargs.values())))
        if any(map(on_device, given)):
            # Autograd makes the zeros of an unused output's gradient out of this card's sight.
            if not all(on_device(x) or x is kwargs.get("dht") for x in given):
                raise ValueError(f"A pointer argument of {name} cannot be accessed (cpu tensor?).")
            launch(name, given, [])
        return graphs.run(partial(compute, kernel), *args, **kwargs)

    def compute(kernel, *args, **kwargs):
        name, given = kernel.fn.__name__, tensors_in((*args, *kwargs.values()))
        with torch.no_grad(), torch.autocast("cpu", enabled=False):
            if interprets or name not in IN_TORCH:  # a library's kernels run only as themselves
                return interpret(kernel, *args, **kwargs)
            unstrided = (x for x in given if not (name == "grouped_product" and x.ndim == 3))
            assert all(x.is_contiguous() for x in unstrided), f"{name} gets no strides"
            return IN_TORCH[name](*(x.data if torch.is_tensor(x) else x for x in args), **kwargs)

    interpreter.GridExecutor.__call__ = call
    # Tuning needs a GPU, so each kernel of flash-linear-attention takes its largest blocks.
    autotuner.Autotuner._bench = lambda _, *args, config, **meta: -sum(config.kwargs.values())
    os.environ["FLA_CACHE_RESULTS"] = "0"
    _speed_up_interpreter()


def _speed_up_interpreter() -> None:
    patch_language, patched = interpreter._patch_lang, set()

    def patch_once(function):
        """The stock one patches all of `triton.language` anew at every call of a jit function."""
        if function.__module__ not in patched:
            patched.add(function.__module__)
            patch_language(function)
            tl.tensor.__index__ = lambda x: x.handle.data.item()  # NumPy 2.4 refuses the stock one
            if function.__module__.startswith("fla."):  # its kernels call a loop index's methods
                function.__globals__["range"] = _range
        return SimpleNamespace(restore=lambda: None)

    interpreter._patch_lang = patch_once
    # Its copies to the host and back are needless, and hold each tensor in a cycle of references.
    interpreter.GridExecutor._init_args_hst = lambda _, args, kwargs: (args, kwargs)
    interpreter.GridExecutor._restore_args_dev = lambda *_: None
    interpreter._convert_float = partial(_convert_float, interpreter._convert_float)
    # It repeats all integer arithmetic in 64 bits, for an assertion that only debugging enables.
    builder = interpreter.interpreter_builder
    builder.options = replace(builder.options, sanitize_overflow=False)
    builder.create_dot = partial(_dot, builder.create_dot)
    builder.binary_op = partial(_binary, builder.binary_op)


def _range(*bounds):
    if not any(isinstance(bound, tl.tensor) for bound in bounds):
        return range(*bounds)
    return map(interpreter._implicit_cvt, range(*bounds))


def _dot(stock, a, b, *others):
    """The stock one multiplies the bits of bf16 values as integers."""
    return stock(_widened(a), _widened(b), *others)


def _binary(stock, a, b, operation):
    """So does the stock arithmetic."""
    result = stock(_widened(a), _widened(b), operation)
    if a.dtype.is_bf16() and result.data.dtype == np.float32:
        bits = _convert_float(None, result.data, tl.float32, tl.bfloat16, None)
        return interpreter.TensorHandle(bits, tl.bfloat16)
    return result


def _widened(x):
    if not x.dtype.is_bf16():
        return x
    bits = _convert_float(None, x.data, x.dtype, tl.float32, None)
    return interpreter.TensorHandle(bits.view(np.float32), tl.float32)


def _convert_float(bit_by_bit, values, source, target, rounding):
    """Convert between bf16 and fp32 by shifts, rounding to the nearest even as a GPU does."""
    if source.is_bf16() and target.is_fp32():
        return values.view(np.uint16).astype(np.uint32) << 16
    if source.is_fp32() and target.is_bf16():
        bits = values.view(np.uint32)
        return ((bits + 0x7FFF + (bits >> 16 & 1)) >> 16).astype(np.uint16)
    return bit_by_bit(values, source, target, rounding)


def _fill(outputs, results) -> None:
    for output, result in zip(outputs, results, strict=True):
        output.copy_(result)


def _rms_norm_forward(x, residual, weight, normed, total, scale, rows, epsilon, offset, **_):
    results = rowwise.NormKernel().forward(x, residual, weight, rowwise.NormSpec(epsilon, offset))
    _fill((normed, total, scale), results)


def _rms_norm_backward(grad, grad_total, total, scale, weight, out, sums, rows, offset, *_, **__):
    spec, trains = rowwise.NormSpec(0, offset), sums is not None
    grads = rowwise.NormKernel().backward(grad, grad_total, total, scale, weight, spec, trains)
    out.copy_(grads[0])
    if trains:
        sums.zero_()[0] = grads[1]


def _rope(query, key, cos, sin, turned_query, turned_key, tokens, direction, *_, **__):
    _fill((turned_query, turned_key), rowwise.rotate(query, key, cos, sin, direction))


def _gate_forward(gate, up, product, size, is_gelu, *_, **__):
    activation = "gelu_tanh" if is_gelu else "silu"
    product.copy_(rowwise.GateKernel().forward(gate.float(), up.float(), activation))


def _gate_backward(grad, gate, up, product, grad_gate, size, is_gelu, *_, **__):
    activation = "gelu_tanh" if is_gelu else "silu"
    results = rowwise.GateKernel().backward(grad.float(), gate.float(), up.float(), activation)
    _fill((product, grad_gate, grad), results)


def _cross_entropy(products, starts, labels, weights, losses, first, *options, **_):
    scale, softcap, wants_grad, *_ = options
    rows = torch.arange(len(starts) - 1).repeat_interleave(starts.diff())
    targets, shaping = Targets.of(rows, labels), loss.Shaping(scale, softcap)
    copy = products.to(torch.float32, copy=True)
    own, grad = loss.chunk_cross_entropy(copy, shaping, targets, first, weights, wants_grad)
    losses[targets.of_rows(first, len(products))] = own
    if wants_grad:
        products.copy_(grad)


def _keep_mask(positions, mask, rows, row_key, column_key, threshold, multiplier, width, **_):
    key, rate = (column_key << 32) + row_key % 2**32, (threshold + 2**31) / 2**32
    mask.copy_(rowwise.keep_mask(key, positions, width, rate))


def _attend_split(*arguments, **_):
    """All keys are in the first split."""
    query, key, value, keys, values, table, lanes, positions, parts, log_totals = arguments[:10]
    _, window, scale, softcap, _, group = arguments[10:16]
    new = table[lanes, positions].long()
    keys[new], values[new] = key.to(keys.dtype), value
    parts.zero_()
    log_totals.fill_(-torch.inf)
    for row, (lane, end) in enumerate(zip(lanes.tolist(), (positions + 1).tolist(), strict=True)):
        slots = table[lane, max(0, end - window) : end].long()
        k, v = (x[slots].float().repeat_interleave(group, 1) for x in (keys, values))
        products = (k * query[row].to(keys.dtype)).sum(-1)
        scores = loss.Shaping(scale, softcap).logits(products)  # [keys, heads]
        parts[row, :, 0] = (scores.softmax(0)[..., None] * v).sum(0)
        log_totals[row, :, 0] = scores.logsumexp(0)


def _join_splits(parts, log_totals, sinks, output, *_, **__):
    shares = 1 if sinks is None else torch.sigmoid(log_totals[..., 0] - sinks)[..., None]
    output.copy_(parts[:, :, 0] * shares)


def _spans(ends):
    return [slice(*pair) for pair in pairwise([0, *ends.tolist()])]


def _grouped_product(x, weight, down, b, bias, result, ends, *_, **__):
    for expert, rows in enumerate(_spans(ends)):
        total = x[rows].float() @ weight[expert].float().T
        total += 0 if b is None else down[rows].float() @ b[expert].float().T
        result[rows] = total + (0 if bias is None else bias[expert])


def _grouped_gradient(grad, x, result, ends, *_, **__):
    for expert, rows in enumerate(_spans(ends)):
        result[expert] = grad[rows].float().T @ x[rows].float()


def _dequantize(codes, table, scales, result, rows, columns, per_byte, down, across, *_, **__):
    result.copy_(quantized.dequantize(codes, table, scales, (down, across), result.dtype))


IN_TORCH = {
    "grouped_product": _grouped_product,
    "grouped_gradient": _grouped_gradient,
    "dequantize": _dequantize,
    "attend_split": _attend_split,
    "join_splits": _join_splits,
    "rms_norm_forward": _rms_norm_forward,
    "rms_norm_backward": _rms_norm_backward,
    "rope": _rope,
    "gate_forward": _gate_forward,
    "gate_backward": _gate_backward,
    "cross_entropy": _cross_entropy,
    "keep_mask": _keep_mask,
}
