// What all CPU kernels share: SIMD vectors, typed arrays, and the innermost loop of a matmul.
//
// The vectors are GCC's and Clang's own, so one source serves AVX-512, AVX2 and NEON. Only the
// first section names an instruction set.

#include <stdint.h>
#include <string.h>

#define INLINE static inline __attribute__((always_inline))
#define UNROLL _Pragma("GCC unroll 16")
#define FOR(i, end) for (int64_t i = 0; i < (end); i++)
// Steps through `end` values a vector at a time. `left` is how many remain.
#define FOR_VECTORS(i, left, end) for (int64_t i = 0, left; (left = (end) - i) > 0; i += LANES)
#define MIN(a, b) ((a) < (b) ? (a) : (b))
#define MAX(a, b) ((a) > (b) ? (a) : (b))
#define CEIL_DIV(a, b) (((a) + (b) - 1) / (b))
#define ROUND_UP(a, b) (CEIL_DIV(a, b) * (b))

// A tile of results is TILE_ROWS by TILE_VECTORS vectors: as many as the registers hold.
#define TILE_ROWS 6
#define TILE_COLUMNS (TILE_VECTORS * LANES)

#if defined(__AVX512BW__)
#include <immintrin.h>
#define LANES 16
#define TILE_VECTORS 4
#define ZIP(i) i, i + 16, i + 1, i + 17, i + 2, i + 18, i + 3, i + 19, i + 4, i + 20, \
               i + 5, i + 21, i + 6, i + 22, i + 7, i + 23
#define X86(name) _mm512_##name
#define HALVES __m256i
#elif defined(__AVX2__) && defined(__FMA__) && defined(__F16C__)
#include <immintrin.h>
#define LANES 8
#define TILE_VECTORS 2
#define ZIP(i) i, i + 8, i + 1, i + 9, i + 2, i + 10, i + 3, i + 11
#define X86(name) _mm256_##name
#define HALVES __m128i
#elif defined(__aarch64__)
#include <arm_neon.h>
#define LANES 4
#define TILE_VECTORS 4
#define ZIP(i) i, i + 4, i + 1, i + 5
#else
#error "the CPU kernels need AVX2 or 64-bit Arm"
#endif

typedef float Floats __attribute__((vector_size(4 * LANES)));
typedef int32_t Ints __attribute__((vector_size(4 * LANES)));
typedef uint32_t Bits __attribute__((vector_size(4 * LANES)));
typedef uint16_t Halves __attribute__((vector_size(2 * LANES)));

