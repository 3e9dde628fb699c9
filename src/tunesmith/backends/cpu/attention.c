// Causal attention over a pack, forwards and backwards, as in FlashAttention-2 (Dao, 2023).
//
// A tile is 64 queries of one sequence that share a KV head: consecutive tokens, each with all the
// heads of its group. The queries lie across the lanes of the vectors, so the softmax over keys
// never has to reduce a vector. Keys are gathered a block at a time through `key_rows`, so a shared
// prefix is read where it is, and never copied. All arithmetic is in fp32.

#include "vectors.h"

#define QUERIES 64
#define KEYS 96
#define MOST_DIM 256
#define PADDED (MOST_DIM + LANES)  // room for the whole tiles and vectors that run past a head's end
#define MASKED -1e30f
#define SCRATCH(name, size) static _Thread_local float name[size] __attribute__((aligned(64)))

typedef struct {
    Array query, key, value, out;  // [tokens, heads or kv_heads, dim]
    Array logsumexp;               // [tokens, heads] fp32, to base 2
    Array query_starts, key_starts, key_rows;  // as in `Spans`
    int64_t sequences, heads, kv_heads, dim, window, slices, both_ways;  // the last is for a vision tower
    double scale;
    Array grad_out, grad_query;  // these are for the backward pass
    Array grad_key, grad_value;  // [slices, tokens, kv_heads, dim] fp32, to be added to
    int64_t tokens;
} Attention;

typedef struct {
    int64_t count, first_key, end_key, kv_head;
    const int64_t *key_rows;
    int64_t rows[QUERIES];  // each query's index into [tokens * heads]
    int32_t positions[QUERIES];
} Queries;

// Scratch for a tile. `_t` is transposed, with the queries in its rows.
SCRATCH(q, QUERIES * PADDED); SCRATCH(q_t, PADDED * QUERIES);
SCRATCH(g, QUERIES * PADDED); SCRATCH(g_t, PADDED * QUERIES);
SCRATCH(k, (KEYS + 1) * PADDED); SCRATCH(v, (KEYS + 1) * PADDED);
SCRATCH(weights_t, KEYS * QUERIES); SCRATCH(grad_scores_t, KEYS * QUERIES);
SCRATCH(result_t, PADDED * QUERIES); SCRATCH(result, KEYS * PADDED);

typedef struct { const float *data; int64_t row, depth; } Strided;

INLINE void product_tile(int vectors, float *out, const float *a, Strided strides, const float *b,
                         int64_t stride, int64_t depth, int adds) {
    Tile tile = {0};
    FOR(n, depth) add_outer_product(tile, vectors, a + n * strides.depth, strides.row, b + n * stride);
    UNROLL FOR(i, TILE_ROWS) UNROLL FOR(j, vectors) {
        float *to = out + i * stride + j * LANES;
        put(to, adds ? get(to) + tile[i][j] : tile[i][j]);
    }
}

// `out` [rows, columns] = or += `a` [rows, depth] @ `b` [depth, columns], in whole tiles. The rows
// of both `out` and `b` are `stride` apart.
static __attribute__((noinline)) void product(float *out, Strided a, const float *b, int64_t stride,
                                              int64_t rows, int64_t depth, int64_t columns, int adds) {
    for (int64_t j = 0; j < columns; j += TILE_COLUMNS)
        for (int64_t i = 0; i < rows; i += TILE_ROWS) {
            WITH_VECTORS(columns - j, product_tile, out + i * stride + j, a.data + i * a.row, a, b + j,
                         stride, depth, adds);
        }
}

INLINE void read_head(Array from, int64_t head, int64_t dim, float factor, float *to) {
    FOR_VECTORS(d, left, dim) put(to + d, load(from, head * dim + d, left) * factor);
}

// Reads the queries' rows of `from` into `rows` and `rows_t`. Unused lanes become 0.
static void read_queries(Array from, const Queries *tile, int64_t dim, float factor, float *rows, float *rows_t) {
    int64_t stride = ROUND_UP(dim, LANES), count = tile->count;
    FOR(i, count) read_head(from, tile->rows[i], dim, factor, rows + i * stride);
    memset(rows + count * stride, 0, (ROUND_UP(count, LANES) - count) * stride * sizeof(float));
    transpose(rows, stride, rows_t, QUERIES, count, dim);
}

