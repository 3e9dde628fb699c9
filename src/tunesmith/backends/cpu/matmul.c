// A sum of matmuls, `out = bias + sum of scale * left @ right.T`, in fp32 or, with -DINT16=1, int16.
//
// The depth (the dimension that is summed over) is cut into blocks. In int16, each row of a block
// is divided by its own step and rounded, so that its L2 norm is at most 46,000. By Cauchy-Schwarz
// no dot product of two such rows passes 2^31, and a whole block adds up in int32.
//
// Both operands are packed into words of 32 bits: one fp32, or two int16 from half a block apart.
//
//     left    [block][row][words, then the step]          packed once, and read by all threads
//     right   [panel][block][the steps, then words][64]   a panel is 64 of its rows, transposed
//
// A thread packs each panel as it comes to it, straight from bf16 or any other type and into its L2
// cache, unless the caller has kept the packed form. In fp32, a left operand whose rows are
// contiguous fp32 is read as it is.

#include "vectors.h"

#define PER_WORD (INT16 ? 2 : 1)
#define PANEL 64
#define BLOCK 768        // the most values in a row of a block
#define PASS_WORDS 1664  // of depth, in the panels that a thread holds: 416 KiB, for its L2 cache
#define SPAN 4           // the most panels that it holds
#define PASS_BLOCKS 16
#define FEW_ROWS 128     // up to which the left operand stays in the cache, and the right one is waited for
#define GROUP 48         // rows of the left operand that are packed together: whole tiles and vectors
#define STRIDE (BLOCK + 2 * LANES)

// A view of [rows, depth] in which one stride is 1, and its packed form if it has one.
typedef struct { Array values; int64_t rows, depth, row_stride, depth_stride; Array packed; } Matrix;

typedef struct { int64_t start, values, words, stride, offset; } Block;

static _Thread_local float unrounded[(BLOCK + 1) * PANEL] __attribute__((aligned(64)));
static _Thread_local float untransposed[STRIDE * PANEL] __attribute__((aligned(64)));
static _Thread_local float panels[PASS_WORDS * PANEL] __attribute__((aligned(64)));

// Blocks are as equal as they can be. A packed row of a block takes `stride` words.
INLINE Block block_of(int64_t depth, int64_t index) {
    int64_t size = ROUND_UP(CEIL_DIV(depth, CEIL_DIV(depth, BLOCK)), 32);
    int64_t values = MIN(size, depth - index * size), stride = size / PER_WORD + 16;
    return (Block){index * size, values, CEIL_DIV(values, PER_WORD), stride, index * stride};
}

// ---- Packing ----

INLINE Floats magnitude(Floats x) { return (Floats)((Bits)x & 0x7fffffff); }

// The floor is for values so small that their squares vanish.
INLINE Floats step_for(Floats squares, Floats largest) {
    return larger(larger(splat(1e-20f), largest / 32767), root(squares) / 46000);
}

INLINE Floats paired(Floats low, Floats high, Floats per_step) {
    return (Floats)(((Bits)(low * per_step + ROUNDER) & 0xffff) | (Bits)(high * per_step + ROUNDER) << 16);
}

// Packs one row whose values are neighbours in memory, and returns its step.
INLINE float pack_row(Array values, int64_t index, Block block, float *words) {
    float row[STRIDE] __attribute__((aligned(64)));
    Floats squares = {0}, largest = {0};
    FOR_VECTORS(k, left, block.values) {
        Floats x = load(values, index + k, left);
        put((INT16 ? row : words) + k, x);
        squares += x * x, largest = larger(largest, magnitude(x));
    }
    if (!INT16) return 1;
    put(row + ROUND_UP(block.values, LANES), splat(0));
    Floats step = step_for(total_of(squares), largest_of(largest)), per_step = 1 / step;
    FOR_VECTORS(k, left, block.words) put(words + k, paired(get(row + k), get(row + block.words + k), per_step));
    return step[0];
}

