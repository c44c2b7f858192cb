/* The safetensors file: a little-endian u64 length, a JSON header, then the tensors' bytes. */
#pragma once

#include <jansson.h>

#include "config/base/buffer.h"
#include "config/base/fault.h"
#include "runtime/store/layout.h"

_Static_assert(__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__, "tensors are written as they lie");

struct stored_tensor {
    const char *name;
    struct layout layout;
    uint64_t bytes;
    const void *data; /* when writing */
    uint64_t offset;  /* when reading: from the start of the file */
};

/* Sorts the tensors, widest elements first so that each is aligned, and makes all that precedes
 * their bytes. */
int safetensors_header(struct stored_tensor *tensors, size_t count, struct buffer *header,
                       struct fault *fault);

/* A file's table of contents, in which every entry is known to lie inside the file. */
struct catalog {
    json_t *entries;
    uint64_t data_offset;
};

/* Call catalog_free even if it fails. */
int catalog_read(struct catalog *catalog, int fd, uint64_t file_size, struct fault *fault);
bool catalog_find(const struct catalog *catalog, const char *name, struct stored_tensor *tensor);
void catalog_free(struct catalog *catalog);
