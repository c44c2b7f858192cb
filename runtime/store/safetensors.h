/* The safetensors file: a little-endian u64 length, a JSON header, then the tensors' bytes. */
#pragma once

#include <jansson.h>

#include "config/base/buffer.h"
#include "config/base/fault.h"
#include "runtime/store/layout.h"
#include "runtime/store/manifest.h"

_Static_assert(__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__, "tensors are written as they lie");

/* Copies between the host's memory and a GPU's, whose handle is the `device`. */
typedef int copy_function(void *device, void *to, const void *from, uint64_t bytes, struct fault *);

/* Where a tensor's bytes lie in memory. Without `copy` that is the host's. */
struct place {
    void *data;
    copy_function *copy;
    void *device;
};

struct stored_tensor {
    const char *name;
    struct layout layout;
    uint64_t bytes;
    struct place place; /* when writing */
    /* When reading: */
    const char *file;
    uint64_t offset, checksum;
    bool has_checksum;
};

/* Sorts the tensors, widest elements first so that each is aligned, and makes all that precedes
 * their bytes. */
int safetensors_header(struct stored_tensor *tensors, size_t count, struct buffer *header,
                       struct fault *fault);

/* Adds a part's tensors to a catalog, which is a JSON object by their names. Every entry is then
 * known to lie inside its file. With `pieces` in the record, the header is known to be sound too.
 * A fault in reading leaves errno set, and any other leaves it 0. */
int catalog_add(json_t *catalog, const char *file, int fd, const struct file_record *record,
                struct fault *fault);
bool catalog_find(const json_t *catalog, const char *name, struct stored_tensor *tensor);
