/* Between f32 and the gradient types that programs may use: f32, f16 and bf16. */
#pragma once

#include "runtime/include/accel.h"

void convert_to_f32(float *out, const void *in, accel_type type, uint64_t count);
void convert_and_add(float *sum, const void *in, accel_type type, uint64_t count);
/* Rounds to nearest, ties to even. */
void convert_from_f32(void *out, const float *in, accel_type type, uint64_t count);