// Packs `rows` rows, up to a panel, that lie side by side in memory into [word][PANEL].
INLINE void pack_side_by_side(Array values, int64_t index, int64_t stride, int64_t rows, Block block,
                              float *words, float *steps) {
    Floats squares[PANEL / LANES] = {0}, largest[PANEL / LANES] = {0};
    float *copy = INT16 ? unrounded : words;
    FOR(k, block.values) {
        UNROLL FOR(j, PANEL / LANES) {
            if (j * LANES >= rows) break;
            if (j * LANES % 16 == 0) __builtin_prefetch(address(values, index + (k + 12) * stride + j * LANES));
            Floats x = load(values, index + k * stride + j * LANES, rows - j * LANES);
            put(copy + k * PANEL + j * LANES, x);
            squares[j] += x * x, largest[j] = larger(largest[j], magnitude(x));
        }
    }
    FOR_VECTORS(j, left, rows) {
        Floats step = INT16 ? step_for(squares[j / LANES], largest[j / LANES]) : splat(1), per_step = 1 / step;
        put(steps + j, step);
        if (!INT16) continue;
        put(copy + block.values * PANEL + j, splat(0));
        FOR(k, block.words) {
            const float *low = copy + k * PANEL + j;
            put(words + k * PANEL + j, paired(get(low), get(low + block.words * PANEL), per_step));
        }
    }
}

// Calls `function` with the array's dtype as a constant.
#define WITH_DTYPE(function, array, ...) \
    (array.dtype == FP32 ? function((Array){array.data, FP32}, __VA_ARGS__) \
     : array.dtype == BF16 ? function((Array){array.data, BF16}, __VA_ARGS__) \
     : function((Array){array.data, FP16}, __VA_ARGS__))

// Packs `rows` rows of one block into [row][stride], or side by side if that is how they lie.
static void pack_as_stored(const Matrix *m, int64_t first, int64_t rows, Block block, float *words,
                           int64_t stride, float *steps) {
    int64_t index = first * m->row_stride + block.start * m->depth_stride;
    if (m->depth_stride != 1)
        WITH_DTYPE(pack_side_by_side, m->values, index, m->depth_stride, rows, block, words, steps);
    else FOR(i, rows)
        steps[i] = WITH_DTYPE(pack_row, m->values, index + i * m->row_stride, block, words + i * stride);
}

static void pack_panel(const Matrix *m, int64_t panel, Block block, float *steps) {
    int64_t first = panel * PANEL, rows = MIN(PANEL, m->rows - first);
    float *words = steps + PANEL;
    if (m->depth_stride != 1) pack_as_stored(m, first, rows, block, words, 0, steps);
    else FOR_VECTORS(j, left, rows) {
        pack_as_stored(m, first + j, MIN(LANES, left), block, untransposed, STRIDE, steps + j);
        transpose(untransposed, STRIDE, words + j, PANEL, LANES, block.words);
    }
}

// The items are the groups of rows of each block.
KERNEL(pack_left, Matrix) {
    int64_t blocks = CEIL_DIV(a.depth, BLOCK);
    for (int64_t item = begin; item < end; item++) {
        Block block = block_of(a.depth, item % blocks);
        int64_t first = item / blocks * GROUP, rows = MIN(GROUP, a.rows - first), stride = block.stride;
        float steps[PANEL], *words = (float *)a.packed.data + block.offset * ROUND_UP(a.rows, GROUP) + first * stride;
        pack_as_stored(&a, first, rows, block, a.depth_stride == 1 ? words : untransposed, stride, steps);
        if (a.depth_stride != 1) transpose(untransposed, PANEL, words, stride, block.words, rows);
        FOR(i, rows) words[(i + 1) * stride - 1] = steps[i];
    }
}

INLINE float *kept_panel(const Matrix *m, int64_t panel, Block block) {
    int64_t size = CEIL_DIV(m->depth, BLOCK) * block.stride;
    return (float *)m->packed.data + (panel * size + block.offset) * PANEL;
}

// The items are the panels.
KERNEL(pack_right, Matrix) {
    for (int64_t panel = begin; panel < end; panel++)
        FOR(index, CEIL_DIV(a.depth, BLOCK)) {
            Block block = block_of(a.depth, index);
            pack_panel(&a, panel, block, kept_panel(&a, panel, block));
        }
}

// ---- Multiplying ----

