#include "runtime/math/kernels.h"

#include <math.h>

#include "runtime/protocol/element.h"

#ifdef __clang__ /* which warns of loops that it leaves scalar, as it must under a sanitizer */
#pragma clang diagnostic ignored "-Wpass-failed"
#endif

#define INLINED static inline __attribute__((always_inline))

/* How far ahead to ask for cache lines, most of which another core holds. */
enum { AHEAD_FLOATS = 512 };

INLINED void add(float *out, const float *left, const float *right, size_t count) {
    for (size_t i = 0; i < count; i += LANES) {
        __builtin_prefetch(left + i + AHEAD_FLOATS);
        __builtin_prefetch(right + i + AHEAD_FLOATS);
        __builtin_prefetch(out + i + AHEAD_FLOATS, 1);
#pragma omp simd
        for (size_t lane = 0; lane < LANES; lane++)
            out[i + lane] = left[i + lane] + right[i + lane];
    }
}

/* One pass, so that the arithmetic hides behind the loads. The flags are constants once inlined. */
INLINED double mean_as(float *out, const float *left, const float *right, float operand,
                       size_t count, bool adds, bool divides) {
    double lanes[LANES] = {0}, total = 0;
    for (size_t i = 0; i < count; i += LANES) {
        __builtin_prefetch(left + i + AHEAD_FLOATS);
        if (adds)
            __builtin_prefetch(right + i + AHEAD_FLOATS);
#pragma omp simd
        for (size_t lane = 0; lane < LANES; lane++) {
            float sum = adds ? left[i + lane] + right[i + lane] : left[i + lane];
            float value = divides ? sum / operand : sum * operand;
            out[i + lane] = value;
            lanes[lane] += (double)value * (double)value;
        }
    }
    for (size_t lane = 0; lane < LANES; lane++)
        total += lanes[lane];
    return total;
}

/* Dividing by a power of two gives the bits of the much faster product with its reciprocal. */
INLINED bool has_exact_reciprocal(float divisor) {
    return (to_bits(divisor) & 0x7FFFFF) == 0 && divisor >= 0x1p-126F && divisor <= 0x1p126F;
}

INLINED double mean(float *out, const float *left, const float *right, float divisor,
                    size_t count) {
    if (!right)
        return mean_as(out, left, NULL, divisor, count, false, true);
    if (has_exact_reciprocal(divisor))
        return mean_as(out, left, right, 1 / divisor, count, true, false);
    return mean_as(out, left, right, divisor, count, true, true);
}

INLINED void scale(float *out, const float *in, float factor, size_t count) {
#pragma omp simd
    for (size_t i = 0; i < count; i++)
        out[i] = in[i] * factor;
}

/* clang-format off */
#define DEFINE_KERNELS(set, ...)                                                                \
    __VA_ARGS__ static void add_##set(float *out, const float *a, const float *b, size_t n) {   \
        add(out, a, b, n);                                                                      \
    }                                                                                           \
    __VA_ARGS__ static double mean_##set(float *out, const float *a, const float *b, float d,   \
                                         size_t n) {                                            \
        return mean(out, a, b, d, n);                                                           \
    }                                                                                           \
    __VA_ARGS__ static void scale_##set(float *out, const float *in, float f, size_t n) {       \
        scale(out, in, f, n);                                                                   \
    }                                                                                           \
    static const struct kernels set = {#set, add_##set, mean_##set, scale_##set}
/* clang-format on */

float clip_factor(double norm, double clip_norm) {
    return clip_norm > 0 && isfinite(norm) && norm > clip_norm ? (float)(clip_norm / norm) : 1;
}

DEFINE_KERNELS(baseline, __attribute__(()));

#ifdef __x86_64__
DEFINE_KERNELS(avx2, __attribute__((target("avx2"))));
DEFINE_KERNELS(avx512, __attribute__((target("avx512f"))));

const struct kernels *kernels_available(size_t index) {
    static const struct kernels *const all[] = {&avx512, &avx2, &baseline};
    if (!__builtin_cpu_supports("avx512f"))
        index += __builtin_cpu_supports("avx2") ? 1U : 2U;
    return index < COUNT_OF(all) ? all[index] : NULL;
}
#else
const struct kernels *kernels_available(size_t index) {
    return index == 0 ? &baseline : NULL;
}
#endif
