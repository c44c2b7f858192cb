/* Compares two stored tensors element by element, with a chunk of each in memory at a time. */
#include <errno.h>
#include <fcntl.h>
#include <math.h>
#include <string.h>

#include "launcher/commands/ctl/diff.h"
#include "runtime/protocol/element.h"

enum { CHUNK_BYTES = 256 * 1024 }; /* a multiple of every element's size */

static double value_at(const void *chunk, accel_type type, size_t index) {
    return type == ACCEL_F64 ? ((const double *)chunk)[index] : convert_element(chunk, type, index);
}

/* The bits decide, as they do for the checksums: a NaN equals itself, and 0 differs from -0. */
static void compare_chunks(const char *one, const char *other, size_t bytes, accel_type type,
                           struct element_difference *difference) {
    if (memcmp(one, other, bytes) == 0)
        return;
    size_t size = type_size(type);
    for (size_t i = 0; i < bytes / size; i++) {
        if (memcmp(one + i * size, other + i * size, size) == 0)
            continue;
        difference->count++;
        if (type_is_float(type)) {
            double distance = fabs(value_at(one, type, i) - value_at(other, type, i));
            difference->largest = isnan(distance) ? INFINITY : fmax(difference->largest, distance);
        }
    }
}

static int cannot_read(const struct checkpoint *checkpoint, const struct stored_tensor *tensor,
                       struct fault *fault) {
    return fail(fault, "%s cannot be used: cannot read %s: %s", checkpoint->path.text, tensor->file,
                strerror(errno));
}

int diff_elements(const struct checkpoint pair[2], const struct stored_tensor tensors[2],
                  struct element_difference *difference, struct fault *fault) {
    *difference = (struct element_difference){0};
    size_t most = min_u64(CHUNK_BYTES, tensors[0].bytes);
    char *chunks[2] = {allocate(most + 1, 1), allocate(most + 1, 1)};
    int fds[2] = {-1, -1}, result = 0;
    for (int run = 0; result == 0 && run < 2; run++) {
        fds[run] =
            open(path_join(pair[run].path.text, tensors[run].file).text, O_RDONLY | O_CLOEXEC);
        if (fds[run] < 0)
            result = cannot_read(&pair[run], &tensors[run], fault);
    }
    for (uint64_t at = 0; result == 0 && at < tensors[0].bytes; at += most) {
        size_t bytes = min_u64(most, tensors[0].bytes - at);
        for (int run = 0; result == 0 && run < 2; run++)
            if (file_read_at(fds[run], chunks[run], bytes, tensors[run].offset + at) < 0)
                result = cannot_read(&pair[run], &tensors[run], fault);
        if (result == 0)
            compare_chunks(chunks[0], chunks[1], bytes, tensors[0].layout.type, difference);
    }
    for (int run = 0; run < 2; run++) {
        close_fd(&fds[run]);
        free(chunks[run]);
    }
    return result;
}