// `larger` passes on a NaN in `b`. `add_pairs` takes each lane of `a` and `b` as two int16, and
// adds both of their products to that lane of `sum`.
#ifdef X86
INLINE Floats larger(Floats a, Floats b) { return X86(max_ps)(a, b); }
INLINE Floats root(Floats x) { return X86(sqrt_ps)(x); }
INLINE Floats from_fp16(Halves x) { return X86(cvtph_ps)((HALVES)x); }
INLINE Halves to_fp16(Floats x) { return (Halves)X86(cvtps_ph)(x, 0); }
INLINE Bits widened(Halves x) { return (Bits)X86(cvtepu16_epi32)((HALVES)x); }
INLINE Ints add_pairs(Ints sum, Ints a, Ints b) {
    // With intrinsics, GCC copies every sum to another register and back, at half the speed.
#if defined(__AVX512VNNI__) && LANES == 16
    __asm__("vpdpwssd %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
#elif defined(__AVXVNNI__) && LANES == 8
    __asm__("%{vex%} vpdpwssd %2, %1, %0" : "+x"(sum) : "x"(a), "x"(b));
#else
    Ints products;
    __asm__("vpmaddwd %3, %2, %1; vpaddd %1, %0, %0" : "+v"(sum), "=&v"(products) : "v"(a), "v"(b));
#endif
    return sum;
}
// A denormal costs a hundred cycles here, and the tail of a softmax is full of them.
#define WITHOUT_DENORMALS(work) \
    unsigned mode = _mm_getcsr(); _mm_setcsr(mode | 0x8040); work; _mm_setcsr(mode)
#else
INLINE Floats larger(Floats a, Floats b) { return (Floats)vmaxq_f32(a, b); }
INLINE Floats root(Floats x) { return (Floats)vsqrtq_f32(x); }
INLINE Floats from_fp16(Halves x) { return (Floats)vcvt_f32_f16((float16x4_t)x); }
INLINE Halves to_fp16(Floats x) { return (Halves)vcvt_f16_f32(x); }
INLINE Bits widened(Halves x) { return (Bits)vmovl_u16(x); }
INLINE Ints add_pairs(Ints sum, Ints a, Ints b) {
    int16x8_t x = (int16x8_t)a, y = (int16x8_t)b;
    return sum + (Ints)vpaddq_s32(vmull_s16(vget_low_s16(x), vget_low_s16(y)), vmull_high_s16(x, y));
}
#define WITHOUT_DENORMALS(work) work
#endif

#ifdef __clang__
#define INTERLEAVED(a, b, from) __builtin_shufflevector(a, b, ZIP(from))
#else
#define INTERLEAVED(a, b, from) __builtin_shuffle(a, b, (Ints){ZIP(from)})
#endif

// A kernel does the items from `begin` to `end` of a job. Its arguments are `a`: a struct of
// Array, int64_t and double, in the order in which Python passes them to `Library.launch`.
#define KERNEL(name, Arguments) \
    static __attribute__((noinline)) void name##_body(int64_t, int64_t, const Arguments); \
    __attribute__((visibility("default"))) void name(int64_t begin, int64_t end, const Arguments *a) { \
        WITHOUT_DENORMALS(name##_body(begin, end, *a)); \
    } \
    static void name##_body(int64_t begin, int64_t end, const Arguments a)

// ---- Arithmetic ----

#define LOG2_E 1.44269504f
// Adding this to a float of under 2^22 rounds it, and leaves the integer in the lowest bits.
#define ROUNDER 12582912.0f

INLINE Floats splat(float x) { return x - (Floats){0}; }

INLINE Floats where(Ints mask, Floats yes, Floats no) {
    return (Floats)((mask & (Ints)yes) | (~mask & (Ints)no));
}

// `x` in the first `count` lanes, and `rest` in the others.
INLINE Floats first_lanes(Floats x, int64_t count, float rest) {
    for (int64_t lane = count; lane < LANES; lane++) x[lane] = rest;
    return x;
}

// The sum of the lanes, in every lane.
INLINE Floats total_of(Floats x) {
    UNROLL for (int n = 1; n < LANES; n *= 2) x = INTERLEAVED(x, x, 0) + INTERLEAVED(x, x, LANES / 2);
    return x;
}

// The largest lane, in every lane.
INLINE Floats largest_of(Floats x) {
    UNROLL for (int n = 1; n < LANES; n *= 2)
        x = larger(INTERLEAVED(x, x, 0), INTERLEAVED(x, x, LANES / 2));
    return x;
}

// 2^x to one part in ten million, for x up to 127. From -127 down it is exactly 0.
INLINE Floats power_of_two(Floats x) {
    x = larger(splat(-127), x);
    Floats whole = x + ROUNDER, f = x - (whole - ROUNDER);
    Floats series = ((1.54035304e-4f * f + 1.33335581e-3f) * f + 9.61812911e-3f) * f + 5.55041087e-2f;
    series = ((series * f + 2.40226507e-1f) * f + 6.93147181e-1f) * f + 1;
    return series * (Floats)(((Bits)whole + 127) << 23);
}

INLINE Floats sigmoid(Floats x) { return 1 / (1 + power_of_two(-larger(splat(-126), x * LOG2_E))); }

// ---- Memory ----

enum { FP32, BF16, FP16 };
typedef struct { void *data; int64_t dtype; } Array;  // `data` is null for Python's None

INLINE Floats get(const float *from) { Floats x; memcpy(&x, from, sizeof x); return x; }
INLINE void put(float *to, Floats x) { memcpy(to, &x, sizeof x); }

INLINE char *address(Array array, int64_t index) {
    return (char *)array.data + index * (array.dtype == FP32 ? 4 : 2);
}

// A vector from `index` on, in fp32. Only `count` values are read, and other lanes are 0.
INLINE Floats load(Array array, int64_t index, int64_t count) {
    char last[sizeof(Floats)], *from = address(array, index);
    if (__builtin_expect(count < LANES, 0))
        from = memcpy(memset(last, 0, sizeof last), from, address(array, index + count) - from);
    if (array.dtype == FP32) return get((float *)from);
    Halves x;
    memcpy(&x, from, sizeof x);
    return array.dtype == BF16 ? (Floats)(widened(x) << 16) : from_fp16(x);
}

// Writes up to `count` lanes, rounded to the nearest as in torch.
INLINE void store(Array array, int64_t index, int64_t count, Floats x) {
    char last[sizeof(Floats)], *to = count < LANES ? last : address(array, index);
    if (array.dtype == FP32) {
        put((float *)to, x);
    } else {
        Bits bits = (Bits)where(x == x, x, splat(__builtin_nanf("")));
        bits = (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
        Halves halves = array.dtype == BF16 ? __builtin_convertvector(bits, Halves) : to_fp16(x);
        memcpy(to, &halves, sizeof halves);
    }
    if (__builtin_expect(count < LANES, 0))
        memcpy(address(array, index), last, address(array, count) - address(array, 0));
}

// Transposes `rows` by `columns` words of 32 bits. Both are rounded up to whole vectors.
static inline void transpose(const float *from, int64_t from_stride, float *to, int64_t to_stride,
                             int64_t rows, int64_t columns) {
    for (int64_t row = 0; row < rows; row += LANES)
        for (int64_t column = 0; column < columns; column += LANES) {
            Floats x[LANES], y[LANES];
            UNROLL FOR(i, LANES) x[i] = get(from + (row + i) * from_stride + column);
            UNROLL for (int n = 1; n < LANES; n *= 2) {
                UNROLL FOR(i, LANES / 2) {
                    y[2 * i] = INTERLEAVED(x[i], x[i + LANES / 2], 0);
                    y[2 * i + 1] = INTERLEAVED(x[i], x[i + LANES / 2], LANES / 2);
                }
                UNROLL FOR(i, LANES) x[i] = y[i];
            }
            UNROLL FOR(i, LANES) put(to + (column + i) * to_stride + row, x[i]);
        }
}

// ---- Tiles ----

#if INT16  // every word is two int16, and their products add up in int32
typedef Ints Words;
#define MULTIPLY_ADD add_pairs
#else
typedef Floats Words;
#define MULTIPLY_ADD(sum, a, b) ((sum) + (a) * (b))
#endif

typedef Words Tile[TILE_ROWS][TILE_VECTORS];

// Adds step `k` of a matmul to a tile: each of `a`'s values times the first `vectors` of `b`.
INLINE void add_outer_product(Tile tile, int vectors, const float *a, int64_t a_stride, const float *b) {
    Words right[TILE_VECTORS];
    UNROLL FOR(j, vectors) right[j] = (Words)get(b + j * LANES);
    UNROLL FOR(i, TILE_ROWS) {
        Words left = (Words)(*(const int32_t *)(a + i * a_stride) - (Ints){0});
        UNROLL FOR(j, vectors) tile[i][j] = MULTIPLY_ADD(tile[i][j], left, right[j]);
    }
}

// Calls `function` with the number of vectors in a tile of `columns` as a constant, so that its
// loops unroll and the tile stays in registers.
#define WITH_VECTORS(columns, function, ...) \
    if ((columns) > TILE_COLUMNS - LANES) function(TILE_VECTORS, __VA_ARGS__); \
    else if ((columns) <= LANES) function(1, __VA_ARGS__); \
    else if ((columns) <= 2 * LANES) function(2, __VA_ARGS__); \
    else function(MIN(3, TILE_VECTORS), __VA_ARGS__)
