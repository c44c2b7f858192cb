/* A tensor's element type and shape. */
#pragma once

#include "config/base/basics.h"
#include "runtime/include/accel.h"

enum { TYPE_COUNT = ACCEL_BOOL + 1 };

#define LARGEST_TENSOR_BYTES (UINT64_C(1) << 46)

struct layout {
    accel_type type;
    uint32_t dimensions;
    uint64_t shape[ACCEL_MAX_DIMENSIONS];
};

size_t type_size(accel_type type);
/* As safetensors spells it. */
const char *type_name(accel_type type);

/* False if the tensor would be larger than LARGEST_TENSOR_BYTES. */
bool layout_bytes(const struct layout *layout, uint64_t *bytes);
bool layout_equal(const struct layout *a, const struct layout *b);

/* "F32 [256, 784]" */
struct layout_text {
    char text[16 + 24 * ACCEL_MAX_DIMENSIONS];
};
struct layout_text layout_describe(const struct layout *layout);
