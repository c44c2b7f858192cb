/* What is worth showing from the end of a worker's stderr. */
#pragma once

#include "config/base/buffer.h"

struct excerpt {
    struct buffer last_lines;
    struct buffer python_stack; /* from faulthandler's dump, which is then not among the lines */
};

struct excerpt excerpt_make(const struct buffer *tail);
void excerpt_free(struct excerpt *excerpt);
/* Whether the last lines are Gloo's, NCCL's or the store's complaint that another rank has gone. */
bool excerpt_blames_peer(const struct buffer *tail);
/* Whether PyTorch has raised an error because its connection to the store was closed. */
bool excerpt_lost_store(const struct buffer *tail);
