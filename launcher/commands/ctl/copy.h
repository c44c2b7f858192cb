/* Copies that are on the disk before anything relies on them. */
#pragma once

#include <stdint.h>

#include "config/base/buffer.h"
#include "config/base/fault.h"

/* Makes the file `path` of the first `bytes` of `fd` and then `tail`, if any, and syncs it. */
int write_copy(const char *path, int fd, uint64_t bytes, const struct buffer *tail,
               struct fault *fault);
