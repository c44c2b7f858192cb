/* Puts text into HTML or SVG. Whatever a user or a worker has written goes through here. */
#pragma once

#include "config/base/buffer.h"

/* Appends any bytes so that they stay text, between tags or in a quoted attribute. */
void html_text(struct buffer *out, const char *text);
/* Appends "<tag>text</tag>". */
void html_element(struct buffer *out, const char *tag, const char *text);