typedef struct { Matrix left, right; double scale; } Term;
typedef struct { Array out; int64_t rows, columns, adds, count; const Term *terms; } Sum;

// One block of one term. `right` has its panels that are being worked on.
typedef struct { const Term *term; Block block; const float *left; int64_t stride; const float *right[SPAN]; } Part;

// What a tile fetches into the cache for later: a word of `start` every `step`, or with no `start`
// the next rows of `left`.
typedef struct { const float *start; int64_t step; } Ahead;

// One tile of one part, into or on top of `out`.
INLINE void multiply_tile(int vectors, const Part *part, const float *left, int64_t stride, const float *right,
                          float *out, int64_t out_stride, int adds, Ahead ahead) {
    Tile tile = {0};
    if (ahead.start) FOR(k, part->block.words) {
        __builtin_prefetch(ahead.start + k * ahead.step, 0, 2);
        add_outer_product(tile, vectors, left + k, stride, right + (k + 1) * PANEL);
    } else FOR(k, part->block.words) {
        __builtin_prefetch(left + (TILE_ROWS + (k & 7)) * stride + k, 0, 2);
        add_outer_product(tile, vectors, left + k, stride, right + (k + 1) * PANEL);
    }
    float scale = part->term->scale;
    UNROLL FOR(i, TILE_ROWS) UNROLL FOR(j, vectors) {
        float *to = out + i * out_stride + j * LANES;
        Floats x = __builtin_convertvector(tile[i][j], Floats);
        x = INT16 ? x * get(right + j * LANES) * (scale * left[(i + 1) * stride - 1]) : x * scale;
        put(to, adds ? get(to) + x : x);
    }
}

// With few rows, as in decoding, a kept panel would be waited for by its first tile and then be at
// hand for the others. So each tile fetches its share of the next panel.
INLINE Ahead next_panel(const Sum *sum, const Part *part, int64_t row, int64_t column, int64_t panel) {
    const Matrix *right = &part->term->right;
    if (sum->rows > FEW_ROWS || !right->packed.data) return (Ahead){0};
    int64_t across = PANEL / TILE_COLUMNS, turn = row / TILE_ROWS * across + column / TILE_COLUMNS;
    int64_t step = MIN(16, CEIL_DIV(PANEL, CEIL_DIV(sum->rows, TILE_ROWS) * across));
    return (Ahead){kept_panel(right, panel + 1, part->block) + turn * step * part->block.words, step};
}

// One tile of rows of one panel, summed over `parts`, which have that panel at `place`.
static void multiply_rows(const Sum *sum, const Part *parts, int count, int adds, int64_t row, int64_t panel, int place) {
    int64_t stride = sum->columns, width = MIN(PANEL, stride - panel * PANEL), rows = MIN(TILE_ROWS, sum->rows - row);
    for (int64_t column = 0; column < width; column += TILE_COLUMNS) {
        int64_t columns = MIN(TILE_COLUMNS, width - column), is_edge = rows < TILE_ROWS || columns % LANES;
        float edge[TILE_ROWS][TILE_COLUMNS], *out = (float *)sum->out.data + row * stride + panel * PANEL + column;
        FOR(i, TILE_ROWS) for (int j = 0; j < TILE_COLUMNS; j += 16) __builtin_prefetch(out + i * stride + j, 1, 2);
        if (is_edge && adds) FOR(i, rows) memcpy(edge[i], out + i * stride, columns * sizeof(float));
        for (const Part *part = parts; part < parts + count; part++) {
            const float *left = part->left + row * part->stride;
            int64_t left_stride = part->stride;
            if (rows < TILE_ROWS && !part->term->left.packed.data) {  // a whole tile would read past its end
                FOR(i, rows) memcpy(untransposed + i * STRIDE, left + i * left_stride, part->block.words * sizeof(float));
                left = untransposed, left_stride = STRIDE;
            }
            WITH_VECTORS(columns, multiply_tile, part, left, left_stride, part->right[place] + column,
                         is_edge ? edge[0] : out, is_edge ? TILE_COLUMNS : stride, adds || part > parts,
                         next_panel(sum, part, row, column, panel));
        }
        if (is_edge) FOR(i, rows) memcpy(out + i * stride, edge[i], columns * sizeof(float));
    }
}

