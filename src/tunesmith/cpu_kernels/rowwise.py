"""The operations that read a row once: RMSNorm, RoPE, the gated activation and cross-entropy.

Each is the fused form of its reference in `ops`, computed in fp32.
"""

import math

from tunesmith.cpu_kernels.intrinsics import (
    LANES,
    if_less,
    lane_numbers,
    larger,
    largest_lane,
    root,
    sum_of_lanes,
    vector,
)
from tunesmith.cpu_kernels.vectors import (
    LOG2_E,
    Array,
    Int64s,
    Pointer,
    Vector,
    inlined,
    load,
    power_of_two,
    sigmoid,
    store,
)

_GELU_LINEAR = 2 * math.sqrt(2 / math.pi)


def rms_norm_forward(
    begin: int,
    end: int,
    _: Pointer,
    x: Array,
    residual: Array,
    weight: Array,
    normed: Array,
    total: Array,  # `x` itself, if there is no residual
    scales: Array,
    width: int,
    epsilon: float,
    offset: float,
) -> None:
    """The items are rows."""
    for row in range(begin, end):
        at, squares = row * width, vector(0)
        for j in range(0, width, LANES):
            left = width - j
            if residual.dtype >= 0:
                store(total, at + j, left, load(x, at + j, left) + load(residual, at + j, left))
            value = load(total, at + j, left)
            squares += value * value
        scale = 1 / root(sum_of_lanes(squares) / width + epsilon)
        scales.data[row] = scale[0]
        for j in range(0, width, LANES):
            left = width - j
            gain = load(weight, j, left) + offset
            store(normed, at + j, left, load(total, at + j, left) * scale * gain)


def rms_norm_backward(
    begin: int,
    end: int,
    _: Pointer,
    grad: Array,
    grad_total: Array,
    total: Array,
    scales: Array,
    weight: Array,
    grad_x: Array,
    sums: Array,  # [groups, width] each group's part of the weight's gradient, to be added to
    rows: int,
    width: int,
    group: int,
    offset: float,
) -> None:
    """The items are groups of rows."""
    for row in range(begin * group, min(rows, end * group)):
        at, sums_at, scale = row * width, row // group * width, scales.data[row]
        along = vector(0)  # the part of the gradient that only rescales the row
        for j in range(0, width, LANES):
            left = width - j
            product = load(grad, at + j, left) * load(total, at + j, left)
            along += product * (load(weight, j, left) + offset)
            if sums.dtype >= 0:
                store(sums, sums_at + j, left, load(sums, sums_at + j, left) + product * scale)
        along = sum_of_lanes(along) * (scale * scale / width)
        for j in range(0, width, LANES):
            left = width - j
            found = load(grad, at + j, left) * (load(weight, j, left) + offset)
            found = (found - load(total, at + j, left) * along) * scale
            if grad_total.dtype >= 0:
                found += load(grad_total, at + j, left)
            store(grad_x, at + j, left, found)


def rope(
    begin: int,
    end: int,
    _: Pointer,
    x: Array,
    cosines: Array,
    sines: Array,
    turned: Array,
    heads: int,
    half: int,
    direction: float,
) -> None:
    """The items are tokens."""
    for token in range(begin, end):
        for j in range(0, half, LANES):
            angle, left = token * 2 * half + j, half - j
            cos, sin = load(cosines, angle, left), load(sines, angle, left) * direction
            for head in range(token * heads, (token + 1) * heads):
                at = head * 2 * half + j
                first, second = load(x, at, left), load(x, at + half, left)
                store(turned, at, left, first * cos - second * sin)
                store(turned, at + half, left, second * cos + first * sin)


def gate(
    begin: int,
    end: int,
    _: Pointer,
    gates: Array,
    ups: Array,
    product: Array,
    grad: Array,  # if there is one, the gradient of `ups` replaces it
    grad_gates: Array,
    width: int,
    is_gelu: bool,
) -> None:
    """The items are rows. Both activations are `x * sigmoid(linear * x + cubic * x**3)`."""
    linear, cubic = (_GELU_LINEAR, _GELU_LINEAR * 0.044715) if is_gelu else (1.0, 0.0)
    for at in range(begin * width, end * width, LANES):
        left = min(LANES, end * width - at)
        x = load(gates, at, left)
        up = load(ups, at, left) if ups.dtype >= 0 else vector(1)
        bend = cubic * x * x
        opening = sigmoid(x * (linear + bend))
        activated = x * opening
        store(product, at, left, activated * up)
        if grad.dtype >= 0:
            given = load(grad, at, left)
            slope = opening + activated * (1 - opening) * (linear + 3 * bend)
            store(grad_gates, at, left, given * up * slope)
            store(grad, at, left, given * activated)


@inlined
def _logits(products: Array, at: int, count: int, scale: float, softcap: float) -> Vector:
    x = load(products, at, count) * scale
    if softcap:
        x = (2 * sigmoid(x * (2 / softcap)) - 1) * softcap
    return x if count >= LANES else if_less(lane_numbers(), count, x, -1e30)


@inlined
def _through_softcap(grad: Vector, logits: Vector, softcap: float) -> Vector:
    return grad * (1 - logits * logits * (1 / (softcap * softcap))) if softcap else grad


def cross_entropy(
    begin: int,
    end: int,
    _: Pointer,
    products: Array,  # their gradients replace them
    starts: Int64s,
    labels: Int64s,
    weights: Array,
    losses: Array,  # of each target, without its weight
    vocabulary: int,
    wants_grad: bool,
    scale: float,
    softcap: float,  # 0 for none
) -> None:
    """The items are rows. `labels`, `weights` and `losses` begin at the first row's targets."""
    for row in range(begin, end):
        at, first, last = row * vocabulary, starts[row] - starts[0], starts[row + 1] - starts[0]
        top, total, weight = vector(-1e30), vector(0), 0.0
        for j in range(0, vocabulary, LANES):
            top = larger(top, _logits(products, at + j, vocabulary - j, scale, softcap))
        top = largest_lane(top)
        for j in range(0, vocabulary, LANES):
            logits = _logits(products, at + j, vocabulary - j, scale, softcap)
            total += power_of_two((logits - top) * LOG2_E)
        total = sum_of_lanes(total)
        log_total = math.log(total[0])
        for n in range(first, last):
            picked = _logits(products, at + labels[n], 1, scale, softcap)
            losses.data[n] = (top - picked)[0] + log_total
            weight += weights.data[n]
        if not wants_grad:
            continue

        share = weight / total
        for j in range(0, vocabulary, LANES):
            logits = _logits(products, at + j, vocabulary - j, scale, softcap)
            grad = power_of_two((logits - top) * LOG2_E) * share
            store(products, at + j, vocabulary - j, _through_softcap(grad, logits, softcap))
        for n in range(first, last):  # from the loss, since bf16 would round a chance near 1 to 1
            grad = power_of_two(vector(losses.data[n]) * -LOG2_E) * weight
            for other in range(first, last):
                if labels[other] == labels[n]:
                    grad -= weights.data[other]
            picked = top + log_total - losses.data[n]
            store(products, at + labels[n], 1, _through_softcap(grad, picked, softcap))


KERNELS = (rms_norm_forward, rms_norm_backward, rope, gate, cross_entropy)
