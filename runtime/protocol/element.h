/* One element's conversions, in plain integer arithmetic, for the host and the GPU alike. */
#pragma once

#include <accel.h>
#include <string.h>

#ifdef __CUDACC__
#define EVERYWHERE static __device__ __forceinline__
#else
#define EVERYWHERE static inline
#endif

EVERYWHERE float from_bits(uint32_t bits) {
    float value = 0;
    memcpy(&value, &bits, sizeof value);
    return value;
}

EVERYWHERE uint32_t to_bits(float value) {
    uint32_t bits = 0;
    memcpy(&bits, &value, sizeof bits);
    return bits;
}

EVERYWHERE float widen_f16(uint16_t half) {
    uint32_t sign = (half & 0x8000U) << 16, rest = half & 0x7FFFU;
    if (rest < 0x400) /* subnormal: counts units of 2^-24 */
        return from_bits(sign | to_bits((float)rest * 0x1p-24F));
    uint32_t exponent_shift = rest >= 0x7C00 ? 255 - 31 : 127 - 15;
    return from_bits(sign | ((rest << 13) + (exponent_shift << 23)));
}

EVERYWHERE uint32_t shift_rounding(uint32_t value, unsigned places) {
    return (value + (1U << (places - 1)) - 1 + ((value >> places) & 1)) >> places;
}

EVERYWHERE uint16_t narrow_f16(float value) {
    uint32_t sign = (to_bits(value) >> 16) & 0x8000, rest = to_bits(value) & 0x7FFFFFFF;
    if (rest >= to_bits(65520.0F)) /* the first value that rounds to infinity */
        return (uint16_t)(sign | (rest > 0x7F800000 ? 0x7E00 : 0x7C00));
    if (rest < to_bits(0x1p-14F)) /* beside 0.5 the last place is 2^-24, so the addition rounds */
        return (uint16_t)(sign | (to_bits(from_bits(rest) + 0.5F) - to_bits(0.5F)));
    return (uint16_t)(sign | shift_rounding(rest - ((127U - 15) << 23), 13));
}

EVERYWHERE uint16_t narrow_bf16(float value) {
    uint32_t bits = to_bits(value);
    bool nan = (bits & 0x7FFFFFFF) > 0x7F800000;
    return (uint16_t)(nan ? (bits >> 16) | 0x40 : shift_rounding(bits, 16));
}

EVERYWHERE float convert_element(const void *in, accel_type type, uint64_t index) {
    if (type == ACCEL_F32)
        return ((const float *)in)[index];
    uint16_t half = ((const uint16_t *)in)[index];
    return type == ACCEL_BF16 ? from_bits((uint32_t)half << 16) : widen_f16(half);
}

EVERYWHERE uint16_t narrow(float value, accel_type type) {
    return type == ACCEL_BF16 ? narrow_bf16(value) : narrow_f16(value);
}
