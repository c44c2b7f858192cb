/* f16 and bf16, over every one of their values, against the formats' definitions. */
#include <criterion/criterion.h>
#include <float.h>
#include <math.h>
#include <string.h>

#include "config/base/basics.h"
#include "runtime/math/convert.h"

static const struct format {
    accel_type type;
    int fraction_bits, bias;
    unsigned infinity;
} formats[] = {{ACCEL_F16, 10, 15, 0x7C00}, {ACCEL_BF16, 7, 127, 0x7F80}};

enum { SIGN = 0x8000 };

/* Infinity's pattern gives the next power of two, which is what rounding goes by. */
static double magnitude(const struct format *format, unsigned bits) {
    unsigned one = 1U << format->fraction_bits, exponent = bits / one;
    return ldexp(bits % one + (exponent > 0 ? one : 0),
                 (int)max_u64(exponent, 1) - format->bias - format->fraction_bits);
}

static float widen(const struct format *format, unsigned bits) {
    float value = 0;
    convert_to_f32(&value, &(uint16_t){bits}, format->type, 1);
    return value;
}

static unsigned narrow(const struct format *format, float value) {
    uint16_t bits = 0;
    convert_from_f32(&bits, &value, format->type, 1);
    return bits;
}

static bool narrows_to(const struct format *format, float value, unsigned bits) {
    return narrow(format, value) == bits && narrow(format, -value) == (bits | SIGN);
}

Test(convert, every_value_widens_exactly_and_comes_back) {
    for (const struct format *format = formats; format < formats + COUNT_OF(formats); format++) {
        for (unsigned bits = 0; bits <= format->infinity; bits++) {
            float due = bits < format->infinity ? (float)magnitude(format, bits) : INFINITY;
            float negative = widen(format, bits | SIGN);
            cr_assert(widen(format, bits) == due && negative == -due && signbit(negative) &&
                          narrows_to(format, due, bits),
                      "type %d, bits %04x", format->type, bits);
        }
    }
}

Test(convert, rounds_to_nearest_and_ties_to_even_between_all_neighbours) {
    for (const struct format *format = formats; format < formats + COUNT_OF(formats); format++) {
        for (unsigned bits = 0; bits < format->infinity; bits++) {
            float tie = (float)((magnitude(format, bits) + magnitude(format, bits + 1)) / 2);
            cr_assert(narrows_to(format, nextafterf(tie, 0), bits) &&
                          narrows_to(format, tie, bits + bits % 2) &&
                          narrows_to(format, nextafterf(tie, INFINITY), bits + 1),
                      "type %d, bits %04x", format->type, bits);
        }
        cr_expect(narrows_to(format, FLT_MAX, format->infinity));
        cr_expect(narrows_to(format, FLT_TRUE_MIN, 0));
    }
}

Test(convert, nan_never_becomes_a_number) {
    static const uint32_t nans[] = {0x7F800001, 0x7FC00000, 0x7FFFFFFF, 0xFFFFFFFF};
    for (const struct format *format = formats; format < formats + COUNT_OF(formats); format++) {
        for (unsigned bits = format->infinity + 1; bits < SIGN; bits++)
            cr_assert(isnan(widen(format, bits)) && isnan(widen(format, bits | SIGN)));
        for (size_t i = 0; i < COUNT_OF(nans); i++) {
            float value = 0;
            memcpy(&value, &nans[i], sizeof value);
            cr_expect_gt(narrow(format, value) % SIGN, format->infinity, "%08x", nans[i]);
        }
    }
}

Test(convert, adding_is_done_in_f32) {
    float sums[] = {4096, 4096, 7};
    convert_and_add(sums, (uint16_t[]){0x3C00, 0xC000}, ACCEL_F16, 2);
    convert_and_add(sums, (uint16_t[]){0x3F00, 0x3E80}, ACCEL_BF16, 2);
    convert_and_add(sums, (float[]){0.125F, 0}, ACCEL_F32, 2);
    cr_expect(sums[0] == 4097.625F && sums[1] == 4094.25F && sums[2] == 7);
}
