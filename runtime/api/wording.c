#include "runtime/api/wording.h"

#include <string.h>

#include "config/base/buffer.h"
#include "runtime/api/managed.h"

#define PREFIX "accel_"

static struct { const char *call, *words; } table[96];
static size_t count;

void accel_reword(const char *call, const char *words) {
    if (count == COUNT_OF(table))
        return;
    table[count].call = call;
    table[count++].words = words;
}

static const char *words_for(const char *call, size_t size) {
    for (size_t i = 0; i < count; i++)
        if (strlen(table[i].call) == size && memcmp(table[i].call, call, size) == 0)
            return table[i].words;
    return NULL;
}

void reword(struct fault *fault) {
    struct buffer text = {0};
    const char *rest = fault->text;
    for (const char *call = NULL; (call = strstr(rest, PREFIX));) {
        size_t size = strspn(call, "abcdefghijklmnopqrstuvwxyz_");
        /* The user's own names, of tensors and of folders, stay as they are. */
        bool is_users = call > fault->text && strchr("\"/._", call[-1]);
        const char *words = is_users ? NULL : words_for(call, size);
        buffer_append(&text, rest, (size_t)(call - rest) + (words ? 0 : size));
        buffer_puts(&text, words ? words : "");
        rest = call + size;
    }
    buffer_puts(&text, rest);
    if (!text.failed)
        fault_set(fault, "%s", buffer_text(&text));
    buffer_free(&text);
}
