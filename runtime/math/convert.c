#include "runtime/math/convert.h"

#include <string.h>
#ifdef __x86_64__
#include <xmmintrin.h>
#endif

#include "runtime/protocol/element.h"

/* A large bucket is read next by other cores, so this one's cache is no place for it. Stores that
 * go past the cache need not read what they overwrite, which makes the copy nearly twice
 * as fast. */
static void copy_floats(float *out, const float *in, uint64_t count) {
    uint64_t done = 0;
#ifdef __x86_64__
    enum { MOST_CACHED_FLOATS = 1 << 18, VECTOR_FLOATS = 4, AHEAD_FLOATS = 512 };
    if (count > MOST_CACHED_FLOATS && (uintptr_t)out % sizeof(__m128) == 0) {
        for (; count - done >= VECTOR_FLOATS; done += VECTOR_FLOATS) {
            __builtin_prefetch(in + done + AHEAD_FLOATS);
            _mm_stream_ps(out + done, _mm_loadu_ps(in + done));
        }
        _mm_sfence();
    }
#endif
    memcpy(out + done, in + done, (count - done) * sizeof *out);
}

void convert_to_f32(float *out, const void *in, accel_type type, uint64_t count) {
    if (type == ACCEL_F32) {
        copy_floats(out, in, count);
        return;
    }
    for (uint64_t i = 0; i < count; i++)
        out[i] = convert_element(in, type, i);
}

void convert_and_add(float *sum, const void *in, accel_type type, uint64_t count) {
    for (uint64_t i = 0; i < count; i++)
        sum[i] += convert_element(in, type, i);
}

void convert_from_f32(void *out, const float *in, accel_type type, uint64_t count) {
    if (type == ACCEL_F32) {
        memcpy(out, in, count * sizeof *in);
        return;
    }
    for (uint64_t i = 0; i < count; i++)
        ((uint16_t *)out)[i] = narrow(in[i], type);
}
