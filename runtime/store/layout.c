#include "runtime/store/layout.h"

#include <inttypes.h>
#include <stdio.h>
#include <string.h>

static const struct {
    const char *name;
    size_t size;
} types[TYPE_COUNT] = {
    [ACCEL_F32] = {"F32", 4},   [ACCEL_F16] = {"F16", 2}, [ACCEL_BF16] = {"BF16", 2},
    [ACCEL_F64] = {"F64", 8},   [ACCEL_I64] = {"I64", 8}, [ACCEL_I32] = {"I32", 4},
    [ACCEL_I16] = {"I16", 2},   [ACCEL_I8] = {"I8", 1},   [ACCEL_U8] = {"U8", 1},
    [ACCEL_BOOL] = {"BOOL", 1},
};

size_t type_size(accel_type type) {
    return types[type].size;
}

const char *type_name(accel_type type) {
    return types[type].name;
}

bool layout_bytes(const struct layout *layout, uint64_t *bytes) {
    *bytes = type_size(layout->type);
    for (uint32_t i = 0; i < layout->dimensions; i++)
        if (layout->shape[i] > LARGEST_TENSOR_BYTES ||
            __builtin_mul_overflow(*bytes, layout->shape[i], bytes))
            return false;
    return *bytes <= LARGEST_TENSOR_BYTES;
}

bool layout_equal(const struct layout *a, const struct layout *b) {
    return a->type == b->type && a->dimensions == b->dimensions &&
           memcmp(a->shape, b->shape, a->dimensions * sizeof *a->shape) == 0;
}

struct layout_text layout_describe(const struct layout *layout) {
    struct layout_text result;
    char *next = result.text, *end = result.text + sizeof result.text;
    next += snprintf(next, (size_t)(end - next), "%s [", type_name(layout->type));
    for (uint32_t i = 0; i < layout->dimensions; i++)
        next += snprintf(next, (size_t)(end - next), "%s%" PRIu64, i ? ", " : "", layout->shape[i]);
    snprintf(next, (size_t)(end - next), "]");
    return result;
}
