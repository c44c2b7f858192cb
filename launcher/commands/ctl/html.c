#include "launcher/commands/ctl/html.h"

#include <string.h>

#include "config/base/words.h"

void html_text(struct buffer *out, const char *text) {
    struct buffer valid = {0};
    utf8_append_repaired(&valid, text, strlen(text));
    for (const char *next = buffer_text(&valid); *next; next++) {
        if (strchr("<>&\"'", *next))
            buffer_printf(out, "&#%d;", *next);
        else if ((unsigned char)*next >= ' ' || *next == '\n' || *next == '\t')
            buffer_append(out, next, 1);
    }
    buffer_free(&valid);
}

void html_element(struct buffer *out, const char *tag, const char *text) {
    buffer_printf(out, "<%s>", tag);
    html_text(out, text);
    buffer_printf(out, "</%s>", tag);
}
