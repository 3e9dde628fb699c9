// The gated delta rule, a token at a time. For one head, with a state S of [key_dim, value_dim]:
//
//     error = v - decay * k.S      S = decay * S + beta * outer(k, error)      output = q.S
//
// S's columns are independent, so a few at a time stay in the L1 cache for a whole sequence. The
// backward pass keeps no state for each token: it runs the recurrence again from the saved errors.

#include "vectors.h"

#define MOST_DIM 256
#define EACH UNROLL FOR(j, TILE_VECTORS)

// All are in fp32. Tokens' arrays are [rows, tokens, heads, ...], and states [rows, heads, ...].
typedef struct {
    Array query, key, value, decay, beta, error, output, first_state, last_state;
    int64_t tokens, heads, key_dim, value_dim;
    // Backward, `output` and `last_state` are gradients, and all states but `grad_*` are transposed.
    Array grad_query, grad_key, grad_update, grad_first_state, grad_last_state;
} Arguments;

typedef struct { Floats lanes[TILE_VECTORS]; } Row;  // of the columns in hand
typedef struct { const float *column; Row row; } Outer;
typedef struct { Row first, second; } Reads;

// Columns `from` and on of an array's row of `width`. Those past its end are zeros.
INLINE Row row_of(Array array, int64_t row, int64_t width, int64_t from, float scale) {
    Row x = {0};
    EACH if (from + j * LANES < width)
        x.lanes[j] = scale * load(array, row * width + from + j * LANES, width - from - j * LANES);
    return x;
}

INLINE void set_row(Array array, int64_t row, int64_t width, int64_t from, Row x) {
    EACH if (from + j * LANES < width)
        store(array, row * width + from + j * LANES, width - from - j * LANES, x.lanes[j]);
}

INLINE Row plus(Row x, float scale, Row y) {
    EACH x.lanes[j] += scale * y.lanes[j];
    return x;
}

INLINE const float *at(Array array, int64_t row, int64_t width) { return (float *)array.data + row * width; }

// Takes up a head's state, which is zeros if there is none, and returns `reader`.S.
INLINE Row start(Row *state, Array from, int64_t item, int64_t rows, int64_t width, int64_t column,
                 const float *reader) {
    Row read = {0};
    FOR(i, rows) {
        state[i] = from.data ? row_of(from, item * rows + i, width, column, 1) : (Row){0};
        read = plus(read, reader[i], state[i]);
    }
    return read;
}

// S = decay * S + x. Returns first.S and second.S.
INLINE Reads add_and_read_twice(Row *state, int64_t rows, float decay, Outer x, const float *first,
                                const float *second) {
    Reads reads = {0};
    FOR(i, rows) EACH {
        Floats s = state[i].lanes[j] = decay * state[i].lanes[j] + x.column[i] * x.row.lanes[j];
        reads.first.lanes[j] += first[i] * s;
        reads.second.lanes[j] += second[i] * s;
    }
    return reads;
}

// S = decay * S + x + y. Returns reader.S.
INLINE Row add_twice_and_read(Row *state, int64_t rows, float decay, Outer x, Outer y, const float *reader) {
    Row read = {0};
    FOR(i, rows) EACH {
        Floats s = decay * state[i].lanes[j] + x.column[i] * x.row.lanes[j];
        read.lanes[j] += reader[i] * (state[i].lanes[j] = s + y.column[i] * y.row.lanes[j]);
    }
    return read;
}

// An item is one head of one row. `t` counts its tokens among those of all heads.
#define FOR_ITEMS \
    const int64_t K = a.key_dim, V = a.value_dim, H = a.heads; \
    const float *decay = a.decay.data, *beta = a.beta.data; \
    Row state[MOST_DIM]; \
    for (int64_t item = begin, first, last; \
         first = item / H * a.tokens * H + item % H, last = first + (a.tokens - 1) * H, item < end; item++)
#define FOR_COLUMNS(width) for (int64_t c = 0; c < (width); c += TILE_COLUMNS)

KERNEL(delta_rule_forward, Arguments) {
    FOR_ITEMS FOR_COLUMNS(V) {
        Row recalled = start(state, a.first_state, item, K, V, c, at(a.key, first, K));
        for (int64_t t = first; t <= last; t += H) {
            Row error = plus(row_of(a.value, t, V, c, 1), -decay[t], recalled);
            Outer update = {at(a.key, t, K), plus((Row){0}, beta[t], error)};
            Reads reads = add_and_read_twice(state, K, decay[t], update, at(a.query, t, K),
                                             at(a.key, MIN(t + H, last), K));
            set_row(a.error, t, V, c, error);
            set_row(a.output, t, V, c, reads.first);
            recalled = reads.second;
        }
        FOR(i, K) set_row(a.last_state, item * K + i, V, c, state[i]);
    }
}

// `grad_update` is the gradient of beta * error. Those of v, beta and the decay follow from it.
KERNEL(delta_rule_backward, Arguments) {
    FOR_ITEMS {
        // The state's gradient, from the last token to the first.
        FOR_COLUMNS(V) {
            start(state, a.grad_last_state, item, K, V, c, at(a.key, first, K));
            Outer recall = {at(a.key, last, K)};
            float kept = 1;
            for (int64_t t = last; t >= first; kept = decay[t], t -= H) {
                Outer read = {at(a.query, t, K), row_of(a.output, t, V, c, 1)};
                Row grad = add_twice_and_read(state, K, kept, recall, read, at(a.key, t, K));
                set_row(a.grad_update, t, V, c, grad);
                recall = (Outer){at(a.key, t, K), plus((Row){0}, -decay[t] * beta[t], grad)};
            }
            if (a.grad_first_state.data) FOR(i, K) {
                Row grad = plus(plus((Row){0}, kept, state[i]), recall.column[i], recall.row);
                set_row(a.grad_first_state, item * K + i, V, c, grad);
            }
        }
        // Sums over the value's dimension need the transposes: of that gradient, then of the state.
        FOR_COLUMNS(K) {
            start(state, a.last_state, item, V, K, c, at(a.error, first, V));
            Outer recall = {at(a.error, last, V)};
            float kept = 1;
            for (int64_t t = last; t >= first; kept = decay[t], t -= H) {
                Outer read = {at(a.output, t, V), row_of(a.query, t, K, c, 1)};
                Row grad = add_twice_and_read(state, V, kept, recall, read, at(a.error, t, V));
                set_row(a.grad_key, t, K, c, plus((Row){0}, beta[t], grad));
                recall = (Outer){at(a.grad_update, t, V), row_of(a.key, t, K, c, -decay[t] * beta[t])};
            }
            Row recalled = start(state, a.first_state, item, V, K, c, at(a.grad_update, first, V));
            for (int64_t t = first; t <= last; t += H) {
                set_row(a.grad_key, t, K, c, plus(row_of(a.grad_key, t, K, c, 1), -decay[t] * beta[t], recalled));
                Outer update = {at(a.error, t, V), row_of(a.key, t, K, c, beta[t])};
                Reads reads = add_and_read_twice(state, V, decay[t], update, at(a.output, t, V),
                                                 at(a.grad_update, MIN(t + H, last), V));
                set_row(a.grad_query, t, K, c, reads.first);
                recalled = reads.second;
            }
        }
    }
}
