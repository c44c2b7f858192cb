#include "runtime/math/convert.h"

#include <string.h>

#include "runtime/math/element.h"

void convert_to_f32(float *out, const void *in, accel_type type, uint64_t count) {
    if (type == ACCEL_F32) {
        memcpy(out, in, count * sizeof *out);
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