static void write_queries(Array to, const Queries *tile, int64_t dim, const float *factors) {
    int64_t stride = ROUND_UP(dim, LANES);
    transpose(result_t, QUERIES, result, stride, dim, tile->count);
    FOR(i, tile->count) FOR_VECTORS(d, left, dim)
        store(to, tile->rows[i] * dim + d, left, get(result + i * stride + d) * factors[i]);
}

// Reads a block of keys and values, and leaves their masked scores, to base 2, in `weights_t`.
static void score(const Attention *a, const Queries *tile, int64_t first, int64_t count) {
    int64_t stride = ROUND_UP(a->dim, LANES);
    FOR(n, count) {
        int64_t head = tile->key_rows[first + n] * a->kv_heads + tile->kv_head;
        int64_t later = tile->key_rows[MIN(first + n + 8, tile->end_key - 1)] * a->kv_heads + tile->kv_head;
        for (int64_t d = later * a->dim; d < (later + 1) * a->dim; d += 16)
            __builtin_prefetch(address(a->key, d)), __builtin_prefetch(address(a->value, d));
        read_head(a->key, head, a->dim, 1, k + n * stride);
        read_head(a->value, head, a->dim, 1, v + n * stride);
    }
    product(weights_t, (Strided){k, stride, 1}, q_t, QUERIES, count, a->dim, tile->count, 0);
    FOR(n, count) {
        int32_t key = first + n;
        if (key <= tile->positions[0] && tile->positions[tile->count - 1] - key < a->window) continue;
        FOR_VECTORS(j, left, tile->count) {
            Bits distance = (Bits)get((const float *)tile->positions + j) - key;  // unsigned
            float *scores = weights_t + n * QUERIES + j;
            put(scores, where(distance < (uint32_t)a->window, get(scores), splat(MASKED)));
        }
    }
}

static void forward_tile(const Attention *a, const Queries *tile, int64_t slice) {
    float largest[QUERIES], sums[QUERIES] = {0};
    int64_t dim = a->dim, stride = ROUND_UP(dim, LANES);
    FOR(i, QUERIES) largest[i] = MASKED;
    read_queries(a->query, tile, dim, a->scale * LOG2_E, q, q_t);
    for (int64_t first = tile->first_key; first < tile->end_key; first += KEYS) {
        int64_t count = MIN(KEYS, tile->end_key - first), adds = first > tile->first_key;
        score(a, tile, first, count);
        FOR_VECTORS(j, left, tile->count) {
            Floats top = get(largest + j), other = top, sum = {0};
            float *column = weights_t + j;
            FOR(n, CEIL_DIV(count, 2)) {  // from both ends, since each maximum waits for the last
                top = larger(top, get(column + n * QUERIES));
                other = larger(other, get(column + (count - 1 - n) * QUERIES));
            }
            top = larger(top, other);
            FOR(n, count) {
                Floats weight = power_of_two(get(column + n * QUERIES) - top);
                put(column + n * QUERIES, weight), sum += weight;
            }
            Floats fading = power_of_two(get(largest + j) - top);
            put(largest + j, top), put(sums + j, get(sums + j) * fading + sum);
            if (adds) FOR(d, dim) put(result_t + d * QUERIES + j, get(result_t + d * QUERIES + j) * fading);
        }
        product(result_t, (Strided){v, 1, stride}, weights_t, QUERIES, dim, count, tile->count, adds);
    }
    FOR(i, tile->count) {
        ((float *)a->logsumexp.data)[tile->rows[i]] = largest[i] + __builtin_log2f(sums[i]);
        sums[i] = 1 / sums[i];
    }
    write_queries(a->out, tile, dim, sums);
}