INLINE int64_t panel_words(Block block) { return 1 + ROUND_UP(block.words, LANES); }

// One pass over a thread's share of the output, as many panels at a time as `panels` holds.
static void multiply_parts(const Sum *sum, Part *parts, int count, int words, int adds, int64_t begin, int64_t end) {
    int64_t tiles = CEIL_DIV(sum->rows, TILE_ROWS), span = sum->rows > FEW_ROWS ? MIN(SPAN, PASS_WORDS / words) : 1;
    for (int64_t first = begin / tiles; first * tiles < end; first += span) {
        int64_t held = MIN(span, CEIL_DIV(end, tiles) - first);
        float *free = panels;
        for (Part *part = parts; part < parts + count; part++)
            FOR(place, held) {
                const Matrix *right = &part->term->right;
                part->right[place] = right->packed.data ? kept_panel(right, first + place, part->block) : free;
                if (!right->packed.data) pack_panel(right, first + place, part->block, free);
                free += panel_words(part->block) * PANEL;
            }
        FOR(tile, tiles) FOR(place, held) {
            int64_t item = (first + place) * tiles + tile;
            if (begin <= item && item < end) multiply_rows(sum, parts, count, adds, tile * TILE_ROWS, first + place, place);
        }
    }
}

// The items are the tiles of rows of each panel. The order of additions is the same for any
// number of threads.
KERNEL(multiply, Sum) {
    Part parts[PASS_BLOCKS];
    int count = 0, words = 0, adds = a.adds;
    for (const Term *term = a.terms; term < a.terms + a.count; term++)
        FOR(index, CEIL_DIV(term->left.depth, BLOCK)) {
            Block block = block_of(term->left.depth, index);
            if (count == PASS_BLOCKS || words + panel_words(block) > PASS_WORDS) {
                multiply_parts(&a, parts, count, words, adds, begin, end);
                count = words = 0, adds = 1;
            }
            const float *packed = term->left.packed.data, *values = term->left.values.data;
            parts[count++] = packed ? (Part){term, block, packed + block.offset * ROUND_UP(a.rows, GROUP), block.stride}
                                    : (Part){term, block, values + block.start, term->left.row_stride};
            words += panel_words(block);
        }
    multiply_parts(&a, parts, count, words, adds, begin, end);
}

// ---- LoRA's gradients: `out = thin.T @ wide`, summed over the tokens ----

#if !INT16
#define TOKENS 24  // rows of `wide` that are read side by side
#define MOST_RANK 96

typedef struct { Array thin, wide, out; int64_t tokens, rank, thin_stride, columns; } Reduction;

// `wide` is used too few times to repay packing, so it is read once, in the order of memory. The
// items are its tiles of columns. `out` has whole tiles of rows.
KERNEL(reduce_tokens, Reduction) {
    float thin[TOKENS][MOST_RANK] = {0};
    for (int64_t first = 0; first < a.tokens; first += TOKENS) {
        int64_t count = MIN(TOKENS, a.tokens - first);
        FOR(t, count) memcpy(thin[t], address(a.thin, (first + t) * a.thin_stride), a.rank * sizeof(float));
        for (int64_t column = begin * PANEL; column < end * PANEL; column += TILE_COLUMNS)
            for (int64_t row = 0; row < a.rank; row += TILE_ROWS) {
                const float *wide = (float *)a.wide.data + first * a.columns + column;
                float *out = (float *)a.out.data + row * a.columns + column;
                Tile tile = {0};
                if (first) UNROLL FOR(i, TILE_ROWS) UNROLL FOR(j, TILE_VECTORS) tile[i][j] = get(out + i * a.columns + j * LANES);
                FOR(t, count) {
                    __builtin_prefetch(wide + (TOKENS + t) * a.columns + row / TILE_ROWS * 16 % TILE_COLUMNS, 0, 2);
                    add_outer_product(tile, TILE_VECTORS, thin[t] + row, 1, wide + t * a.columns);
                }
                UNROLL FOR(i, TILE_ROWS) UNROLL FOR(j, TILE_VECTORS) put(out + i * a.columns + j * LANES, tile[i][j]);
            }
    }
}
#endif
