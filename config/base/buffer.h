/* Growable bytes. A zeroed struct is empty. Running out of memory sets `failed`, after which
 * appending does nothing, so a series of appends needs one check. */
#pragma once

#include <stdarg.h>

#include "config/base/basics.h"

struct buffer {
    char *data; /* NUL-terminated once anything has been appended */
    size_t size;
    size_t capacity;
    bool failed;
};

/* For a program that would rather end when memory runs out than check. Or NULL. */
extern void (*buffer_on_exhaustion)(void);

/* Adds `size` unset bytes and returns them, or NULL. */
void *buffer_extend(struct buffer *buffer, size_t size);
void buffer_append(struct buffer *buffer, const void *data, size_t size);
void buffer_puts(struct buffer *buffer, const char *text);
void buffer_printf(struct buffer *buffer, const char *format, ...) PRINTF_LIKE(2, 3);
void buffer_vprintf(struct buffer *buffer, const char *format, va_list arguments) PRINTF_LIKE(2, 0);
/* Appends `word` so that a POSIX shell reads it back as one word. */
void buffer_shell_word(struct buffer *buffer, const char *word);

void buffer_truncate(struct buffer *buffer, size_t size);
void buffer_drop_front(struct buffer *buffer, size_t size);
/* Never NULL. */
const char *buffer_text(const struct buffer *buffer);
void buffer_free(struct buffer *buffer);
