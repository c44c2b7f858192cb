#include "config/base/buffer.h"

#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

void (*buffer_on_exhaustion)(void);

static void run_out(struct buffer *buffer) {
    if (buffer_on_exhaustion && errno == ENOMEM)
        buffer_on_exhaustion();
    buffer->failed = true;
}

void *buffer_extend(struct buffer *buffer, size_t size) {
    if (buffer->failed || size > SIZE_MAX / 4 - buffer->size) {
        buffer->failed = true;
        return NULL;
    }
    size_t needed = buffer->size + size + 1;
    if (!buffer->data || needed > buffer->capacity) {
        size_t capacity = max_u64(max_u64(needed, 64), 2 * buffer->capacity);
        char *data = realloc(buffer->data, capacity);
        if (!data) {
            run_out(buffer);
            return NULL;
        }
        buffer->data = data;
        buffer->capacity = capacity;
    }
    char *added = buffer->data + buffer->size;
    buffer->size += size;
    buffer->data[buffer->size] = '\0';
    return added;
}

void buffer_append(struct buffer *buffer, const void *data, size_t size) {
    void *added = buffer_extend(buffer, size);
    if (added && size > 0)
        memcpy(added, data, size);
}

void buffer_puts(struct buffer *buffer, const char *text) {
    buffer_append(buffer, text, strlen(text));
}

void buffer_vprintf(struct buffer *buffer, const char *format, va_list arguments) {
    char *text = NULL;
    int size = vasprintf(&text, format, arguments);
    if (size < 0) {
        run_out(buffer);
        return;
    }
    buffer_append(buffer, text, (size_t)size);
    free(text);
}

void buffer_printf(struct buffer *buffer, const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    buffer_vprintf(buffer, format, arguments);
    va_end(arguments);
}

void buffer_shell_word(struct buffer *buffer, const char *word) {
    static const char plain[] =
        "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789_@%+=:,./-";
    if (*word && word[strspn(word, plain)] == '\0') {
        buffer_puts(buffer, word);
        return;
    }
    buffer_puts(buffer, "'");
    for (; *word; word++) {
        if (*word == '\'')
            buffer_puts(buffer, "'\\''");
        else
            buffer_append(buffer, word, 1);
    }
    buffer_puts(buffer, "'");
}

void buffer_truncate(struct buffer *buffer, size_t size) {
    if (size < buffer->size) {
        buffer->size = size;
        buffer->data[size] = '\0';
    }
}

void buffer_drop_front(struct buffer *buffer, size_t size) {
    size = min_u64(size, buffer->size);
    if (size > 0) {
        buffer->size -= size;
        memmove(buffer->data, buffer->data + size, buffer->size + 1);
    }
}

const char *buffer_text(const struct buffer *buffer) {
    return buffer->data ? buffer->data : "";
}

void buffer_free(struct buffer *buffer) {
    free(buffer->data);
    *buffer = (struct buffer){0};
}