// Adds `factor * transposed @ rows` to the gradients of a block of keys, or of values.
static void add_to_keys(const Attention *a, const Queries *tile, Array grads, int64_t slice, int64_t first,
                        int64_t count, const float *transposed, const float *rows, float factor) {
    int64_t dim = a->dim, stride = ROUND_UP(dim, LANES);
    product(result, (Strided){transposed, QUERIES, 1}, rows, stride, count, tile->count, dim, 0);
    Array own = {address(grads, slice * a->tokens * a->kv_heads * dim), FP32};
    FOR(n, count) FOR_VECTORS(d, left, dim) {
        int64_t index = (tile->key_rows[first + n] * a->kv_heads + tile->kv_head) * dim + d;
        store(own, index, left, load(own, index, left) + get(result + n * stride + d) * factor);
    }
}

static void backward_tile(const Attention *a, const Queries *tile, int64_t slice) {
    float logsumexp[QUERIES] = {0}, means[QUERIES] = {0}, scales[QUERIES];
    int64_t dim = a->dim, stride = ROUND_UP(dim, LANES);
    read_queries(a->query, tile, dim, a->scale * LOG2_E, q, q_t);
    read_queries(a->grad_out, tile, dim, 1, g, g_t);
    FOR(i, tile->count) {
        Floats sum = {0};
        FOR_VECTORS(d, left, dim) sum += get(g + i * stride + d) * load(a->out, tile->rows[i] * dim + d, left);
        means[i] = total_of(sum)[0], scales[i] = a->scale;  // of the weights' gradients
        logsumexp[i] = ((float *)a->logsumexp.data)[tile->rows[i]];
    }
    for (int64_t first = tile->first_key; first < tile->end_key; first += KEYS) {
        int64_t count = MIN(KEYS, tile->end_key - first), adds = first > tile->first_key;
        score(a, tile, first, count);
        product(grad_scores_t, (Strided){v, stride, 1}, g_t, QUERIES, count, dim, tile->count, 0);
        FOR(n, count) FOR_VECTORS(j, left, tile->count) {
            float *weights = weights_t + n * QUERIES + j, *grads = grad_scores_t + n * QUERIES + j;
            Floats weight = power_of_two(get(weights) - get(logsumexp + j));
            put(weights, weight), put(grads, weight * (get(grads) - get(means + j)));
        }
        product(result_t, (Strided){k, 1, stride}, grad_scores_t, QUERIES, dim, count, tile->count, adds);
        add_to_keys(a, tile, a->grad_value, slice, first, count, weights_t, g, 1);
        add_to_keys(a, tile, a->grad_key, slice, first, count, grad_scores_t, q, 1 / LOG2_E);
    }
    write_queries(a->grad_query, tile, dim, scales);
}

// An item is one KV head and one slice of its tiles, which are dealt to the slices in turn. So no
// two threads add to the same gradient, and the result does not depend on which is faster.
INLINE void for_tiles(const Attention *a, int64_t begin, int64_t end,
                      void work(const Attention *, const Queries *, int64_t)) {
    const int32_t *query_starts = a->query_starts.data, *key_starts = a->key_starts.data;
    int64_t group = a->heads / a->kv_heads;
    for (int64_t item = begin; item < end; item++) {
        Queries tile = {.kv_head = item / a->slices};
        int64_t slice = item % a->slices, turn = tile.kv_head;
        FOR(s, a->sequences) {
            int64_t own = query_starts[s + 1] - query_starts[s];
            int64_t inherited = key_starts[s + 1] - key_starts[s] - own;
            tile.key_rows = (const int64_t *)a->key_rows.data + key_starts[s];
            for (int64_t first = 0; first < own * group; first += QUERIES) {
                if (turn++ % a->slices != slice) continue;
                tile.count = MIN(QUERIES, own * group - first);
                FOR(i, tile.count) {
                    int64_t token = (first + i) / group;
                    tile.rows[i] = (query_starts[s] + token) * a->heads + tile.kv_head * group + (first + i) % group;
                    tile.positions[i] = inherited + (a->both_ways ? own - 1 : token);
                }
                tile.first_key = MAX(0, tile.positions[0] + 1 - a->window);
                tile.end_key = tile.positions[tile.count - 1] + 1;
                work(a, &tile, slice);
            }
        }
    }
}

KERNEL(attention_forward, Attention) { for_tiles(&a, begin, end, forward_tile); }
KERNEL(attention_backward, Attention) { for_tiles(&a, begin, end, backward_tile); }
