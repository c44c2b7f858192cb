/* Text files as editors save them, turned into UTF-8 with "\n" line ends and no byte-order mark.
 * UTF-16 and UTF-32 are known by their marks. Bytes that are not UTF-8 pass through, since they are
 * harmless in a comment. A fault does not name the file. */
#pragma once

#include "config/base/buffer.h"
#include "config/base/fault.h"

int encoding_normalise(const char *data, size_t size, struct buffer *text, struct fault *fault);

/* Reads a file of at most `limit` bytes, and normalises it. */
int encoding_read_file(const char *path, size_t limit, struct buffer *text, struct fault *fault);
