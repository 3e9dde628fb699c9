// The operations that read a row once and do little arithmetic: RMSNorm, RoPE, the gated activation
// and cross-entropy. Each is the fused form of its reference in `ops`, computed in fp32.

#include "vectors.h"

#define FOR_ROWS(row) for (int64_t row = begin; row < end; row++)

// ---- RMSNorm. The items are rows, and in the backward pass groups of rows. ----

typedef struct { Array x, residual, weight, normed, total, scale; int64_t width; double epsilon, offset; } Norm;

KERNEL(rms_norm_forward, Norm) {
    FOR_ROWS(row) {
        int64_t at = row * a.width;
        Floats squares = {0};
        FOR_VECTORS(j, left, a.width) {
            if (a.residual.data) store(a.total, at + j, left, load(a.x, at + j, left) + load(a.residual, at + j, left));
            Floats x = load(a.total, at + j, left);
            squares += x * x;
        }
        Floats scale = 1 / root(total_of(squares) / (float)a.width + (float)a.epsilon);
        ((float *)a.scale.data)[row] = scale[0];
        FOR_VECTORS(j, left, a.width)
            store(a.normed, at + j, left, load(a.total, at + j, left) * scale * (load(a.weight, j, left) + (float)a.offset));
    }
}

typedef struct {
    Array grad, grad_total, total, scale, weight, grad_x;
    Array sums;  // [groups, width] each group's part of the weight's gradient, to be added to
    int64_t rows, width, group;
    double offset;
} NormGradient;

KERNEL(rms_norm_backward, NormGradient) {
    for (int64_t row = begin * a.group; row < MIN(a.rows, end * a.group); row++) {
        int64_t at = row * a.width, sums_at = row / a.group * a.width;
        float scale = ((float *)a.scale.data)[row];
        Floats along = {0};  // the part of the gradient that only rescales the row
        FOR_VECTORS(j, left, a.width) {
            Floats product = load(a.grad, at + j, left) * load(a.total, at + j, left);
            along += product * (load(a.weight, j, left) + (float)a.offset);
            if (a.sums.data) store(a.sums, sums_at + j, left, load(a.sums, sums_at + j, left) + product * scale);
        }
        along = total_of(along) * (scale * scale / a.width);
        FOR_VECTORS(j, left, a.width) {
            Floats grad = load(a.grad, at + j, left) * (load(a.weight, j, left) + (float)a.offset);
            grad = (grad - load(a.total, at + j, left) * along) * scale;
            store(a.grad_x, at + j, left, a.grad_total.data ? grad + load(a.grad_total, at + j, left) : grad);
        }
    }
}

// ---- RoPE. The items are tokens. ----

typedef struct { Array x, cos, sin, turned; int64_t heads, half; double direction; } Rope;

KERNEL(rope, Rope) {
    FOR_ROWS(token) FOR(head, a.heads) FOR_VECTORS(j, left, a.half) {
        int64_t angle = token * 2 * a.half + j, at = (token * a.heads + head) * 2 * a.half + j;
        Floats cos = load(a.cos, angle, left), sin = load(a.sin, angle, left) * (float)a.direction;
        Floats first = load(a.x, at, left), second = load(a.x, at + a.half, left);
        store(a.turned, at, left, first * cos - second * sin);
        store(a.turned, at + a.half, left, second * cos + first * sin);
    }
}

// ---- The gated activation. The items are rows. With `grad`, it makes the gradients too. ----

typedef struct { Array gate, up, product, grad, grad_gate; int64_t width, is_gelu; } Gate;

// Both activations are `x * sigmoid(linear * x + cubic * x^3)`.
KERNEL(gate, Gate) {
    float linear = a.is_gelu ? 1.59576912f : 1, cubic = a.is_gelu ? 1.59576912f * 0.044715f : 0;
    FOR_VECTORS(j, left, (end - begin) * a.width) {
        int64_t at = begin * a.width + j;
        Floats x = load(a.gate, at, left), up = a.up.data ? load(a.up, at, left) : splat(1);
        Floats bend = cubic * x * x, opening = sigmoid(x * (linear + bend)), activated = x * opening;
        store(a.product, at, left, activated * up);
        if (!a.grad.data) continue;
        Floats grad = load(a.grad, at, left), slope = opening + activated * (1 - opening) * (linear + 3 * bend);
        store(a.grad_gate, at, left, grad * up * slope);
        store(a.grad, at, left, grad * activated);
    }
}

// ---- Cross-entropy. The items are rows of `products`, which their gradients replace. ----

typedef struct {
    Array products, starts, labels, weights, losses;
    int64_t first, vocabulary, wants_grad;
    double scale, softcap;  // 0 for none
} Loss;

INLINE Floats logits_at(const Loss *a, int64_t at, int64_t count) {
    Floats x = load(a->products, at, count) * (float)a->scale;
    if (a->softcap) x = (2 * sigmoid(x * (float)(2 / a->softcap)) - 1) * (float)a->softcap;
    return first_lanes(x, count, -1e30f);
}

// The slope of the soft cap at these logits.
INLINE Floats slope_at(const Loss *a, Floats logits) {
    return a->softcap ? 1 - logits * logits * (float)(1 / (a->softcap * a->softcap)) : splat(1);
}

KERNEL(cross_entropy, Loss) {
    const int64_t *starts = (int64_t *)a.starts.data + a.first, *labels = a.labels.data;
    const float *weights = a.weights.data;
    FOR_ROWS(row) {
        int64_t at = row * a.vocabulary, first = starts[row], count = starts[row + 1] - first;
        Floats top = splat(-1e30f), sum = {0};
        FOR_VECTORS(j, left, a.vocabulary) top = larger(top, logits_at(&a, at + j, left));
        top = largest_of(top);
        FOR_VECTORS(j, left, a.vocabulary) sum += power_of_two((logits_at(&a, at + j, left) - top) * LOG2_E);
        sum = total_of(sum);

        float loss = 0, weight = 0, picked[count];
        FOR(n, count) {
            picked[n] = logits_at(&a, at + labels[first + n], 1)[0];
            loss += weights[first + n] * (top[0] - picked[n] + __builtin_logf(sum[0]));
            weight += weights[first + n];
        }
        ((float *)a.losses.data)[row] = loss;
        if (!a.wants_grad) continue;

        Floats share = weight / sum;
        FOR_VECTORS(j, left, a.vocabulary) {
            Floats logits = logits_at(&a, at + j, left);
            store(a.products, at + j, left, power_of_two((logits - top) * LOG2_E) * share * slope_at(&a, logits));
        }
        FOR(n, count) {  // from the logit again, since bf16 would round a chance near 1 to 1
            Floats logit = splat(picked[n]), grad = power_of_two((logit - top) * LOG2_E) * share;
            FOR(other, count) if (labels[first + other] == labels[first + n]) grad -= weights[first + other];
            store(a.products, at + labels[first + n], 1, grad * slope_at(&a, logit));
        }
    }
}
